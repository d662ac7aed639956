"""Scores answers against labels."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from d3_decide.engine import D3Engine


def evaluate(
    table: Any,
    questions: Mapping[str, Any] | None = None,
    *,
    labels: Mapping[str, str],
    engine: D3Engine | None = None,
    state: str | Sequence[str] | None = None,
    images: str | Sequence[str] | None = None,
    target_precision: float = 0.95,
) -> dict[str, Any]:
    """What `d3 eval --json` prints, for a DataFrame, a list of dicts or a file. `labels` has each question's column.

    A table that already holds answers is scored as it is, with no engine.
    """
    from d3_decide.batch.inputs import Input
    from d3_decide.evaluation.run import Study, run_evaluation

    study = Study.of(questions, labels, engine, target_precision)
    return asdict(run_evaluation(Input.of(table, state, images), study))
