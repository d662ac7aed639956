"""First use of a size, against a loopback server that serves a stand-in as the Hub would."""

import importlib
import runpy
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from huggingface_hub import constants
from mock_hub import MockHub
from store_support import REPO_ID, REVISION, WEIGHTS, edit_json, finish, publish, start_python

from d3_decide import D3Engine, D3Error, store
from d3_decide.cli import main
from d3_decide.errors import ModelError, RequestError
from d3_decide.folder import METADATA_FILE
from d3_decide.inference.model import LoadedModel
from d3_decide.metadata import Check, Source
from d3_decide.store import conversion, published
from d3_decide.store.remote import transfer
from d3_export.convert import DECODER_FLOAT_STEPS, TOWER_FLOAT_STEPS, USUAL_BUCKETS
from d3_export.stand_in import tiny_config, write_random


@pytest.fixture(scope="module")
def release(tiny_checkpoint, engine, tmp_path_factory):
    root = tmp_path_factory.mktemp("release")
    publish(tiny_checkpoint, engine, root)
    return root


@pytest.fixture
def hub(release, tmp_path, monkeypatch):
    server = MockHub(release / "repository", REPO_ID, REVISION)
    server.snapshot = tmp_path / "hf" / "hub" / "models--vllm-sr--d3-edge" / "snapshots" / REVISION
    monkeypatch.setattr(published, "DATA", shutil.copytree(release / "data", tmp_path / "data"))
    monkeypatch.setattr(transfer, "PAUSES", (0, 0))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("D3_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "127.0.0.1,localhost")
    importlib.reload(constants)  # huggingface_hub reads its environment once
    assert server.url == constants.ENDPOINT
    yield server
    server.stop()


def go_offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def refusal(model="edge"):
    with pytest.raises(ModelError) as caught:
        store.locate(model)
    assert not list(store.home().rglob(METADATA_FILE))
    return str(caught.value)


def damage_cache(hub, keep):
    """Leaves a cached download with its weights cut or zeroed, and no converted model."""
    shutil.rmtree(store.locate("edge").path)
    (hub.snapshot / WEIGHTS).write_bytes(keep(hub.files[WEIGHTS]))
    hub.requests.clear()


@pytest.mark.parametrize("tensor_prefix", ["", "model."])
def test_d3_1_nano_is_fetched_and_checked_with_either_spelling_of_its_tensors(
    hub, tmp_path, monkeypatch, capsys, tensor_prefix
):
    write_random(
        tmp_path / "source", tiny_config(), name="x", attention_mode="prefix_bidir", tensor_prefix=tensor_prefix
    )
    monkeypatch.setattr(published, "DATA", Path(published.__file__).parent / "data")
    with D3Engine("d3.1-tiny") as unprefixed:
        publish(tmp_path / "source", unprefixed, tmp_path / "nano", "d3.1-nano")
    monkeypatch.setattr(published, "DATA", tmp_path / "nano" / "data")
    edit_json(published.DATA / "pins.json", lambda pins: pins["d3.1-nano"]["files"][WEIGHTS].update(bytes=None))
    hub.files = {path.name: path.read_bytes() for path in (tmp_path / "nano" / "repository").iterdir()}
    hub.prefix = f"/vllm-sr/d3.1-nano/resolve/{REVISION}/"
    directory = store.locate("d3.1-nano")
    assert (directory.path.name, directory.metadata.check.outcome) == ("d3.1-nano", "passed")
    assert len(directory.metadata.check.largest_gaps) == 3 and directory.metadata.check.vision_fault is None
    messages = capsys.readouterr().err
    assert "published for d3.1-nano." in messages and "(0.0 MB)" not in messages


def test_first_use_downloads_converts_and_checks(hub, engine, capsys):
    request = published.vectors()[0].request
    with D3Engine("edge") as first:
        assert first.system_one(**request)["answers"] == engine.system_one(**request)["answers"]
        folder = first.folder
    said = capsys.readouterr().err
    for fact in (REPO_ID, " MB", constants.HF_HUB_CACHE, str(folder.path), "Self-check passed"):
        assert fact in said
    assert folder.path == store.home() / "models" / "edge"
    assert folder.metadata.source == Source("hub", "edge", REPO_ID, REVISION)
    assert folder.metadata.check.outcome == "passed"
    assert set(folder.metadata.check.largest_gaps) == {"readme_text", "readiness_text", "readiness_image"}
    assert folder.metadata.check.vision_fault is None
    assert tuple(graph.length for graph in folder.metadata.graphs if graph.length) == USUAL_BUCKETS
    assert sorted(hub.downloads()) == sorted(set(hub.files) - {"d3_runtime.py"})
    assert (folder.path / "NOTICE").read_bytes() == hub.files["NOTICE"]
    assert {path.name for path in folder.path.iterdir()} == {METADATA_FILE, *folder.metadata.files}
    assert not any(path.is_symlink() for path in folder.path.iterdir())


def test_what_is_cached_needs_no_network(hub, monkeypatch):
    folder = store.locate("edge")
    hub.requests.clear()
    assert store.locate("edge") == folder
    shutil.rmtree(folder.path)
    assert store.locate("edge").metadata.files == folder.metadata.files
    go_offline(monkeypatch)
    assert store.prepare("edge", "elsewhere", seq_lens=[]).metadata.check.outcome == "passed"
    assert hub.requests == []


def test_a_cache_of_plain_files_is_used_mended_and_removed(hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.file_download.are_symlinks_supported", lambda *_, **__: False)
    damage_cache(hub, lambda weights: bytes(len(weights)))
    assert not any(file.is_symlink() for file in hub.snapshot.iterdir())
    assert store.locate("edge").metadata.check.outcome == "passed" and hub.downloads() == [WEIGHTS]
    assert main(["rm", "edge", "--hub"]) == 0
    assert not [file for file in hub.snapshot.parents[1].rglob("*") if file.is_file() and file.stat().st_size > 1000]


def test_offline_and_uncached_names_what_is_missing(hub, monkeypatch):
    go_offline(monkeypatch)
    message = refusal()
    assert "HF_HUB_OFFLINE" in message and REPO_ID in message and constants.HF_HUB_CACHE in message
    assert hub.requests == []


@pytest.mark.parametrize(("status", "tries"), [(401, 1), (403, 1), (404, 1), (429, 3), (503, 3)])
def test_a_refused_download_says_why_and_what_next(hub, status, tries):
    hub.refuse_with = status
    message = refusal()
    assert f"answered {status}" in message
    assert f"hf download {REPO_ID} --revision {REVISION} --local-dir d3-edge" in message
    assert "--model-dir d3-edge" in message and "--model tiny" in message
    assert len(message.splitlines()) <= 5
    assert len(hub.requests) == tries


@pytest.mark.parametrize(
    ("method", "name", "statuses"),
    [
        ("HEAD", "MODEL_MANIFEST.json", [429, 503]),
        ("HEAD", WEIGHTS, [500, 408]),
        ("GET", "config.json", [502]),
        ("GET", WEIGHTS, [503, 504]),
    ],
)
def test_first_use_survives_a_hiccup(hub, capsys, method, name, statuses):
    hub.hiccups[method, name] = list(statuses)
    assert main(["ask", "--model", "edge", "--state", "x", "--noul", "q=Is it?"]) == 0
    said = capsys.readouterr().err
    assert said.count("Trying again") == len(statuses) and f"answered {statuses[0]}" in said and "secret" not in said


@pytest.mark.skipif(bool(find_spec("socksio")), reason="the package is there")
def test_a_socks_proxy_gets_advice_that_works(hub, monkeypatch):
    monkeypatch.setenv("all_proxy", f"socks5://127.0.0.1:{hub.server_port}")
    _, said = finish(start_python("from d3_decide.cli import main; assert main(['pull', 'edge']) == 1"))
    assert "pip install socksio" in said and "httpx" not in said


@pytest.fixture
def prepare_model(hub, release, monkeypatch, capsys):
    """Runs the script on a copy of the published files, in the folder "copy"."""
    shutil.copytree(release / "repository", "copy")
    script = runpy.run_path(str(Path(__file__).parents[1] / "export" / "prepare_model.py"))

    def run(line):
        monkeypatch.setattr(sys, "argv", ["prepare_model.py", "--out", "out", "--seq-len", "128", *line.split()])
        return script["main"](), capsys.readouterr().err

    return run


def test_a_folder_that_matches_the_size_is_converted_without_the_hub_or_a_home(prepare_model, hub, monkeypatch):
    monkeypatch.setenv("D3_HOME", str(Path("copy", WEIGHTS, "home").absolute()))
    code, said = prepare_model("--model edge --hf-dir copy")
    assert code == 0 and "self-check: passed" in said and hub.requests == []


@pytest.mark.parametrize(
    ("size", "changed", "fault"),
    [
        ("lite", None, "those of edge"),
        ("edge", WEIGHTS, "not the pinned"),
        ("edge", "tokenizer.json", "tokenizer.json"),
    ],
)
def test_a_folder_that_is_not_the_size_is_refused_before_converting(prepare_model, size, changed, fault):
    Path("copy", "MODEL_MANIFEST.json").unlink()
    if changed:
        Path("copy", changed).write_bytes(Path("copy", changed).read_bytes()[:-1] + b" ")
    code, said = prepare_model(f"--model {size} --hf-dir copy")
    assert code == 1 and f"not the published d3-{size}" in said and fault in said
    assert "Converting" not in said and not Path("out").exists()


@pytest.mark.parametrize("line", ["", "--model tiny --hf-dir copy"])
def test_the_script_needs_a_source_that_makes_sense(prepare_model, line):
    with pytest.raises(SystemExit, match="2"):
        prepare_model(line)


def test_a_server_that_is_down_is_named(hub):
    hub.stop()
    message = refusal()
    assert "Connect" in message and hub.url in message


@pytest.mark.parametrize("name", [WEIGHTS, "MODEL_MANIFEST.json", "LICENSE"])
def test_a_bad_digest_is_refused_and_not_kept(hub, name):
    hub.corrupt.add(name)
    assert f"{name} that arrived has SHA-256" in refusal()
    assert all(any(blob.read_bytes()) for blob in hub.snapshot.parents[1].glob("blobs/*"))
    hub.corrupt.clear()
    assert store.locate("edge").metadata.check.outcome == "passed"


@pytest.mark.parametrize(
    ("keep", "fault"),
    [(lambda body: body[:999], "is cut short"), (lambda body: body[:999].ljust(len(body), b"\0"), "has SHA")],
)
def test_a_bad_cached_file_is_named_and_fetched_again(hub, keep, fault, capsys, monkeypatch):
    damage_cache(hub, keep)
    with monkeypatch.context() as patch:
        go_offline(patch)
        assert f"{WEIGHTS} {fault}" in refusal()
    store.locate("edge")
    assert f"{WEIGHTS} {fault}" in capsys.readouterr().err
    assert hub.downloads() == [WEIGHTS]


def test_a_dropped_connection_resumes(hub, monkeypatch):
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 1024)
    hub.cut_once.add(WEIGHTS)
    store.locate("edge")
    ranges = [asked for method, name, asked in hub.requests if (method, name) == ("GET", WEIGHTS)]
    assert ranges == [None, f"bytes={len(hub.files[WEIGHTS]) // 2 // 1024 * 1024}-"]


def test_a_killed_download_frees_the_lock_and_keeps_finished_files(hub):
    hub.stall.add(WEIGHTS)
    with start_python("store.locate('edge')") as child:
        stalled = hub.stalled.wait(60)
        child.kill()
    assert stalled and not list(store.home().rglob(METADATA_FILE))
    hub.resume.set()
    hub.requests.clear()
    folder = store.locate("edge")
    assert hub.downloads() == [WEIGHTS]
    assert not list(folder.path.glob(".*"))


def test_two_processes_download_and_convert_once(hub, monkeypatch):
    monkeypatch.delenv("HF_HUB_DISABLE_TELEMETRY")
    hub.stall.add(WEIGHTS)
    code = "print(store.locate('edge').path)"
    first = start_python(code)
    assert hub.stalled.wait(60)
    second = start_python(code)
    waiting = second.stderr.readline()
    hub.resume.set()
    (first_out, first_err), (second_out, second_err) = finish(first), finish(second)
    assert "Waiting for another process" in waiting
    assert first_out == second_out and Path(first_out.strip(), METADATA_FILE).exists()
    assert "Converting" in first_err and "Converting" not in second_err
    assert sorted(hub.downloads()) == sorted(set(hub.files) - {"d3_runtime.py"})  # and so no telemetry either


def shift_answer(vector, question, gap):
    """Moves one published probability; returns the old and the new value."""
    moved = []

    def change(vectors):
        options = vectors[vector]["probabilities"]["edge"][question]
        option = next(iter(options))
        moved.extend([options[option], options[option] + gap])
        options[option] += gap

    edit_json(published.DATA / "vectors.json", change)
    return moved


@pytest.mark.parametrize(
    ("vector", "question", "gap"),
    [("readme_text", "route", 0.00011), ("readme_text", "receipt", -0.00011), ("readiness_text", "difficulty", 0.0011)],
)
def test_a_wrong_answer_fails_the_self_check(hub, vector, question, gap):
    got, wanted = shift_answer(vector, question, gap)
    message = refusal()
    assert f"got {got:.6f}, published {wanted:.6f}" in message and f"{vector}, {question}" in message
    assert (hub.snapshot / WEIGHTS).read_bytes() == hub.files[WEIGHTS]
    assert not (store.home() / "models" / "edge").exists()


def test_answers_within_tolerance_pass(hub):
    shift_answer("readme_text", "route", 0.00009)
    shift_answer("readiness_text", "domain", 0.0009)
    shift_answer("readiness_image", "image_photo", 0.019)
    gaps = pytest.approx({"readme_text": 0.00009, "readiness_text": 0.0009, "readiness_image": 0.019}, abs=1e-5)
    assert store.locate("edge").metadata.check == Check("passed", gaps)


def test_a_wrong_image_answer_refuses_media_only(hub, engine, capsys):
    got, wanted = shift_answer("readiness_image", "image_colour", 0.021)
    both_values = f"readiness_image, image_colour, option red: got {got:.6f}, published {wanted:.6f}"
    store.locate("edge")
    said = capsys.readouterr().err
    assert both_values in said and "text only" in said
    text, _, pictured = (vector.request for vector in published.vectors())
    with D3Engine("edge") as later:
        for request in (pictured, text | {"videos": [np.zeros((2, 32, 32, 3), np.uint8)]}):
            with pytest.raises(RequestError, match=both_values):
                later.system_one(**request)
        assert later.system_one(**text)["answers"] == engine.system_one(**text)["answers"]


def test_without_the_tower_only_text_is_checked(hub):
    check = store.prepare("edge", "out", seq_lens=[], vision=False).metadata.check
    assert set(check.largest_gaps) == {"readme_text", "readiness_text"}
    assert check.outcome == "passed" and check.vision_fault is None


@pytest.mark.parametrize(
    ("option", "name", "field"),
    [
        ("--image", "missing.png", "images[0]"),
        ("--image", "notes.png", "images[0]"),
        ("--image", "cut.png", "images[0]"),
        ("--video", "missing.mp4", "video"),
        ("--video", "notes.png", "video"),
    ],
)
def test_a_bad_medium_is_refused_before_the_download(hub, capsys, option, name, field):
    Path("notes.png").write_bytes(b"not a picture")
    Path("cut.png").write_bytes((Path(__file__).parents[1] / "artifacts/images/bar_chart.png").read_bytes()[:2000])
    assert main(["ask", "--model", "edge", option, name, "--noul", "q=Is it?"]) == 1
    assert field in capsys.readouterr().err
    assert hub.requests == []


def test_a_wrong_token_id_fails_even_for_a_size_without_that_vectors_answers(hub):
    def change(vectors):
        vectors["readme_text"]["token_ids"]["urgency"][7] = 99999
        vectors["readme_text"]["probabilities"] = {}

    got = published.vectors()[0].token_ids["urgency"][7]
    edit_json(published.DATA / "vectors.json", change)
    assert f"urgency, token 7: got id {got}, published 99999" in refusal()


@pytest.mark.parametrize("has_manifest", [True, False])
def test_a_folder_with_pinned_weights_gets_the_self_check(hub, release, has_manifest):
    copy = shutil.copytree(release / "repository", Path("copy"))
    (copy / "d3_runtime.py").unlink()
    if not has_manifest:
        (copy / "MODEL_MANIFEST.json").unlink()
    metadata = store.locate(copy).metadata
    assert (metadata.check.outcome, metadata.source.size) == ("passed", "edge")
    assert hub.requests == []


def test_pinned_weights_under_other_settings(hub, release):
    copy = shutil.copytree(release / "repository", Path("copy"))
    (copy / "MODEL_MANIFEST.json").unlink()
    edit_json(copy / "decision_config.json", lambda config: config.pop("attention_mode"))
    assert "not the published ones: decision_config.json" in refusal(copy)
    edit_json(copy / "decision_config.json", lambda config: config.update(temperature=2.0))
    assert store.locate(copy).metadata.check == Check("unchecked")


def test_space_for_download_and_model_together_is_checked_first(hub, monkeypatch):
    free = published.pins()["edge"].converted_bytes("fp32") + 1
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free))
    assert "not enough disk space" in refusal()
    assert hub.requests == []


