"""A seeded random order, as a baseline."""

from dataclasses import dataclass

from tipray.data.batch import Batch
from tipray.data.ids import hash_ids
from tipray.ranking.method import Scores


@dataclass(frozen=True)
class RandomScorer:
    seed: int
    evidence_names = ()
    supports_device = True

    def score(self, batch: Batch) -> Scores:
        return Scores(hash_ids(batch.ids, f"random {self.seed}") / 2.0**64, batch.scan())


def fit(monitor: object, seed: int) -> RandomScorer:
    return RandomScorer(seed)
