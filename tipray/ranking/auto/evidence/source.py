"""The protocol of a source of evidence."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from tipray.data.batch import Batch
from tipray.store.monitor import Arrays

# Maps a block to class scores of shape (rows, classes).
type BaseClassifier = Callable[[np.ndarray], np.ndarray]


class EvidenceSource(Protocol):
    """Turns one kind of evidence into a block of shape (rows, width), and that into class scores.

    Covariate shift is corrected between the two steps, by an affine transform of the block.

    Attributes
    ----------
    name
        The key in ``Batch.evidence``.
    is_costly
        Whether it needs extra inference, so that only the rows in ``has_costly_evidence`` have it.
    is_embedding
        Whether the block is part of the embedding in which pools are compared.
    shifts_like_logits
        Whether the transform of the model's own logits also corrects this block.
    min_weight
        A lower bound on the first base classifier's weight, relative to the uncalibrated logits.
    """

    name: str
    is_costly: bool
    is_embedding: bool
    shifts_like_logits: bool
    min_weight: float

    def fit(
        self, train: Batch | None, validation: Batch, row_count: int
    ) -> tuple[Arrays, list[np.ndarray]]:
        """Return the parameters, and held-out class scores for each base classifier.

        The scores are for the first `row_count` rows of `validation`.
        """

    def compute_block(self, parameters: Arrays, batch: Batch) -> np.ndarray:
        """Return the float32 block of `batch`, on the device of its arrays."""

    def get_base_classifiers(self, parameters: Arrays) -> list[BaseClassifier]:
        """Return the base classifiers, in the order of the scores that `fit` returns."""
