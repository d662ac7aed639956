"""Making a Release, and fetching it from a loopback server."""

import errno
import hashlib
import itertools
import json
import os
import random
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from mock_github import REPO, TAG, MockGitHub
from store_support import edit_json, finish, start_python

import assets
from d3_decide import D3Engine, D3Error, store
from d3_decide.cli import main
from d3_decide.folder import METADATA_FILE, ModelFolder
from d3_decide.metadata import Check, Metadata
from d3_decide.store import delivery
from d3_decide.store.local import staging
from d3_decide.store.remote import release, transfer
from d3_decide.store.remote.manifest import Selection
from d3_export.convert import WEIGHTS_FILE

ROOT = Path(__file__).parents[1]
make_release = runpy.run_path(str(ROOT / "release" / "make_release.py"))["main"]
REQUEST = {"state": "It broke.", "questions": {"angry": {"type": "noul"}}}
MANIFEST, PART, PART_BYTES = "manifest-mine.json", f"d3-mine__{WEIGHTS_FILE}.part001", 400_000


@pytest.fixture(scope="module")
def released(tiny_folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("assets")
    assets.write({"mine": ModelFolder.open(tiny_folder)}, out, PART_BYTES)
    return out


@pytest.fixture
def github(released, tmp_path, monkeypatch):
    server = MockGitHub()
    server.publish(released)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(release, "GITHUB", server.url)
    monkeypatch.setattr(transfer, "PAUSES", (0, 0))
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    yield server
    server.stop()


def place():
    return store.home() / "models" / "mine"


def pull(**selection):
    return delivery.pull("mine", place(), release.Release.chosen(REPO), Selection(**selection))


def small_model(path, contents, **changes):
    """A folder that passes for a model until it is loaded."""
    path.mkdir(parents=True)
    for name, body in contents.items():
        (path / name).write_bytes(body)
    table_file = next(name for name, body in contents.items() if len(body) >= 2)
    metadata = {
        "format_version": 1,
        "model_name": "d3-x",
        "stand_in": False,
        "precision": "fp32",
        "graphs": [
            {"role": "decoder", "kind": "any_length", "file": next(iter(contents)), "inputs": [], "outputs": []}
        ],
        **{"float_projections": [], "temperature": 1, "max_length": None, "vision_head_size": None},
        "tables": {"embeddings": {"file": table_file, "offset": 0, "dtype": "BF16", "shape": [1, 1]}},
        **{"codes": {}, "control_tokens": {}, "longest_token_bytes": 1},
        "files": {n: {"bytes": len(b), "sha256": hashlib.sha256(b).hexdigest()} for n, b in contents.items()},
    }
    ModelFolder(path, Metadata.parse(metadata | changes)).save()
    return ModelFolder.open(path)


def contents(folder):
    return {name: (folder.path / name).read_bytes() for name in folder.metadata.files}


EARLIER = {WEIGHTS_FILE: b"earlier", "old.onnx": b"graph"}
LICENSED = {"a.onnx": b"graph", "LICENSE": b"terms", "NOTICE": b"credit"}
AS_LITE = {"source": {"kind": "hub", "size": "lite"}, "check": {"outcome": "passed"}}


def refusal(**selection):
    """Why a pull over an earlier model fails. That model must survive."""
    small_model(place(), EARLIER)
    with pytest.raises(D3Error) as caught:
        pull(**selection)
    assert contents(store.locate("mine")) == EARLIER
    assert "secret" not in str(caught.value)
    return str(caught.value)


def edit_manifest(github, change):
    document = json.loads(github.assets[MANIFEST])
    change(document)
    github.assets[MANIFEST] = json.dumps(document).encode()


def test_the_script_needs_only_the_standard_library_and_the_answers_are_the_same(github, engine):
    command = [sys.executable, "-S", "-E", ROOT / "download_model.py", "--model", "mine", "--base-url", github.base_url]
    done = subprocess.run(command, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    assert "Downloading mine" in done.stderr and "stand-in" in done.stderr
    with D3Engine("mine") as fetched:
        assert fetched.system_one(**REQUEST) == engine.system_one(**REQUEST)
        assert fetched.folder.path == Path("models/mine").resolve() == Path(done.stdout.strip())
        assert fetched.folder.metadata.source.kind == "release"
    assert {path.name for path in Path("models/mine").iterdir()} == {METADATA_FILE, *engine.folder.metadata.files}


@pytest.mark.parametrize("tag", [[], ["--tag", TAG]])
def test_githubs_addresses_are_followed_and_no_token_is_sent(github, tag, monkeypatch, capsys):
    for variable in ("GITHUB_TOKEN", "GH_TOKEN", "HF_TOKEN"):
        monkeypatch.setenv(variable, "secret")
    github.faults[PART] = [503, 403]
    assert main(["pull", "mine", "--repo", REPO, *tag]) == 0
    assert store.locate("mine").path == place()
    assert "secret" not in str([github.headers_seen, capsys.readouterr(), store.locate("mine").metadata])


@pytest.mark.parametrize("option", ["--base-url", "--repo"])
@pytest.mark.parametrize("address", ["http://me:secret@{}/x", "http://{}/x?token=secret", "file:///secret"])
def test_an_address_with_a_token_is_refused_unprinted(github, option, address, capsys):
    assert main(["pull", option, address.format(github.url.removeprefix("http://"))]) == 1
    assert "secret" not in capsys.readouterr().err and not github.headers_seen


def test_a_size_comes_from_the_repository_in_the_environment(github, tmp_path, monkeypatch):
    assets.write({"lite-int8": small_model(tmp_path / "m", LICENSED, precision="int8", **AS_LITE)}, tmp_path / "out")
    github.publish(tmp_path / "out")
    monkeypatch.setenv("D3_ONNX_REPO", REPO)
    for module in ("onnx", "huggingface_hub", "d3_decide.store.conversion"):
        monkeypatch.setitem(sys.modules, module, None)
    folder = store.locate("lite", "int8")
    assert (contents(folder), folder.metadata.check) == (LICENSED, Check("passed"))
    with pytest.raises(D3Error, match=r"has no manifest-nano\.json"):
        store.locate("nano")
    github.headers_seen.clear()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert store.locate("lite-int8") == folder
    with pytest.raises(D3Error, match="offline mode"):
        store.locate("lite")
    with pytest.raises(D3Error, match="names an int8 model"):
        store.locate("lite-int8", "fp16")
    assert not github.headers_seen


def test_without_a_release_the_model_is_converted_here_once(github, capsys):
    assert main(["pull", "tiny-int8", "--seq-len", "64"]) == 0
    assert "No Release is named" in capsys.readouterr().err
    assert main(["pull", "tiny", "--precision", "int8"]) == 0
    assert "already holds" in capsys.readouterr().err
    assert [graph.length for graph in store.locate("tiny-int8").graphs("decoder", "fixed")] == [64]
    assert main(["pull", "mine"]) == main(["pull", "../up", "--repo", REPO]) == 1
    assert not github.headers_seen


def test_only_damaged_files_are_fetched_again(github):
    folder = pull()
    (folder.path / "tokenizer.json").write_bytes(b"{")
    (folder.path / "notes.txt").write_bytes(b"mine")
    github.downloads.clear()
    assert pull() == store.locate("mine") == folder
    assert {asset.partition(".json")[0] for asset, _ in github.downloads} == {"manifest-mine", "d3-mine__tokenizer"}
    assert (folder.path / "notes.txt").exists()


def test_optional_graphs_can_be_left_out(github, engine, capsys):
    assert main(["pull", "mine", "--repo", REPO, "--list"]) == 0
    assert f"mine/{WEIGHTS_FILE}" in capsys.readouterr().out and not place().exists()
    folder = pull(exclude=["vision*"], seq_lens=[256])
    assert [graph.length for graph in folder.graphs("decoder", "fixed")] == [256]
    assert "text only" in folder.media_refusal()
    assert len(pull(include=[WEIGHTS_FILE]).metadata.graphs) == 1
    with D3Engine("mine") as fetched:
        assert fetched.system_one(**REQUEST) == engine.system_one(**REQUEST)


@pytest.mark.parametrize(
    ("selection", "message"),
    [({"exclude": ["*"]}, "cannot be left out"), ({"include": ["x"]}, "no file"), ({"seq_lens": [7]}, "no bucket")],
)
def test_an_impossible_selection_is_explained(github, selection, message):
    assert message in refusal(**selection)


@pytest.mark.parametrize("ignores_range", [False, True])
def test_a_cut_connection_resumes(github, tiny_folder, ignores_range):
    github.faults, github.ignores_range = {PART: ["cut", "cut"], MANIFEST: ["cut"]}, ignores_range
    assert contents(pull()) == contents(ModelFolder.open(tiny_folder))
    third = "bytes=200000-" if ignores_range else "bytes=300000-"
    assert [asked for asset, asked in github.downloads if asset == PART] == [None, "bytes=200000-", third]


@pytest.mark.parametrize(
    ("faults", "message"),
    [(["cut", 500, 500], "answered 500"), (["cut", 404], "answered 404"), (["cut", "shift"], "another range")],
)
def test_a_failed_download_is_taken_up_by_the_next(github, faults, message):
    github.faults[PART] = list(faults)
    assert message in refusal()
    github.downloads.clear()
    pull()
    assert github.downloads[1] == (PART, "bytes=200000-")


def test_bad_bytes_left_by_an_earlier_run_are_fetched_again(github, tiny_folder):
    github.faults[PART] = [404]
    refusal()
    (partial,) = place().glob(f".*/{WEIGHTS_FILE}")
    partial.write_bytes(bytes(PART_BYTES + 9))
    assert contents(pull()) == contents(ModelFolder.open(tiny_folder))


@pytest.mark.parametrize(
    ("change", "message"),
    [(lambda b: b[::-1], "has SHA-256"), (lambda b: b * 9, "is longer than"), (lambda b: b[:-1], "cut short")],
)
def test_a_wrong_asset_is_refused_and_never_written_past_its_size(github, change, message):
    github.assets[PART], github.ignores_range = change(github.assets[PART]), True
    assert message in refusal()
    assert next(place().glob(f".*/{WEIGHTS_FILE}")).stat().st_size <= 2 * PART_BYTES


def test_a_redirect_to_another_protocol_is_refused(github):
    github.storage = github.storage.replace("http", "ftp")
    assert "not HTTPS" in refusal()


def test_a_full_disk_is_found_before_the_download(github, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=PART_BYTES))
    assert "not enough disk space" in refusal()
    assert github.downloads == [(MANIFEST, None)]


def test_a_disk_that_fills_later_costs_no_model(github, monkeypatch):
    small_model(place(), EARLIER)
    real_open = Path.open
    for victim in (WEIGHTS_FILE, f"{METADATA_FILE}.part"):

        def open_or_fail(path, mode="r", *args, victim=victim, **keywords):
            if path.name == victim and mode[0] in "aw":
                raise OSError(errno.ENOSPC, "No space left on device")
            return real_open(path, mode, *args, **keywords)

        monkeypatch.setattr(Path, "open", open_or_fail)
        with pytest.raises(D3Error, match="No space left"):
            pull()
        assert contents(ModelFolder.open(place())) == EARLIER


def test_a_killed_download_spares_the_earlier_model_and_resumes(github):
    small_model(place(), EARLIER)
    github.faults[PART] = ["stall"]
    code = f"from d3_decide.cli import main; main(['pull', 'mine', '--base-url', {github.base_url!r}])"
    with start_python(code) as child:
        stalled = github.stalled.wait(60)
        child.kill()
    assert stalled and contents(store.locate("mine")) == EARLIER
    github.downloads.clear()
    finish(start_python(code))
    assert github.downloads[1][0] == PART and not list(place().glob(".*"))


def test_a_kill_at_any_step_of_the_swap_leaves_one_whole_model(tmp_path, monkeypatch):
    """The folder is copied before every rename and removal, as a kill there would leave it."""
    later = {WEIGHTS_FILE: b"later!!", "new.onnx": b"other"}
    out, staged = small_model(tmp_path / "out", EARLIER).path, small_model(tmp_path / "staged", later)
    copies, numbers = [], itertools.count()
    with monkeypatch.context() as patch:
        for name in ("replace", "unlink", "rmdir"):

            def copy_first(*args, real=getattr(os, name), **keywords):  # noqa: B008
                copies.append(shutil.copytree(out, tmp_path / str(next(numbers))))
                return real(*args, **keywords)

            patch.setattr(os, name, copy_first)
        staging.install(staged, out)
    assert any(not (copy / METADATA_FILE).exists() for copy in copies)
    found = [contents(store.locate(copy)) for copy in copies]
    assert EARLIER in found and later in found and all(model in (EARLIER, later) for model in found)


@pytest.mark.parametrize(
    "name", ["../up", "/root", "a/b", "a\\b", "C:x", "..", ".d3-replacing.json", "NUL.txt", "x.", "D3-MODEL.json", ""]
)
def test_a_manifest_cannot_name_a_file_outside_the_model(github, name):
    github.assets[MANIFEST] = github.assets[MANIFEST].replace(b"tokenizer.json", json.dumps(name)[1:-1].encode())
    assert "not allowed as a file's name" in refusal()
    assert github.downloads == [(MANIFEST, None)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(format=1), "D3-ONNX-CPU"),
        (lambda m: m.update(format=3), "upgrade d3-decide"),
        (lambda m: m["metadata"].update(format_version=99), "upgrade d3-decide"),
        (lambda m: m.update(name="other"), "describes 'other'"),
        (lambda m: m.pop("parts"), "not a valid manifest"),
        (lambda m: m["metadata"].update(precision="int8"), "cannot name"),
        (lambda m: m["metadata"].update(model_name="\x1b[2J"), "control characters"),
        (lambda m: m["metadata"]["graphs"][0].update(file="../x"), "not among its files"),
        (lambda m: m["parts"][WEIGHTS_FILE][0].update(asset="../x"), "misnamed parts"),
        (lambda m: m["parts"][WEIGHTS_FILE][0].update(bytes=-1), "impossible size"),
        (lambda m: m["parts"][WEIGHTS_FILE][0].update(bytes=10**9), "do not add up"),
        (lambda m: m["metadata"]["files"][WEIGHTS_FILE].update(sha256="0" * 64), "joined from its parts"),
        (lambda m: m.update(padding=" " * (5 << 20)), "is longer than"),
    ],
)
def test_a_bad_manifest_is_explained(github, change, message):
    edit_manifest(github, change)
    assert message in refusal()


