"""Thresholds keep their promise on rows that they were not chosen on."""

import numpy as np
import pytest

from d3_decide.evaluation.threshold import RISK, _tolerated_mistakes, choose_threshold

WANTED = 0.95


def calibrated(draw, rows, options, sharpness):
    """The likeliest answer's probability, for a model that is right just that often."""
    weights = np.exp(sharpness * draw.standard_normal((rows, options)))
    return weights.max(1) / weights.sum(1)


def simulate(rows, options, sharpness, samples=400):
    """Each sample's true precision and coverage, and the coverage of the ideal threshold."""
    draw = np.random.default_rng([rows, options, sharpness])
    population = np.sort(calibrated(draw, 200_000, options, sharpness))[::-1]
    precision, found = population.cumsum() / np.arange(1, len(population) + 1), []
    for _ in range(samples):
        probability = draw.choice(population, rows)
        cut = choose_threshold(probability, draw.random(rows) < probability, WANTED).probability
        kept = 0 if cut is None else (population >= cut).sum()
        found.append((precision[kept - 1] if kept else 1, kept / len(population)))
    return *np.transpose(found), (precision >= WANTED).mean()


@pytest.mark.parametrize("rows", [300, 1000, 3000])
@pytest.mark.parametrize("options", [2, 3, 10])
def test_true_precision_is_rarely_under_the_target(rows, options):
    precision, coverage, _ = simulate(rows, options, sharpness=5)
    assert (precision < WANTED).mean() <= 0.1
    assert (coverage > 0).mean() > 0.5  # giving no threshold would pass too


@pytest.mark.parametrize("sharpness", [3, 5])
def test_coverage_is_near_the_ideal(sharpness):
    _, coverage, ideal = simulate(1000, 3, sharpness)
    assert np.median(coverage) >= 0.75 * ideal


@pytest.mark.parametrize("wanted", [0.01, 0.5, 0.9, 0.95, 0.999, 1])
def test_the_tests_are_exact_binomial_ones(wanted):
    from scipy.stats import binom

    rows, tolerated = np.arange(1, 20_001), _tolerated_mistakes(20_000, wanted)[1:]
    assert (binom.cdf(tolerated, rows, 1 - wanted) <= RISK + 1e-9).all()
    assert (binom.cdf(tolerated + 1, rows, 1 - wanted) > RISK - 1e-9).all()


def test_too_few_rows_are_told_how_many_would_do():
    probability = np.linspace(0.9, 1, 20)
    found = choose_threshold(probability, np.ones(20, bool), WANTED)
    assert (found.probability, found.rows_needed) == (None, 50)
    assert choose_threshold(np.linspace(0.9, 1, 50), np.ones(50, bool), WANTED).probability == 0.9
    assert choose_threshold(probability, np.zeros(20, bool), WANTED).rows_needed is None


def test_a_wrong_label_among_the_surest_rows_does_not_cost_the_threshold():
    right = np.arange(2000) < 1998
    assert choose_threshold(np.linspace(0.9, 1, 2000), right, WANTED).coverage == 1


def test_tied_rows_are_kept_or_left_together():
    found = choose_threshold(np.repeat([0.99, 0.8], 100), np.arange(200) < 150, WANTED)
    assert (found.probability, found.kept, found.precision.value) == (0.99, 100, 1)
