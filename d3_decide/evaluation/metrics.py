"""The measures of a classifier. `truth` and `answers` hold class indices, one for each row."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.intp]
Doubles = NDArray[np.float64]
Flags = NDArray[np.bool_]

CALIBRATION_BINS = 10
Z_95 = 1.959963984540054  # 95%, two-sided


@dataclass(frozen=True)
class Share:
    value: float
    low: float
    high: float


@dataclass(frozen=True)
class ClassScore:
    name: str
    rows: int
    answered: int
    precision: float | None  # None if it was never the answer
    recall: float | None  # None if it was never the label


@dataclass(frozen=True)
class Confusion:
    label: str
    answer: str
    rows: int


@dataclass(frozen=True)
class Bin:
    rows: int
    probability: float
    accuracy: float


def share(flags: Flags) -> Share:
    """With its 95% Wilson interval, which holds for few rows and near 0 or 1."""
    hits, rows = int(flags.sum()), len(flags)
    centre, reach = hits + Z_95**2 / 2, Z_95 * math.sqrt(hits * (rows - hits) / rows + Z_95**2 / 4)
    value, scale = hits / rows, rows + Z_95**2
    return Share(value, min(value, max(0.0, (centre - reach) / scale)), max(value, min(1.0, (centre + reach) / scale)))


def confusion_matrix(truth: Indices, answers: Indices, classes: int) -> Indices:
    return np.bincount(truth * classes + answers, minlength=classes**2).reshape(classes, classes)


def class_scores(matrix: Indices, names: list[str]) -> list[ClassScore]:
    counts = zip(names, matrix.diagonal().tolist(), matrix.sum(1).tolist(), matrix.sum(0).tolist(), strict=True)
    return [
        ClassScore(name, rows, answered, hits / answered if answered else None, hits / rows if rows else None)
        for name, hits, rows, answered in counts
    ]


def worst_confusions(matrix: Indices, names: list[str], most: int) -> list[Confusion]:
    pairs = np.argwhere(matrix).tolist()
    wrong = [Confusion(names[i], names[j], int(matrix[i, j])) for i, j in pairs if i != j]
    return sorted(wrong, key=lambda confusion: -confusion.rows)[:most]


def log_loss(of_label: Doubles) -> float:
    """In nats, from the probability that each row gave its label."""
    least = np.finfo(np.float64).eps
    return float(-np.log(np.clip(of_label, least, 1 - least)).mean())


def reliability(of_answer: Doubles, right: Flags) -> list[Bin]:
    """Rows in equal ranges of their answer's probability; empty ranges are left out."""
    places = np.searchsorted(np.linspace(0, 1, CALIBRATION_BINS + 1)[1:-1], of_answer)
    members = (places == place for place in np.unique(places))
    return [Bin(int(rows.sum()), float(of_answer[rows].mean()), float(right[rows].mean())) for rows in members]


def calibration_error(bins: list[Bin]) -> float:
    return sum(part.rows * abs(part.accuracy - part.probability) for part in bins) / sum(part.rows for part in bins)
