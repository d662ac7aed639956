import json
import multiprocessing
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
from docs_support import runtime_script

from d3_decide import D3Engine, D3Error
from d3_decide.errors import ModelError
from d3_decide.folder import ModelFolder
from d3_decide.metadata import Metadata
from d3_decide.runtime import ncnn as ncnn_runtime
from d3_decide.runtime.ncnn import NcnnSession
from d3_decide.runtime.session import CPU, Placement, Session
from d3_export import ncnn
from d3_export.checkpoint import Checkpoint
from d3_export.config import FULL, LINEAR
from d3_export.convert import convert
from d3_export.errors import ExportError
from d3_export.stand_in import tiny_config, write_random

WIDTH, PATCHES = 64, 48
# ncnn packs an outer axis that is a multiple of 4, 8 or 16, and takes other code paths for each.
CASES = {
    "grouped_heads": ("noncausal_full_attention", 100, 32, {}),
    "causal": ("causal", 64, 72, {"linear_num_key_heads": 16, "linear_num_value_heads": 16, "num_attention_heads": 8}),
    "one_chunk": ("causal", 19, 32, {"layer_types": [FULL, LINEAR], "num_key_value_heads": 1}),
}


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """For each case, a folder with the ncnn files, and ONNX Runtime's graphs in `fast`."""
    folders = {}
    for name, (mode, length, head_size, overrides) in CASES.items():
        folder = folders[name] = tmp_path_factory.mktemp(name)
        config = tiny_config(**overrides)
        config["vision_config"]["hidden_size"] = 2 * head_size
        write_random(folder / "checkpoint", config, name=name, attention_mode=mode)
        (folder / "fast").mkdir()
        convert(folder / "checkpoint", folder / "fast", seq_lens=[length])
        source = Checkpoint(folder / "checkpoint")
        ncnn.write(source, source.vision_tower(), folder, length, PATCHES)
    return folders


@pytest.fixture(params=["as_shipped", "other_layout"])
def layout(request, monkeypatch):
    """The files must be right whether or not their user lets ncnn pack blobs."""
    if request.param == "other_layout":
        monkeypatch.setattr(ncnn_runtime, "_OPTIONS_OFF", {*ncnn_runtime._OPTIONS_OFF} ^ {"use_packing_layout"})


@cache
def on_onnxruntime(path):
    return Session(path, Placement([(CPU, {})], 1))


def mask(real, length):
    return (np.arange(length) < real)[None].astype(np.float32)


def prompt(real, length):
    random = np.random.default_rng(real)
    return {
        "embeddings": random.standard_normal((1, length, WIDTH), np.float32),
        "positions": random.integers(0, 2000, (1, length, 3)).astype(np.float32),
        "mask": mask(real, length),
    }


@pytest.mark.parametrize("case", CASES)
def test_decoder_matches_onnxruntime(exports, case, layout):
    folder, length = exports[case], CASES[case][1]
    session = NcnnSession(folder / "model.ncnn.param", 1)
    for real in (1, length - 7, length):
        inputs = prompt(real, length)
        expected = on_onnxruntime(folder / "fast" / f"decoder_L{length}.onnx").run(inputs)
        found = session.run(inputs)
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("case", ["grouped_heads", "causal"])
def test_vision_ignores_padding_and_matches_onnxruntime(exports, case, layout):
    folder, head_size, random = exports[case], CASES[case][2], np.random.default_rng(0)
    inputs = {
        "patches": random.integers(0, 256, (1, PATCHES, 1536), np.uint8),
        "position_embeddings": random.standard_normal((1, PATCHES, 2 * head_size), np.float32),
        "angles": random.uniform(0, 40, (1, PATCHES, head_size // 2)).astype(np.float32),
    }
    session = NcnnSession(folder / "vision.ncnn.param", 1)
    for real in (20, PATCHES):
        expected = on_onnxruntime(folder / "fast" / "vision.onnx").run(
            {name: x[:, :real] for name, x in inputs.items()}
        )
        features = session.run(inputs | {"mask": mask(real, PATCHES)})
        assert features.shape == (PATCHES // 4, WIDTH)
        np.testing.assert_allclose(features[: real // 4], expected, atol=1e-4, rtol=0)


def test_metadata_names_the_blobs_that_ncnn_finds(exports):
    folder = exports["grouped_heads"]
    metadata = json.loads((folder / "metadata.yaml").read_bytes())
    assert metadata["decoder"]["inputs"] == {"embeddings": [100, WIDTH], "positions": [100, 3], "mask": [1, 100]}
    for described in (metadata["decoder"], metadata["vision"]):
        net = NcnnSession(folder / described["param"], 1).load()
        assert (net.input_names(), net.output_names()) == (list(described["inputs"]), list(described["outputs"]))


def test_a_text_only_export_lists_exactly_its_files(tiny_checkpoint, tmp_path):
    (entry,), files = ncnn.write(Checkpoint(tiny_checkpoint), None, tmp_path, 16, PATCHES)
    assert (entry["file"], entry["length"]) == ("model.ncnn.param", 16)
    assert sorted(files) == sorted(file.name for file in tmp_path.iterdir())


def test_threads_get_their_own_answers_and_keep_their_inputs(exports):
    session = NcnnSession(exports["one_chunk"] / "model.ncnn.param", 1)
    assert not session.is_loaded
    prompts = [prompt(real, 19) for real in range(1, 9)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(session.run, prompts))
    np.testing.assert_array_equal(together, [session.run(inputs) for inputs in prompts])
    np.testing.assert_equal(prompts[0], prompt(1, 19))


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_run_after_its_parent_did(exports):
    session, inputs = NcnnSession(exports["one_chunk"] / "model.ncnn.param", 2), prompt(9, 19)
    expected = session.run(inputs)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_array_equal(session.run(inputs), expected), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_cut_off_weights_are_named(exports, tmp_path):
    param = shutil.copyfile(exports["one_chunk"] / "model.ncnn.param", tmp_path / "model.ncnn.param")
    (tmp_path / "model.ncnn.bin").write_bytes((exports["one_chunk"] / "model.ncnn.bin").read_bytes()[:-100])
    with pytest.raises(ModelError, match=r"model\.ncnn\.bin"):
        NcnnSession(param, 1).load()


def test_a_missing_ncnn_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ncnn", None)
    with pytest.raises(D3Error, match="'ncnn' extra"):
        NcnnSession(tmp_path / "model.ncnn.param", 1).load()


def test_a_graph_too_deep_for_ncnn_is_refused_before_any_work(tiny_checkpoint, tmp_path):
    with pytest.raises(ExportError, match="at most 2048 tokens"):
        convert(tiny_checkpoint, tmp_path, format="ncnn", seq_lens=[2049])
    assert not list(tmp_path.iterdir())


def test_the_documented_script_gives_the_engines_answer(tiny_checkpoint, engine, tmp_path, monkeypatch, capsys):
    written = convert(tiny_checkpoint, tmp_path, format="ncnn", seq_lens=[256], vision=False)
    ModelFolder(tmp_path, Metadata.parse(written)).save()
    monkeypatch.setattr(sys, "argv", ["example.py", str(tmp_path)])
    exec(runtime_script("With ncnn"), {})
    printed = json.loads(capsys.readouterr().out)
    question = {"type": "choice", "instructions": "Which team should take this?", "criteria": dict.fromkeys(printed)}
    with D3Engine(tmp_path) as on_ncnn:
        for answering in (engine, on_ncnn):
            answer = answering.system_one(state="I was charged twice.", questions={"team": question})["answers"]["team"]
            assert printed == pytest.approx(answer["probabilities"], abs=1e-5)
