"""Published label-free estimators of a pool's accuracy.

MP, MP*, entropy and temperature scaling follow the appendix of Shao, Yang and Ren (2020). DoC is
from Guillory et al. (2021), ATC from Garg et al. (2022) and COTT from Lu et al. (2023).
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tipray.data.batch import Batch
from tipray.kernels import scan_logits

TRANSPORT_CHUNK_ROWS = 1500  # linear assignment takes cubic time
TRANSPORT_CHUNK_COUNT = 4


@dataclass(frozen=True, eq=False)
class ValidationOutputs:
    """Held-out `logits` of shape (row_count, class_count) and their `labels`."""

    logits: np.ndarray
    labels: np.ndarray
    predictions: np.ndarray | None = None  # by default, the class with the largest logit

    @classmethod
    def from_batch(cls, batch: Batch) -> ValidationOutputs:
        assert batch.labels is not None
        return cls(batch.logits, batch.labels, batch.predictions)

    @cached_property
    def accuracy(self) -> float:
        predictions = self.logits.argmax(1) if self.predictions is None else self.predictions
        return float(np.mean(predictions == self.labels))

    @cached_property
    def temperature(self) -> float:
        """Return the temperature that maximizes the likelihood of `labels`."""
        from scipy.optimize import minimize_scalar
        from scipy.special import logsumexp

        mean_true_logit = self.logits[np.arange(len(self.labels)), self.labels].mean(
            dtype=np.float64
        )

        def compute_loss(log_temperature: float) -> float:
            scale = float(np.exp(-log_temperature))
            return (
                logsumexp(self.logits * scale, 1).mean(dtype=np.float64) - mean_true_logit * scale
            )

        return float(
            np.exp(minimize_scalar(compute_loss, bounds=(-4, 4), options={"xatol": 1e-4}).x)
        )

    def estimate_accuracy_by_threshold(
        self, validation_uncertainty: np.ndarray, pool_uncertainty: np.ndarray
    ) -> float:
        """Return the fraction of `pool_uncertainty` below a threshold fitted on validation.

        The threshold is the `accuracy` quantile of `validation_uncertainty`. Rows that equal it
        count in the same proportion as on validation.
        """
        threshold = np.quantile(validation_uncertainty, self.accuracy, method="inverted_cdf")
        tied_fraction = (self.accuracy - np.mean(validation_uncertainty < threshold)) / np.mean(
            validation_uncertainty == threshold
        )
        return float(
            np.mean(pool_uncertainty < threshold)
            + tied_fraction * np.mean(pool_uncertainty == threshold)
        )


def _compute_uncertainty(
    logits: np.ndarray, measure: str = "msp", temperature: float = 1.0
) -> np.ndarray:
    return scan_logits(logits / np.float32(temperature), all_measures=True).uncertainty[measure]


def compute_mean_confidence(logits: np.ndarray, temperature: float = 1.0) -> float:
    """Return MP*, the mean top probability."""
    return float(1 - _compute_uncertainty(logits, temperature=temperature).mean())


def estimate_by_confidence_threshold(logits: np.ndarray, validation: ValidationOutputs) -> float:
    """Return MP, the fraction of rows whose top probability exceeds a fitted threshold."""
    return validation.estimate_accuracy_by_threshold(
        _compute_uncertainty(validation.logits), _compute_uncertainty(logits)
    )


def estimate_by_entropy_threshold(logits: np.ndarray, validation: ValidationOutputs) -> float:
    return validation.estimate_accuracy_by_threshold(
        _compute_uncertainty(validation.logits, "entropy"), _compute_uncertainty(logits, "entropy")
    )


def estimate_by_temperature_scaling(logits: np.ndarray, validation: ValidationOutputs) -> float:
    return compute_mean_confidence(logits, validation.temperature)


def estimate_by_doc(logits: np.ndarray, validation: ValidationOutputs) -> float:
    """Return DoC, validation accuracy minus the drop in mean top probability."""
    confidence_drop = compute_mean_confidence(validation.logits) - compute_mean_confidence(logits)
    return float(np.clip(validation.accuracy - confidence_drop, 0, 1))


def estimate_by_atc(logits: np.ndarray, validation: ValidationOutputs) -> float:
    """Return ATC, which is MP after temperature scaling."""
    validation_values, pool_values = (
        _compute_uncertainty(split_logits, "msp", validation.temperature)
        for split_logits in (validation.logits, logits)
    )
    return validation.estimate_accuracy_by_threshold(validation_values, pool_values)


def estimate_by_cott(logits: np.ndarray, validation: ValidationOutputs) -> float:
    """Return COTT, which thresholds each row's cost of transport to validation's class priors."""
    validation_values, pool_values = (
        _compute_transport_costs(split_logits, validation)
        for split_logits in (validation.logits, logits)
    )
    return validation.estimate_accuracy_by_threshold(validation_values, pool_values)


def _compute_transport_costs(logits: np.ndarray, validation: ValidationOutputs) -> np.ndarray:
    """Return the L-infinity distance from each row's probabilities to its assigned class."""
    from scipy.optimize import linear_sum_assignment
    from scipy.special import softmax

    row_indices = np.random.default_rng(0).permutation(len(logits))[
        : TRANSPORT_CHUNK_ROWS * TRANSPORT_CHUNK_COUNT
    ]
    sorted_labels, costs = np.sort(validation.labels), []
    for chunk in np.array_split(row_indices, -(-len(row_indices) // TRANSPORT_CHUNK_ROWS)):
        target_classes = sorted_labels[
            ((np.arange(len(chunk)) + 0.5) * len(sorted_labels) / len(chunk)).astype(int)
        ]
        cost = (
            1
            - softmax(logits[chunk].astype(np.float64) / validation.temperature, 1)[
                :, target_classes
            ]
        )
        costs.append(cost[linear_sum_assignment(cost)])
    return np.concatenate(costs)


BASELINES: dict[str, Callable[[np.ndarray, ValidationOutputs], float]] = {
    "mp": estimate_by_confidence_threshold,
    "mp*": lambda logits, validation: compute_mean_confidence(logits),
    "entropy": estimate_by_entropy_threshold,
    "temperature": estimate_by_temperature_scaling,
    "doc": estimate_by_doc,
    "atc": estimate_by_atc,
    "cott": estimate_by_cott,
}
