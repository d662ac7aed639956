"""The gate `trained`, on the larger SmolLM2."""

from collections.abc import Iterator

from verify.checks import Check
from verify.gates import trained
from verify.workbench import Workbench


def run(bench: Workbench) -> Iterator[Check]:
    return trained.run(bench, "trained-360m")
