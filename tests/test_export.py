import json
import re
import subprocess
import sys

import numpy as np
import pytest
from docs_support import runtime_script

import assets
from d3_decide import D3Engine, DeviceError, ModelError, RequestError, export_model, store
from d3_decide.cli import main
from d3_decide.folder import ModelFolder
from d3_decide.inference.model import LoadedModel
from d3_decide.media.images import Still
from d3_decide.runtime.session import Session
from d3_decide.store import conversion, export
from d3_decide.store.checks import drift, self_check
from d3_export.formats import FORMATS

QUESTIONS = {"team": {"type": "choice", "instructions": "Who?", "criteria": dict.fromkeys(["a", "b", "c"])}}


def image(width, height):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


@pytest.fixture(scope="module")
def portable(tiny_checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("D3_HOME", str(folder / "home"))
        options = {"format": "onnx-portable", "seq_len": [400, 256], "max_pixels": 320 * 256}
        return export_model(tiny_checkpoint, folder / "portable", **options)


@pytest.mark.parametrize(
    ("media", "bucket"),
    [
        ({}, 256),
        ({"images": [image(320, 256)]}, 400),
        ({"images": [image(256, 256)]}, 256),
        ({"videos": [[image(256, 256)] * 2]}, 400),
    ],
)
def test_an_export_answers_as_the_default_engine_in_the_smallest_bucket(portable, engine, media, bucket, monkeypatch):
    request = {"state": "late", "questions": QUESTIONS, **media}
    expected, lengths, run = engine.system_one(**request), [], Session.run

    def spy(self, inputs, **options):
        lengths.append(inputs["mask"].shape[1])
        return run(self, inputs, **options)

    monkeypatch.setattr(Session, "run", spy)
    response = D3Engine(portable).system_one(**request)
    assert drift.measure([response], [expected]).worst < 1e-5
    assert (response["usage"], lengths[-1]) == (expected["usage"], bucket)


def test_a_prompt_past_the_largest_bucket_is_refused_alone(portable):
    long = {"long": {"type": "noul", "instructions": "why " * 400}}
    answers = D3Engine(portable).system_one(state="", questions=QUESTIONS | long)["answers"]
    assert answers["long"]["error"] == "max_length_exceeded"
    assert answers["long"]["message"].endswith("the limit is 400")
    assert "probabilities" in answers["team"]


def test_larger_media_are_refused_from_their_headers_and_the_advice_works(portable, monkeypatch):
    request = {"state": "", "questions": QUESTIONS, "images": [image(640, 480)]}
    assert "choice" in D3Engine(portable, max_image_pixels=81920).system_one(**request)["answers"]["team"]
    monkeypatch.setattr(Still, "render", None)
    with pytest.raises(RequestError, match=r"images\[0\].*640x480.*81,920 pixels.*max_image_pixels=81920"):
        D3Engine(portable).system_one(**request)
    with pytest.raises(RequestError, match=r"videos\[0\].*81,920 pixels; use smaller frames"):
        D3Engine(portable).system_one(state="", questions=QUESTIONS, videos=[[image(448, 448)]])


@pytest.mark.usefixtures("logged_as_warnings")
def test_cuda_is_refused_and_auto_takes_the_cpu(portable):
    with pytest.raises(DeviceError, match="has no CUDA graphs"):
        D3Engine(portable, device="cuda")
    with pytest.warns(UserWarning, match="has no CUDA graphs"):
        assert D3Engine(portable, device="auto").providers_used == {"decoder": "CPUExecutionProvider"}


def test_an_export_is_whole_and_names_no_local_path(portable, tiny_checkpoint):
    assert {path.name for path in portable.iterdir()} == {
        "d3-model.json",
        *ModelFolder.open(portable).metadata.files,
    }
    for path in portable.iterdir():
        assert tiny_checkpoint.parent.name.encode() not in path.read_bytes()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"format": "ncnn", "precision": "int8"}, "use fp32, or the format onnx"),
        ({"format": "ncnn", "precision": "fp16"}, "use fp32, or the format onnx"),
        ({"format": "onnx-portable", "precision": "int8"}, "fp32 only"),
        ({"format": "ncnn", "seq_len": [256, 512]}, "takes one length"),
        ({"format": "tflite"}, "one of onnx, onnx-portable, ncnn"),
        ({"seq_len": 9000}, "16 to 8192"),
        ({"format": "ncnn", "seq_len": 9000}, "to 2048 tokens"),
        ({"format": "ncnn", "seq_len": 4096}, "at most 2048"),
        ({"seq_len": [64, 512]}, "64 is too short"),
        ({"seq_len": "256"}, "must be an integer"),
        ({"seq_len": []}, "must be an integer"),
        ({"max_pixels": 100_000}, "any size"),
        ({"format": "ncnn", "max_pixels": 10**7}, "1,638,400"),
        ({"format": "ncnn"}, "16.0 GB; use a smaller size"),
    ],
)
def test_what_cannot_work_is_refused_before_any_work(options, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(conversion, "started", None)
    monkeypatch.setattr(export, "usable_memory", lambda: 16 * 10**9)
    with pytest.raises(RequestError, match=cause):
        export_model("flash", tmp_path / "out", **options)
    assert not any(tmp_path.iterdir())


def test_a_length_that_holds_no_prompt_is_refused(tmp_path):
    with pytest.raises(RequestError, match=r"too short .* use \d+ or more"):
        export_model("tiny", tmp_path / "out", format="onnx-portable", seq_len=96)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("format", "broken", "trial"),
    [("onnx", "embeddings", "text"), ("onnx-portable", "embeddings", "text"), ("onnx-portable", "patches", "an image")],
)
def test_a_mismatch_leaves_nothing_behind(format, broken, trial, tmp_path, monkeypatch):
    run = Session.run

    def wrong(self, inputs, **options):
        output = run(self, inputs, **options)
        return -output if broken in inputs and "mask" in inputs else output

    monkeypatch.setattr(Session, "run", wrong)
    with pytest.raises(ModelError, match=f"for {trial}.* differ from the default engine's"):
        export_model("tiny", tmp_path / "out", format=format, seq_len=320)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("format", "precision"), [("onnx", "fp32"), ("onnx", "int8"), ("ncnn", "fp32")])
