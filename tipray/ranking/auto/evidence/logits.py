"""The model's own logits."""

import numpy as np

from tipray.data.batch import Batch
from tipray.ranking.auto.evidence.source import BaseClassifier
from tipray.ranking.auto.row_transforms import center_logits, compute_signed_sqrt
from tipray.store.monitor import Arrays

LOGITS = "logits"
MIN_LOGIT_RANGE, MAX_LOGIT_RANGE = 50, 1e6


class Logits:
    """A source whose values already are class scores. Subclasses read other arrays."""

    name = LOGITS
    is_costly = False
    is_embedding = False
    shifts_like_logits = False
    min_weight = 0.05

    def get_logits(self, batch: Batch) -> np.ndarray:
        """Return this source's array of shape (rows, classes)."""
        return batch.logits if self.name == LOGITS else batch.evidence[self.name]

    def fit(
        self, train: Batch | None, validation: Batch, row_count: int
    ) -> tuple[Arrays, list[np.ndarray]]:
        head = validation.slice_rows(slice(row_count))
        # Masked classes lie billions below the maximum, and would dominate the row's mean.
        top_two = np.partition(self.get_logits(head), -2, axis=1)[:, -2:].astype(np.float64)
        max_range = np.clip(5 * np.median(np.diff(top_two)), MIN_LOGIT_RANGE, MAX_LOGIT_RANGE)
        parameters = {"max_range": np.array([max_range])}
        block = self.compute_block(parameters, head)
        return parameters, [classify(block) for classify in self.get_base_classifiers(parameters)]

    def compute_block(self, parameters: Arrays, batch: Batch) -> np.ndarray:
        return center_logits(self.get_logits(batch), parameters["max_range"].item())

    def get_base_classifiers(self, parameters: Arrays) -> list[BaseClassifier]:
        # Square roots can discount a very large logit more than a temperature can.
        return [lambda block: block, _compute_centered_roots]


def _compute_centered_roots(block: np.ndarray) -> np.ndarray:
    return center_logits(compute_signed_sqrt(block), MAX_LOGIT_RANGE)
