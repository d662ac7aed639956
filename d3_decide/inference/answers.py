"""From logits to the vendor's answers."""

import math
from collections.abc import Sequence
from typing import cast

import numpy as np

from d3_decide.inference.questions import MAX_OPTIONS, RECORD, Question
from d3_decide.types import Answer, ChoiceAnswer, Floats, NoulAnswer, ScoreAnswer


def probabilities(logits: Floats, options: int, temperature: float) -> list[float]:
    scaled = [logit / temperature for logit in logits[:options].tolist()]
    top = max(scaled)
    return _normalised([math.exp(logit - top) for logit in scaled])


def answer_from_logits(question: Question, logits: Sequence[Floats], temperature: float) -> Answer:
    """`logits` has the prompt's row, then the reversed prompt's if options are averaged over both orders."""
    count = len(question.options)
    if not all(np.isfinite(row[:count]).all() for row in logits):
        message = "the model's output is not finite; if this is fp16 it overflowed, so ask again in fp32"
        return {"type": question.kind, "error": "invalid_model_output", "message": message}
    forward, *backward = (probabilities(row, count, temperature) for row in logits)
    if backward:
        forward = [(p + q) / 2 for p, q in zip(forward, reversed(backward[0]), strict=True)]
    if question.records:
        return cast(Answer, {**answer(question, forward), RECORD: (forward, logits[0][MAX_OPTIONS:].copy())})
    return answer(
        question, question.fit.correction.apply(forward, logits[0][MAX_OPTIONS:]) if question.fit else forward
    )


def answer(question: Question, weights: Sequence[float]) -> Answer:
    p = _normalised(weights)
    result = _plain_answer(question, p)
    if question.threshold is not None:
        result["x_accepted"] = max(p) >= question.threshold
    if question.fit:
        result["x_fit"] = question.fit.id
    return result


def _plain_answer(question: Question, p: list[float]) -> ChoiceAnswer | NoulAnswer | ScoreAnswer:
    if question.kind == "noul":
        return {"type": "noul", "noul": p[1]}
    by_key = dict(zip(question.options, p, strict=True))
    if question.kind == "choice":
        choice = max(by_key, key=by_key.__getitem__)
        return {"type": "choice", "choice": choice, "probabilities": by_key, "confidence": confidence(p)}
    return {
        "type": "score",
        "score": sum(level * share for level, share in enumerate(p)),
        "probabilities": by_key,
        "confidence": confidence(p),
        "legend": dict(question.legend or {}),
    }


def confidence(p: Sequence[float]) -> float:
    """1 minus the entropy's share of its maximum."""
    if len(p) == 1:
        return 1.0
    return min(1.0, max(0.0, 1 + sum(share * math.log(share) for share in p if share) / math.log(len(p))))


def _normalised(weights: Sequence[float]) -> list[float]:
    total = sum(weights)
    return [weight / total for weight in weights]
