"""DeepFPC (Hwang, Chun and Shin, Electronics 13(1):21, 2024).

Reject, uncertain, accept, and within each by ascending DistFPC: the least, over the predicted
class's error centroids, of Euclidean distance times angle. The paper's ablations keep one factor.

The score is the verdict's level (2, 1, 0) plus a fraction that falls as DistFPC grows.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from tipray.data.batch import Batch
from tipray.kernels import BoxTables, ScanResult
from tipray.ranking.method import Scores, require_monitor
from tipray.ranking.verdicts import compute_verdict_levels, create_verdict_column
from tipray.store.monitor import Monitor

_INFINITY_BITS = np.float32("inf").view(np.int32)


@dataclass(frozen=True)
class DeepFPC:
    boxes: BoxTables
    outside: str
    distance: bool = True
    angle: bool = True
    evidence_names = ()
    supports_device = True

    def score(self, batch: Batch) -> Scores:
        scan = batch.scan(self.boxes, distance=self.distance, angle=self.angle)
        return score_scan(scan, self.outside)


def score_scan(scan: ScanResult, outside: str) -> Scores:
    """Return the scores for the box memberships and distances in `scan`."""
    levels = compute_verdict_levels(scan, outside)
    # The bit pattern of a non-negative float is strictly monotonic, so no ties are added.
    score = (_INFINITY_BITS - scan.dist_fpc.view(np.int32)) * 2.0**-31
    score += levels
    return Scores(
        score, scan, {"verdict": create_verdict_column(levels), "dist_fpc": scan.dist_fpc}
    )


def fit(monitor: Monitor | None, seed: int, distance: bool = True, angle: bool = True) -> DeepFPC:
    monitor = require_monitor(monitor, "deepfpc")
    return DeepFPC(monitor.boxes, monitor.box_options.outside, distance, angle)


fit_distance_only = partial(fit, angle=False)
fit_angle_only = partial(fit, distance=False)