def test_what_cannot_be_converted_is_not_downloaded(hub, monkeypatch):
    with pytest.raises(ModelError, match="a bucket must be"):
        store.prepare("edge", "out", seq_lens=[1])
    _, err = start_python("import sys; sys.modules['onnx'] = None; store.locate('edge')").communicate(timeout=60)
    assert "needs the 'convert' extra" in err
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(D3Error, match="needs the 'convert' extra"):
        store.locate("edge")
    assert hub.requests == []


@pytest.fixture
def attempts(monkeypatch, few_samples):
    """Every conversion: "fp32", or the step of a lower precision. `spoilt` moves a step's text or image vectors."""
    seen = SimpleNamespace(made=[], spoilt={})
    convert, respond = conversion.convert, LoadedModel.respond

    def counted(*paths, precision, float_projections, **options):
        seen.made.append("fp32" if precision == "fp32" else FLOAT_STEPS.index(float_projections))
        return convert(*paths, precision=precision, float_projections=float_projections, **options)

    def spoilt(model, request):
        response = respond(model, request)
        kind = "image" if request.get("images") else "text"
        is_vector = any(request["questions"] == vector.request["questions"] for vector in published.vectors())
        if is_vector and model.precision != "fp32" and seen.spoilt.get(seen.made[-1]) == kind:
            answer = next(answer for answer in response["answers"].values() if "noul" in answer)
            answer["noul"] += 0.2
        return response

    monkeypatch.setattr(conversion, "convert", counted)
    monkeypatch.setattr(LoadedModel, "respond", spoilt)
    return seen


