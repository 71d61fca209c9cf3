import numpy as np
import pytest
from scipy.special import ndtri

from tipray.sampling.betting import OrderedSample, compute_anytime_p_value
from tipray.sampling.error_spending import compute_look_tail


@pytest.mark.parametrize("sizes", [(100,) * 10, (50, 1000, 20, 5000), (5000, 1, 1)])
def test_looks_together_cross_at_most_the_total_tail(sizes):
    increments = np.random.default_rng(0).standard_normal((200_000, len(sizes))) * np.sqrt(sizes)
    statistics = increments.cumsum(1) / np.sqrt(np.cumsum(sizes))
    boundaries = [-ndtri(compute_look_tail(sizes[: look + 1])) for look in range(len(sizes))]
    assert 0.022 < (statistics > boundaries).any(1).mean() < 0.0255


def test_anytime_p_value_is_valid_at_the_boundary_of_the_null():
    rng, is_error, p_values = np.random.default_rng(0), np.arange(2000) < 100, []
    for _ in range(1000):
        drawn = rng.permutation(is_error[20:])  # 20 errors were known before the first draw
        samples = [
            OrderedSample(drawn[:500], 20, 20),
            OrderedSample(drawn[500:1500], 520, 20 + drawn[:500].sum()),
        ]
        p_values.append(compute_anytime_p_value(samples, 2000, 100))
    assert 0.01 < np.mean(np.array(p_values) <= 0.05) < 0.06
