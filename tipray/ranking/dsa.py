"""DSA, distance-based surprise (Kim, Feldt and Yoo, 2019).

With a the nearest training activation of the same predicted class: |x - a| over the distance from
a to the nearest activation of another class. That second distance depends on a alone, so the fit
finds it for every training row, and scoring searches only one class.
"""

from functools import cache

import numpy as np

from tipray.core.concurrency import get_core_count, map_with_prefetch
from tipray.kernels.products import as_contiguous_float32, compute_argmax
from tipray.ranking.activations import (
    PerClassScorer,
    ReferenceActivations,
    fit_per_class,
    group_rows_by_class,
)
from tipray.store.monitor import Arrays, Monitor

ANCHORS_PER_TASK = 512


def _build_search_table(candidates: np.ndarray) -> Arrays:
    """Tabulate `candidates` so that the nearest t maximizes x.t - |t|^2 / 2.

    Centering keeps both terms small, which limits the rounding error.
    """
    center = as_contiguous_float32(candidates.mean(axis=0, dtype=np.float64))
    table = candidates - center
    offsets = as_contiguous_float32(np.einsum("ij,ij->i", table, table, dtype=np.float64) / -2)
    return {"centre": center, "table": table, "offsets": offsets}


def _find_nearest(
    search_table: Arrays, activations: np.ndarray, row_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of, and exact distance to, the nearest table row for each row index."""
    center, table = search_table["centre"], search_table["table"]
    nearest_indices = compute_argmax(
        activations, row_indices, center, table, search_table["offsets"]
    )
    differences = activations[row_indices] - center - table[nearest_indices]
    return nearest_indices, np.sqrt(np.square(differences).sum(axis=1), dtype=np.float64)


def _compute_other_class_distances(activations: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    """Return each row's distance to the nearest row of another predicted class.

    Zeros are replaced by the smallest positive distance. With a single class, all are 1.
    """
    distances = np.full(len(activations), np.inf)
    for index, row_indices in group_rows_by_class(predictions).items():
        search_table = _build_search_table(activations[row_indices])
        other_indices = np.flatnonzero(predictions != index)

        def update_distances(
            start: int,
            search_table: Arrays = search_table,
            other_indices: np.ndarray = other_indices,
        ) -> None:
            anchors = other_indices[start : start + ANCHORS_PER_TASK]
            distances[anchors] = np.fmin(
                distances[anchors], _find_nearest(search_table, activations, anchors)[1]
            )

        list(
            map_with_prefetch(
                update_distances, range(0, len(other_indices), ANCHORS_PER_TASK), get_core_count()
            )
        )
    is_usable = (distances > 0) & np.isfinite(distances)
    return np.where(is_usable, distances, distances[is_usable].min() if is_usable.any() else 1)


def _compute_surprise(
    model: Arrays, activations: np.ndarray, row_indices: np.ndarray
) -> np.ndarray:
    nearest_indices, distances = _find_nearest(model, activations, row_indices)
    return distances / model["margins"][nearest_indices]


def fit(monitor: Monitor | None, seed: int) -> PerClassScorer:
    reference = ReferenceActivations.from_monitor(monitor, "dsa")

    @cache
    def get_margins() -> np.ndarray:
        return _compute_other_class_distances(
            reference.activations, reference.batch.scan().prediction
        )

    def fit_class(activations: np.ndarray, row_indices: np.ndarray) -> Arrays:
        return _build_search_table(activations[row_indices]) | {
            "margins": get_margins()[row_indices]
        }

    return fit_per_class(reference, "dsa-1", fit_class, _compute_surprise)