# Step 3 * d + t has the decoder's step d and the tower's step t.
FLOAT_STEPS = [decoder + tower for decoder in DECODER_FLOAT_STEPS for tower in TOWER_FLOAT_STEPS]
EVERY_STEP = list(range(len(FLOAT_STEPS)))


@pytest.mark.parametrize("precision", ["int8", "fp16"])
def test_a_lower_precision_is_checked_on_every_vector(hub, attempts, precision):
    folder = store.locate("edge", precision)
    assert attempts.made == ["fp32", 0]
    gaps = folder.metadata.check.largest_gaps
    assert len(gaps) == 3 and max(gaps.values()) < 0.1 and folder.metadata.check.vision_fault is None
    assert list(folder.path.parent.iterdir()) == [folder.path] and not list(folder.path.glob(".*"))


def test_a_size_without_a_record_is_still_compared_on_every_vector(hub, attempts):
    edit_json(published.DATA / "vectors.json", lambda vectors: vectors["readme_text"].update(probabilities={}))
    attempts.spoilt = dict.fromkeys(EVERY_STEP, "text")
    with pytest.raises(ModelError, match=r"readme_text, receipt, option \w+: got .*, fp32 gives"):
        store.locate("edge", "int8")


def test_a_stored_fp32_conversion_is_used_if_it_is_of_these_weights(hub, attempts):
    fp32 = store.locate("edge")
    store.locate("edge", "int8")
    assert attempts.made == ["fp32", 0]
    edit_json(fp32.path / METADATA_FILE, lambda metadata: metadata["source"].update(revision="other"))
    store.prepare("edge", "out", precision="int8", seq_lens=[])
    assert attempts.made == ["fp32", 0, "fp32", 0]


