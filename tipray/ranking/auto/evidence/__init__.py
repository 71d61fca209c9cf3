"""The sources of evidence that `auto` combines, one per module.

To add one, implement `source.EvidenceSource` and list it in `SOURCES`.
"""

from tipray.ranking.auto.evidence.adapted_logits import AdaptedLogits
from tipray.ranking.auto.evidence.features import Features
from tipray.ranking.auto.evidence.logits import Logits
from tipray.ranking.auto.evidence.second_logits import SecondLogits
from tipray.ranking.auto.evidence.second_opinion import SecondOpinion
from tipray.ranking.auto.evidence.source import EvidenceSource
from tipray.ranking.auto.evidence.views import Views

SOURCES: dict[str, EvidenceSource] = {
    source.name: source
    for source in (Logits(), Features(), SecondOpinion(), Views(), SecondLogits(), AdaptedLogits())
}
