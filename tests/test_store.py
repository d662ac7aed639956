"""Finding models by name and by folder, and converting checkpoint folders."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from store_support import WEIGHTS, edit_json, finish, link, start_python

from d3_decide import D3Engine, D3Error, store
from d3_decide.errors import ModelError
from d3_decide.folder import METADATA_FILE, ModelFolder
from d3_decide.metadata import Check, Source
from d3_decide.store import published
from d3_decide.store.remote import hub
from d3_export.stand_in import tiny_config, write_random

ROOT = Path(__file__).parents[1]
MANIFEST = "MODEL_MANIFEST.json"
REQUEST = {"state": "It broke.", "questions": {"angry": {"type": "noul"}}}


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("D3_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(hub, "fetch", lambda *_: pytest.fail("nothing here may download"))


@pytest.fixture
def checkpoint(tiny_checkpoint, tmp_path):
    return shutil.copytree(tiny_checkpoint, tmp_path / "my [fine] tüne")


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_every_size_is_pinned_and_has_a_text_answer_to_check():
    assert tuple(published.pins()) == store.SIZES
    text_vectors = [vector for vector in published.vectors() if "images" not in vector.request]
    for size, pin in published.pins().items():
        assert {MANIFEST, "readout.safetensors", "tokenizer.json"} <= set(pin.files)
        assert all(name.endswith((".json", ".jinja", ".safetensors")) for name in pin.files)
        assert any(size in vector.probabilities for vector in text_vectors)
    assert [len(ids) for ids in published.vectors()[0].token_ids.values()] == [128, 109, 108]


def test_tiny_is_made_once_even_by_threads_at_once(capsys):
    with ThreadPoolExecutor(3) as pool:
        paths = {folder.path for folder in pool.map(store.locate, ["tiny"] * 3)}
    assert paths == {store.home() / "models" / "tiny"}
    assert capsys.readouterr().err.count("Converting") == 1


def test_converted_models_are_found_without_the_convert_extra(checkpoint, tiny_folder):
    models = ["tiny", str(checkpoint), str(tiny_folder)]
    paths = [str(store.locate(model).path) for model in models]
    code = f"""
