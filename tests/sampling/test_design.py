import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tipray.sampling.confidence_interval import compute_mean_interval
from tipray.sampling.design import PopulationCounts, SamplingDesign, compute_rank_blocks

ROW_COUNT = 4000
RANK_INDICES = np.arange(ROW_COUNT)
PREDICTIONS = np.random.default_rng(0).integers(10, size=ROW_COUNT)
ERROR_PROBABILITY = 0.9 * np.exp(-8 * RANK_INDICES / ROW_COUNT)
CALIBRATED_ERRORS = np.random.default_rng(1).random(ROW_COUNT) < ERROR_PROBABILITY


def draw_sample(population, budget, seed, rank_indices, predictions, row_count, batch_count=1):
    design = SamplingDesign.draw(population, budget, np.random.default_rng(seed))
    drawn = np.full(budget, -1)
    for batch in np.array_split(np.arange(len(rank_indices)), batch_count):
        result, indices = design.find_sampled_rows(
            compute_rank_blocks(rank_indices[batch], row_count), predictions[batch]
        )
        drawn[indices] = rank_indices[batch][result]
    return design.sample, drawn


@settings(deadline=None, max_examples=60)
@given(st.integers(1, 3000), st.floats(0, 1), st.floats(0.05, 1), st.integers(0, 10**6))
def test_sample_has_distinct_eligible_rows_and_weights_sum_to_population(
    row_count, sampled_fraction, eligible_fraction, seed
):
    rng = np.random.default_rng(seed)
    rank_indices = np.sort(rng.permutation(row_count)[: max(int(eligible_fraction * row_count), 1)])
    predictions, budget = (
        rng.integers(300, size=len(rank_indices)),
        max(int(sampled_fraction * len(rank_indices)), 1),
    )
    population = PopulationCounts()
    population.add_eligible_rows(
        compute_rank_blocks(rank_indices, row_count),
        predictions,
        np.sort(rng.random(len(rank_indices)) ** 8)[::-1].round(2),
    )
    sample, drawn = draw_sample(population, budget, seed, rank_indices, predictions, row_count)
    assert len(set(drawn) & set(rank_indices)) == budget
    assert sample.weight.sum() == pytest.approx(len(rank_indices))
    assert sample.weight.min() >= 1
    assert np.array_equal(
        drawn,
        draw_sample(population, budget, seed, rank_indices, predictions, row_count, batch_count=7)[
            1
        ],
    )


@pytest.fixture(scope="module")
def draws():
    population = PopulationCounts()
    population.add_eligible_rows(
        compute_rank_blocks(RANK_INDICES, ROW_COUNT), PREDICTIONS, ERROR_PROBABILITY
    )
    return [
        draw_sample(population, 200, seed, RANK_INDICES, PREDICTIONS, ROW_COUNT)
        for seed in range(400)
    ]


@pytest.mark.parametrize(
    "is_error",
    [
        CALIBRATED_ERRORS,
        CALIBRATED_ERRORS[::-1],
        CALIBRATED_ERRORS | ((RANK_INDICES > ROW_COUNT / 2) & (RANK_INDICES % 25 == 0)),
        (RANK_INDICES > ROW_COUNT / 2) & (RANK_INDICES % 14 == 0),
        RANK_INDICES % 500 == 0,
        PREDICTIONS == 3,
    ],
    ids=["calibrated", "reversed", "some hidden", "all hidden", "rare", "one class"],
)
def test_interval_covers_with_miscalibrated_scores(draws, is_error):
    result = [compute_mean_interval(sample, is_error[drawn] * 1.0) for sample, drawn in draws]
    points = np.array([interval.point_estimate for interval in result])
    assert (
        np.mean([interval.low <= is_error.mean() <= interval.high for interval in result]) >= 0.93
    )
    assert abs(points.mean() - is_error.mean()) <= 3.5 * points.std() / len(points) ** 0.5


def test_calibrated_scores_halve_variance(draws):
    error = CALIBRATED_ERRORS.mean()
    points = [
        compute_mean_interval(sample, CALIBRATED_ERRORS[drawn] * 1.0).point_estimate
        for sample, drawn in draws
    ]
    assert np.var(points) < error * (1 - error) / 200 / 2


def test_interval_covers_at_high_sampling_fraction():
    rank_indices, population = np.arange(90), PopulationCounts()
    population.add_eligible_rows(
        compute_rank_blocks(rank_indices, 90),
        PREDICTIONS[:90],
        0.9 * np.exp(-8 * rank_indices / 90),
    )
    draws = [
        draw_sample(population, 60, seed, rank_indices, PREDICTIONS[:90], 90) for seed in range(150)
    ]
    for period in (4, 5, 7):
        is_error = (rank_indices > 45) & (rank_indices % period == 0)
        result = [compute_mean_interval(sample, is_error[drawn] * 1.0) for sample, drawn in draws]
        assert (
            np.mean([interval.low <= is_error.mean() <= interval.high for interval in result])
            >= 0.93
        )
