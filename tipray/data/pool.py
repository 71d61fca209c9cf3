"""A pool of saved outputs, split into shards that workers read independently."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tipray.core.concurrency import map_in_threads
from tipray.core.errors import TiprayError
from tipray.core.fingerprint import compute_fingerprint
from tipray.data.batch import ALL_EVIDENCE, VIEWS, Batch
from tipray.data.content_hash import CONTENT_HASH_COLUMN
from tipray.data.ids import as_ids, hash_ids
from tipray.data.model_metadata import ModelMetadata
from tipray.data.output_format import OutputFormat
from tipray.kernels.devices import is_on_device, to_device, to_host
from tipray.kernels.row_hash import hash_rows

VALUES_PER_SHARD = 1 << 24
MAX_SHARD_ROWS = 1 << 19
VALUES_PER_TAKE_CHUNK = 1 << 20
FAILURE_COLUMN = "failure"


def compute_shard_size(width: int) -> int:
    return max(1, min(VALUES_PER_SHARD // max(width, 1), MAX_SHARD_ROWS))


def is_evidence_requested(evidence_name: str, evidence_names: Sequence[str]) -> bool:
    return evidence_name.partition("/")[0] in evidence_names


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows as they were saved. `columns` may hold ``id``, but never the labels."""

    values: np.ndarray
    columns: dict[str, Any] = field(default_factory=dict)
    evidence: dict[str, np.ndarray] = field(default_factory=dict)

    def take(self, indices: np.ndarray) -> Chunk:
        return Chunk(
            self.values[indices],
            {name: column.take(indices) for name, column in self.columns.items()},
            {name: array[indices] for name, array in self.evidence.items()},
        )

    def move(self, on_device: bool) -> Chunk:
        """Return the chunk with its arrays on the GPU if `on_device`, and otherwise on the host."""
        move_array = to_device if on_device else to_host
        evidence = {name: move_array(array) for name, array in self.evidence.items()}
        return replace(self, values=move_array(self.values), evidence=evidence)


class OutputSource(Protocol):
    """A range of rows in one file or array."""

    @property
    def row_count(self) -> int: ...

    @property
    def version_token(self) -> str:
        """A token that changes whenever the content may have changed."""

    def read_column(self, name: str) -> Any | None:
        """Return the whole ``id`` or ``label`` column as saved, or None."""

    def iter_chunks(self, evidence_names: Sequence[str], max_row_count: int) -> Iterator[Chunk]:
        """Yield consecutive chunks, each with at most ``VALUES_PER_SHARD`` values."""


