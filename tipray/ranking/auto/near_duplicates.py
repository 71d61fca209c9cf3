"""Keep near-identical inputs, such as a video's frames, from dominating a sample or a batch.

Two rows are near-duplicates if they are far closer in the embedding than the validation rows are
at that point, so chance neighbors in an embedding of one or two dimensions seldom count.
"""

import numpy as np

from tipray.kernels.devices import move_like, to_host
from tipray.kernels.linear_algebra import compute_squared_distances

MAX_DUPLICATE_COUNT = 2
BLOCK_ROWS, MAX_COMPARED_ROWS = 256, 4096
NEIGHBOR_COUNT, RADIUS_FRACTION = 3, 1 / 4  # of the distance to that validation neighbor
# Squared radii, as fractions of the mean squared distance between two validation rows.
MAX_SQUARED_RADIUS, MIN_SQUARED_RADIUS = 0.15**2, 1e-4**2
FLOAT32_SQUARED_RADIUS = 1e-5
CHANCE_MARGIN, MIN_DUPLICATED_FRACTION = 10, 0.1


def _compute_squared_radii(embedding: np.ndarray, validation: np.ndarray) -> np.ndarray:
    """Return each row's squared radius, relative to the mean squared distance in `validation`."""
    distances = compute_squared_distances(embedding, move_like(validation, embedding))
    for _ in range(min(NEIGHBOR_COUNT, len(validation)) - 1):  # CuPy partitions row by row
        distances[np.arange(len(distances)), distances.argmin(1)] = np.inf
    spacing = to_host(distances.min(1))
    relative_radii = spacing * RADIUS_FRACTION**2 / _compute_mean_squared_distance(validation)
    return relative_radii.clip(MIN_SQUARED_RADIUS, MAX_SQUARED_RADIUS)


def _compute_mean_squared_distance(embedding: np.ndarray) -> float:
    return float(2 * to_host(embedding.var(0)).sum() + 1e-30)


def find_sample_duplicates(
    embedding: np.ndarray, validation: np.ndarray, dimension: float
) -> np.ndarray:
    """Return a mask of the rows of a random sample that are near-duplicates of an earlier row.

    Rows are compared with one block of anchors at a time, until a block has few duplicates. The
    intrinsic `dimension` of the embedding sets how many neighbors an anchor has by chance.
    """
    chance_count = NEIGHBOR_COUNT * len(embedding) / len(validation) * RADIUS_FRACTION**dimension
    # Covariate shift can contract the whole sample, which does not make its rows copies.
    unit = min(map(_compute_mean_squared_distance, (validation, embedding)))
    is_duplicate, is_unvisited = np.zeros(len(embedding), bool), np.ones(len(embedding), bool)
    while len(anchors := np.flatnonzero(is_unvisited & ~is_duplicate)[:BLOCK_ROWS]):
        is_unvisited[anchors] = False
        radii = _compute_squared_radii(embedding[anchors], validation)
        # Where validation rows coincide too, equal rows are rounded outputs, not copies.
        radii = np.where(radii > FLOAT32_SQUARED_RADIUS, unit * radii, -np.inf).astype(np.float32)
        distances = compute_squared_distances(embedding[anchors], embedding)
        is_near = distances < move_like(radii[:, None], distances)
        is_duplicated = to_host(is_near.sum(1)) > 1 + CHANCE_MARGIN * chance_count
        for anchor, is_copy in zip(
            anchors[is_duplicated], to_host(is_near[np.flatnonzero(is_duplicated)]), strict=True
        ):
            if not is_duplicate[anchor]:
                is_duplicate[anchor + 1 :] |= is_copy[anchor + 1 :]
        if is_duplicated.mean() < MIN_DUPLICATED_FRACTION:
            break
    return is_duplicate


def demote_near_duplicates(
    order: np.ndarray, embedding: np.ndarray, validation: np.ndarray, budget: int
) -> np.ndarray:
    """Return `order`, with surplus copies of the rows in its first `budget` moved to the end."""
    validation = validation.astype(np.float64)
    unit = _compute_mean_squared_distance(validation)
    kept_indices, is_surplus = np.zeros(0, np.int64), np.zeros(len(order), bool)
    for start in range(0, len(order), BLOCK_ROWS):
        if len(kept_indices) >= budget:
            break
        block_indices = order[start : start + BLOCK_ROWS]
        block = embedding[block_indices].astype(np.float64)
        earlier = embedding[kept_indices[-MAX_COMPARED_ROWS:]].astype(np.float64)
        radii = unit * _compute_squared_radii(block, validation)[:, None]
        copy_counts = np.sum(compute_squared_distances(block, earlier) <= radii, 1)
        is_near = compute_squared_distances(block, block) <= radii
        for index in range(len(block)):
            is_surplus[start + index] = copy_counts[index] >= MAX_DUPLICATE_COUNT
            if not is_surplus[start + index]:
                copy_counts += is_near[:, index]
        kept_indices = np.append(kept_indices, block_indices[~is_surplus[start:][:BLOCK_ROWS]])
    return order[np.argsort(is_surplus, kind="stable")]
