"""The fixed-point weights with which Pillow resamples one axis of an image."""

import math
from functools import lru_cache

import numpy as np

WEIGHT_BITS = 22


def _evaluate_triangle_filter(distance: np.ndarray) -> np.ndarray:
    return 1 - distance


def _evaluate_cubic_filter(distance: np.ndarray) -> np.ndarray:
    near = (1.5 * distance - 2.5) * distance * distance + 1
    return np.where(distance < 1, near, (((distance - 5) * distance + 8) * distance - 4) * -0.5)


# Each filter's support in pixels, and its weight at a distance within that.
FILTERS = {"bilinear": (1, _evaluate_triangle_filter), "bicubic": (2, _evaluate_cubic_filter)}


@lru_cache(1024)
def compute_axis_taps(
    source_size: int, resized_size: int, crop: range, filter_name: str
) -> np.ndarray:
    """Return an int32 row for each pixel in `crop`: its first source pixel, then the weights.

    >>> compute_axis_taps(4, 2, range(2), "bilinear")[:, 1:].round(-5) / 1e5
    array([[18., 18.,  6.,  0.],
           [ 0.,  6., 18., 18.]])
    """
    support, evaluate_filter = FILTERS[filter_name]
    scale = source_size / resized_size
    filter_scale = max(scale, 1)
    centers = (np.arange(crop.start, crop.stop)[:, None] + 0.5) * scale
    tap_count = min(math.ceil(2 * support * filter_scale), source_size)
    starts = (centers - support * filter_scale + 0.5).astype(np.int32)
    starts = starts.clip(0, source_size - tap_count)
    distances = np.abs((starts + np.arange(tap_count) - centers + 0.5) * (1 / filter_scale))
    weights = evaluate_filter(np.minimum(distances, support))
    weights *= (1 << WEIGHT_BITS) / weights.sum(1, keepdims=True)
    return np.hstack([starts, (weights + np.copysign(0.5, weights)).astype(np.int32)])
