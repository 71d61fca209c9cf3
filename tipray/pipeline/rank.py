"""Scoring by shard, and a range-partitioned sort in which no process holds every score."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from tipray.core.concurrency import Mapper, map_in_threads
from tipray.core.fingerprint import compute_fingerprint
from tipray.core.progress import track_progress
from tipray.data.batch import Batch
from tipray.data.columns import DEPLOYED_PREDICTION_COLUMN
from tipray.data.pool import Pool, Shard
from tipray.filesystem.location import Location
from tipray.pipeline.duplicates import DUPLICATE_OF_COLUMN, DuplicateIndex
from tipray.pipeline.failures import FailureCounter, order_probe_shards_first
from tipray.ranking.duplicates import SKETCH_COLUMN
from tipray.ranking.method import Scorer, supports_device
from tipray.ranking.order import SORT_KEYS, count_rows_before, sort_table
from tipray.store.manifest import write_table
from tipray.store.spill import SpilledTable

PARTITION_ROWS = 1 << 20
KEYS_PER_PARTITION = 128
ROW_GROUP_ROWS = 1 << 17
LEADING_COLUMNS = ("id", "rank", "prediction", "class_name", "score", "suggested", "suggested_name")
_DICTIONARY_COLUMNS = ("prediction", "class_name", "verdict", "suggested", "suggested_name")


@dataclass(frozen=True)
class ScoredShard:
    """A shard's scores. On disk they are sorted, and `keys` is a sample of their sort keys."""

    start: int
    ranked_count: int
    scores: SpilledTable
    failed: SpilledTable
    reasons: Counter[str]
    keys: pa.Table | None = None


