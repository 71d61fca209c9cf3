"""Generate model outputs of any size."""

from collections.abc import Sequence

import numpy as np


def make_synthetic_logits(
    row_count: int, class_count: int, seed: int | Sequence[int] = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Return the logits and labels of a model that is about 75% accurate at any `class_count`."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(class_count, size=row_count)
    logits = 2 * rng.standard_normal((row_count, class_count), np.float32)
    logits[np.arange(row_count), labels] += 2 * np.sqrt(2 * np.log(class_count)) + 0.7
    return logits, labels
