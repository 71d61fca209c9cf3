"""Rankings by the softmax alone: Gini, maximum probability, margin and entropy.

Gini is 1 - sum(p^2) (Feng et al., 2020). ``msp`` is 1 minus the maximum probability and
``margin`` is 1 minus the difference of the top two, so every score increases with uncertainty.
"""

from dataclasses import dataclass
from functools import partial

from tipray.data.batch import Batch
from tipray.ranking.method import Scores


@dataclass(frozen=True)
class ConfidenceScorer:
    measure: str
    evidence_names = ()
    supports_device = True

    def score(self, batch: Batch) -> Scores:
        scan = batch.scan(all_measures=self.measure != "gini")
        return Scores(scan.uncertainty[self.measure], scan)


def _create_scorer(measure: str, monitor: object, seed: int) -> ConfidenceScorer:
    return ConfidenceScorer(measure)


fit_gini = partial(_create_scorer, "gini")
fit_msp = partial(_create_scorer, "msp")
fit_margin = partial(_create_scorer, "margin")
fit_entropy = partial(_create_scorer, "entropy")
