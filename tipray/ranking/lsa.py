"""LSA, likelihood-based surprise (Kim, Feldt and Yoo, 2019).

The negative log of a Gaussian kernel density, with Scott's bandwidth, over the predicted class's
training activations in its 300 neurons of highest variance. A singular covariance gives the
density within the directions in which the class varies.
"""

import numpy as np

from tipray.kernels.arrays import as_read_only
from tipray.kernels.products import as_contiguous_float32, compute_exp_sums
from tipray.ranking.activations import PerClassScorer, ReferenceActivations, fit_per_class
from tipray.ranking.whitening import compute_principal_axes, compute_squared_mahalanobis
from tipray.store.monitor import Arrays, Monitor

MAX_NEURON_COUNT = 300


def _fit_class(activations: np.ndarray, row_indices: np.ndarray) -> Arrays:
    class_activations = activations[row_indices].astype(np.float64)
    neurons = np.sort(np.argsort(class_activations.var(axis=0), kind="stable")[-MAX_NEURON_COUNT:])
    class_activations = class_activations.take(neurons, axis=1)
    center = class_activations.mean(axis=0)
    class_activations -= center
    eigenvalues, axes = compute_principal_axes(class_activations)
    variances = (
        eigenvalues
        / max(1, len(class_activations) - 1)
        * len(class_activations) ** (-2 / (len(eigenvalues) + 4))
    )
    whitening = axes / np.sqrt(variances)[:, None]
    whitened = class_activations @ whitening.T
    # -|z - t|^2 / 2 = z.t - |t|^2 / 2 - |z|^2 / 2, and the last term is the same for every t.
    return {
        "neurons": neurons,
        "centre": as_contiguous_float32(center),
        "whitening": as_contiguous_float32(whitening),
        "table": as_contiguous_float32(whitened @ whitening),
        "offsets": as_contiguous_float32(np.einsum("ij,ij->i", whitened, whitened) / -2),
        "constant": np.array(
            [np.log(len(class_activations)) + np.log(2 * np.pi * variances).sum() / 2]
        ),
    }


def _compute_surprise(
    model: Arrays, activations: np.ndarray, row_indices: np.ndarray
) -> np.ndarray:
    if len(model["neurons"]) < activations.shape[1]:
        activations = as_read_only(activations[row_indices].take(model["neurons"], axis=1))
        row_indices = np.arange(len(row_indices))
    squared_distances = compute_squared_mahalanobis(
        activations, row_indices, model["centre"], model["whitening"]
    )
    run_starts = np.array([0, len(model["table"])])
    maxima, exp_sums = compute_exp_sums(
        activations, row_indices, model["centre"], model["table"], model["offsets"], run_starts
    )
    return (
        model["constant"]
        + squared_distances / 2
        - maxima[0]
        - np.log(exp_sums[0], dtype=np.float64)
    )


def fit(monitor: Monitor | None, seed: int) -> PerClassScorer:
    return fit_per_class(
        ReferenceActivations.from_monitor(monitor, "lsa"), "lsa-1", _fit_class, _compute_surprise
    )
