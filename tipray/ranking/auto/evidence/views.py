"""The model's logits on augmented views of the input, such as its mirror image."""

import numpy as np

from tipray.data.batch import VIEWS, Batch
from tipray.ranking.auto.evidence.logits import Logits


class Views(Logits):
    """The mean logits over the views."""

    name = VIEWS
    is_costly = True
    shifts_like_logits = True
    min_weight = 0.0

    def get_logits(self, batch: Batch) -> np.ndarray:
        return batch.evidence[VIEWS].astype(np.float32).mean(1)
