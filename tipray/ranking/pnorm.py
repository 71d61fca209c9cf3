"""MaxLogit-pNorm (Cattelan and Silva, 2024).

The confidence is the predicted class's centered logit, divided by the p-norm of the centered
logits. The score is 1 minus that ratio. The exponent p maximizes ATPF on the validation sample.
"""

from dataclasses import dataclass

import numpy as np

from tipray.data.batch import Batch
from tipray.kernels.devices import to_host
from tipray.kernels.linear_algebra import EPSILON, center_rows, iter_row_slices
from tipray.ranking.method import Scores
from tipray.ranking.metrics import compute_atpf
from tipray.store.monitor import Arrays, Monitor

EXPONENTS = range(2, 11)
DEFAULT_EXPONENT = 4


@dataclass(frozen=True)
class PNormScorer:
    exponent: int
    evidence_names = ()
    supports_device = True

    def score(self, batch: Batch) -> Scores:
        scan = batch.scan()
        score = np.empty(len(batch))
        for row_slice in iter_row_slices(batch.logits):
            score[row_slice] = self._score_rows(batch.logits[row_slice], scan.prediction[row_slice])
        return Scores(score, scan)

    def _score_rows(self, logits: np.ndarray, predictions: np.ndarray) -> np.ndarray:
        # The ratio is scale-invariant, and values within [-1, 1] cannot overflow.
        scaled = _scale_to_unit_maximum(center_rows(_scale_to_unit_maximum(logits)))
        predicted_entries = np.arange(len(scaled)), predictions
        predicted = to_host(scaled[predicted_entries]).astype(np.float64)
        # Summed apart from the predicted class, so that confident rows do not round to a tie.
        scaled[predicted_entries] = 0
        magnitudes = np.abs(scaled)
        powers = np.square(magnitudes)
        for _ in range(self.exponent - 2):
            powers *= magnitudes
        power_sums = to_host(powers.sum(1)) + np.abs(predicted) ** self.exponent
        return 1 - predicted / np.maximum(power_sums ** (1 / self.exponent), EPSILON)


def _scale_to_unit_maximum(values: np.ndarray) -> np.ndarray:
    return values / np.maximum(np.abs(values).max(1, keepdims=True), np.float32(EPSILON))


def _select_exponent(validation: Batch | None) -> int:
    if validation is None or not (is_error := validation.predictions != validation.labels).any():
        return DEFAULT_EXPONENT

    def compute_validation_atpf(exponent: int) -> float:
        score = PNormScorer(exponent).score(validation).score
        return compute_atpf(is_error[np.argsort(-score, kind="stable")])

    return max(EXPONENTS, key=compute_validation_atpf)


def fit(monitor: Monitor | None, seed: int) -> PNormScorer:
    """Return the scorer. Without validation errors, the exponent is `DEFAULT_EXPONENT`."""
    if monitor is None:
        return PNormScorer(DEFAULT_EXPONENT)

    def compute_arrays() -> Arrays:
        return {"exponent": np.array([_select_exponent(monitor.validation)])}

    return PNormScorer(int(monitor.cached("pnorm-1", compute_arrays)["exponent"][0]))
