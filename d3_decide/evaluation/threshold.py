"""Chooses a threshold on the likeliest answer's probability, whose precision holds on rows not yet seen.

Thresholds are tested from strict to lax, each with an exact binomial test, until one fails. Their order is fixed
before any label is looked at, so the whole sequence runs the risk of a single test (fixed-sequence testing).
"""

from dataclasses import dataclass

import numpy as np

from d3_decide.evaluation.metrics import Doubles, Flags, Indices, Share, share

RISK = 0.1  # the chance that the true precision is under the target
LEAST_COVERAGE = 0.1  # the first test's rows; with fewer, a stray wrong label would end the sequence
DECIMALS = 6
CURVE_POINTS = 200
_SAMPLE_SIZES = [digit * 10**power for power in range(1, 5) for digit in (1, 2, 3, 5, 7)]


@dataclass(frozen=True)
class Threshold:
    wanted_precision: float
    probability: float | None = None  # None if no threshold can be promised
    kept: int = 0
    coverage: float | None = None
    precision: Share | None = None
    rows_needed: int | None = None  # about how many rows like these would give a threshold, if any number would


@dataclass(frozen=True)
class CoveragePoint:
    probability: float
    coverage: float
    precision: float


def choose_threshold(probability: Doubles, right: Flags, wanted: float) -> Threshold:
    cuts, kept, wrong = _sweep(probability, right)
    rows = len(right)
    if (place := _laxest_that_holds(kept, wrong, _tolerated_mistakes(rows, wanted))) is not None:
        cut, count = float(cuts[place]), int(kept[place])
        return Threshold(wanted, cut, count, count / rows, share(right[probability >= cut]))
    tolerated = _tolerated_mistakes(_SAMPLE_SIZES[-1], wanted)
    for size in (size for size in _SAMPLE_SIZES if size > rows):
        if _laxest_that_holds(kept * size // rows, -(-wrong * size // rows), tolerated) is not None:
            return Threshold(wanted, rows_needed=size)
    return Threshold(wanted)


def coverage_curve(probability: Doubles, right: Flags) -> list[CoveragePoint]:
    cuts, kept, wrong = _sweep(probability, right)
    places = np.unique(np.linspace(0, len(cuts) - 1, CURVE_POINTS).round().astype(int))
    return [CoveragePoint(float(cuts[i]), float(kept[i] / len(right)), float(1 - wrong[i] / kept[i])) for i in places]


def _laxest_that_holds(kept: Indices, wrong: Indices, tolerated: Indices) -> int | None:
    rows = kept[-1]
    # A test is strongest at a count of rows that has just come to tolerate one more mistake.
    counts = np.append(np.flatnonzero(np.diff(tolerated[: rows + 1])) + 1, rows)
    tested = np.searchsorted(kept, counts[counts >= LEAST_COVERAGE * rows])
    passed = tested[np.logical_and.accumulate(wrong[tested] <= tolerated[kept[tested]])]
    return int(passed[-1]) if len(passed) else None


def _tolerated_mistakes(most_rows: int, wanted: float) -> Indices:
    """By count of rows, the most mistakes that still pass the test; -1 where even none would not."""
    tolerated = np.full(most_rows + 1, -1, np.intp)
    # The binomial chances of exactly, and of at most, `mistakes` among `rows`, if the precision is just `wanted`.
    mistakes, exactly, at_most = 0, 1.0, 1.0
    for rows in range(1, most_rows + 1):
        at_most -= exactly * (1 - wanted)
        exactly *= wanted * rows / (rows - mistakes)
        if at_most <= RISK:
            exactly *= (rows - mistakes) / (mistakes + 1) * (1 - wanted) / wanted
            at_most += exactly
            mistakes += 1
        tolerated[rows] = mistakes - 1
    return tolerated


def _sweep(probability: Doubles, right: Flags) -> tuple[Doubles, Indices, Indices]:
    """Every threshold, falling, with the rows at or above it and their mistakes. Each is exact as it is printed."""
    nearest = probability.round(DECIMALS)
    cuts = np.unique(np.where(nearest > probability, (nearest - 10.0**-DECIMALS).round(DECIMALS), nearest))[::-1]
    kept = len(probability) - np.searchsorted(np.sort(probability), cuts)
    return cuts, kept, (~right).sum() - np.searchsorted(np.sort(probability[~right]), cuts)
