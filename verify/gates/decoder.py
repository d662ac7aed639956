"""The any-length graph gives the reference's probabilities on small stand-ins of several geometries."""

from collections.abc import Iterator
from typing import Any

from verify.cases import decoder_cases
from verify.checks import Check
from verify.models import TINY_VOCABULARY
from verify.workbench import Workbench, engine_answers, reference_answers


def run(bench: Workbench) -> Iterator[Check]:
    cases = decoder_cases()
    for model in TINY_VOCABULARY:
        with bench.engine(model) as engine:
            answers = engine_answers(engine, cases)
        yield from bench.against_both(f"decoder {model}", {model: answers}, model, cases)


def make_golden(bench: Workbench) -> dict[str, Any]:
    return {f"decoder {model}": reference_answers(bench.reference(model), decoder_cases()) for model in TINY_VOCABULARY}
