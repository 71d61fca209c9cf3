"""DeepFPC's boxes and centroids, fitted by k-means on the logits of each class."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tipray.core.errors import TiprayError
from tipray.core.jit import jit_compile
from tipray.core.options import BoxOptions
from tipray.kernels import BoxTables
from tipray.ranking.kmeans import run_kmeans

MAX_AUTO_CLUSTER_COUNT = 20
CLUSTER_SELECTION_ROWS = 2_000
MAX_BOX_BYTES = 4 << 30


@dataclass(frozen=True)
class Clusters:
    """Lower and upper `bounds` (clusters, 2, classes) and `centroids` (clusters, classes)."""

    bounds: np.ndarray
    centroids: np.ndarray


def assign_groups(labels: np.ndarray, prediction: np.ndarray, group_errors_by: str) -> np.ndarray:
    """Return each row's group: 2c for a correct prediction of class c, 2c + 1 for an error."""
    return 2 * (labels if group_errors_by == "true" else prediction) + (labels != prediction)


def compute_max_cluster_count(options: BoxOptions, group_sizes: np.ndarray) -> int:
    """Return the largest cluster count per group whose boxes fit in `MAX_BOX_BYTES`."""
    width = len(group_sizes) // 2
    for max_count in range(MAX_AUTO_CLUSTER_COUNT, 0, -1):
        correct = np.minimum(group_sizes[0::2], options.correct_clusters or max_count).sum()
        errors = np.minimum(group_sizes[1::2], options.error_clusters or max_count).sum()
        if (byte_count := 4 * width * (2 * correct + 3 * errors)) <= MAX_BOX_BYTES:
            return max_count
    raise TiprayError(
        f"boxes for {width:,} classes would take {byte_count / 2**30:,.1f} GiB, and the limit is "
        f"{MAX_BOX_BYTES >> 30} GiB: use fewer clusters (`correct_clusters=`, `error_clusters=`)"
    )


def fit_clusters(
    points: np.ndarray,
    cluster_count: int | None,
    *,
    tau: float,
    seed: int,
    max_count: int = MAX_AUTO_CLUSTER_COUNT,
) -> Clusters:
    """Cluster `points` and return the bounding box and centroid of each cluster.

    If `cluster_count` is None, it is chosen by `tau`, up to `max_count`. There are never more
    clusters than distinct points.
    """
    cluster_count = cluster_count or _choose_cluster_count(points, tau, seed, max_count)
    assignments = run_kmeans(points, cluster_count, seed)[0]
    return Clusters(*_summarize_clusters(points, assignments, assignments.max() + 1))


def _choose_cluster_count(points: np.ndarray, tau: float, seed: int, max_count: int) -> int:
    if len(points) > CLUSTER_SELECTION_ROWS:
        points = points[
            np.random.default_rng(seed).choice(len(points), CLUSTER_SELECTION_ROWS, False)
        ]
    inertia = run_kmeans(points, 1, seed)[1]
    for cluster_count in range(1, max_count):
        # Giving some point its own cluster saves 1 / (points - count) of the inertia, or more.
        if tau * (len(points) - cluster_count) <= 1:
            break
        next_inertia = run_kmeans(points, cluster_count + 1, seed)[1]
        if inertia - next_inertia < tau * inertia or not inertia:
            return cluster_count
        inertia = next_inertia
    return max_count


@jit_compile
def _summarize_clusters(
    points: np.ndarray, assignments: np.ndarray, cluster_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the bounds and the centroid of each cluster that is not empty."""
    width = points.shape[1]
    bounds = np.empty((cluster_count, 2, width), np.float32)
    centroids = np.empty((cluster_count, width), np.float32)
    index = 0
    for cluster in range(cluster_count):
        lower, upper, sums, size = bounds[index, 0], bounds[index, 1], np.zeros(width), 0
        lower[:], upper[:] = np.inf, -np.inf
        for row in range(len(points)):
            if assignments[row] == cluster:
                size += 1
                for column in range(width):
                    lower[column] = min(lower[column], points[row, column])
                    upper[column] = max(upper[column], points[row, column])
                    sums[column] += points[row, column]
        if size:
            for column in range(width):
                centroids[index, column] = sums[column] / size
            index += 1
    return bounds[:index], centroids[:index]


def build_box_tables(groups: Mapping[int, Clusters], width: int) -> BoxTables:
    """Concatenate `groups`, keyed as by `assign_groups`. A missing group has no boxes."""
    empty = Clusters(np.zeros((0, 2, width), np.float32), np.zeros((0, width), np.float32))
    correct, errors = (
        [groups.get(2 * index + is_error, empty) for index in range(width)] for is_error in (0, 1)
    )

    def concat_bounds(classes: list[Clusters]) -> tuple[np.ndarray, np.ndarray]:
        starts = np.cumsum([0, *(len(clusters.bounds) for clusters in classes)], dtype=np.int64)
        return starts, np.concatenate([clusters.bounds for clusters in classes])

    centroids = np.concatenate([clusters.centroids for clusters in errors])
    return BoxTables(*concat_bounds(correct), *concat_bounds(errors), centroids)
