"""A diagnostic that checks each input against the boxes of its true class.

No user has those labels. It shows what the paper's protocol would score if they leaked in.
"""

import numpy as np

from tipray.kernels import BoxTables


def compute_rank_orders(
    logits: np.ndarray, classes: np.ndarray, boxes: BoxTables
) -> dict[str, np.ndarray]:
    """Return both methods' rank orders when row i is checked against ``classes[i]``."""
    levels, distances = np.ones(len(logits)), np.full(len(logits), np.inf)
    for index in np.unique(classes):
        rows = np.flatnonzero(classes == index)
        correct = slice(*boxes.correct_starts[index : index + 2])
        errors = slice(*boxes.error_starts[index : index + 2])
        levels[rows] += _is_in_any_box(logits[rows], boxes.error_bounds[errors])
        levels[rows] -= _is_in_any_box(logits[rows], boxes.correct_bounds[correct])
        distances[rows] = _compute_dist_fpc(
            logits[rows].astype(np.float64), boxes.centroids[errors]
        )
    exponentials = np.exp(logits - logits.max(axis=1, keepdims=True), dtype=np.float64)
    purity = np.square(exponentials / exponentials.sum(axis=1, keepdims=True)).sum(axis=1)
    return {
        "deepabstraction": np.lexsort((purity, -levels)),
        "deepfpc": np.lexsort((purity, distances, -levels)),
    }


def _is_in_any_box(logits: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    points = logits[:, None]
    return ((points >= bounds[:, 0]) & (points <= bounds[:, 1])).all(axis=2).any(axis=1)


def _compute_dist_fpc(logits: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    centroids = centroids.astype(np.float64)
    norm_products = np.outer(np.linalg.norm(logits, axis=1), np.linalg.norm(centroids, axis=1))
    angles = np.arccos((logits @ centroids.T / norm_products).clip(-1, 1))
    distances = np.linalg.norm(logits[:, None] - centroids, axis=2)
    return (distances * angles).min(axis=1, initial=np.inf)
