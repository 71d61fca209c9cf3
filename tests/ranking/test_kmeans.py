import numpy as np
import pytest
from sklearn.cluster import KMeans

from tipray.ranking.kmeans import MAX_GRAM_POINT_COUNT, run_kmeans


@pytest.mark.parametrize(
    ("point_count", "width", "cluster_count"),
    [(40, 1000, 12), (MAX_GRAM_POINT_COUNT, 10, 32), (100, 2, 3)],
)
def test_small_groups_have_the_inertia_of_scikit_learn(point_count, width, cluster_count):
    inertias, expected_inertias = [], []
    for seed in range(10):
        points = np.random.default_rng(seed).normal(50, 2, (point_count, width)).astype(np.float32)
        assignments, inertia = run_kmeans(points, cluster_count, seed)
        centers = np.array([points[assignments == index].mean(0) for index in range(cluster_count)])
        square_distances = np.square(points[:, None] - centers).sum(2)
        assert np.array_equal(square_distances.argmin(1), assignments)
        assert inertia == pytest.approx(square_distances.min(1).sum(), rel=1e-4)
        inertias.append(inertia)
        expected_inertias.append(KMeans(cluster_count, random_state=seed).fit(points).inertia_)
    assert np.mean(inertias) == pytest.approx(np.mean(expected_inertias), rel=0.02)


def test_duplicate_points_share_a_cluster():
    distinct_points = np.random.default_rng(0).normal(size=(6, 20)).astype(np.float32)
    assignments, _ = run_kmeans(np.repeat(distinct_points, 5, axis=0), 5, seed=0)
    assert (assignments.reshape(6, 5) == assignments[::5, None]).all()
    assert len(set(assignments)) == 5
