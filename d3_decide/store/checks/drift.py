"""How far one way of running a model moves its answers from another's."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from d3_decide.types import Response

LOW_PRECISION_TOLERANCE = 0.1  # the vendor's own bf16 moves the test vectors by up to 0.044

Probabilities = dict[str, dict[str, float]]  # by question and option


@dataclass(frozen=True)
class Drift:
    """A question's drift is its largest gap in any option's probability."""

    questions: int
    mean: float
    worst: float
    flipped: int  # questions whose likeliest option changed
    worst_at: tuple[int, str] | None  # the request's index and the question's id


def tolerance(precision: str) -> float:
    """How far a probability may be from the one that the default engine gives in fp32."""
    return 1e-3 if precision == "fp32" else LOW_PRECISION_TOLERANCE


def option_probabilities(answer: Mapping[str, Any]) -> dict[str, float]:
    """Empty for an error answer."""
    if "noul" in answer:
        return {"false": 1 - answer["noul"], "true": answer["noul"]}
    return dict(answer.get("probabilities", {}))


def probabilities(response: Response) -> Probabilities:
    return {name: option_probabilities(answer) for name, answer in response["answers"].items()}


def measure(responses: Iterable[Response], baselines: Iterable[Response]) -> Drift:
    return between(map(probabilities, responses), map(probabilities, baselines))


def between(answers: Iterable[Probabilities], baselines: Iterable[Probabilities]) -> Drift:
    """Over the questions that the baseline answered. Failing one of those counts as the greatest drift."""
    gaps, flipped = {}, 0
    for index, (answer, baseline) in enumerate(zip(answers, baselines, strict=True)):
        for name, expected in baseline.items():
            if expected:
                actual = answer[name]
                gaps[index, name] = max((abs(actual[key] - expected[key]) for key in actual), default=1.0)
                flipped += _likeliest(actual) != _likeliest(expected)
    mean = math.fsum(gaps.values()) / max(1, len(gaps))
    worst_at = max(gaps, key=gaps.__getitem__, default=None)
    return Drift(len(gaps), mean, max(gaps.values(), default=0.0), flipped, worst_at)


def _likeliest(probabilities: dict[str, float]) -> str | None:
    return max(probabilities, key=probabilities.__getitem__, default=None)
