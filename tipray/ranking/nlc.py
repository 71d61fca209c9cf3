"""NLC, neural coverage (Yuan, Pang and Wang, 2023).

Coverage is the mean absolute entry of each layer's activation covariance, summed over the layers.
The score is the coverage gained by adding one input to the n training rows, times n + 1.

With v the input minus the mean, a covariance C becomes n / (n + 1) * (C + v v^T / (n + 1)).
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tipray.core.jit import jit_compile
from tipray.data.batch import Batch
from tipray.kernels.products import as_contiguous_float32
from tipray.ranking.activations import ActivationLayout, ReferenceActivations, create_finite_scores
from tipray.ranking.method import Scores
from tipray.store.monitor import Arrays, Monitor

ROWS_PER_PASS = 16  # rows that reuse a row of the covariance while it is in the cache


@jit_compile(fastmath={"reassoc", "nsz", "contract"})
def _compute_coverage_gain(rows: Any, mean: Any, scaled: Any) -> np.ndarray:
    """Return the sum of |S + v v^T| - |S| per row, where S is the symmetric `scaled`."""
    totals = np.zeros(len(rows))
    for first in range(0, len(rows), ROWS_PER_PASS):
        centered = rows[first : first + ROWS_PER_PASS] - mean
        for neuron in range(len(mean)):
            covariance_row = scaled[neuron]
            for index in range(len(centered)):
                values, off_diagonal_sum = centered[index], np.float32(0)
                value = values[neuron]
                for other in range(neuron):
                    # The difference itself would cancel, since S is n times larger.
                    step = value * values[other]
                    step = -step if covariance_row[other] < 0 else step
                    flipped = np.float32(-2) * abs(covariance_row[other]) - step
                    off_diagonal_sum += step if step > flipped else flipped
                totals[first + index] += 2 * off_diagonal_sum + value * value
    return totals


@dataclass(frozen=True)
class NeuralCoverageScorer:
    """A scorer whose `layers` hold each layer's mean, (n + 1) * covariance and coverage."""

    layout: ActivationLayout
    layers: list[tuple[np.ndarray, np.ndarray, float]]
    row_count: int

    @property
    def evidence_names(self) -> tuple[str, ...]:
        return self.layout.evidence_names

    def score(self, batch: Batch) -> Scores:
        gain = np.zeros(len(batch))
        shrinkage = self.row_count / (self.row_count + 1)
        for rows, (mean, scaled, coverage) in zip(
            self.layout.get_arrays(batch), self.layers, strict=True
        ):
            gain += (
                _compute_coverage_gain(rows, mean, scaled) * (shrinkage / scaled.size) - coverage
            )
        return create_finite_scores(gain, batch.scan())


def fit(monitor: Monitor | None, seed: int) -> NeuralCoverageScorer:
    reference = ReferenceActivations.from_monitor(monitor, "nlc")
    row_count = len(reference.batch)

    def compute_moments() -> Arrays:
        fitted = {}
        for index, rows in enumerate(reference.layout.get_arrays(reference.batch)):
            fitted[f"{index}/mean"] = rows.mean(axis=0, dtype=np.float64)
            fitted[f"{index}/covariance"] = np.atleast_2d(np.cov(rows, rowvar=False, bias=True))
        return fitted

    fitted = reference.monitor.cached("nlc-1", compute_moments)
    layers = []
    for index in range(len(reference.layout.widths)):
        mean, covariance = fitted[f"{index}/mean"], fitted[f"{index}/covariance"]
        layers.append(
            (
                as_contiguous_float32(mean),
                as_contiguous_float32(covariance * (row_count + 1)),
                abs(covariance).mean(),
            )
        )
    return NeuralCoverageScorer(reference.layout, layers, row_count)
