"""Rounding the matrices that read one input to int8, so that their outputs change the least.

With X the inputs' second moment and W that of the matrices' rows, each block of 64 inputs is multiplied by T H, and
the weights by its inverse transpose, which leaves the exact product as it is.

    T = (X^-1/2 (X^1/2 W X^1/2)^1/2 X^-1/2)^1/2    gives both sides one second moment, so neither's rounding dominates
    H, a Hadamard rotation                         spreads out the few large values that would set a token's scale

The weights are then rounded one input at a time, and those not yet rounded make up for the error (GPTQ).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from d3_export.safetensors import Floats

Moment = Floats | None  # [inputs, inputs]; None without calibration
LEVELS = 127
LEAST_PEAK = 1e-30  # a row of zeros must not divide by zero
_BLOCK = 64
# Shares of the mean diagonal that are added to it, for the directions that calibration happened to miss.
_INPUT_DAMPING, _WEIGHT_DAMPING, _ROUNDING_DAMPING = 0.05, 0.01, 0.05


@dataclass(frozen=True)
class Quantised:
    mixers: Floats  # [blocks, size, size]
    weights: list[NDArray[np.int8]]  # each [inputs, outputs]
    scales: list[Floats]  # each [outputs]


def block_size(width: int) -> int:
    return math.gcd(width, _BLOCK)


def quantise(matrices: Sequence[Floats], moment: Moment, signs: int = 0) -> Quantised:
    """`matrices` are [outputs, inputs]."""
    weights = np.concatenate([matrix.T for matrix in matrices], axis=1)
    size = block_size(len(weights))
    blocks = weights.reshape(-1, size, weights.shape[1])
    mixers = np.tile(hadamard(size, signs), (len(blocks), 1, 1))
    if moment is not None:
        mixers = (_balance(blocks, moment) @ mixers).astype(np.float32)
    weights = (np.linalg.inv(mixers) @ blocks).reshape(weights.shape)
    scales = np.maximum(np.maximum(weights.max(0), -weights.min(0)), LEAST_PEAK) / np.float32(LEVELS)
    weights /= scales
    if moment is None:
        levels = np.rint(weights)
    else:
        levels = _round_with_feedback(weights, _mixed(mixers, _mixed(mixers, moment).T))
    cuts = np.cumsum([len(matrix) for matrix in matrices[:-1]], dtype=np.int64)
    return Quantised(mixers, np.split(levels.astype(np.int8), cuts, axis=1), np.split(scales, cuts))


def hadamard(size: int, signs: int) -> Floats:
    block = np.full((1, 1), size**-0.5, np.float32)
    while len(block) < size:
        block = np.block([[block, block], [block, -block]])
    # Rudin-Shapiro signs. Without them an offset common to the block, as after GELU, would pile up in one value.
    rows = np.random.RandomState(signs).permutation(size).tolist() if signs else range(size)
    return block * np.array([(-1) ** (row & row >> 1).bit_count() for row in rows], np.float32)[:, None]


def _balance(blocks: Floats, moment: Floats) -> NDArray[Any]:
    """T for each block. Both moments are scaled to a mean diagonal of 1, so T is near 1 too."""
    count, size, _ = blocks.shape
    own = moment.reshape(count, size, count, size)[range(count), :, range(count)]
    unit = blocks / max(float(blocks.max()), -float(blocks.min()), LEAST_PEAK)
    inputs, weights = _damped(own, _INPUT_DAMPING), _damped(unit @ unit.transpose(0, 2, 1), _WEIGHT_DAMPING)
    root, inverse_root = _power(inputs, 0.5), _power(inputs, -0.5)
    return _power(inverse_root @ _power(root @ weights @ root, 0.5) @ inverse_root, 0.5)


def _damped(moments: Floats, share: float) -> NDArray[Any]:
    result = moments.astype(np.float64)
    result /= np.diagonal(result, 0, -2, -1).mean() or 1
    np.einsum("...ii->...i", result)[...] += share
    return result


def _power(symmetric: NDArray[Any], exponent: float) -> NDArray[Any]:
    values, vectors = np.linalg.eigh(symmetric)
    powered: NDArray[Any] = vectors * values[:, None] ** exponent @ vectors.transpose(0, 2, 1)
    return powered


def _mixed(mixers: Floats, rows: Floats) -> Floats:
    return (mixers.transpose(0, 2, 1) @ rows.reshape(*mixers.shape[:2], -1)).reshape(rows.shape)


def _round_with_feedback(weights: Floats, moment: Floats) -> Floats:
    """With moment = L L^T the outputs' error is |L^T errors|, and each input's rounding brings one row of that to zero.

    Row i depends on the inputs from i on, so the last is rounded first. `weights` is overwritten with the errors.
    """
    factor = np.linalg.cholesky(_damped(moment, _ROUNDING_DAMPING))
    factor /= factor.diagonal().copy()
    feedback, levels, errors = factor.T.astype(np.float32, order="C"), np.empty_like(weights), weights
    for end in range(len(weights), 0, -_BLOCK):
        start = max(0, end - _BLOCK)
        targets = weights[start:end] + feedback[start:end, end:] @ errors[end:]
        for row in reversed(range(start, end)):
            target = targets[row - start] + feedback[row, row + 1 : end] @ errors[row + 1 : end]
            levels[row] = np.rint(target).clip(-LEVELS, LEVELS)
            errors[row] -= levels[row]
    return levels