@dataclass(frozen=True)
class Shard:
    """The first `row_count` rows of `source`, which start at index `start` of the pool."""

    source: OutputSource
    start: int
    row_count: int
    output_format: OutputFormat

    @property
    def fingerprint(self) -> str:
        # Stored runs depend on this exact text, so it must not follow Python names.
        form_text = (
            f"Form(kind={self.output_format.kind!r}, takes_log={self.output_format.needs_log!r})"
        ) + self.output_format.transform
        return compute_fingerprint(self.source.version_token, self.start, self.row_count, form_text)

    def read_ids(self) -> pa.Array:
        saved_ids = self.source.read_column("id")
        if saved_ids is None:
            return pa.array(np.arange(self.start, self.start + self.row_count))
        return as_ids(saved_ids[: self.row_count])

    def iter_logit_chunks(self, evidence_names: Sequence[str]) -> Iterator[Chunk]:
        """Yield chunks of logits, with ``id`` and each invalid row's ``failure``."""
        return (
            chunk for chunk, _ in self._iter_converted_chunks(evidence_names, None, MAX_SHARD_ROWS)
        )

    def iter_batches(
        self,
        evidence_names: Sequence[str] = (),
        row_indices: np.ndarray | None = None,
        max_row_count: int = MAX_SHARD_ROWS,
        on_device: bool = False,
    ) -> Iterator[tuple[Batch, pa.Table]]:
        """Yield batches of valid rows, each with the ``id`` and ``reason`` of the invalid ones.

        `row_indices` restricts them to sorted indices of the pool. The arrays are on the GPU if
        `on_device`, and otherwise on the host, wherever the source keeps them.
        """
        chunks = self._iter_converted_chunks(evidence_names, row_indices, max_row_count, on_device)
        for chunk, indices in chunks:
            reasons = chunk.columns.pop(FAILURE_COLUMN)
            table = pa.table(chunk.columns | {"row": indices})
            batch = Batch(chunk.values, table, chunk.evidence)
            failed = pa.table({"id": batch.ids, "reason": reasons})
            if reasons.null_count == len(indices):
                yield batch, failed.schema.empty_table()
            else:
                yield batch.take(np.flatnonzero(reasons.is_null())), failed.drop_null()

    def _iter_converted_chunks(
        self,
        evidence_names: Sequence[str],
        requested_indices: np.ndarray | None,
        max_row_count: int,
        on_device: bool = False,
    ) -> Iterator[tuple[Chunk, np.ndarray]]:
        start, stop = self.start, self.start + self.row_count
        for chunk in self.source.iter_chunks(evidence_names, max_row_count):
            end = min(start + len(chunk.values), stop)
            row_indices = (
                np.arange(start, end)
                if requested_indices is None
                else _select_index_range(requested_indices, start, end)
            )
            if len(row_indices):
                is_whole_chunk = len(row_indices) == len(chunk.values)
                selected = chunk if is_whole_chunk else chunk.take(row_indices - start)
                yield self._validate_chunk(selected.move(on_device), row_indices), row_indices
            if (start := end) == stop:
                return

    def _validate_chunk(self, chunk: Chunk, row_indices: np.ndarray) -> Chunk:
        logits, failures = self.output_format.to_logits(chunk.values)
        evidence = {name: _reshape_evidence(name, array) for name, array in chunk.evidence.items()}
        for name, array in evidence.items():
            failures = (
                dict.fromkeys(_find_non_finite_rows(array), f"NaN or infinity in {name}") | failures
            )
        reasons = pa.nulls(len(row_indices), pa.string())
        if failures:
            reasons = pa.array(map(failures.get, range(len(row_indices))), pa.string())
        if FAILURE_COLUMN in chunk.columns:
            reasons = pc.coalesce(chunk.columns[FAILURE_COLUMN], reasons)
        ids = as_ids(chunk.columns.get("id", row_indices))
        columns = {"id": ids} | chunk.columns | {"id": ids, FAILURE_COLUMN: reasons}
        if CONTENT_HASH_COLUMN not in columns:
            # A logarithm rounds differently between machines, so its argument is hashed.
            is_unconverted = self.output_format == OutputFormat(self.output_format.kind)
            hashes = hash_rows(logits if is_unconverted else chunk.values)
            columns[CONTENT_HASH_COLUMN] = pa.array(hashes)
        return Chunk(logits, columns, evidence)


def _select_index_range(indices: np.ndarray, start: int, stop: int) -> np.ndarray:
    return indices[slice(*np.searchsorted(indices, [start, stop]))]


def _reshape_evidence(name: str, array: np.ndarray) -> np.ndarray:
    array = array if name == VIEWS else array.reshape(len(array), -1)
    return array if array.dtype.kind == "f" else array.astype(np.float32)


def _find_non_finite_rows(array: np.ndarray) -> list[int]:
    # NumPy tests float16 one value at a time, but its exponent bits can be tested in bulk.
    is_half = array.dtype == np.float16
    is_finite = array.view(np.uint16) & 0x7C00 != 0x7C00 if is_half else np.isfinite(array)
    return (
        []
        if is_finite.all()
        else np.flatnonzero(~is_finite.reshape(len(array), -1).all(1)).tolist()
    )


