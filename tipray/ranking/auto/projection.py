"""Projection onto half-whitened principal components."""

import numpy as np

from tipray.kernels.linear_algebra import apply_affine
from tipray.kernels.products import as_contiguous_float32
from tipray.store.monitor import Arrays

EXTRA_COMPONENTS, MAX_COMPONENTS = 54, 256  # one per class, plus some for within-class variation
MAX_COMPONENT_MAGNITUDE = 30  # in standard deviations, so that an outlier cannot dominate a mean


def fit_projection(vectors: np.ndarray, class_count: int) -> Arrays:
    """Return the ``axes`` and ``offsets`` of components whose mean variance is 1."""
    from sklearn.utils.extmath import randomized_svd

    mean = vectors.mean(0)
    deviations = vectors - mean
    scale = np.abs(deviations).max() or 1
    component_count = min(class_count + EXTRA_COMPONENTS, MAX_COMPONENTS, *vectors.shape)
    _, singular_values, axes = randomized_svd(
        deviations / scale, component_count, n_iter=3, random_state=0
    )
    rank = max(np.sum(singular_values > 1e-3 * singular_values[0]), 1)
    variances = np.square(singular_values[:rank], dtype=np.float64) / len(vectors) + 1e-12
    gains = (variances + 0.01 * variances.mean()) ** -0.25
    axes = axes[:rank] * gains[:, None] / np.sqrt(np.mean(variances * gains**2)) / scale
    return {"axes": as_contiguous_float32(axes), "offsets": as_contiguous_float32(-axes @ mean)}


def apply_projection(parameters: Arrays, vectors: np.ndarray) -> np.ndarray:
    """Return the clipped components of `vectors`."""
    components = apply_affine(vectors, parameters["axes"], parameters["offsets"])
    return components.clip(-MAX_COMPONENT_MAGNITUDE, MAX_COMPONENT_MAGNITUDE, out=components)
