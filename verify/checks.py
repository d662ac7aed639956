"""What a gate reports, and the comparisons that the gates share."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Literal

import numpy as np

SMALL_TOLERANCE = 2e-5
FULL_SIZE_TOLERANCE = 1e-4
LOW_PRECISION_TOLERANCE = 0.1  # for int8 and fp16; not imported from the product, which could then loosen its own gates

Probabilities = dict[str, dict[str, float]]  # question id -> option key -> probability
Answers = dict[str, Probabilities]  # by case name


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["passed", "FAILED", "skipped", "measured"]
    detail: str


class CannotRun(Exception):
    """Something that a gate needs is missing. The gate is shown as skipped."""


def require(*modules: str) -> None:
    if missing := [module for module in modules if find_spec(module) is None]:
        raise CannotRun(f'needs {" and ".join(missing)}: uv pip install ".[verify]"')


def verdict(name: str, passed: bool, detail: str) -> Check:
    return Check(name, "passed" if passed else "FAILED", detail)


def probabilities_of(response: Mapping[str, Any]) -> Probabilities:
    result = {}
    for name, answer in response["answers"].items():
        if "error" in answer:
            raise ValueError(f"question {name!r} was not answered: {answer}")
        noul = answer["type"] == "noul"
        result[name] = {"false": 1 - answer["noul"], "true": answer["noul"]} if noul else answer["probabilities"]
    return result


def worst_gap(got: Answers, expected: Answers) -> tuple[float, str]:
    """The largest difference in any probability, and where. Other keys, another order or a NaN count as infinite."""
    gaps = []
    for case, answers in got.items():
        if list(answers) != list(expected.get(case, ())):
            return np.inf, f"{case}: other questions"
        for name, ours in answers.items():
            theirs = expected[case][name]
            if list(ours) != list(theirs):
                return np.inf, f"{case}/{name}: other options"
            gap = np.abs(np.subtract(list(ours.values()), list(theirs.values()))).max()
            gaps.append((float(np.nan_to_num(gap, nan=np.inf)), f"{case}/{name}"))
    return max(gaps)


def within(name: str, got: Answers, expected: Answers, tolerance: float) -> Check:
    gap, where = worst_gap(got, expected)
    count = sum(map(len, got.values()))
    return verdict(name, gap <= tolerance, f"{count} answers, worst gap {gap:.1e} of {tolerance:.0e} ({where})")


def all_equal(name: str, got: Sequence[Any], expected: Sequence[Any], inputs: Sequence[Any], unit: str) -> Check:
    wrong = [row for row in zip(inputs, got, expected, strict=True) if row[1] != row[2]]
    if not wrong:
        return verdict(name, len(inputs) > 0, f"{len(inputs):,} {unit} equal")
    given, ours, theirs = (ascii(value)[:300] for value in wrong[0])
    return verdict(name, False, f"{len(wrong)} of {len(inputs):,} {unit} differ; {given} gives {ours}, not {theirs}")


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def block_digests(values: Sequence[Any]) -> list[str]:
    """One digest for each hundred values, which keeps golden data small."""
    return [digest(values[start : start + 100]) for start in range(0, len(values), 100)]