import hashlib, json, sys
sys.modules.update(onnx=None, huggingface_hub=None, d3_export=None)
del hashlib.file_digest
print(json.dumps([str(store.locate(model).path) for model in {models!r}]))"""
    out, err = finish(start_python(code))
    assert (json.loads(out), err) == (paths, "")


def test_a_size_is_sought_in_the_variable_then_models_then_home(tiny_folder, tmp_path, monkeypatch):
    in_home = shutil.copytree(tiny_folder, store.home() / "models" / "lite")
    Path("models/lite").mkdir(parents=True)
    Path("lite").mkdir()
    assert store.locate("lite").path == in_home
    assert [store.needs_fetching(model) for model in ("lite", "edge", "tiny", in_home)] == [False, True, False, False]
    shutil.copytree(tiny_folder, "models/lite", dirs_exist_ok=True)
    assert store.locate("lite").path == tmp_path / "models" / "lite"
    monkeypatch.setenv("D3_LITE_MODEL_DIR", str(tiny_folder))
    assert store.locate("lite").path == tiny_folder
    monkeypatch.setenv("D3_LITE_MODEL_DIR", "gone")
    with pytest.raises(ModelError, match=r"gone \(from D3_LITE_MODEL_DIR\) does not exist"):
        store.locate("lite")


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("ltie", "Did you mean 'lite'"),
        ("LITE", "Did you mean 'lite'"),
        ("vllm-sr/d3-nano", "Did you mean 'nano'"),
        ("d3.1", "Did you mean 'd3.1-nano'"),
        ("xyz", "The models are edge, lite, nano, mini, flash, d3.1-nano, tiny"),
        ("models/lite", "does not exist"),
        (Path("lite"), "does not exist"),
        ("", "must be one of"),
        (None, "must be one of"),
        (".", "neither a converted model"),
        ("port", "made by D3-ONNX-CPU"),
        ("port/graph_meta.json", "is a file"),
    ],
)
def test_what_is_no_model_is_explained(model, message):
    Path("port").mkdir()
    for name in ("graph_meta.json", "config.json", "decision_config.json"):
        Path("port", name).write_text("{}", encoding="utf-8")
    with pytest.raises(D3Error, match=message):
        store.locate(model)


def test_precision_must_be_the_folders_own(tiny_folder):
    assert store.locate(tiny_folder, "fp32").path == tiny_folder
    with pytest.raises(ModelError, match="holds an fp32 model, not int8"):
        store.locate(tiny_folder, "int8")
    with pytest.raises(ValueError, match="precision must be one of"):
        store.locate("tiny", "FP32")


def test_a_damaged_stored_model_says_how_to_mend_it():
    folder = store.locate("tiny")
    (folder.path / "tokenizer.json").write_bytes(b"{")
    with pytest.raises(ModelError, match=r"(?s)tokenizer\.json.*`d3 rm tiny` .* made again"):
        store.locate("tiny")


def test_an_unusable_home_is_a_model_error():
    store.home().write_bytes(b"")
    with pytest.raises(ModelError, match="home"):
        store.locate("tiny")


def test_a_fine_tune_is_converted_once_and_again_when_it_changes(checkpoint, capsys):
    (checkpoint / MANIFEST).unlink()
    first = store.locate(checkpoint)
    assert (first.metadata.check, first.metadata.model_name) == (Check("unchecked"), checkpoint.name)
    stamp = first.path.name.rpartition("@")[2]
    assert first.metadata.source == Source("folder", None, path=str(checkpoint), fingerprint=stamp)
    assert "unchecked" in capsys.readouterr().err
    (checkpoint / "results.json").write_bytes(b"{}")
    assert store.locate(checkpoint.name) == first
    assert capsys.readouterr().err == ""
    write_random(checkpoint, tiny_config(), name="retrained", seed=1)
    second = store.locate(checkpoint)
    assert second.metadata.files != first.metadata.files
    assert list(first.path.parent.iterdir()) == [second.path]


@pytest.mark.parametrize("has_manifest", [True, False])
@pytest.mark.parametrize(
    ("body", "fault"),
    [
        (lambda body: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "is a Git LFS pointer"),
        (lambda body: body[:-1], "is cut short"),
        (lambda body: b"", "is cut short"),
    ],
)
@pytest.mark.parametrize("name", [WEIGHTS, "readout.safetensors", "tokenizer.json"])
def test_a_broken_checkpoint_file_is_named(checkpoint, name, body, fault, has_manifest):
    if not has_manifest:
        (checkpoint / MANIFEST).unlink()
    (checkpoint / name).write_bytes(body((checkpoint / name).read_bytes()))
    with pytest.raises(ModelError, match=f"{name}.* {fault}"):
        store.locate(checkpoint)
    assert not list(store.home().glob("models/*"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-99] + bytes(99)), "SHA-256"),
        (lambda folder: (folder / WEIGHTS).unlink(), "is missing"),
        (lambda folder: edit_json(folder / MANIFEST, lambda m: m["files_sha256"].pop(WEIGHTS)), "is not in the"),
        (lambda folder: (folder / MANIFEST).write_bytes(b"[]"), "is not a manifest"),
    ],
)
def test_a_checkpoint_must_match_its_manifest(checkpoint, damage, message):
    damage(checkpoint)
    with pytest.raises(ModelError, match=message):
        store.locate(checkpoint)


def linked_copy(folder, tmp_path, blob_path):
    """The folder as a download cache keeps it: links to numbered blobs."""
    links = tmp_path / "snapshot"
    for number, path in enumerate(folder.iterdir()):
        blob = tmp_path / blob_path.format(number)
        blob.parent.mkdir(parents=True, exist_ok=True)
        link(links / path.name, shutil.copyfile(path, blob))
    return links


@pytest.mark.parametrize(("kind", "blob_path"), [("tiny_checkpoint", "blobs/{}/blob"), ("tiny_folder", "blobs/{}")])
def test_a_folder_of_links_into_a_cache_answers(kind, blob_path, request, engine, tmp_path):
    with D3Engine(linked_copy(request.getfixturevalue(kind), tmp_path, blob_path)) as linked:
        assert linked.system_one(**REQUEST) == engine.system_one(**REQUEST)


def test_links_that_onnxruntime_will_not_follow_get_the_remedy(tiny_folder, tmp_path):
    with pytest.raises(ModelError, match="symbolic links; copy it with real files"):
        D3Engine(linked_copy(tiny_folder, tmp_path, "blobs/{}/blob"))


def test_prepare_replaces_a_model_and_spares_other_files(checkpoint):
    store.prepare("tiny", "out", seq_lens=[64])
    Path("out/notes.txt").write_bytes(b"mine")
    folder = store.prepare(checkpoint, "out", seq_lens=[32])
    assert set(contents("out")) == {METADATA_FILE, "notes.txt", *folder.metadata.files}
    assert ModelFolder.open(folder.path).metadata.source.kind == "folder"


def test_a_failed_prepare_changes_nothing(checkpoint):
    store.prepare("tiny", "out", seq_lens=[])
    for folder in (Path("out"), checkpoint):
        (folder / "LICENSE").write_bytes(os.fsencode(folder))
    before = contents("out"), contents(checkpoint)
    for source, out, lengths, message in [
        (checkpoint, "out", [], "LICENSE is not part of the earlier model"),
        ("tiny", "out", [0], "a bucket must be"),
        (checkpoint, checkpoint, [], "use a new or empty folder"),
        ("tiny", "out/LICENSE", [], "is a file"),
        ("out", "other", [], "already converted"),
    ]:
        with pytest.raises(ModelError, match=message):
            store.prepare(source, out, seq_lens=lengths)
    assert (contents("out"), contents(checkpoint)) == before


def test_a_kill_before_the_metadata_leaves_no_model_and_the_next_run_recovers():
    code = "import os; store.lookup.ModelFolder.save = lambda self: os._exit(0); store.locate('tiny')"
    finish(start_python(code))
    out = store.home() / "models" / "tiny"
    assert (out / "tokenizer.json").exists()
    with pytest.raises(ModelError):
        store.locate(out)
    folder = store.locate("tiny")
    assert set(contents(out)) == {METADATA_FILE, *folder.metadata.files}


def test_prepare_model_script(checkpoint):
    command = [sys.executable, ROOT / "export" / "prepare_model.py", "--out", "out", "--hf-dir"]
    done = subprocess.run(
        [*command, checkpoint, "--seq-len", "96", "--seq-len", "48", "--skip-vision"], capture_output=True
    )
    assert done.returncode == 0, done.stderr
    graphs = [(graph.role, graph.length) for graph in store.locate("out").metadata.graphs]
    assert graphs == [("decoder", None), ("decoder", 48), ("decoder", 96), ("decoder", None)]
    subprocess.run([*command, checkpoint, "--precision", "int8"], capture_output=True, check=True)
    assert store.locate("out").metadata.precision == "int8"
    failed = subprocess.run([*command, "gone"], capture_output=True)
    assert failed.returncode == 1 and b"does not exist" in failed.stderr and b"Traceback" not in failed.stderr
