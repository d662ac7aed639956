"""OpenVINO in bf16 on the portable export, with the engine doing all but the decoder."""

from collections.abc import Iterable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest import mock

from d3_decide import D3Engine, export_model
from d3_decide.runtime import choose
from verify.runtimes.run_graph import compile_in_openvino

LONGEST_PROMPT = 1024  # each length is a graph to compile, with its own copy of the weights
_LENGTH_STEP = 32


def exported(checkpoint: Path, prompt_lengths: Iterable[int], output: Path) -> Path:
    """With a graph that fits each prompt closely, which is the export at its best."""
    lengths = {-(-length // _LENGTH_STEP) * _LENGTH_STEP for length in prompt_lengths if length <= LONGEST_PROMPT}
    return export_model(checkpoint, output, format="onnx-portable", seq_len=sorted(lengths))


class _Runner:
    provider, is_loaded = "OpenVINO", True

    def __init__(self, graph: Path, threads: int) -> None:
        self.load = cache(partial(compile_in_openvino, graph, "bf16", threads))

    def run(self, inputs: Mapping[str, Any], **options: object) -> Any:
        return self.load()(inputs)[0]


def open_in_openvino(folder: Path, threads: int) -> D3Engine:
    with mock.patch.object(choose, "_runner", lambda _folder, graph, *_, **__: _Runner(graph, threads)):
        return D3Engine(folder, intra_op_threads=1)  # one stream: the threads are OpenVINO's
