"""`d3 list`, `d3 rm`, and `d3 check` of an installed model."""

import json
import os
import shutil
import socket
import threading
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from store_support import REVISION, WEIGHTS, edit_json, finish, link, publish, start_python

import assets
from d3_decide import store
from d3_decide.cli import main
from d3_decide.errors import ModelError
from d3_decide.folder import METADATA_FILE, ModelFolder
from d3_decide.metadata import Metadata
from d3_decide.runtime import int8
from d3_decide.store import published
from d3_decide.store.local import hub_copies, lock, origin, traces
from d3_decide.store.local.places import stored
from d3_export.convert import convert

REAL = {"stand_in": False, "source": {"kind": "release", "size": "edge"}, "check": {"outcome": "passed"}}


@pytest.fixture(scope="module")
def made(tiny_checkpoint, engine, tmp_path_factory):
    root = tmp_path_factory.mktemp("made")
    publish(tiny_checkpoint, engine, root)
    for precision in ("fp32", "int8"):
        (folder := root / precision).mkdir()
        ModelFolder(folder, Metadata.parse(convert(tiny_checkpoint, folder, precision=precision, seq_lens=[]))).save()
    return root


@pytest.fixture(autouse=True)
def offline(made, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(published, "DATA", shutil.copytree(made / "data", tmp_path / "data"))
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("a network call"))


@pytest.fixture
def install(made):
    def copy(name, weights="fp32", **changes):
        folder = shutil.copytree(made / weights, stored(name) if isinstance(name, str) else name)
        edit_json(folder / METADATA_FILE, lambda metadata: metadata.update(changes))
        return folder

    return copy


@pytest.fixture
def d3(capsys):
    def run(*words):
        try:
            code = main(list(map(str, words)))
        except SystemExit as stop:
            code = stop.code
        return code, *capsys.readouterr()

    return run