@pytest.mark.parametrize(("kind", "step"), [("text", 3), ("image", 1)])
def test_drift_puts_more_of_the_part_at_fault_in_float(hub, attempts, kind, step):
    attempts.spoilt = {0: kind}
    folder = store.locate("edge", "int8")
    assert attempts.made == ["fp32", 0, step]
    assert folder.metadata.float_projections == list(FLOAT_STEPS[step]) and folder.media_refusal() is None


@pytest.mark.parametrize(("precision", "steps"), [("int8", [0, 3, 6]), ("fp16", [0])])
def test_text_that_drifts_at_every_step_is_refused(hub, attempts, precision, steps):
    attempts.spoilt = dict.fromkeys(EVERY_STEP, "text")
    with pytest.raises(ModelError, match=r"(?s)readme_text, receipt.*published.*readiness_text.*published.*Use fp32"):
        store.locate("edge", precision)
    assert attempts.made == ["fp32", *steps]
    assert not list((store.home() / "models").iterdir())


def test_an_image_that_drifts_at_every_step_leaves_the_fastest_text_model(hub, attempts):
    attempts.spoilt = dict.fromkeys(EVERY_STEP, "image") | {0: "text"}
    with D3Engine("edge", precision="int8") as engine:
        assert attempts.made == ["fp32", 0, 3, 4, 5, 8, 3]
        assert engine.folder.metadata.float_projections == list(FLOAT_STEPS[3])
        assert engine.modalities == ["text"] and "published" in engine.folder.media_refusal()
        assert "error" not in engine.system_one(**published.vectors()[0].request)["answers"]["route"]


def test_a_fault_that_fp32_has_too_is_not_retried(hub, attempts):
    shift_answer("readiness_image", "image_photo", 0.021)
    assert "published" in store.prepare("edge", "out", precision="int8", seq_lens=[]).media_refusal()
    assert attempts.made == ["fp32", 0]
    shift_answer("readme_text", "route", 0.002)
    with pytest.raises(ModelError, match="self-check of d3-edge failed"):
        store.locate("edge", "int8")
    assert attempts.made == ["fp32", 0, "fp32"]


def test_int8_needs_room_for_fp32_only_if_that_must_be_made(hub, monkeypatch):
    fp32, free = store.locate("edge"), published.pins()["edge"].converted_bytes("fp16")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free))
    assert store.locate("edge", "int8").metadata.check.outcome == "passed"
    shutil.rmtree(fp32.path)
    with pytest.raises(ModelError, match="not enough disk space"):
        store.prepare("edge", "out", precision="int8")
