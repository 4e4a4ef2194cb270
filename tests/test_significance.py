"""The statistical test of claims: its definition, and its error rate and power in seeded simulations."""

import math

import numpy as np
import pytest
from scipy import stats

from stylelab.analysis.claims.catalog import MEASURED_CLAIM_COUNT
from stylelab.analysis.claims.significance import (
    MAX_LOG_RATIO,
    adjust_holm,
    compute_detectable_effect,
    compute_log_ratios,
    compute_required_sample_size,
    decide_verdicts,
    estimate_mean,
)

MIN_LOG_RATIO = math.log(1.05)
CARD_COUNT = 400
# Each returns values with mean 0 and standard deviation 1.
NOISE_SAMPLERS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "heavy-tailed": lambda rng, shape: rng.standard_t(3, shape) / 3**0.5,
    "skewed": lambda rng, shape: (rng.gamma(16, size=shape) - 16) / 4,
}


def decide_one_claim(log_ratios):
    (decision,) = decide_verdicts([estimate_mean(log_ratios)], [MIN_LOG_RATIO], MEASURED_CLAIM_COUNT)
    return decision.verdict


def simulate_false_verdict_rate(effects, sample_noise, factors=()):
    """Return the fraction of scorecards with any false verdict, for claims with these true mean log ratios."""
    rng, false_card_count = np.random.default_rng(0), 0
    for _ in range(CARD_COUNT):
        noise = np.array([sample_noise(rng) for _ in effects])
        lower = rng.lognormal(0, 2, noise.shape)  # the pairs' losses span orders of magnitude
        log_ratios = compute_log_ratios(lower * np.exp(np.array(effects)[:, None] + noise), lower)
        estimates = [estimate_mean(values, factors) for values in log_ratios]
        decisions = decide_verdicts(estimates, [MIN_LOG_RATIO] * len(effects), len(effects))
        false_card_count += any(
            {"holds": effect <= 0, "fails": effect >= 0, "no effect": abs(effect) >= MIN_LOG_RATIO}.get(verdict, False)
            for effect, (verdict, _) in zip(effects, decisions, strict=True)
        )
    return false_card_count / CARD_COUNT


def test_log_ratios_are_antisymmetric_and_bounded():
    higher, lower = [2, 1, 0, 1, 1e9, -1, 1], [1, 1, 0, 0, 1, -2, -1]
    expected = [math.log(2), 0, 0, MAX_LOG_RATIO, MAX_LOG_RATIO, math.log(2), MAX_LOG_RATIO]
    assert compute_log_ratios(higher, lower) == pytest.approx(expected)
    assert compute_log_ratios(lower, higher) == pytest.approx(np.negative(expected))


@pytest.mark.parametrize("factors", [(), [range(12), range(12)], [[0] * 12, range(12)]])
def test_estimate_of_independent_pairs_matches_scipy(factors):
    values = np.random.default_rng(0).normal(0.3, size=12)
    estimate, reference = estimate_mean(values, factors), stats.ttest_1samp(values, 0)
    assert estimate.direction_p_value == pytest.approx(reference.pvalue)
    assert estimate.confidence_interval == pytest.approx(tuple(reference.confidence_interval()))
    assert estimate.compute_equivalence_p_value(1) == pytest.approx(
        max(
            stats.ttest_1samp(values, 1, alternative="less").pvalue,
            stats.ttest_1samp(values, -1, alternative="greater").pvalue,
        )
    )


def test_estimate_of_grid_adds_variances_of_row_and_column_means():
    grid = np.random.default_rng(0).normal(size=(8, 5))
    estimate = estimate_mean(grid.ravel(), np.indices(grid.shape).reshape(2, -1))
    assert estimate.standard_error == pytest.approx(math.hypot(stats.sem(grid.mean(0)), stats.sem(grid.mean(1))))
    assert estimate.sample_size == 5


def test_adjust_holm_matches_worked_example():
    assert adjust_holm([0.04, 0.01, 0.03, 0.005], 4) == pytest.approx([0.06, 0.03, 0.06, 0.02])
    assert adjust_holm([0.01, 0.5], 10) == pytest.approx([0.1, 1])


def test_one_large_loss_does_not_hide_16_agreeing_pairs():
    lower = np.array([1.0] * 15 + [1000])
    assert decide_one_claim(compute_log_ratios(lower * np.linspace(1.1, 1.6, 16), lower)) == "holds"


def test_identical_log_ratios_use_sign_test():
    assert [decide_one_claim([MAX_LOG_RATIO] * count) for count in (2, 20)] == ["unclear", "holds"]


@pytest.mark.parametrize(("pair_count", "noise"), [(6, "normal"), *((40, noise) for noise in NOISE_SAMPLERS)])
@pytest.mark.parametrize(
    ("effect_cycle", "std"),
    # With little noise, "no effect" would be decided first, and would hide a false "holds" or "fails".
    [([0], 0.3), ([0, MIN_LOG_RATIO, -MIN_LOG_RATIO, 0.5, -0.5], 0.05)],
    ids=["null", "mixed"],
)
def test_false_verdict_rate_of_independent_pairs_is_below_5_percent(effect_cycle, std, pair_count, noise):
    effects = np.resize(effect_cycle, MEASURED_CLAIM_COUNT)
    assert simulate_false_verdict_rate(effects, lambda rng: std * NOISE_SAMPLERS[noise](rng, pair_count)) < 0.05


@pytest.mark.parametrize("shape", [(4, 4), (40, 20)])
@pytest.mark.parametrize("stds", [(0.1, 0.1, 0.1), (0, 0.1, 0.02)])
def test_false_verdict_rate_of_crossed_grids_is_below_5_percent(shape, stds):
    def sample_noise(rng):
        noise_shapes = (shape[0], 1), (1, shape[1]), shape
        return sum(rng.normal(0, std, size) for std, size in zip(stds, noise_shapes, strict=True)).ravel()

    assert simulate_false_verdict_rate([0, 0, MIN_LOG_RATIO], sample_noise, np.indices(shape).reshape(2, -1)) < 0.05


def test_40_pairs_detect_documented_effect_with_80_percent_power():
    effect_in_stds, std = compute_detectable_effect(40, MEASURED_CLAIM_COUNT), 0.3
    assert effect_in_stds == pytest.approx(0.7, abs=0.02)
    samples = np.random.default_rng(0).normal(effect_in_stds * std, std, (1000, 40))
    assert np.mean([decide_one_claim(sample) == "holds" for sample in samples]) == pytest.approx(0.8, abs=0.04)


def test_required_sample_size_gives_80_percent_power():
    rng = np.random.default_rng(0)
    pilot = 0.1 + 0.3 * stats.zscore(rng.normal(size=40), ddof=1)
    assert decide_one_claim(pilot) == "unclear"
    sample_size = compute_required_sample_size(estimate_mean(pilot), MIN_LOG_RATIO, MEASURED_CLAIM_COUNT)
    samples = rng.normal(0.1, 0.3, (1000, sample_size))
    assert np.mean([decide_one_claim(sample) == "holds" for sample in samples]) == pytest.approx(0.8, abs=0.04)
