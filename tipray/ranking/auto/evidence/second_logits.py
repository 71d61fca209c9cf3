"""The logits of a second classifier with the same classes, or of another run on the same pool."""

from tipray.data.batch import SECOND_LOGITS
from tipray.ranking.auto.evidence.logits import Logits


class SecondLogits(Logits):
    name = SECOND_LOGITS
    is_costly = True
    min_weight = 0.0
