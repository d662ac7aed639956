import json
import shutil

import onnx
import pytest

from d3_decide import D3Engine, ModelError
from d3_decide.folder import ModelFolder
from d3_decide.metadata import Metadata
from d3_export import safetensors
from d3_export.convert import convert
from d3_export.errors import ExportError
from d3_export.stand_in import tiny_config, write_random

REQUEST = {"state": "The parcel is late.", "questions": {"late": {"type": "noul", "instructions": "Is it late?"}}}


@pytest.fixture
def checkpoint(tiny_checkpoint, tmp_path):
    return shutil.copytree(tiny_checkpoint, tmp_path / "checkpoint")


def converted(checkpoint):
    out = checkpoint.with_name("out")
    out.mkdir()
    ModelFolder(out, Metadata.parse(convert(checkpoint, out))).save()
    return out


def edit(path, key, value):
    section = document = json.loads(path.read_bytes())
    *parents, last = key.split(".")
    for parent in parents:
        section = section[parent]
    section[last] = value(section[last]) if callable(value) else value
    path.write_text(json.dumps(document), encoding="utf-8")


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("decision_config.json", "format_version", 2),
        ("decision_config.json", "format_id", "other"),
        ("decision_config.json", "prompt", "d4"),
        ("decision_config.json", "attention_mode", "sliding_window"),
        ("decision_config.json", "pooling", "mean"),
        ("decision_config.json", "temperature", 0),
        ("decision_config.json", "temperature", float("inf")),
        ("decision_config.json", "max_length", 8),
        ("decision_config.json", "readout_dtype", "float16"),
        ("decision_config.json", "prompt_layout", "question_first"),
        ("decision_config.json", "temperature_by_questions", {"1": 2}),
        ("decision_config.json", "codes", ["A"] * 255),
        ("decision_config.json", "token_ids", [1, 2]),
        ("config.json", "model_type", "llama"),
        ("config.json", "quantization_config", {"bits": 4}),
        ("config.json", "text_config.hidden_act", "gelu"),
        ("config.json", "text_config.attention_bias", True),
        ("config.json", "text_config.layer_types", ["sliding_attention"] * 4),
        ("config.json", "text_config.num_attention_heads", 3),
        ("config.json", "text_config.rope_parameters.rope_type", "yarn"),
        ("config.json", "text_config.rope_parameters.mrope_interleaved", False),
    ],
)
def test_a_config_that_would_run_wrongly_is_refused_by_name(checkpoint, file, key, value):
    edit(checkpoint / file, key, value)
    with pytest.raises(ExportError, match=f"{file}: {key} is"):
        converted(checkpoint)


def test_codes_must_be_their_tokens(checkpoint):
    edit(checkpoint / "decision_config.json", "token_ids", lambda ids: ids[::-1])
    with pytest.raises(ExportError, match="code 'A'"):
        converted(checkpoint)


def test_a_code_that_the_merges_never_reach_is_refused(checkpoint):
    edit(checkpoint / "tokenizer.json", "model.merges", lambda merges: merges[1:])
    with pytest.raises(ModelError, match="answer code 'AA'"):
        D3Engine(converted(checkpoint))


@pytest.mark.parametrize("name", ["model.safetensors", "readout.safetensors", "tokenizer.json"])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-100], "cut short"),
        (lambda data: data[:20], "cut short"),
    ],
)
def test_a_damaged_file_is_named_with_its_cause(checkpoint, name, damage, cause):
    (checkpoint / name).write_bytes(damage((checkpoint / name).read_bytes()))
    with pytest.raises(ExportError, match=f"{name} is {cause}"):
        converted(checkpoint)


def test_a_tensor_that_the_network_would_ignore_is_refused(checkpoint, tiny_checkpoint):
    tensors = safetensors.read_header(tiny_checkpoint / "model.safetensors")
    tensors["language_model.layers.0.mlp.down_proj.bias"] = tensors["language_model.norm.weight"]
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    safetensors.write(checkpoint / "model.safetensors", shapes, "BF16", lambda name: [tensors[name].read()])
    with pytest.raises(ExportError, match=r"down_proj\.bias"):
        converted(checkpoint)


def test_shards_give_the_single_files_answers(engine, tmp_path):
    write_random(tmp_path / "sharded", tiny_config(), name="d3-tiny", shards=3)
    assert D3Engine(converted(tmp_path / "sharded")).system_one(**REQUEST) == engine.system_one(**REQUEST)


def test_merges_may_be_spelled_as_pairs(engine, checkpoint):
    edit(checkpoint / "tokenizer.json", "model.merges", lambda merges: [merge.split(" ") for merge in merges])
    assert D3Engine(converted(checkpoint)).token_ids(**REQUEST) == engine.token_ids(**REQUEST)


def test_every_graph_passes_the_checker_and_has_the_listed_inputs(tiny_folder):
    for graph in ModelFolder.open(tiny_folder).metadata.graphs:
        onnx.checker.check_model(tiny_folder / graph.file, full_check=True)
        model = onnx.load(tiny_folder / graph.file, load_external_data=False)
        assert [value.name for value in model.graph.input] == graph.inputs
