"""Tail probabilities that keep a lower bound valid over repeated draws (Lan and DeMets, 1983)."""

from functools import lru_cache

import numpy as np

TOTAL_TAIL_PROBABILITY = 0.025
FIRST_TAIL_PROBABILITY = 0.02
GRID_SIZE = 400
GRID_MINIMUM = -6.0


@lru_cache(maxsize=256)
def compute_look_tail(sample_sizes: tuple[int, ...]) -> float:
    """Return the nominal tail probability of the lower bound after the last of `sample_sizes`.

    The first look spends `FIRST_TAIL_PROBABILITY`, and look k spends 1 / (k (k - 1)) of the
    remainder, so that any number of looks spend under `TOTAL_TAIL_PROBABILITY`. Looks share their
    earlier labels, so the nominal probability of a later one exceeds what it spends.

    >>> [round(compute_look_tail((100,) * count), 4) for count in (1, 2, 10)]
    [0.02, 0.0049, 0.0002]
    """
    from scipy.special import ndtr, ndtri

    tail = FIRST_TAIL_PROBABILITY
    # The distribution of the z statistic over the paths that have crossed no boundary.
    edges = np.linspace(GRID_MINIMUM, -ndtri(tail), GRID_SIZE + 1)
    mass = np.diff(ndtr(edges))
    totals = np.cumsum(sample_sizes)
    candidates = np.linspace(1.5, 7, 111)
    for look, correlation in enumerate(np.sqrt(totals[:-1] / totals[1:]), start=2):
        means = correlation * (edges[:-1] + edges[1:]) / 2
        deviation = np.sqrt(1 - correlation**2)
        crossing = ndtr((means - candidates[:, None]) / deviation) @ mass
        spent = (TOTAL_TAIL_PROBABILITY - FIRST_TAIL_PROBABILITY) / (look * (look - 1))
        boundary = np.interp(-np.log(spent), -np.log(crossing + 1e-300), candidates)
        edges = np.linspace(GRID_MINIMUM, boundary, GRID_SIZE + 1)
        mass = np.diff(ndtr((edges[:, None] - means) / deviation) @ mass)
        tail = float(ndtr(-boundary))
    return tail
