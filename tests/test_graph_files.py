"""The files of a model folder, as other programs meet them."""

import json
import sys

import onnx
import pytest
from docs_support import read, runtime_script

from d3_decide.runtime.session import CPU, Placement, Session
from d3_export.convert import convert
from d3_export.formats import PRECISIONS

PAGE = read("docs/model-folder.md")


@pytest.mark.parametrize("precision", PRECISIONS)
def test_every_graph_passes_the_checker_loads_and_is_documented(precision, tiny_checkpoint, tmp_path):
    graphs = convert(tiny_checkpoint, tmp_path, precision=precision, seq_lens=[128])["graphs"]
    assert {graph["file"] for graph in graphs} == {path.name for path in tmp_path.glob("*.onnx")}
    assert len(graphs) == (4 if precision == "int8" else 5)
    for graph in graphs:
        onnx.checker.check_model(tmp_path / graph["file"], full_check=True)
        session = Session(tmp_path / graph["file"], Placement([(CPU, {})], threads=1)).load()
        inputs = [*session.get_inputs(), *session.get_overridable_initializers()]
        assert {value.name for value in inputs} == set(graph["inputs"])
        for name in (graph["file"].replace("128", "<N>"), *graph["inputs"], *graph["outputs"]):
            assert f"`{name}`" in PAGE


def test_the_documented_example_gives_the_engines_probabilities(tiny_folder, engine, monkeypatch, capsys):
    example = runtime_script("With `decoder.onnx`")
    assert "d3_decide" not in example
    monkeypatch.setattr(sys, "argv", ["example.py", str(tiny_folder)])
    exec(example, names := {})
    question = {"type": "choice", "instructions": names["question"], "criteria": dict.fromkeys(names["options"])}
    request = {"state": names["state"], "questions": {"q": question}}
    assert names["ids"] == engine.token_ids(**request)["q"]
    expected = engine.system_one(**request)["answers"]["q"]["probabilities"]
    assert json.loads(capsys.readouterr().out) == pytest.approx(expected, abs=1e-5)
