"""The features of a frozen encoder, such as DINOv2."""

from tipray.data.batch import SECOND_OPINION
from tipray.ranking.auto.evidence.features import Features


class SecondOpinion(Features):
    name = SECOND_OPINION
    is_costly = True