def test_a_download_shows_its_progress_to_the_end(github, monkeypatch, capsys):
    monkeypatch.setattr("d3_decide.messages._LOG_EVERY_S", 0)
    total = round(sum(file.bytes for file in pull().metadata.files.values()) / 1e6)
    assert capsys.readouterr().err.splitlines()[-1].startswith(f"{total} of {total} MB, ")


def test_files_of_any_length_survive_any_part_size(github, tmp_path):
    generator = random.Random(0)
    for number in range(6):
        size = generator.randint(1, 50)
        files = {f"f{n}": generator.randbytes(n) for n in (0, 1, size, size + 1, 2 * size, generator.randrange(60))}
        out = tmp_path / f"out{number}"
        assets.write({"mine": small_model(tmp_path / str(number), files)}, out, size)
        github.publish(out)
        assert max(len(body) for name, body in github.assets.items() if "__" in name) <= size
        assert contents(pull()) == files


def test_assets_are_named_summed_and_free_of_local_paths(tmp_path, capsys):
    source = {"kind": "folder", "path": str(tmp_path / "private"), "size": "lite"}
    check = {"outcome": "passed", "vision_fault": f"cannot load {tmp_path / 'private'}"}
    folder, out = (
        small_model(tmp_path / "any", LICENSED, precision="int8", source=source, check=check),
        tmp_path / "o t",
    )
    assert make_release([str(folder.path), "--out", str(out)]) == 0
    written = {path.name: path.read_bytes() for path in out.iterdir()}
    assert set(written) == {"SHA256SUMS", "manifest-lite-int8.json", *(f"d3-lite-int8__{name}" for name in LICENSED)}
    command = shlex.split(capsys.readouterr().out, posix=sys.platform != "win32")
    assert command[:3] == ["gh", "release", "create"]
    assert {Path(word.strip('"')) for word in command[-len(written) :]} == set(out.iterdir())
    sums = set(written.pop("SHA256SUMS").decode().splitlines())
    assert sums == {f"{hashlib.sha256(body).hexdigest()}  {name}" for name, body in written.items()}
    assert (
        b"private" not in written["manifest-lite-int8.json"] and b"vision_fault" in written["manifest-lite-int8.json"]
    )
    assert make_release([str(folder.path), "--out", str(out)]) == 1 and (out / "SHA256SUMS").exists()
    assert assets.PART_BYTES < 1.9 * 2**30


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("lite", lambda m: m.update(stand_in=True), "is a stand-in"),
        ("lite-int8", lambda m: m.update(stand_in=True, precision="int8"), "is a stand-in"),
        ("LITE", lambda m: m.update(stand_in=True), "lower-case"),
        ("nano", lambda m: None, "has not passed the self-check as d3-nano"),
        ("lite", lambda m: m.pop("check"), "has not passed"),
        ("lite-int8", lambda m: None, "names an int8 model"),
        ("lite", lambda m: m["files"].pop("NOTICE"), "has no NOTICE"),
        ("lite", lambda m: m["files"]["NOTICE"].update(sha256="0" * 64), "has SHA-256"),
    ],
)
def test_what_must_not_be_released_is_refused(tmp_path, name, change, message, capsys):
    folder = small_model(tmp_path / "model", LICENSED, **AS_LITE)
    edit_json(folder.path / METADATA_FILE, change)
    assert make_release([str(folder.path), "--name", name, "--out", str(tmp_path / "out")]) == 1
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()
