"""An anytime-valid test of an error rate, for sampling without replacement.

Each label is a bet against the null hypothesis that the population has too many errors. Under
the null the wealth is a nonnegative supermartingale, so by Ville's inequality it ever reaches
1 / alpha with probability at most alpha (Waudby-Smith and Ramdas, 2020).
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

# The alternatives, as ratios of the true error rate to the null's. The wealth is their average.
ERROR_RATIOS = np.array([0.02, 0.15, 0.35, 0.55, 0.7, 0.85])[:, None]


@dataclass(frozen=True)
class OrderedSample:
    """A simple random sample in the order of drawing, from a population without its known rows."""

    is_error: np.ndarray
    known_count: int = 0
    known_error_count: int = 0


def compute_anytime_p_value(
    samples: Iterable[OrderedSample], population_size: int, null_error_count: int
) -> float:
    """Return the p-value of the hypothesis of at least `null_error_count` errors.

    >>> sample = OrderedSample(np.zeros(100, bool))
    >>> compute_anytime_p_value([sample], 10_000, 500) < 0.05
    True
    """
    log_wealth, max_wealth = np.zeros_like(ERROR_RATIOS), 1.0
    for sample in samples:
        is_error = sample.is_error
        if not len(is_error):
            continue
        earlier_errors = sample.known_error_count + np.cumsum(is_error) - is_error
        remaining_rows = population_size - sample.known_count - np.arange(len(is_error))
        null_rate = np.clip((null_error_count - earlier_errors) / remaining_rows, 0, 1 - 1e-12)
        payoffs = np.where(is_error, ERROR_RATIOS, (1 - ERROR_RATIOS * null_rate) / (1 - null_rate))
        paths = log_wealth + np.cumsum(np.log(payoffs), axis=1)
        log_wealth = paths[:, -1:]
        max_wealth = max(max_wealth, float(np.exp(paths.clip(-100, 100)).mean(0).max()))
    return 1 / max_wealth


def apply_fallback_procedure(
    compute_p_value: Callable[[int], float], levels: np.ndarray
) -> np.ndarray:
    """Return which hypotheses are rejected, with a familywise error of at most `levels.sum()`.

    Each is tested at its own level plus that of the rejected run before it (Wiens, 2003).

    >>> p_values = [0.01, 0.02, 0.5, 0.02]
    >>> apply_fallback_procedure(p_values.__getitem__, np.array([0.03, 0, 0.02, 0]))
    array([ True,  True, False, False])
    """
    is_rejected, level = np.zeros(len(levels), bool), 0.0
    for index, own_level in enumerate(levels):
        level += own_level
        is_rejected[index] = level > 0 and compute_p_value(index) <= level
        level *= is_rejected[index]
    return is_rejected
