"""MDSA, Mahalanobis surprise (Kim et al., 2020).

The squared Mahalanobis distance from the training activations of the predicted class. A singular
covariance is pseudo-inverted: directions with zero variance in the class are ignored.
"""

import numpy as np

from tipray.kernels.products import as_contiguous_float32
from tipray.ranking.activations import PerClassScorer, ReferenceActivations, fit_per_class
from tipray.ranking.whitening import compute_principal_axes, compute_squared_mahalanobis
from tipray.store.monitor import Arrays, Monitor


def _fit_class(activations: np.ndarray, row_indices: np.ndarray) -> Arrays:
    class_activations = activations[row_indices].astype(np.float64)
    center = class_activations.mean(axis=0)
    eigenvalues, axes = compute_principal_axes(class_activations - center)
    whitening = axes / np.sqrt(eigenvalues / len(class_activations))[:, None]
    return {"centre": as_contiguous_float32(center), "whitening": as_contiguous_float32(whitening)}


def _compute_surprise(
    model: Arrays, activations: np.ndarray, row_indices: np.ndarray
) -> np.ndarray:
    return compute_squared_mahalanobis(
        activations, row_indices, model["centre"], model["whitening"]
    )


def fit(monitor: Monitor | None, seed: int) -> PerClassScorer:
    return fit_per_class(
        ReferenceActivations.from_monitor(monitor, "mdsa"), "mdsa-1", _fit_class, _compute_surprise
    )
