"""Gathers one question's labelled answers, and scores them."""

import heapq
from dataclasses import dataclass

import numpy as np

from d3_decide.errors import RequestError
from d3_decide.evaluation import metrics
from d3_decide.evaluation.labels import Classes
from d3_decide.evaluation.metrics import Bin, ClassScore, Confusion, Share
from d3_decide.evaluation.threshold import CoveragePoint, Threshold, choose_threshold, coverage_curve

MOST_CONFUSIONS, MOST_MISTAKES = 10, 20


@dataclass(frozen=True)
class Prediction:
    answer: int
    probability: float | None  # of that answer; saved answers may lack it, or the others
    probabilities: list[float] | None


@dataclass(frozen=True)
class Mistake:
    line: int
    text: str
    label: str
    answer: str
    probability: float | None


@dataclass(frozen=True)
class Scores:
    type: str
    instructions: str | None  # None if saved answers were scored without their questions
    rows: int
    unlabelled: int
    empty: int
    unanswered: int
    first_error: str | None
    accuracy: Share
    baseline: float
    commonest_label: str
    mean_level_error: float | None
    log_loss: float | None
    calibration_error: float | None
    threshold: Threshold
    classes: list[ClassScore]
    confusions: list[Confusion]
    reliability: list[Bin]
    coverage: list[CoveragePoint]
    mistakes: list[Mistake]


@dataclass(frozen=True)
class Evaluation:
    input: str
    model: str
    precision: str | None  # None if saved answers do not say
    stand_in: bool
    seen: list[str] | None  # the columns that the model saw; None if saved answers do not say
    is_saved: bool  # or else the model has just given the answers
    is_fitted: bool
    questions: dict[str, Scores]


class Tally:
    """Keeps a few numbers for each row, and the text of the worst mistakes alone."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.unlabelled = self.empty = 0
        self._unanswered = 0
        self._first_error: str | None = None
        self._rows: list[tuple[int, int, float | None, float | None]] = []
        self._mistakes: list[tuple[float, int, Mistake]] = []

    def add_error(self, line: int, error: str) -> None:
        self._unanswered += 1
        self._first_error = self._first_error or f"line {line}: {error}"

    def add(self, line: int, text: str, classes: Classes, label: int, prediction: Prediction) -> None:
        answer, probability, p = prediction.answer, prediction.probability, prediction.probabilities
        self._rows.append((label, answer, p[label] if p else None, probability))
        if answer != label:
            mistake = Mistake(line, text, classes.names[label], classes.names[answer], probability)
            keep = heapq.heappush if len(self._mistakes) < MOST_MISTAKES else heapq.heappushpop
            keep(self._mistakes, (probability or 0, -len(self._rows), mistake))

    def scores(self, classes: Classes | None, wanted_precision: float) -> Scores:
        if classes is None or not self._rows:
            cause = self._first_error or f"{self.unlabelled:,} rows have a blank label, and {self.empty:,} are empty"
            raise RequestError(f"no row has both a label and an answer for {self.name!r}; {cause}")
        labels, chosen, of_label, of_answer = np.array(self._rows, np.float64).T
        truth, answers, names = labels.astype(np.intp), chosen.astype(np.intp), classes.names
        right = truth == answers
        matrix = metrics.confusion_matrix(truth, answers, len(names))
        bins = [] if np.isnan(of_answer).any() else metrics.reliability(of_answer, right)
        return Scores(
            type=classes.kind,
            instructions=classes.instructions or None,
            rows=len(truth),
            unlabelled=self.unlabelled,
            empty=self.empty,
            unanswered=self._unanswered,
            first_error=self._first_error,
            accuracy=metrics.share(right),
            baseline=float(matrix.sum(1).max() / len(truth)),
            commonest_label=names[matrix.sum(1).argmax()],
            mean_level_error=float(np.abs(truth - answers).mean()) if classes.kind == "score" else None,
            log_loss=None if np.isnan(of_label).any() else metrics.log_loss(of_label),
            calibration_error=metrics.calibration_error(bins) if bins else None,
            threshold=choose_threshold(of_answer, right, wanted_precision) if bins else Threshold(wanted_precision),
            classes=metrics.class_scores(matrix, names),
            confusions=metrics.worst_confusions(matrix, names, MOST_CONFUSIONS),
            reliability=bins,
            coverage=coverage_curve(of_answer, right) if bins else [],
            mistakes=[mistake for _, _, mistake in sorted(self._mistakes, reverse=True)],
        )
