"""Learns a correction to the model's probabilities, and lets held-out rows decide how much of it to keep.

    corrected logits = scale * log p + bias + weights @ directions(features)

The candidates range from the model alone to weights under ever weaker penalties. Cross-validation is nested: no row's
label has a part in the weights, or in the penalty, of the correction that answers it in the report.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from d3_decide.errors import missing_extra
from d3_decide.evaluation.metrics import Doubles, Flags, Indices
from d3_decide.inference.correction import Correction, corrected, directions, logarithm
from d3_decide.types import Floats

try:
    from scipy.optimize import minimize
    from sklearn.decomposition import PCA
except ModuleNotFoundError as error:
    raise missing_extra("fit", "Fitting") from error

FOLDS = 5
_COMPONENTS = 384
_LEAST_SPREAD = 1e-4  # below this a feature holds only rounding
_LAST_STATE_SHARE = 0.1  # of the features' variance; the model's own logits already speak for that state
_LARGE_VARIANCE = 0.01  # larger components are damped, or a text's length and tone would outweigh its subject
_PENALTIES = (0.3, 0.06, 0.012, 2.4e-3, 5e-4, 1e-4)  # on the weights
_PRIOR = 0.3  # the penalty that draws the scale to 1 and the bias to 0
_MODEL, _SCALE, _BIAS, _WEIGHTS = range(4)  # the kinds of candidate, of which the last comes once for each penalty
_CLEAR_GAIN = 1.5  # in standard errors; a richer candidate must beat a plainer one by this much
_SOLVER = {"maxiter": 200, "maxcor": 6, "ftol": 1e-5}


@dataclass(frozen=True)
class Learnt:
    correction: Correction | None  # None if nothing beat the model alone
    held_out: Doubles  # each row's probabilities


def learn(p: Doubles, features: Floats, labels: Indices, groups: Indices) -> Learnt:
    """`p` has the model's probabilities. The rows of a group, numbered from 0, stay in one fold."""
    problem, folds = _Problem(p, features, labels), _folds(labels, groups)

    # A path that leaves out two folds serves twice: each fold's rows choose the penalty for the other's.
    inner = np.zeros((FOLDS, len(_PENALTIES)))
    for first, second in combinations(range(FOLDS), 2):
        losses = problem.losses(list(problem.path((folds != first) & (folds != second)))[_WEIGHTS:])
        inner[first] += losses[:, folds == second].sum(1)
        inner[second] += losses[:, folds == first].sum(1)
    outer, held_out = np.zeros(len(_PENALTIES)), np.empty((_WEIGHTS + 1, *p.shape))
    for fold in range(FOLDS):
        path = list(problem.path(~(own := folds == fold)))
        outer += problem.losses(path[_WEIGHTS:])[:, own].sum(1)
        for kind, solution in enumerate([*path[:_WEIGHTS], path[_WEIGHTS + inner[fold].argmin()]]):
            held_out[kind, own] = problem.probabilities(solution)[own]
    of_label = held_out[:, np.arange(len(labels)), labels]
    if (best := _choose([np.bincount(groups, losses) for losses in -logarithm(of_label)])) == _MODEL:
        return Learnt(None, p)
    place = best + int(outer.argmin()) if best == _WEIGHTS else best
    solution = next(islice(problem.path(folds >= 0), place, None))
    return Learnt(problem.correction(solution), held_out[best])


def _folds(labels: Indices, groups: Indices) -> Indices:
    """Groups are dealt out class by class, so that each fold has its share of every class."""
    firsts = np.unique(groups, return_index=True)[1]
    order = np.lexsort((np.random.default_rng(0).permutation(len(firsts)), labels[firsts]))
    return (np.argsort(order) % FOLDS)[groups]


def _choose(losses: list[NDArray[Any]]) -> int:
    """From each kind's held-out loss on each group."""
    best = _MODEL
    for rival in (_SCALE, _BIAS, _WEIGHTS):
        gains = losses[best] - losses[rival]
        if gains.mean() > _CLEAR_GAIN * gains.std() / np.sqrt(len(gains)):
            best = rival
    return best


@dataclass(frozen=True)
class _Solution:
    scale: float
    weights: Floats  # [first columns of the design, known options]; the first row, if any, is the bias


