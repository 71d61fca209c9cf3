"""Out-of-core box fitting: regroup the logits by class, then cluster each group."""

from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise

import numpy as np
import pyarrow as pa
from threadpoolctl import threadpool_limits

from tipray.core.options import BoxOptions
from tipray.core.progress import track_progress
from tipray.data.outputs import column_to_matrix
from tipray.data.pool import Shard
from tipray.filesystem.location import Location
from tipray.kernels import BoxTables
from tipray.pipeline.labelled_pool import LabelledPool
from tipray.pipeline.workspace import WORK_DIRECTORY, Workspace
from tipray.ranking.boxes import (
    Clusters,
    assign_groups,
    build_box_tables,
    compute_max_cluster_count,
    fit_clusters,
)
from tipray.store.spill import SpilledTable

MAX_VALUES_IN_MEMORY = 1 << 26
VALUES_PER_TASK = 1 << 24
TARGET_TASK_COUNT = 32


@dataclass(frozen=True)
class _GroupedLogits:
    """Logits sorted by group. Group g spans ``group_offsets[g]`` to ``group_offsets[g + 1]``."""

    first_row: int
    logits: SpilledTable
    group_offsets: np.ndarray


type _ClusteringTask = tuple[int, list[_GroupedLogits]]  # the first group, and the logits from it


def fit_boxes(data: LabelledPool, options: BoxOptions, workspace: Workspace) -> BoxTables:
    """Cluster the correct and the misclassified rows of each class into boxes."""
    return BoxFitter(data, options.group_errors_by, workspace).fit(options)


class BoxFitter:
    """Fits boxes to `data` with any number of cluster counts, and regroups its logits only once."""

    def __init__(self, data: LabelledPool, group_errors_by: str, workspace: Workspace) -> None:
        self._pool, self._workspace = data.pool, workspace
        self._class_count = data.pool.origin.class_count
        groups = assign_groups(data.labels, data.prediction, group_errors_by)
        self._groups = np.where(data.labels < 0, -1, groups)
        self._group_sizes = np.bincount(groups[data.labels >= 0], minlength=2 * self._class_count)

    def fit(self, options: BoxOptions) -> BoxTables:
        """Return the boxes for the cluster counts, `tau` and `seed` of `options`."""
        max_cluster_count = compute_max_cluster_count(options, self._group_sizes)
        mapper, tasks = self._workspace.get_mapper(self._pool), self._tasks
        group_count = int(np.count_nonzero(self._group_sizes))
        clusters: dict[int, Clusters] = {}
        with (
            track_progress("Clustering", group_count, "groups") as advance,
            threadpool_limits(1, "blas"),
        ):
            for fitted in mapper(partial(_cluster_groups, options, max_cluster_count), tasks):
                clusters |= fitted
                advance(len(fitted))
        return build_box_tables(clusters, self._class_count)

    @cached_property
    def _tasks(self) -> list[_ClusteringTask]:
        """Ranges of groups with about the same number of rows."""
        pieces, sizes = self._group_logits(), self._group_sizes
        max_task_rows = VALUES_PER_TASK // self._class_count
        rows_per_task = max(min(max_task_rows, int(sizes.sum()) // TARGET_TASK_COUNT), 1)
        _, starts = np.unique((np.cumsum(sizes) - sizes) // rows_per_task, return_index=True)
        return [
            (first_group, [_slice_groups(piece, first_group, end_group) for piece in pieces])
            for first_group, end_group in pairwise([*starts, len(sizes)])
        ]

    def _group_logits(self) -> list[_GroupedLogits]:
        mapper, spill_directory = self._workspace.get_mapper(self._pool), None
        if self._pool.row_count * self._class_count > MAX_VALUES_IN_MEMORY:
            spill_directory = self._workspace.get_writable_directory() / WORK_DIRECTORY
        jobs = [
            (shard, self._groups[shard.start : shard.start + shard.row_count])
            for shard in self._pool.shards
        ]
        pieces: list[_GroupedLogits] = []
        with track_progress("Grouping", len(jobs), "shards") as advance:
            for shard_pieces in mapper(partial(_group_shard, spill_directory), jobs):
                pieces += shard_pieces
                advance(1)
        return sorted(pieces, key=lambda piece: piece.first_row)


def _group_shard(
    spill_directory: Location | None, job: tuple[Shard, np.ndarray]
) -> list[_GroupedLogits]:
    shard, shard_groups = job
    pieces = []
    for batch, _ in shard.iter_batches():
        if len(batch):
            groups = shard_groups[batch.row_indices - shard.start]
            order, class_count = np.argsort(groups, kind="stable"), batch.logits.shape[1]
            logit_column = pa.FixedSizeListArray.from_arrays(
                batch.logits[order].reshape(-1), class_count
            )
            file = spill_directory and spill_directory / f"{batch.row_indices[0]}.logits"
            group_offsets = np.searchsorted(groups[order], np.arange(2 * class_count + 1))
            pieces.append(
                _GroupedLogits(
                    batch.row_indices[0],
                    SpilledTable.write(pa.table({"logits": logit_column}), file),
                    group_offsets,
                )
            )
    return pieces


def _slice_groups(piece: _GroupedLogits, first_group: int, end_group: int) -> _GroupedLogits:
    return _GroupedLogits(
        piece.first_row, piece.logits, piece.group_offsets[first_group : end_group + 1]
    )


def _cluster_groups(
    options: BoxOptions, max_cluster_count: int, task: _ClusteringTask
) -> dict[int, Clusters]:
    first_group, pieces = task
    logits_by_group: dict[int, list[np.ndarray]] = {}
    for piece in pieces:
        if piece.group_offsets[-1] > piece.group_offsets[0]:
            logits = column_to_matrix(
                piece.logits.read(piece.group_offsets[0], piece.group_offsets[-1])["logits"]
            )
            for group, group_logits in enumerate(
                np.split(logits, piece.group_offsets[1:-1] - piece.group_offsets[0]),
                int(first_group),
            ):
                if len(group_logits):
                    logits_by_group.setdefault(group, []).append(group_logits)
    cluster_counts = (options.correct_clusters, options.error_clusters)
    return {
        group: fit_clusters(
            np.concatenate(group_logits),
            cluster_counts[group % 2],
            tau=options.tau,
            seed=options.seed,
            max_count=max_cluster_count,
        )
        for group, group_logits in logits_by_group.items()
    }
