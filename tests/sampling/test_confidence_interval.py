import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from tipray.sampling.confidence_interval import (
    IntervalRule,
    StratifiedSample,
    compute_mean_interval,
    compute_required_sample_size,
)


def make_simple_sample(count, weight=1e12):
    return StratifiedSample.from_weights(np.zeros(count, int), np.full(count, weight))


@pytest.mark.parametrize("success_count", [0, 1, 7, 100, 190, 199, 200])
def test_simple_sample_matches_clopper_pearson(success_count):
    interval = compute_mean_interval(
        make_simple_sample(200), (np.arange(200) < success_count).astype(float)
    )
    exact = binomtest(success_count, 200).proportion_ci()
    assert interval.point_estimate == pytest.approx(success_count / 200)
    assert (interval.low, interval.high) == pytest.approx((exact.low, exact.high), abs=3e-4)


def test_point_and_variance_match_hand_computed_values():
    # Strata of 20 and 80 rows, with means 1/2 and 1/4 and sample variances 1/2 and 1/4.
    sample = StratifiedSample.from_weights(
        np.array([0, 0, 1, 1, 1, 1]), np.array([10.0, 10, 20, 20, 20, 20])
    )
    interval = compute_mean_interval(sample, np.array([1.0, 0, 1, 0, 0, 0]))
    assert interval.point_estimate == pytest.approx(0.2 * 0.5 + 0.8 * 0.25)
    assert interval.variance == pytest.approx(0.04 * 0.9 * 0.5 / 2 + 0.64 * 0.95 * 0.25 / 4)


def test_census_interval_has_zero_width():
    interval = compute_mean_interval(make_simple_sample(4, weight=1.0), np.array([1.0, 1, 1, 0]))
    assert (interval.low, interval.point_estimate, interval.high) == (0.75, 0.75, 0.75)


def test_missing_values_take_worst_case():
    values = np.r_[np.ones(80), np.zeros(10), np.full(10, np.nan)]
    interval = compute_mean_interval(make_simple_sample(100), values)
    assert interval.point_estimate == pytest.approx(8 / 9)
    assert interval.low == pytest.approx(binomtest(80, 100).proportion_ci().low, abs=1e-3)
    assert interval.high == pytest.approx(binomtest(90, 100).proportion_ci().high, abs=1e-3)


def test_two_draws_equal_one_of_double_size():
    values = (np.arange(200) % 10 > 0).astype(float)
    combined = compute_mean_interval(
        StratifiedSample.combine([make_simple_sample(100)] * 2, [0.5, 0.5]), values
    )
    single = compute_mean_interval(make_simple_sample(200), values)
    assert (combined.low, combined.high) == pytest.approx((single.low, single.high), abs=3e-4)


def test_domain_interval_matches_its_subsample():
    values, within = (np.arange(200) % 5 > 0).astype(float), np.arange(200) < 50
    interval, exact = (
        compute_mean_interval(make_simple_sample(200), values, within),
        binomtest(40, 50),
    )
    assert (interval.low, interval.high) == pytest.approx(tuple(exact.proportion_ci()), abs=1e-3)


rows = st.tuples(st.integers(0, 3), st.sampled_from([0, 0.5, 1, np.nan]))


@given(st.lists(rows, min_size=1, max_size=40), st.lists(st.floats(1, 1e6), min_size=4, max_size=4))
def test_bounds_are_ordered_and_symmetric(rows, weights):
    stratum, values = (np.array(column) for column in zip(*rows, strict=True))
    sample = StratifiedSample.from_weights(stratum, np.array(weights)[stratum])
    for rule in (IntervalRule(), IntervalRule(uses_max_weight=True)):
        interval = compute_mean_interval(sample, values * 1.0, rule=rule)
        assert 0 <= interval.low <= interval.high <= 1
    mirrored = compute_mean_interval(sample, 1.0 - values, rule=rule)
    assert interval.low == pytest.approx(1 - mirrored.high, abs=1e-9)


@pytest.mark.parametrize("accuracy", [0.5, 0.9, 1.0])
def test_required_sample_size_achieves_width(accuracy):
    count = compute_required_sample_size(
        0.05, variance=accuracy * (1 - accuracy), step=1, population_size=10**8
    )
    exact = binomtest(round(accuracy * count), count).proportion_ci()
    assert exact.high - exact.low == pytest.approx(0.05, rel=0.05)
