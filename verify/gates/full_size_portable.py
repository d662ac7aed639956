"""Full-size edge, exported to portable ONNX at 256 tokens, gives the reference's probabilities in three runtimes."""

from collections.abc import Iterator

from verify.checks import Check
from verify.gates.exports import exported_edge
from verify.gates.portable import in_runtimes, standard_graphs
from verify.runtimes import OLD_ONNXRUNTIME, OPENVINO
from verify.workbench import Workbench


def run(bench: Workbench) -> Iterator[Check]:
    with exported_edge(bench, "onnx-portable") as (folder, cases, expected, in_the_engine):
        yield in_the_engine
        yield from standard_graphs("edge", folder)
        yield from in_runtimes(bench, "edge", folder, cases, expected, (OLD_ONNXRUNTIME, OPENVINO))