@dataclass(frozen=True, eq=False)
class Pool:
    """Saved outputs in a fixed order. A row's index in it is the ranking's ``row`` column.

    `paths` reopens the pool, and is empty for a pool in memory. `label_names` is the data set's
    name for each integer label.
    """

    shards: tuple[Shard, ...]
    origin: ModelMetadata
    name: str
    paths: tuple[str, ...] = ()
    skipped_count: int = 0
    label_names: tuple[str, ...] | None = None

    @property
    def row_count(self) -> int:
        return sum(shard.row_count for shard in self.shards)

    @property
    def is_on_device(self) -> bool:
        """Whether the outputs are arrays in the memory of a GPU."""
        return is_on_device(getattr(self.shards[0].source, "values", None))

    @cached_property
    def fingerprint(self) -> str:
        return compute_fingerprint([shard.fingerprint for shard in self.shards])

    def __repr__(self) -> str:
        origin = self.origin
        return (
            f"Pool({self.row_count:,} rows of {origin.class_count:,} {origin.kind} in {self.name})"
        )

    def head(self, limit: int | None) -> Pool:
        if limit is None:
            return self
        kept_shards = (shard for shard in self.shards if shard.start < limit)
        shards = tuple(
            replace(shard, row_count=min(shard.row_count, limit - shard.start))
            for shard in kept_shards
        )
        return replace(self, shards=shards)

    def read_ids(self) -> pa.ChunkedArray:
        return pa.chunked_array(list(map_in_threads(Shard.read_ids, self.shards)))

    def iter_batches(self, evidence_names: Sequence[str] = ()) -> Iterator[Batch]:
        """Yield every valid row in order, in batches of bounded size."""
        for shard in self.shards:
            yield from (batch for batch, _ in shard.iter_batches(evidence_names) if len(batch))

    def take(
        self,
        row_indices: np.ndarray,
        evidence_names: Sequence[str] = ALL_EVIDENCE,
        on_device: bool = False,
    ) -> Batch:
        """Return the rows at `row_indices`, in that order, without the invalid ones."""
        requested_indices = np.unique(row_indices).astype(np.int64)
        if not len(requested_indices):
            return self.take(np.zeros(1, np.int64), evidence_names).take(requested_indices)
        # Small chunks reuse their memory, which halves the time on a wide Parquet file.
        max_row_count = VALUES_PER_TAKE_CHUNK // self.origin.class_count
        if self.is_on_device:
            max_row_count = MAX_SHARD_ROWS

        def take_from_shard(shard: Shard) -> list[Batch]:
            indices = _select_index_range(
                requested_indices, shard.start, shard.start + shard.row_count
            )
            return (
                [
                    batch
                    for batch, _ in shard.iter_batches(
                        evidence_names, indices, max_row_count, on_device
                    )
                ]
                if len(indices)
                else []
            )

        batch = Batch.concat(
            [batch for part in map_in_threads(take_from_shard, self.shards) for batch in part]
        )
        return batch.select_pool_rows(row_indices)

    def sample(
        self, count: int, evidence_names: Sequence[str] = ALL_EVIDENCE, on_device: bool = False
    ) -> Batch:
        """Return up to `count` rows, sampled and ordered by a hash of the id."""
        return self.take(self.sample_row_indices(count), evidence_names, on_device)

    def sample_row_indices(self, count: int) -> np.ndarray:
        # Only hashes under this bound can be among the lowest, except with probability 1e-15.
        bound = int(min((count + 8 * count**0.5 + 40) / self.row_count * 2**64, 2**64 - 1))

        def find_lowest_hashes(shard: Shard) -> tuple[np.ndarray, np.ndarray]:
            hashes = hash_ids(shard.read_ids(), "sample")
            row_indices = np.flatnonzero(hashes <= bound)
            return hashes[row_indices], row_indices + shard.start

        parts = zip(*map_in_threads(find_lowest_hashes, self.shards), strict=True)
        hashes, row_indices = (np.concatenate(part) for part in parts)
        return row_indices[np.argsort(hashes)[:count]]

    def check_unique_ids(self) -> None:
        """Raise if two rows have the same id. Uses eight bytes of memory per row."""
        if self.shards[0].source.read_column("id") is None:
            return
        hashes = np.empty(self.row_count, np.uint64)

        def hash_shard_ids(shard: Shard) -> pa.DataType:
            ids = shard.read_ids()
            hashes[shard.start : shard.start + shard.row_count] = hash_ids(ids)
            return ids.type

        if len(set(map_in_threads(hash_shard_ids, self.shards))) > 1:
            raise TiprayError(
                f"the ids of {self.name} are numbers in some files and text in others"
            )
        hashes.sort()
        if len(repeated := hashes[1:][hashes[1:] == hashes[:-1]]):
            all_ids = (shard.read_ids() for shard in self.shards)
            candidates = [ids.filter(np.isin(hash_ids(ids), repeated[:1000])) for ids in all_ids]
            check_unique(pa.chunked_array(candidates), self.name)


def check_unique(ids: pa.ChunkedArray, name: str) -> None:
    """Raise if `ids`, which belong to the data called `name`, contain a duplicate."""
    counts = ids.value_counts()
    if len(counts) < len(ids):
        repeated = counts[int(np.argmax(counts.field("counts").to_numpy() > 1))].as_py()
        raise TiprayError(
            f"{name} has duplicate ids: {repeated['values']!r} appears {repeated['counts']} times"
        )
