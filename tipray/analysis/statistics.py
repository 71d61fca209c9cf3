"""Tail bounds for the tests of slices and drift. Each returns minus the log of a p-value."""

from typing import Any

import numpy as np

_EPSILON = 1e-9


def compute_kl_divergence(rate: Any, base_rate: Any) -> np.ndarray:
    """Return the Kullback-Leibler divergence between two Bernoulli distributions."""
    rate, base_rate = (np.clip(value, _EPSILON, 1 - _EPSILON) for value in (rate, base_rate))
    return rate * np.log(rate / base_rate) + (1 - rate) * np.log((1 - rate) / (1 - base_rate))


def compute_binomial_surprise(count: Any, rate: Any, base_rate: Any) -> np.ndarray:
    """Bound the probability that `count` trials, with a mean of `base_rate`, reach `rate`.

    This is Chernoff's bound. The trials may have different probabilities.

    >>> float(np.exp(-compute_binomial_surprise(10, 1.0, 0.5)).round(6)), round(0.5**10, 6)
    (0.000977, 0.000977)
    """
    return np.where(rate > base_rate, count * compute_kl_divergence(rate, base_rate), 0.0)


def compute_mean_surprise(count: Any, mean: Any, base_mean: Any, base_variance: Any) -> np.ndarray:
    """Bound the probability that `count` values, drawn at random, reach a mean of `mean`.

    The values are at most 1, and are drawn with or without replacement from a population with
    `base_mean` and `base_variance`. Unlike a normal approximation, the bound holds for the very
    skewed error probabilities of an accurate model (Hoeffding, 1963, theorems 3 and 4).
    """
    headroom, variance = 1 - base_mean, np.maximum(base_variance, _EPSILON)
    scale = headroom**2 + variance
    rate = (headroom * (mean - base_mean) + variance) / scale
    return compute_binomial_surprise(count, rate, variance / scale)


def compute_likelihood_ratio(
    count: Any, rate: Any, other_count: Any, other_rate: Any
) -> np.ndarray:
    """Return the log-likelihood ratio of two rates against one, or 0 unless `rate` is higher."""
    pooled = (count * rate + other_count * other_rate) / np.maximum(count + other_count, _EPSILON)
    ratio = count * compute_kl_divergence(rate, pooled)
    return np.where(
        rate > other_rate, ratio + other_count * compute_kl_divergence(other_rate, pooled), 0.0
    )


def divide_or_zero(numerator: Any, denominator: Any) -> np.ndarray:
    """Return the quotient, or 0 where a sum over no rows is divided by their count."""
    return numerator / np.maximum(denominator, _EPSILON)
