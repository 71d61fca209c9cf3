"""k-means for one class's logits: greedy k-means++ seeding, then Lloyd's algorithm.

A model with many classes has thousands of small groups, on which scikit-learn's overhead per call
exceeds the arithmetic and holds the GIL. Those are clustered from their Gram matrix, with the
random draws that scikit-learn makes, so both give the same clusters up to rounding.
"""

from functools import cache, lru_cache
from typing import Any

import numpy as np

from tipray.core.jit import jit_compile

MAX_GRAM_POINT_COUNT = 256
MAX_ITERATIONS = 300


def run_kmeans(points: np.ndarray, cluster_count: int, seed: int) -> tuple[np.ndarray, float]:
    """Return each point's cluster index and the inertia. Some indices may be unused."""
    if cluster_count == 1:
        return np.zeros(len(points), np.int64), float(points.var(0).sum() * len(points))
    if (assignments := _assign_distinct_points(points, cluster_count)) is not None:
        return assignments, 0.0
    if len(points) > MAX_GRAM_POINT_COUNT:
        return _run_scikit_learn(points, cluster_count, seed)
    centered = points - points.mean(0, dtype=np.float64)
    gram = centered @ centered.T
    return _run_lloyd(gram, _choose_seeds(gram, _draw_uniforms(cluster_count, seed)))


def _assign_distinct_points(points: np.ndarray, max_count: int) -> np.ndarray | None:
    """Assign one cluster per distinct point, or return None if over `max_count` are needed."""
    clusters: dict[bytes, int] = {}
    assignments = []
    for point in points:  # adding 0.0 normalizes -0.0
        assignments.append(clusters.setdefault((point + np.float32(0)).tobytes(), len(clusters)))
        if len(clusters) > max_count:
            return None
    return np.array(assignments)


def _run_scikit_learn(
    points: np.ndarray, cluster_count: int, seed: int
) -> tuple[np.ndarray, float]:
    from sklearn import config_context
    from sklearn.cluster import KMeans

    # One thread, so that the result is the same on every machine. Classes run in parallel.
    skip_validation = config_context(assume_finite=True, skip_parameter_validation=True)
    with _get_threadpool_controller().limit(limits=1, user_api="openmp"), skip_validation:
        kmeans = KMeans(cluster_count, n_init=1, max_iter=MAX_ITERATIONS, random_state=seed)
        kmeans.fit(points)
    return kmeans.labels_.astype(np.int64), kmeans.inertia_


@cache
def _get_threadpool_controller() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


@lru_cache(maxsize=64)
def _draw_uniforms(cluster_count: int, seed: int) -> np.ndarray:
    """Return a row of candidate draws for each seed. The first seed has only one candidate."""
    rng, candidate_count = np.random.RandomState(seed), 2 + int(np.log(cluster_count))
    first_row = np.full(candidate_count, rng.uniform())
    return np.vstack([first_row, rng.uniform(size=(cluster_count - 1, candidate_count))])


@jit_compile
def _choose_seeds(gram: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
    """Return the indices of the initial centers, by greedy k-means++."""
    point_count = len(gram)
    seeds = np.empty(len(uniforms), np.int64)
    seeds[0] = int(uniforms[0, 0] * point_count)
    nearest = np.full(point_count, np.inf)  # squared distance to the nearest seed
    for step in range(1, len(seeds)):
        total = 0.0
        for point in range(point_count):
            nearest[point] = min(nearest[point], _get_square_distance(gram, point, seeds[step - 1]))
            total += nearest[point]
        best_inertia = np.inf
        for uniform in uniforms[step]:
            candidate, cumulative = 0, nearest[0]
            while cumulative < uniform * total and candidate < point_count - 1:
                candidate += 1
                cumulative += nearest[candidate]
            inertia = 0.0
            for point in range(point_count):
                inertia += min(nearest[point], _get_square_distance(gram, candidate, point))
            if inertia < best_inertia:
                seeds[step], best_inertia = candidate, inertia
    return seeds


@jit_compile
def _get_square_distance(gram: np.ndarray, first: int, second: int) -> float:
    return max(gram[first, first] + gram[second, second] - 2 * gram[first, second], 0.0)


@jit_compile
def _run_lloyd(gram: np.ndarray, seeds: np.ndarray) -> tuple[np.ndarray, float]:
    """Iterate until no point changes cluster. A cluster that loses all its points stays empty."""
    point_count, cluster_count = len(gram), len(seeds)
    assignments = np.full(point_count, -1)
    for cluster in range(cluster_count):
        assignments[seeds[cluster]] = cluster
    inertia = 0.0
    for _ in range(MAX_ITERATIONS):
        products, square_norms, sizes = _sum_clusters(gram, assignments, cluster_count)
        has_converged, inertia = True, 0.0
        for point in range(point_count):
            best_cluster, best_distance = 0, np.inf
            for cluster in range(cluster_count):
                size = sizes[cluster]
                if size > 0:
                    distance = (square_norms[cluster] / size - 2 * products[cluster, point]) / size
                    if distance < best_distance:
                        best_cluster, best_distance = cluster, distance
            has_converged &= assignments[point] == best_cluster
            assignments[point] = best_cluster
            inertia += max(gram[point, point] + best_distance, 0.0)
        if has_converged:
            break
    return assignments, inertia


@jit_compile
def _sum_clusters(
    gram: np.ndarray, assignments: np.ndarray, cluster_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each cluster's sum of points, return its products with all points, its squared norm and
    the cluster's size. An assignment of -1 means no cluster.
    """
    products = np.zeros((cluster_count, len(gram)))
    square_norms, sizes = np.zeros(cluster_count), np.zeros(cluster_count)
    for member in range(len(gram)):
        cluster = assignments[member]
        if cluster >= 0:
            # |sum + x|^2 = |sum|^2 + 2 sum.x + x.x
            square_norms[cluster] += 2 * products[cluster, member] + gram[member, member]
            sizes[cluster] += 1
            for point in range(len(gram)):
                products[cluster, point] += gram[member, point]
    return products, square_norms, sizes