@dataclass(frozen=True)
class ScoringTask:
    """Scores a shard. With a `work_directory`, the result is cached there under `fingerprint`."""

    scorer: Scorer
    work_directory: Location | None = None
    fingerprint: str = ""
    on_device: bool = False

    def __call__(self, shard: Shard) -> ScoredShard:
        if self.work_directory is None:
            scores, failed = self._score(shard)
            return ScoredShard(
                shard.start,
                len(scores),
                SpilledTable(scores),
                SpilledTable(failed),
                _count_failure_reasons(failed),
            )
        name = compute_fingerprint(self.fingerprint, shard.fingerprint)
        scores_file, failed_file = (
            self.work_directory / f"{name}.scores",
            self.work_directory / f"{name}.failed",
        )
        if scores_file.is_file():
            scores, failed = SpilledTable(scores_file).read(), SpilledTable(failed_file).read()
        else:
            scores, failed = self._score(shard)
            scores = sort_table(scores) if len(scores) else scores
            SpilledTable.write(failed, failed_file)
            SpilledTable.write(scores, scores_file)
        stride = max(PARTITION_ROWS // KEYS_PER_PARTITION, 1)
        sampled_indices = np.arange(
            np.random.default_rng(shard.start).integers(stride), len(scores), stride
        )
        keys = (
            scores.select(list(SORT_KEYS)).take(sampled_indices) if len(sampled_indices) else None
        )
        files = SpilledTable(scores_file), SpilledTable(failed_file)
        return ScoredShard(shard.start, len(scores), *files, _count_failure_reasons(failed), keys)

    def _score(self, shard: Shard) -> tuple[pa.Table, pa.Table]:
        scores, failures = [], []
        on_device = self.on_device and supports_device(self.scorer)
        for batch, failed in shard.iter_batches(self.scorer.evidence_names, on_device=on_device):
            failures.append(failed)
            if len(batch):
                scores.append(self._score_batch(batch))
        return pa.concat_tables(scores or [pa.table({})]), pa.concat_tables(failures)

    def _score_batch(self, batch: Batch) -> pa.Table:
        result = self.scorer.score(batch)
        score = np.asarray(result.score, np.float64)
        if not np.isfinite(score).all():
            raise ArithmeticError(f"{type(self.scorer).__name__} gave a score that is not finite")
        columns = {"id": batch.ids, "prediction": result.scan.prediction, "score": score}
        columns |= {**result.columns, "gini": result.scan.uncertainty["gini"]}
        passthrough_columns = {
            name: batch.table[name]
            for name in batch.table.column_names
            if name not in columns and name != DEPLOYED_PREDICTION_COLUMN
        }
        return pa.table(columns | passthrough_columns)


def _count_failure_reasons(failed: pa.Table) -> Counter[str]:
    return Counter(failed["reason"].to_pylist())


def score_shards(pool: Pool, task: ScoringTask, mapper: Mapper) -> list[ScoredShard]:
    """Return every shard's result, in the order of `pool`."""
    failure_counter, results = FailureCounter(pool.name, pool.row_count), []
    with track_progress("Scoring", pool.row_count) as advance:
        for result in mapper(task, order_probe_shards_first(pool.shards)):
            row_count = result.ranked_count + result.reasons.total()
            failure_counter.add(row_count, result.reasons)
            results.append(result)
            advance(row_count)
    return sorted(results, key=lambda result: result.start)


def collect_failed_rows(results: Sequence[ScoredShard]) -> pa.Table:
    """Return the ``id`` and ``reason`` of the failed rows in `results`."""
    with_failures = [result for result in results if result.reasons] or results[:1]
    return pa.concat_tables(
        result.failed.read() for result in with_failures
    ).replace_schema_metadata()


def rank_tables(
    tables: Sequence[pa.Table],
    classes: Sequence[str] | None,
    duplicates: DuplicateIndex | None,
    first_rank: int = 1,
) -> pa.Table:
    """Sort scored rows, and add their ranks, class names and `duplicates`."""
    table = pa.concat_tables(tables, promote_options="permissive")
    table = sort_table(table.select([name for name in table.column_names if name != SKETCH_COLUMN]))
    columns = dict(zip(table.column_names, table.columns, strict=True))
    columns["rank"] = np.arange(first_rank, first_rank + len(table))
    if duplicates is not None:
        columns[DUPLICATE_OF_COLUMN] = duplicates.get_column(table)
    if "verdict" in columns:
        columns["verdict"] = columns["verdict"].cast(pa.string())
    for index, name in (("prediction", "class_name"), ("suggested", "suggested_name")):
        if classes and index in columns:
            columns[name] = pa.array(classes, pa.string()).take(columns[index])
    return pa.table(
        {name: columns.pop(name) for name in LEADING_COLUMNS if name in columns} | columns
    )


@dataclass(frozen=True)
class _Partition:
    """The same range of keys in every shard's sorted scores."""

    file: Location
    first_rank: int
    ranges: list[tuple[SpilledTable, int, int]]


def _write_partition(
    classes: Sequence[str] | None, duplicates: DuplicateIndex | None, partition: _Partition
) -> int:
    tables = [spill.read(start, stop) for spill, start, stop in partition.ranges]
    table = rank_tables(tables, classes, duplicates, partition.first_rank)
    string_columns = [column.name for column in table.schema if column.type == pa.string()]
    write_table(
        partition.file,
        table,
        row_group_size=ROW_GROUP_ROWS,
        use_dictionary=[name for name in table.column_names if name in _DICTIONARY_COLUMNS],
        compression=dict.fromkeys(string_columns, "zstd"),
        write_statistics=["rank", "score"],
    )
    return len(table)


def _find_partition_offsets(
    bounds: pa.Table, job: tuple[int, SpilledTable]
) -> tuple[int, np.ndarray]:
    return job[0], count_rows_before(job[1].read(), bounds)


def write_ranking(
    results: Sequence[ScoredShard],
    classes: Sequence[str] | None,
    duplicates: DuplicateIndex | None,
    location: Location,
    mapper: Mapper,
) -> list[Location]:
    """Write the ranking as the file `location`, or as files in it, and return them in order."""
    results = [result for result in results if result.ranked_count]
    shard_sizes = np.array([result.ranked_count for result in results])
    inner_offsets = np.zeros((len(results), 0), np.int64)
    if shard_sizes.sum() > PARTITION_ROWS:
        keys = sort_table(
            pa.concat_tables(result.keys for result in results if result.keys is not None)
        )
        partition_count = -(-shard_sizes.sum() // PARTITION_ROWS)
        bounds = keys.take(np.unique(np.arange(1, partition_count) * len(keys) // partition_count))
        jobs = list(enumerate(result.scores for result in results))
        offsets_by_shard = dict(mapper(partial(_find_partition_offsets, bounds), jobs))
        inner_offsets = np.array([offsets_by_shard[index] for index in range(len(results))])
    offsets = np.column_stack([np.zeros_like(shard_sizes), inner_offsets, shard_sizes])
    partitions = []
    for index, (starts, stops) in enumerate(zip(offsets.T[:-1], offsets.T[1:], strict=True)):
        shard_indices = np.flatnonzero(stops > starts)
        ranges = [
            (results[shard].scores, int(starts[shard]), int(stops[shard]))
            for shard in shard_indices
        ]
        if ranges:
            file = location / f"part-{index:05}.parquet" if inner_offsets.size else location
            partitions.append(_Partition(file, int(starts.sum()) + 1, ranges))
    mapper = mapper if len(partitions) > 1 else map_in_threads
    with track_progress("Ranking", int(shard_sizes.sum())) as advance:
        for row_count in mapper(partial(_write_partition, classes, duplicates), partitions):
            advance(row_count)
    return [partition.file for partition in partitions]
