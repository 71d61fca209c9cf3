"""MLSA, multimodal likelihood-based surprise (Kim and Yoo, 2021).

The negative log-likelihood under a mixture of three full-covariance Gaussians, fitted by EM from a
k-means start to the predicted class's training activations. The variance floor and the stopping
rule are scikit-learn's. Its GaussianMixture would keep 50 GB for 1,000 classes of 2,048 features;
here a component with few rows keeps only the directions that they span.
"""

import warnings
from dataclasses import dataclass
from functools import partial

import numpy as np

from tipray.kernels.products import as_contiguous_float32, compute_squared_norms
from tipray.ranking.activations import PerClassScorer, ReferenceActivations, fit_per_class
from tipray.ranking.whitening import compute_principal_axes
from tipray.store.monitor import Arrays, Monitor

COMPONENT_COUNT = 3
VARIANCE_FLOOR = 1e-6
TOLERANCE = 1e-3
MAX_ITERATIONS = 100
MIN_RESPONSIBILITY = 1e-9


@dataclass(frozen=True)
class _Component:
    """A Gaussian whose squared Mahalanobis distance of v = x - mean is |table v|^2.

    If `precision` is nonzero, the component is low-rank and the distance is precision |v|^2 -
    |table v|^2.
    """

    mean: np.ndarray
    table: np.ndarray
    depths: np.ndarray
    precision: float
    constant: float


def _fit_component(class_activations: np.ndarray, responsibilities: np.ndarray) -> _Component:
    from scipy.linalg.lapack import dtrtri

    is_member = responsibilities > MIN_RESPONSIBILITY
    weights = responsibilities[is_member] / responsibilities[is_member].sum()
    scaled = class_activations[is_member]
    mean = weights @ scaled
    scaled -= mean
    scaled *= np.sqrt(weights)[:, None]
    count, width = scaled.shape
    # The floor must outweigh rounding error, however large the activations.
    floor = max(VARIANCE_FLOOR, 1e-13 * float(np.vdot(scaled, scaled)))
    if 2 * count < width and (count == 1 or 2 * count < np.ptp(scaled, axis=0).astype(bool).sum()):
        variances, axes = compute_principal_axes(scaled)
        table = axes * np.sqrt(variances / (variances + floor) / floor)[:, None]
        depths, precision = np.full(len(table), width), 1 / floor
        log_determinant = np.log1p(variances / floor).sum() + width * np.log(floor)
    else:
        cholesky_factor = np.linalg.cholesky(scaled.T @ scaled + floor * np.eye(width))
        table, depths, precision = dtrtri(cholesky_factor, lower=1)[0], np.arange(1, width + 1), 0
        log_determinant = 2 * np.log(cholesky_factor.diagonal()).sum()
    constant = np.log(responsibilities.mean()) - (log_determinant + width * np.log(2 * np.pi)) / 2
    return _Component(mean, table, depths, precision, constant)


def _fit_mixture(
    class_activations: np.ndarray, center: np.ndarray, responsibilities: np.ndarray
) -> Arrays:
    components = [
        _fit_component(class_activations, responsibility)
        for responsibility in responsibilities
        if responsibility.max() > MIN_RESPONSIBILITY
    ]
    return {
        "centre": center,
        "table": as_contiguous_float32(
            np.concatenate([component.table for component in components])
        ),
        "offsets": as_contiguous_float32(
            np.concatenate(
                [component.table @ (center - component.mean) for component in components]
            )
        ),
        "depths": np.concatenate([component.depths for component in components]),
        "starts": np.cumsum([0, *(len(component.table) for component in components)]),
        "means": np.stack([component.mean for component in components]),
        "spreads": np.array([component.precision for component in components], np.float64),
        "constants": np.array([component.constant for component in components]),
    }


def _compute_log_densities(
    model: Arrays, activations: np.ndarray, row_indices: np.ndarray
) -> np.ndarray:
    """Return the log of weight times density, with shape (components, row indices)."""
    tables = (model[name] for name in ("centre", "table", "offsets", "depths", "starts"))
    distances = compute_squared_norms(activations, row_indices, *tables)
    for index in np.flatnonzero(model["spreads"]):
        squared_norms = np.square(activations[row_indices] - model["means"][index]).sum(axis=1)
        distances[index] = np.maximum(model["spreads"][index] * squared_norms - distances[index], 0)
    return model["constants"][:, None] - distances / 2


def _log_sum_exp(log_densities: np.ndarray) -> np.ndarray:
    maxima = log_densities.max(axis=0)
    return maxima + np.log(np.exp(np.maximum(log_densities - maxima, -50)).sum(axis=0))


def _fit_class(activations: np.ndarray, row_indices: np.ndarray, seed: int) -> Arrays:
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    class_activations = activations[row_indices].astype(np.float64)
    count = min(COMPONENT_COUNT, len(class_activations))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # duplicates leave a cluster empty
        clusters = KMeans(count, n_init=1, random_state=seed % 2**32).fit_predict(
            activations[row_indices]
        )
    center = as_contiguous_float32(class_activations.mean(axis=0))
    model = _fit_mixture(class_activations, center, np.eye(count)[:, clusters])
    previous_likelihood = -np.inf
    for _ in range(MAX_ITERATIONS):
        log_densities = _compute_log_densities(model, activations, row_indices)
        likelihoods = _log_sum_exp(log_densities)
        if not np.isfinite(likelihoods).all():
            break
        model = _fit_mixture(class_activations, center, np.exp(log_densities - likelihoods))
        if likelihoods.mean() - previous_likelihood < TOLERANCE:
            break
        previous_likelihood = likelihoods.mean()
    return model


def _compute_surprise(
    model: Arrays, activations: np.ndarray, row_indices: np.ndarray
) -> np.ndarray:
    return -_log_sum_exp(_compute_log_densities(model, activations, row_indices))


def fit(monitor: Monitor | None, seed: int) -> PerClassScorer:
    reference = ReferenceActivations.from_monitor(monitor, "mlsa")
    return fit_per_class(
        reference, f"mlsa-1-{seed}", partial(_fit_class, seed=seed), _compute_surprise
    )