class _Problem:
    """Only the options that some row has as its label take part."""

    def __init__(self, p: Doubles, features: Floats, labels: Indices) -> None:
        self._p, self._labels = p, labels
        self._known = np.bincount(labels, minlength=p.shape[1]) > 0
        self._targets = (self._known.cumsum() - 1)[labels]
        logs = logarithm(p[:, self._known])
        self._logs = (logs - logs.mean(1, keepdims=True)).astype(np.float32)
        self._centre, self._spread = features.mean(0), np.maximum(features.std(0), _LEAST_SPREAD)
        emphasis = np.sqrt(np.repeat([1 - _LAST_STATE_SHARE, _LAST_STATE_SHARE], features.shape[1] // 2), dtype="f")
        scaled = directions(features, self._centre, self._spread) * emphasis
        # Principal components are fewer and uncorrelated, which makes every solution quick.
        with np.errstate(invalid="ignore"):  # features may not vary at all
            pca = PCA(min(_COMPONENTS, *scaled.shape), random_state=0).fit(scaled)
        axes = pca.components_ / np.sqrt(1 + pca.explained_variance_ / _LARGE_VARIANCE)[:, None]
        self._projection = axes * emphasis
        self._design = np.hstack([np.ones((len(p), 1), np.float32), scaled @ axes.T])

    def path(self, rows: Flags) -> Iterator[_Solution]:
        """Every candidate, fitted on these rows. Each starts from the one before."""
        yield (solution := _Solution(1.0, np.zeros((0, self._logs.shape[1]), np.float32)))
        components = self._design.shape[1] - 1
        for penalties in ([], [_PRIOR], *([_PRIOR] + [penalty] * components for penalty in _PENALTIES)):
            yield (solution := self._solve(rows, np.array(penalties, np.float32)[:, None], solution))

    def probabilities(self, solution: _Solution) -> Doubles:
        shift = self._design[:, : len(solution.weights)] @ solution.weights
        return corrected(self._p, self._known, solution.scale, shift)

    def losses(self, path: list[_Solution]) -> Doubles:
        of_label = [self.probabilities(each)[np.arange(len(self._p)), self._labels] for each in path]
        return -logarithm(np.array(of_label))

    def correction(self, solution: _Solution) -> Correction:
        bias, weights = solution.weights[:1].sum(0), solution.weights[1:]
        used = slice(None if len(weights) else 0)
        raw = weights.T @ self._projection[: len(weights), used]
        return Correction(self._known, solution.scale, bias, self._centre[used], self._spread[used], raw)

    def _solve(self, rows: Flags, penalties: Floats, start: _Solution) -> _Solution:
        design, logs = self._design[rows, : len(penalties)], self._logs[rows]
        at_label, options = (np.arange(len(logs)), self._targets[rows]), logs.shape[1]
        # The solver works in units of about equal curvature, and so needs few steps.
        units = (0.2 * np.square(design).sum(0)[:, None] / options + penalties) ** -0.5
        scale_unit = (0.2 * float(np.square(logs).mean(1).sum()) + _PRIOR) ** -0.5

        def unpacked(x: Doubles) -> _Solution:
            return _Solution(float(x[0]) * scale_unit, x[1:].astype(np.float32).reshape(-1, options) * units)

        def loss_and_slope(x: Doubles) -> tuple[float, Doubles]:
            now = unpacked(x)
            logits = now.scale * logs + design @ now.weights
            logits -= logits.max(1, keepdims=True)
            slopes = np.exp(np.maximum(logits, -40))  # smaller shares would be subnormal numbers, which are slow
            totals = slopes.sum(1, keepdims=True)
            slopes /= totals
            slopes[at_label] -= 1
            pull, scale_pull = penalties * now.weights, _PRIOR * (now.scale - 1)
            loss = np.sum(np.log(totals[:, 0]) - logits[at_label], dtype=np.float64)
            loss += (np.sum(pull * now.weights, dtype=np.float64) + scale_pull * (now.scale - 1)) / 2
            scale_slope = (float((slopes * logs).sum()) + scale_pull) * scale_unit
            return float(loss), np.append([scale_slope], (design.T @ slopes + pull) * units)

        weights = np.pad(start.weights, ((0, len(penalties) - len(start.weights)), (0, 0)))
        first = np.append([start.scale / scale_unit], weights / units)
        return unpacked(minimize(loss_and_slope, first, jac=True, method="L-BFGS-B", options=_SOLVER).x)