def listed(d3, key):
    return {model["name"]: model[key] for model in json.loads(d3("list", "--json")[1])["models"]}


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.fixture(params=["links", "plain files"])
def snapshot(made, request):
    """Where links cannot be made, as on Windows, the Hub's cache holds plain files."""
    repository = hub_copies.cache() / "models--vllm-sr--d3-edge"
    (repository / "blobs").mkdir(parents=True)
    for name in published.pins()["edge"].files:
        (file := repository / "snapshots" / REVISION / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(made / "repository" / name, repository / "blobs" / name if request.param == "links" else file)
        if request.param == "links":
            link(file, Path("..", "..", "blobs", name))
    return repository / "snapshots" / REVISION


def test_list_describes_models_and_downloads(d3, install, snapshot):
    edge = install("edge", **REAL)
    install("edge-int8", "int8", **REAL | {"check": {"outcome": "passed", "vision_fault": "too far"}})
    install("mine", stand_in=False)
    install("tiny", **REAL | {"stand_in": True})
    local = str(install(Path("models/lite").absolute()))
    checks = {"edge": "passed", "edge-int8": "passed on text", **dict.fromkeys(("mine", "tiny", local), "unchecked")}
    assert listed(d3, "self_check") == checks
    assert listed(d3, "bytes")["edge"] == sum(path.stat().st_size for path in edge.iterdir())
    (copy,) = json.loads(d3("list", "--json")[1])["hub_copies"]
    assert (copy["bytes"], copy["complete"]) == (sum(f.bytes for f in published.pins()["edge"].files.values()), True)
    rows = [line.split()[:4] for line in d3("list")[1].splitlines()]
    assert ["edge-int8", "edge", "int8", "text"] in rows and ["mine", "fine-tune", "fp32", "text,image,video"] in rows


def test_looking_at_an_empty_store_makes_and_fetches_nothing(d3):
    assert "No model is installed" in d3("list")[1]
    for model in ("edge", "tiny", "edge-int8"):
        code, _, err = d3("check", "--model", model)
        assert code == 1 and f"{model} is not installed" in err
    assert not store.home().exists()


def test_rm_keeps_the_users_files_and_the_download(d3, install, snapshot):
    folder, other = install("edge", **REAL), install("edge-int8", "int8")
    (folder / "notes.txt").write_bytes(b"mine")
    before = names(folder)
    assert "Would remove" in d3("rm", "edge", "--hub", "--dry-run")[1] and names(folder) == before
    code, out, _ = d3("rm", "edge")
    assert (code, names(folder)) == (0, ["notes.txt"]) and "notes.txt" in out
    assert ModelFolder.open(other) and (snapshot / WEIGHTS).is_file()
    assert d3("rm", "edge")[0] == 1 and d3("rm", "edge-int8")[0] == 0 and not other.exists()


@pytest.mark.parametrize("snapshot", ["links"], indirect=True)
def test_rm_of_a_download_spares_what_others_use(d3, install, snapshot):
    folder, repository = install("edge", **REAL), snapshot.parents[1]
    link(snapshot.parent / "other" / "tokenizer.json", Path("..", "..", "blobs", "tokenizer.json"))
    (snapshot / "README.md").write_bytes(b"fetched by another program")
    shared = (repository / "blobs" / WEIGHTS).replace(repository.parent / "shared")
    link(repository / "blobs" / WEIGHTS, shared)
    assert "hf cache prune" in d3("rm", "edge", "--hub-only")[1]
    assert (names(snapshot), names(repository / "blobs")) == (["README.md"], ["tokenizer.json"])
    assert shared.exists() and ModelFolder.open(folder)


def test_rm_hub_leaves_nothing(d3, install, snapshot):
    install("edge", **REAL)
    assert d3("rm", "edge", "--hub")[0] == 0
    assert names(hub_copies.cache()) == names(store.home() / "models") == []


def test_rm_never_leaves_the_folder(d3, install, tmp_path):
    elsewhere, secret = install(tmp_path / "elsewhere"), tmp_path / "secret"
    secret.write_bytes(b"mine")
    link(stored("linked"), elsewhere)
    (elsewhere / "tokenizer.json").unlink()
    for target in ("linked", f"{stored('linked')}/"):
        code, _, err = d3("rm", target)
        assert code == 1 and "is a link" in err
    folder = install("bad", files={str(secret): {}, "../../../secret": {}, "..": {}, "weights.bin": {}, "mine": {}})
    (folder / "mine").mkdir()
    (folder / "weights.bin").unlink()
    link(folder / "weights.bin", secret)
    link(folder / ".d3-staging-x", elsewhere)
    assert d3("rm", "--leftovers")[0] == 0
    assert secret.exists() and (elsewhere / "weights.bin").exists() and (folder / "mine").exists()
    assert not {"weights.bin", ".d3-staging-x", METADATA_FILE} & set(names(folder))


@pytest.mark.parametrize("target", ["", ".", "..", "edg", "./none", "checkpoint", "./own", "own", "future"])
def test_one_refusal_removes_nothing(d3, install, tiny_checkpoint, tmp_path, target):
    install("edge")
    install("future", format_version=3)
    (install(Path("own")) / METADATA_FILE).write_bytes(b"{")
    shutil.copytree(tiny_checkpoint, stored("checkpoint"))
    before = set(tmp_path.rglob("*"))
    code, out, err = d3("rm", "edge", target)
    assert (code, out, set(tmp_path.rglob("*"))) == (1, "", before) and ("upgrade" in err) == (target == "future")


def test_leftovers_are_named_and_cleared(d3, install, tiny_checkpoint):
    (install("sound") / ".d3-staging-x").mkdir()
    (install("cut") / "weights.bin").write_bytes(b"")
    (install("garbled") / METADATA_FILE).write_bytes(b"[]")
    (install("bare") / METADATA_FILE).unlink()
    (stored("killed") / ".d3-staging-x" / "model").mkdir(parents=True)
    install("future", format_version=3)
    source = shutil.copytree(tiny_checkpoint, stored("checkpoint"))
    tuned = install(origin.place(source, None), source=asdict(origin.record(source, None))).name
    assert listed(d3, "state")[tuned] == "ready"
    (source / "NOTICE").write_bytes(b"changed")
    stay = {"sound": "ready", "future": "newer", "checkpoint": "foreign"}
    go = {"cut": "damaged", "garbled": "damaged", "bare": "half-made", "killed": "half-made", tuned: "orphaned"}
    assert listed(d3, "state") == stay | go
    assert "upgrade" in d3("list")[1] and "upgrade" in d3("check", "--model", "future")[2]
    assert d3("rm", "--leftovers")[0] == 0
    assert listed(d3, "state") == stay and not traces.work_folders(stored("sound"))


def test_clearing_leftovers_restores_a_model_whose_replacement_was_killed(d3, install):
    install(stored("edge") / ".d3-staging-earlier")
    local = str(install(Path("models/lite/.d3-staging-earlier").absolute()).parent)
    assert listed(d3, "state") == {"edge": "mid-swap", local: "mid-swap"} and "--leftovers" not in d3("list")[1]
    assert d3("rm", "--leftovers", "--dry-run")[1] == ""
    assert d3("rm", "--leftovers")[0] == 0 and listed(d3, "state") == {"edge": "ready", local: "mid-swap"}


def test_a_new_conversion_removes_only_the_stores_files_of_the_last(install, tiny_checkpoint, tmp_path, monkeypatch):
    source = shutil.copytree(tiny_checkpoint, tmp_path / "tuned")
    old = install(origin.place(source, None), source=asdict(origin.record(source, None)))
    (old / "notes.txt").write_bytes(b"mine")
    os.utime(source / WEIGHTS, (0, 0))
    is_waiting = threading.Event()
    monkeypatch.setattr(lock, "say", lambda _: is_waiting.set())
    with lock.locked(old):
        (thread := threading.Thread(target=store.locate, args=[source])).start()
        assert is_waiting.wait(30) and ModelFolder.open(old)
    thread.join()
    assert names(old) == ["notes.txt"] and ModelFolder.open(origin.place(source, None))


@pytest.mark.parametrize("existed", [True, False])
def test_a_failed_release_removes_only_what_it_made(install, tmp_path, existed):
    good, bad, out = ModelFolder.open(install("good")), ModelFolder.open(install("bad")), tmp_path / "dist"
    (bad.path / "tokenizer.json").write_bytes(b"")
    if existed:
        out.mkdir()
    with pytest.raises(ModelError, match="convert the model again"):
        assets.write({"good": good, "bad": bad}, out)
    assert out.exists() == existed and not list(out.glob("*"))


def test_a_stopped_removal_leaves_no_model_and_can_be_finished(d3, install, monkeypatch):
    folder, unlink = install(Path("own")), Path.unlink

    def busy(path, **options):
        if path.name == "weights.bin":
            raise PermissionError("in use")
        unlink(path, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "unlink", busy)
        assert d3("rm", "./own")[0] == 1 and not (folder / METADATA_FILE).exists()
    assert d3("rm", "./own")[0] == 0 and not folder.exists()


def test_rm_waits_for_the_lock_and_spares_a_model_finished_meanwhile(install, monkeypatch):
    metadata, is_waiting = install("edge") / METADATA_FILE, threading.Event()
    draft = metadata.replace("draft")
    monkeypatch.setattr(lock, "say", lambda _: is_waiting.set())
    with lock.locked(metadata.parent):
        (thread := threading.Thread(target=main, args=[["rm", "--leftovers"]])).start()
        assert is_waiting.wait(10)
        draft.replace(metadata)
    thread.join()
    assert ModelFolder.open(metadata.parent)


@pytest.mark.parametrize(("name", "precision"), [("edge", "fp32"), ("edge-int8", "int8")])
def test_check_compares_with_the_published_answers(d3, install, name, precision):
    install(name, precision, **REAL)
    code, out, _ = d3("check", "--model", name, "--json")
    assert (code, json.loads(out)["outcome"], len(json.loads(out)["largest_gaps"])) == (0, "passed", 3)

    def shift(vectors):
        answer = next(iter(vectors["readme_text"]["probabilities"]["edge"].values()))
        answer[next(iter(answer))] += 0.002 if precision == "fp32" else 0.2

    edit_json(published.DATA / "vectors.json", shift)
    code, out, _ = d3("check", "--model", name)
    assert code == 1 and "failed" in out and "readme_text" in out


@pytest.mark.parametrize(
    ("changes", "reason"), [(REAL | {"stand_in": True}, "stand-in"), ({"stand_in": False}, "fine-tune")]
)
def test_check_never_passes_other_weights(d3, install, changes, reason):
    code, out, _ = d3("check", "--model-dir", install(Path("own"), **changes))
    assert code == 0 and "unchecked" in out and reason in out and "passed" not in out


def test_check_finds_one_changed_bit_that_loading_misses(d3, install):
    folder = install("edge", **REAL)
    weights = bytearray((folder / "weights.bin").read_bytes())
    weights[4100] ^= 1
    (folder / "weights.bin").write_bytes(weights)
    assert ModelFolder.open(folder)
    code, out, err = d3("check", "--model", "edge")
    assert code == 1 and "weights.bin has SHA-256" in out and "d3 rm edge" in err


@pytest.mark.parametrize("product", [32767, 64 * 255 * 127])
def test_check_tells_of_seven_bit_activations(d3, install, monkeypatch, product):
    install("tiny-int8", "int8")
    monkeypatch.setattr(int8, "Session", lambda *_: SimpleNamespace(run=lambda _: np.array(product)))
    assert ("7-bit" in d3("check", "--model", "tiny-int8")[1]) == (product == 32767)


def test_the_four_runtime_packages_are_enough(install):
    install("edge", **REAL)
    code = """import sys; sys.modules.update(onnx=None, huggingface_hub=None, d3_export=None, av=None)
from d3_decide.cli import main
sys.exit(main(["list"]) or main(["check", "--model", "edge"]) or main(["rm", "edge", "--hub"]))"""
    assert "Removed" in finish(start_python(code))[0]
