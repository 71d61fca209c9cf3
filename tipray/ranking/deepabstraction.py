"""DeepAbstraction: reject, uncertain, accept, and within each by descending Gini.

The score is the verdict's level (2, 1, 0) plus Gini. Ranking breaks ties by Gini itself, so
values too small to survive that sum still count.
"""

from dataclasses import dataclass

from tipray.data.batch import Batch
from tipray.kernels import BoxTables, ScanResult
from tipray.ranking.method import Scores, require_monitor
from tipray.ranking.verdicts import compute_verdict_levels, create_verdict_column
from tipray.store.monitor import Monitor


@dataclass(frozen=True)
class DeepAbstraction:
    boxes: BoxTables
    outside: str
    evidence_names = ()
    supports_device = True

    def score(self, batch: Batch) -> Scores:
        return score_scan(batch.scan(self.boxes, distance=False, angle=False), self.outside)


def score_scan(scan: ScanResult, outside: str) -> Scores:
    """Return the scores for the box memberships in `scan`."""
    levels = compute_verdict_levels(scan, outside)
    return Scores(
        levels + scan.uncertainty["gini"], scan, {"verdict": create_verdict_column(levels)}
    )


def fit(monitor: Monitor | None, seed: int) -> DeepAbstraction:
    monitor = require_monitor(monitor, "deepabstraction")
    return DeepAbstraction(monitor.boxes, monitor.box_options.outside)
