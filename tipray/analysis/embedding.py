"""Embed model outputs on the unit sphere, and cluster them there."""

from dataclasses import dataclass

import numpy as np

from tipray.data.batch import FEATURES, Batch
from tipray.kernels.linear_algebra import compute_covariance, normalize_rows

MAX_FIT_ROWS = 6_000
MAX_COVARIANCE_WIDTH = 512
MAX_DIMENSION = 128
RIDGE = 1e-3
# A constant coordinate keeps the distance from the mean, which matters with few dimensions.
CONSTANT_COORDINATE = 2.0
CLUSTER_COUNTS = (6, 16, 48)
MIN_ROWS_PER_CLUSTER = 15
KMEANS_ITERATIONS = 8


@dataclass(frozen=True)
class Embedding:
    """Whitened, unit-length features, or logits if `uses_features` is false.

    Whitening shrinks the few directions that separate the classes, so that a direction that a
    corruption or a new domain adds stands out.
    """

    uses_features: bool
    mean: np.ndarray
    projection: np.ndarray

    @classmethod
    def fit(cls, batch: Batch, *, uses_features: bool) -> Embedding:
        """Fit the whitening on at most ``MAX_FIT_ROWS`` evenly spaced rows of `batch`."""
        values = batch.evidence[FEATURES] if uses_features else batch.logits
        values = values[:: -(-len(values) // MAX_FIT_ROWS)].astype(np.float32)
        width = values.shape[1]
        basis = np.eye(width, dtype=np.float32)
        if width > MAX_COVARIANCE_WIDTH:
            rng = np.random.default_rng(0)
            basis = rng.standard_normal((width, MAX_COVARIANCE_WIDTH), np.float32)
        covariance = compute_covariance((values @ basis).astype(np.float64))
        variances, directions = np.linalg.eigh(covariance)
        top = slice(-min(MAX_DIMENSION, max(len(values) // 8, 1)), None)
        scales = np.sqrt(variances[top].clip(0) + RIDGE * variances[top].mean() + 1e-12)
        projection = basis @ (directions[:, top] / scales)
        return cls(uses_features, values.mean(0), projection.astype(np.float32))

    def transform(self, batch: Batch) -> np.ndarray:
        """Return a float32 array of shape (rows, dimension) with unit-length rows."""
        values = batch.evidence[FEATURES] if self.uses_features else batch.logits
        whitened = (values.astype(np.float32) - self.mean) @ self.projection
        constant = np.full((len(whitened), 1), CONSTANT_COORDINATE, np.float32)
        return normalize_rows(np.hstack([whitened, constant]))


def find_cluster_directions(points: np.ndarray) -> np.ndarray:
    """Return the centroids of spherical k-means at each resolution in ``CLUSTER_COUNTS``.

    Importing scikit-learn takes longer than these iterations do.
    """
    points, rng = points[:MAX_FIT_ROWS], np.random.default_rng(0)
    directions = [points[:0]]
    for count in CLUSTER_COUNTS:
        if count * MIN_ROWS_PER_CLUSTER > len(points):
            break
        centroids = points[rng.choice(len(points), count, replace=False)]
        for _ in range(KMEANS_ITERATIONS):
            membership = np.eye(count, dtype=np.float32)[(points @ centroids.T).argmax(1)]
            centroids = normalize_rows(membership.T @ points)
        directions.append(centroids[centroids.any(1)])
    return np.concatenate(directions)