def test_the_command_prints_the_path_of_a_folder_that_checks(format, precision, tmp_path, capsys):
    out = tmp_path / "out"
    options = ["--format", format, "--precision", precision, "--seq-len", "320", "--output", str(out)]
    assert main(["export", "--model", "tiny", *options]) == 0
    assert capsys.readouterr().out == f"{out}\n"
    folder = ModelFolder.open(out)
    assert (folder.metadata.format, folder.metadata.precision, list(folder.buckets)) == (format, precision, [320])
    assert main(["check", "--model-dir", str(out)]) == 0
    assert main(["inspect", str(out), "--check"]) == (format == "ncnn")


def test_formats_shows_the_table_and_the_refusal_of_a_size(capsys, monkeypatch):
    monkeypatch.setattr(export, "usable_memory", lambda: 16 * 10**9)
    assert main(["formats", "--model", "flash", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)
    assert list(rows) == list(FORMATS)
    assert [name for name, row in rows.items() if row["refusal"]] == ["ncnn"]
    assert main(["formats", "--model", "edge"]) == 0
    assert capsys.readouterr().out.count("this model  yes") == len(FORMATS)


def test_formats_shows_the_lengths_that_the_refusals_use(capsys):
    assert main(["formats"]) == 0
    shown = re.findall(r"of (\d+) to (\d+) tokens", capsys.readouterr().out)
    assert shown == [("80", "8192"), ("80", "8192"), ("80", "2048")]


def test_the_other_commands_cope_with_an_export(portable, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("D3_TINY_MODEL_DIR", str(portable))
    assert main(["list"]) == 0
    assert "an onnx-portable export" in capsys.readouterr().out
    assert main(["check", "--model", "tiny"]) == main(["inspect", "tiny", "--check"]) == 0
    with pytest.raises(ModelError, match="ship it as it is"):
        assets.write({"tiny": ModelFolder.open(portable)}, tmp_path / "release")


def test_only_the_test_vectors_that_fit_are_asked(portable):
    folder = ModelFolder.open(portable)
    model = LoadedModel(folder)
    vectors = self_check.askable(folder, model)
    assert vectors
    assert all(all(drift.probabilities(model.respond(vector.request)).values()) for vector in vectors)


def test_the_pages_example_gives_the_engines_answer(portable, engine):
    script = runtime_script("With portable ONNX")
    printed = subprocess.run([sys.executable, "-c", script, portable], capture_output=True, check=True).stdout
    criteria = dict.fromkeys(["billing", "returns", "technical"])
    question = {"type": "choice", "instructions": "Which team should take this?", "criteria": criteria}
    answer = engine.system_one(state="I was charged twice.", questions={"q": question})["answers"]["q"]
    assert json.loads(printed) == pytest.approx(answer["probabilities"], abs=1e-5)


def test_a_converted_folder_is_exported_from_its_source(tiny_checkpoint, tiny_folder, tmp_path, capsys):
    words = ["export", "--output", str(tmp_path / "out"), "--model-dir"]
    assert main([*words, str(tiny_folder)]) == 1
    assert "does not record what it was made from" in capsys.readouterr().err
    converted = store.prepare(tiny_checkpoint, tmp_path / "converted", seq_lens=[])
    assert main([*words, str(converted.path)]) == 0
    assert f"Exporting {tiny_checkpoint.resolve()}" in capsys.readouterr().err
    assert list(ModelFolder.open(tmp_path / "out").buckets) == [512]
