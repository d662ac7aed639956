"""`d3 batch --update`."""

import _thread
import csv
import json
import os
import random
from pathlib import Path

import pytest
from PIL import Image

from d3_decide import D3Engine
from d3_decide.batch.journal import Journal
from d3_decide.batch.output import Output
from d3_decide.cli import main
from d3_decide.store import locate

TEXTS = ["late", "=1+1", "'=x", 'a "b"\r\nc\rd\u2028e', "", "注文", "late", *map(str, range(40))]


@pytest.fixture(scope="module")
def int8_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("D3_HOME", str(tmp_path_factory.mktemp("home")))
        return locate("tiny", "int8").path


@pytest.fixture
def batch(int8_folder, tmp_path, monkeypatch, capsys):
    """Gives the exit code, the states that were asked about, and the messages."""
    monkeypatch.chdir(tmp_path)
    asked, prepare = [], D3Engine.prepare

    def spy(engine, request):
        asked.extend([request.get("state") or request.get("images")] * bool(request["questions"]))
        return prepare(engine, request)

    monkeypatch.setattr(D3Engine, "prepare", spy)

    def run(command):
        asked.clear()
        code = main(["batch", *command.split(), "--choice", "q=a,b", "--model-dir", str(int8_folder), "--threads", "1"])
        return code, list(asked), capsys.readouterr().err

    return run


def save(texts, name="in.csv"):
    with Path(name).open("w", encoding="utf-8", newline="") as file:
        if name.endswith("csv"):
            csv.writer(file).writerows([("text", "tag"), *((text, "x") for text in texts)])
        else:
            file.writelines(json.dumps({"text": text}) + "\n" for text in texts)


def is_as_fresh(batch, command, output):
    batch(f"{command} -o fresh-{output} --overwrite")
    return Path(output).read_bytes() == Path(f"fresh-{output}").read_bytes()


@pytest.mark.parametrize("source", ["in.csv", "in.jsonl"])
@pytest.mark.parametrize("output", ["out.csv", "out.jsonl"])
def test_only_new_rows_are_asked_and_the_output_follows_the_input(batch, source, output):
    command, generator, texts = f"{source} --state-column text", random.Random(0), list(TEXTS)
    save(texts, source)
    assert batch(f"{command} -o {output} --update")[0] == 0
    for turn in range(2):
        texts = [*generator.sample(texts, len(texts) - 3), f"new {turn}"]
        texts.insert(4, f"added {turn}")
        save(texts, source)
        assert "add --update" in batch(f"{command} -o {output}")[2]
        code, asked, said = batch(f"{command} -o {output} --update")
        assert (code, asked) == (0, [f"added {turn}", f"new {turn}"]) and "asked 2" in said
        assert is_as_fresh(batch, command, output)
    assert batch(f"{command} -o {output}")[:2] == (0, [])
    assert not list(Path().glob("*.d3-part*"))


def test_a_number_is_not_its_text(batch):
    save([1], "in.jsonl")
    batch("in.jsonl -o out.csv")
    save(["1"], "in.jsonl")
    assert batch("in.jsonl -o out.csv --update")[1] == [{"text": "1"}]


@pytest.mark.parametrize("output", ["out.csv", "out.jsonl"])
def test_changed_added_and_failed_pictures_are_asked(batch, output):
    Path("in").mkdir()
    for name in "bcd":
        Image.new("RGB", (32, 32), "red").save(f"in/{name}.bmp")
    Path("in/e.png").write_bytes(b"damaged")
    batch(f"in --max-pixels 1024 -o {output}")
    before = Path("in/c.bmp").stat()
    for name in "ac":
        Image.new("RGB", (32, 32), "blue").save(f"in/{name}.bmp")
    os.utime("in/c.bmp", ns=(before.st_atime_ns, before.st_mtime_ns))
    _, asked, _ = batch(f"in --max-pixels 1024 -o {output} --update")
    assert [images[0].stem for images in asked] == ["a", "c", "e"]
    assert is_as_fresh(batch, "in --max-pixels 1024", output)


def test_an_edited_output_and_other_questions_are_refused(batch):
    save(TEXTS)
    batch("in.csv -o out.csv")
    written = Path("out.csv").read_bytes()
    assert "other questions" in batch("in.csv -o out.csv --update --noul r=Why?")[2]
    Path("out.csv").write_bytes(edited := written.replace(b"late", b"soon"))
    code, asked, said = batch("in.csv -o out.csv --update")
    assert (code, asked, Path("out.csv").read_bytes()) == (1, [], edited) and "has changed" in said
    for wrong in ("--update", "-o out.csv --update --overwrite"):
        with pytest.raises(SystemExit, match="2"):
            batch(f"in.csv {wrong}")


@pytest.mark.parametrize("step", ["write", "save_beside", "replace", "unlink"])
def test_stopped_at_any_step_it_loses_no_answer(batch, monkeypatch, step):
    owner = {"write": Output, "save_beside": Journal}.get(step, Path)
    original, command, texts = getattr(owner, step), "in.csv --state-column text", TEXTS[:3]
    save(texts)
    batch(f"{command} -o out.csv")
    for stop_at in (1, 2, 3, 4, 5, 6, 3, 2):
        calls = iter(range(1, 1000))

        def stopping(*arguments, calls=calls, stop_at=stop_at, **options):
            if next(calls) >= stop_at:
                raise KeyboardInterrupt
            return original(*arguments, **options)

        save(texts := [f"new {len(texts)}", *texts])
        with monkeypatch.context() as patch:
            patch.setattr(owner, step, stopping)
            code, asked, said = batch(f"{command} -o out.csv --update")
        assert code in (0, 130), said
        assert not set(asked) & set(TEXTS)
    code, asked, said = batch(f"{command} -o out.csv --update")
    assert code == 0 and not set(asked) & set(TEXTS), said
    assert is_as_fresh(batch, command, "out.csv") and not list(Path().glob("*.d3-part*"))


def stopped(batch, monkeypatch, command):
    """Stops once every row is in the draft."""
    with monkeypatch.context() as patch:
        patch.setattr(Output, "end", lambda output, end=Output.end: (end(output), _thread.interrupt_main()))
        code, asked, _ = batch(command)
    assert code == 130
    return asked


def test_the_answers_of_stopped_updates_are_kept_even_without_the_option(batch, monkeypatch):
    command = "in.csv --state-column text -o out.csv"
    save(["old"])
    batch(command)
    for texts in (["a", "old"], ["b", "old"]):
        save(texts)
        assert stopped(batch, monkeypatch, f"{command} --update") == texts[:1]
    save(["a", "c", "b", "old"])
    assert batch(command)[:2] == (0, ["c"])


def test_another_runs_draft_is_named_and_nothing_is_lost(batch, monkeypatch):
    save(["old"])
    batch("in.csv -o out.csv")
    stopped(batch, monkeypatch, "in.csv -o out.csv --overwrite --noul r=Why?")
    assert "out.csv.d3-part is from another run" in batch("in.csv -o out.csv --update")[2]
    Path("out.csv.d3-part").unlink()
    assert batch("in.csv -o out.csv --update")[:2] == (0, [])
