"""Full-size edge, exported to ncnn at 256 tokens, gives the reference's probabilities."""

from collections.abc import Iterator

from verify.checks import Check, require
from verify.gates.exports import exported_edge
from verify.workbench import Workbench


def run(bench: Workbench) -> Iterator[Check]:
    require("ncnn")
    with exported_edge(bench, "ncnn") as (*_, in_the_engine):
        yield in_the_engine
