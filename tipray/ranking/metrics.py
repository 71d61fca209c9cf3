"""Metrics of how early a ranking finds the errors.

Each function takes `is_error`, one boolean per input in rank order. With F errors among N
inputs, e(n) is the number among the first n. A metric is NaN if there is no error, and AUROC
also if there is no correct prediction.
"""

import math

import numpy as np


def count_errors_found(is_error: np.ndarray, budget: int) -> int:
    """Return e(`budget`)."""
    return int(np.count_nonzero(is_error[:budget]))


def compute_atpf(is_error: np.ndarray) -> float:
    """Return 100 / F times the sum of e(n) / n for n up to F.

    >>> compute_atpf(np.array([True, False, True, False]))
    75.0
    """
    if not (error_count := np.count_nonzero(is_error)):
        return math.nan
    return float(100 * np.mean(np.cumsum(is_error[:error_count]) / np.arange(1, error_count + 1)))


def compute_apfd(is_error: np.ndarray) -> float:
    """Return 1 - (sum of the errors' ranks) / (F N) + 1 / (2 N)."""
    ranks = np.flatnonzero(is_error) + 1
    return float(1 - (ranks.mean() - 0.5) / len(is_error)) if len(ranks) else math.nan


def compute_rauc(is_error: np.ndarray, budget: int | None = None) -> float:
    """Return the area under e(n) up to `budget`, as a fraction of a perfect ranking's."""
    budget = min(budget or len(is_error), len(is_error))
    max_found = min(int(np.count_nonzero(is_error)), budget)
    area = np.sum(budget - np.flatnonzero(is_error[:budget]), dtype=np.float64)
    return float(area / (max_found * (budget - (max_found - 1) / 2))) if max_found else math.nan


def compute_auroc(is_error: np.ndarray) -> float:
    """Return the probability that a random error ranks ahead of a random correct prediction."""
    error_indices = np.flatnonzero(is_error)
    if not 0 < len(error_indices) < len(is_error):
        return math.nan
    return float(
        1
        - (error_indices.mean() - (len(error_indices) - 1) / 2)
        / (len(is_error) - len(error_indices))
    )
