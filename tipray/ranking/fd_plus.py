"""FD+, deviation from a class's neuron pattern (after Yan et al., 2022).

This follows the paper's abstract, not its text. A neuron is active above its mean over all
training rows. A class's pattern is each neuron's activation rate in the training rows of that
class. The score is the mean over neurons of |active - rate| for the predicted class.
"""

from functools import cache

import numpy as np

from tipray.ranking.activations import PerClassScorer, ReferenceActivations, fit_per_class
from tipray.store.monitor import Arrays, Monitor


def _compute_pattern_deviation(
    model: Arrays, activations: np.ndarray, row_indices: np.ndarray
) -> np.ndarray:
    is_active = activations[row_indices] > model["thresholds"]
    return np.abs(is_active - model["shares"]).mean(axis=1)


def fit(monitor: Monitor | None, seed: int) -> PerClassScorer:
    reference = ReferenceActivations.from_monitor(monitor, "fd+")

    @cache
    def get_thresholds() -> np.ndarray:
        return reference.activations.mean(axis=0, dtype=np.float64).astype(np.float32)

    def fit_class(activations: np.ndarray, row_indices: np.ndarray) -> Arrays:
        activation_rates = (
            (activations[row_indices] > get_thresholds()).mean(axis=0).astype(np.float32)
        )
        return {"thresholds": get_thresholds().copy(), "shares": activation_rates}

    return fit_per_class(
        reference, "fd-plus-1", fit_class, _compute_pattern_deviation, reference.batch.labels
    )
