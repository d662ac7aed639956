"""The lock on a file or folder, and the commands that need no home because of it."""

import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from store_support import start_python

from d3_decide.cli import main
from d3_decide.store.local import lock


@pytest.fixture
def work(tmp_path, monkeypatch):
    """An empty current folder, with a home that cannot be made."""
    (tmp_path / "file").touch()
    monkeypatch.setenv("D3_HOME", str(tmp_path / "file" / "home"))
    (folder := tmp_path / "work").mkdir()
    monkeypatch.chdir(folder)
    return folder


@pytest.mark.parametrize(
    ("words", "left"),
    [
        ("batch in.txt --noul q=Late? --model-dir own -o out.csv", {"own", "out.csv", "out.csv.d3-resume"}),
        ("export --model-dir checkpoint --output out", {"own", "out"}),
        ("export --model tiny --format onnx-portable --seq-len 256 --output out", {"own", "out"}),
        ("pull tiny --dest . --seq-len 128", {"own", "tiny"}),
        ("rm ./own", set()),
    ],
)
def test_a_command_that_stores_nothing_needs_no_home(work, tiny_folder, tiny_checkpoint, words, left):
    shutil.copytree(tiny_folder, "own")
    shutil.copytree(tiny_checkpoint, "checkpoint")
    Path("in.txt").write_bytes(b"late\n")
    assert main(words.split()) == 0
    assert {path.name for path in work.iterdir()} == {"in.txt", "checkpoint", *left}
    assert not list(work.rglob(".*"))


def test_holders_take_turns_while_the_lock_file_comes_and_goes(work, monkeypatch):
    monkeypatch.setattr(lock, "say", lambda _: None)
    (counter := work / "counter").write_bytes(b"")

    def add_one(spelling):
        with lock.locked(spelling):
            counter.write_bytes(counter.read_bytes() + b"1")

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(add_one, [counter, Path("counter"), Path("../work/counter")] * 100))
    assert len(counter.read_bytes()) == 300 and list(work.iterdir()) == [counter]


def test_a_lock_file_that_is_being_deleted_is_waited_for_in_its_own_place(work, monkeypatch):
    opened, denied = Path.open, set()

    def once_denied(path, mode):
        if mode not in denied:
            denied.add(mode)
            raise PermissionError
        return opened(path, mode)

    monkeypatch.setattr(lock, "_PASSING_DENIALS", 1)
    monkeypatch.setattr(Path, "open", once_denied)
    with lock.locked(work / "out"):
        assert len(denied) == 2 and len(list(work.iterdir())) == 1


def test_a_killed_holder_frees_the_lock_and_its_file_goes(work, monkeypatch):
    code = "with store.lock.locked(pathlib.Path('out')): print(flush=True); import time; time.sleep(60)"
    with start_python(code) as child:
        child.stdout.readline()
        monkeypatch.setattr(lock, "say", lambda _: child.kill())  # said only on finding the lock taken
        with lock.locked(Path("out")):
            assert child.wait(30) != 0
    assert not list(work.iterdir())


def test_a_target_whose_parent_cannot_be_written_is_locked_in_the_temporary_folder(work, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(work))
    with lock.locked(work.parent / "file" / "out"):
        assert len(list(work.iterdir())) == 1
    assert not list(work.iterdir())
