"""The model's logits with batch-norm statistics re-estimated on the pool."""

from tipray.data.batch import ADAPTED_LOGITS
from tipray.ranking.auto.evidence.logits import Logits


class AdaptedLogits(Logits):
    name = ADAPTED_LOGITS
    is_costly = True
    # Adaptation helps only under shift, so unshifted validation data would give it no weight.
    min_weight = 0.5
