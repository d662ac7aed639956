"""The rounding of weights, on made-up inputs with a few large and correlated channels, as trained models have."""

import numpy as np
import pytest

from d3_export.quantise import quantise


def made_up(seed, width):
    numbers = np.random.default_rng(seed)
    hidden = numbers.normal(size=(4000, 12)) @ numbers.normal(size=(12, width))
    inputs = (hidden + numbers.normal(size=hidden.shape)) * np.exp(numbers.normal(size=width))
    return inputs.astype(np.float32), [numbers.normal(size=(rows, width)).astype(np.float32) for rows in (40, 7)]


def error(inputs, matrices, quantised, *, round_inputs):
    blocks, size, _ = quantised.mixers.shape
    mixed = np.einsum("tbi,bij->tbj", inputs.reshape(-1, blocks, size), quantised.mixers).reshape(inputs.shape)
    if round_inputs:
        scales = np.abs(mixed).max(1, keepdims=True) / 127
        mixed = np.rint(mixed / scales) * scales
    ours = np.hstack([mixed @ w * scales for w, scales in zip(quantised.weights, quantised.scales, strict=True)])
    exact = inputs @ np.vstack(matrices).T
    return np.linalg.norm(ours - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize("width", [64, 96, 320])
@pytest.mark.parametrize("signs", [0, 1])
def test_calibration_lowers_the_error_on_inputs_that_it_did_not_see(width, signs):
    inputs, matrices = made_up(width, width)
    seen, unseen = inputs[:3000], inputs[3000:]
    plain, calibrated = quantise(matrices, None, signs), quantise(matrices, seen.T @ seen, signs)
    for round_inputs, share in ((False, 0.4), (True, 0.6)):
        before, after = (error(unseen, matrices, each, round_inputs=round_inputs) for each in (plain, calibrated))
        assert after < share * before < share * 0.015


@pytest.mark.parametrize("scale", [2.0**-60, 2.0**40])
def test_the_scale_of_weights_and_inputs_changes_nothing(scale):
    inputs, matrices = made_up(0, 128)
    moment = inputs.T @ inputs
    usual, scaled = quantise(matrices, moment), quantise([each * scale for each in matrices], moment * 2.0**-20)
    assert all(map(np.array_equal, usual.weights, scaled.weights, strict=True))


@pytest.mark.parametrize("dead", [np.s_[:], np.s_[:64], np.s_[5]])
def test_inputs_that_calibration_never_saw_move_still_count(dead):
    inputs, matrices = made_up(1, 128)
    seen = inputs.copy()
    seen[:, dead] = 0
    assert error(inputs, matrices, quantise(matrices, seen.T @ seen), round_inputs=True) < 0.06


def test_a_matrix_of_zeros_stays_zero():
    inputs, _ = made_up(2, 64)
    quantised = quantise([np.zeros((3, 64), np.float32)], inputs.T @ inputs)
    assert np.isfinite(quantised.mixers).all() and not quantised.weights[0].any()
