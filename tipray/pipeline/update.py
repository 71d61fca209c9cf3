"""Updating saved outputs: infer the new and changed inputs, and copy the other rows.

The result has the same parts, in the same order, as inference on the whole pool would write.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress, repeat

import numpy as np
import pyarrow as pa

from tipray.core.concurrency import Mapper, map_in_threads, map_with_prefetch
from tipray.core.errors import TiprayError
from tipray.core.fingerprint import compute_fingerprint
from tipray.core.logging import get_logger
from tipray.core.progress import track_progress
from tipray.data.batch import ALL_EVIDENCE
from tipray.data.content_hash import CONTENT_HASH_COLUMN, find_indices, hash_input
from tipray.data.ids import as_ids
from tipray.data.inputs import InvalidInputError
from tipray.data.modality_names import TRUNCATED_COLUMN
from tipray.data.pool import FAILURE_COLUMN, Chunk
from tipray.filesystem.location import Location
from tipray.pipeline.infer import Inference, compute_file_versions, split_finished_jobs
from tipray.pipeline.infer_shard import FETCH_THREAD_COUNT, InferenceJob
from tipray.pipeline.inline_scoring import InlineScoring
from tipray.pipeline.workspace import Workspace
from tipray.readers.fetch import InputFetcher
from tipray.readers.input_pool import InputPool, InputShard, ListedImages, split_listing
from tipray.runs.lineage import compute_input_keys
from tipray.store.manifest import WORK_DIRECTORY, read_arrays, read_table, try_read_manifest
from tipray.store.outputs import (
    FILE_VERSIONS_KEY,
    OutputPart,
    OutputsManifest,
    read_outputs_manifest,
)
from tipray.store.outputs_writer import OutputsWriter, PendingOutputs

logger = get_logger(__name__)

UNKNOWN_HASH = 0  # of an input that could not be read, or need not be


def infer_or_update(
    workspace: Workspace,
    inference: Inference,
    pool: InputPool,
    directory: Location,
    scoring: InlineScoring | None = None,
) -> PendingOutputs:
    """Return the outputs of `pool`. With ``workspace.update``, reuse the rows in `directory`."""
    if not workspace.update or not (try_read_manifest(directory) or {}).get("finished"):
        return inference.run(pool, directory, scoring)
    previous = read_outputs_manifest(directory)
    if previous.model_fingerprint == inference.predictor.fingerprint:
        return _update_outputs(inference, pool, directory, previous)
    if not workspace.overwrite:
        try:
            inference.origin.merge(previous.origin, "the model", str(directory))
        except TiprayError as error:
            raise TiprayError(f"{error}. To infer every input, pass `overwrite=True`") from None
    reason = "other options or model code" if previous.model_fingerprint else "no input hashes"
    logger.info(f"Inferring every input, because the outputs in {directory} have {reason}.")
    return inference.run(pool, directory, scoring)


def _update_outputs(
    inference: Inference, pool: InputPool, directory: Location, previous: OutputsManifest
) -> PendingOutputs:
    """Return the outputs of `pool`, reusing the unchanged rows of `previous` in `directory`."""
    writer, mapper = OutputsWriter(directory), inference.executor.map
    _, jobs = split_finished_jobs(inference.create_jobs(pool.shards, writer, is_scored=False))
    inference.check_disk_space(writer, sum(job.shard.row_count for job in jobs))
    stored = _StoredRows.read(directory, previous)
    plans = _plan_shards(jobs, stored, mapper)

    masks = [plan.source_indices < 0 for plan in plans]
    missing_count = sum(int(mask.sum()) for mask in masks)
    logger.info(f"Found {missing_count:,} new or changed inputs in {pool.name}.")
    sources = list(stored.parts)
    if missing_count:
        missing_pool = _select_rows(pool, [job.shard for job in jobs], masks)
        new_writer = OutputsWriter(directory / WORK_DIRECTORY / "new")
        reused_count = max(pool.row_count - missing_count, 0)
        results = inference.infer_parts(missing_pool, new_writer, reused_count=reused_count)
        sources += [result.part for result in results]
        if sum(result.part.row_count for result in results) != missing_count:
            raise TiprayError(f"{pool.name} changed during the update: repeat the command")
    next_index = len(stored.hashes)
    for plan, mask in zip(plans, masks, strict=True):
        plan.source_indices[mask] = next_index + np.arange(mask.sum())
        next_index += int(mask.sum())
    with track_progress("Copying", len(plans), "shards") as advance:
        for _ in mapper(partial(_assemble_part, sources), plans):
            advance(1)
    return inference.run(pool, directory, is_update=True)


@dataclass(frozen=True, eq=False)
class _StoredRows:
    """The `parts` of finished outputs, and hashes of each row's id, content and file version."""

    parts: Sequence[OutputPart]
    id_hashes: np.ndarray
    hashes: np.ndarray
    keys: np.ndarray
    file_versions: np.ndarray

    @classmethod
    def read(cls, directory: Location, manifest: OutputsManifest) -> _StoredRows:
        parts = manifest.get_parts(directory)
        read_columns = partial(read_table, columns=["id", CONTENT_HASH_COLUMN])
        table = pa.concat_tables(map_in_threads(read_columns, [part.table_file for part in parts]))
        ids, hashes = table["id"], table[CONTENT_HASH_COLUMN].to_numpy()
        versions = hashes[:0]
        if manifest.file_versions_name:
            versions = read_arrays(directory / manifest.file_versions_name)[FILE_VERSIONS_KEY]
        return cls(
            parts, compute_input_keys(ids, None), hashes, compute_input_keys(ids, hashes), versions
        )

    def find_known_hashes(self, listing: pa.Table) -> tuple[np.ndarray, np.ndarray]:
        """Return the hashes that unchanged files had, and a mask of the files to hash again."""
        indices = find_indices(compute_file_versions(listing), self.file_versions)
        hashes = np.where(indices >= 0, self.hashes[indices], np.uint64(UNKNOWN_HASH))
        id_hashes = compute_input_keys(listing["id"], None)
        may_be_stored = _has_integer_ids(listing) | (find_indices(id_hashes, self.id_hashes) >= 0)
        return hashes, may_be_stored & (hashes == UNKNOWN_HASH)

    def find_rows(self, ids: pa.ChunkedArray, hashes: np.ndarray) -> np.ndarray:
        """Return the index of the stored row that has each input's outputs, or -1."""
        indices = find_indices(compute_input_keys(ids, hashes), self.keys)
        if pa.types.is_integer(ids.type):  # row numbers shift when a file arrives before them
            indices = np.where(indices >= 0, indices, find_indices(hashes, self.hashes))
        return np.where(hashes == UNKNOWN_HASH, -1, indices)


def _has_integer_ids(table: pa.Table) -> bool:
    return pa.types.is_integer(table["id"].type)


@dataclass(frozen=True, eq=False)
class _PartPlan:
    """A `part` to write, with the columns `rows` and the outputs at `source_indices`."""

    part: OutputPart
    rows: pa.Table
    source_indices: np.ndarray


def _plan_shards(
    jobs: Sequence[InferenceJob], stored: _StoredRows, mapper: Mapper
) -> list[_PartPlan]:
    if not jobs:
        return []
    shards = [job.shard for job in jobs]
    masks: Iterable[np.ndarray | None] = repeat(None)
    known_hashes: np.ndarray | np.uint64 = np.uint64(UNKNOWN_HASH)
    if (listing := _concat_listings(shards)) is not None:
        known_hashes, is_unknown = stored.find_known_hashes(listing)
        masks = np.split(is_unknown, np.cumsum([shard.row_count for shard in shards])[:-1])
    results = {}
    with track_progress("Comparing", len(shards), "shards") as advance:
        for index, *result in mapper(
            _hash_shard, list(zip(range(len(shards)), shards, masks, strict=False))
        ):
            results[index] = result
            advance(1)
    tables, hashes = zip(*(results[index] for index in range(len(shards))), strict=True)
    ids = pa.chunked_array([as_ids(table["id"]) for table in tables])
    indices = stored.find_rows(ids, np.concatenate(hashes) | known_hashes)
    shard_indices = np.split(indices, np.cumsum([len(table) for table in tables])[:-1])
    return list(map(_PartPlan, [job.part for job in jobs], tables, shard_indices, strict=True))


def _concat_listings(shards: Sequence[InputShard]) -> pa.Table | None:
    tables = [shard.table for shard in shards if isinstance(shard, ListedImages)]
    return pa.concat_tables(tables) if len(tables) == len(shards) else None


def _hash_shard(job: tuple[int, InputShard, np.ndarray | None]) -> tuple[int, pa.Table, np.ndarray]:
    """Return the job's index, its shard's rows, and the hashes of the inputs in its mask."""
    index, shard, mask = job
    fetchers, read_rows = shard.open()
    selected = fetchers if mask is None else compress(fetchers, mask)
    if shard.is_remote:
        values = list(map_with_prefetch(_hash_fetched_input, selected, FETCH_THREAD_COUNT))
    else:
        values = list(map(_hash_fetched_input, selected))
    rows = read_rows()
    hashes = np.full(len(rows), UNKNOWN_HASH, np.uint64)
    hashes[slice(None) if mask is None else mask] = np.array(values, np.uint64)
    return index, _copy_table(rows), hashes


def _copy_table(table: pa.Table) -> pa.Table:
    """Return a copy of a slice, which would be pickled with the whole table behind it."""
    return table.take(np.arange(len(table)))


def _hash_fetched_input(fetch: InputFetcher) -> int:
    try:
        return hash_input(fetch())
    except InvalidInputError:
        return UNKNOWN_HASH


def _select_rows(
    pool: InputPool, shards: Sequence[InputShard], masks: list[np.ndarray]
) -> InputPool:
    """Return the pool of the rows of `shards` that are in `masks`."""
    if (listing := _concat_listings(shards)) is not None:
        listing = listing.filter(np.concatenate(masks))
        return replace(pool, shards=split_listing(listing), listing=listing)
    pairs = zip(shards, masks, strict=True)
    return replace(
        pool, shards=[_MaskedShard(*pair) for pair in pairs if pair[1].any()], listing=None
    )


@dataclass(frozen=True, eq=False)
class _MaskedShard:
    """The rows of `shard` that are in `mask`."""

    shard: InputShard
    mask: np.ndarray

    @property
    def row_count(self) -> int:
        return int(self.mask.sum())

    @property
    def fingerprint(self) -> str:
        return compute_fingerprint(self.shard.fingerprint, self.mask)

    @property
    def is_remote(self) -> bool:
        return self.shard.is_remote

    def open(self) -> tuple[Iterable[InputFetcher], Callable[[], pa.Table]]:
        fetchers, read_rows = self.shard.open()
        return compress(fetchers, self.mask), lambda: read_rows().filter(self.mask)


def _assemble_part(sources: Sequence[OutputPart], plan: _PartPlan) -> None:
    """Write the planned part from the rows of `sources`, which are indexed consecutively."""
    starts = np.cumsum([0, *(part.row_count for part in sources)])
    order = np.argsort(plan.source_indices, kind="stable")
    indices = plan.source_indices[order]
    part_indices = np.searchsorted(starts, indices, side="right") - 1
    chunks = [
        next(sources[index].iter_chunks(ALL_EVIDENCE, sources[index].row_count)).take(
            indices[part_indices == index] - starts[index]
        )
        for index in (np.unique(part_indices) if len(indices) else [0])
    ]
    inferred_columns = {
        name: pa.chunked_array([chunk.columns[name].combine_chunks() for chunk in chunks])
        for name in (CONTENT_HASH_COLUMN, FAILURE_COLUMN, TRUNCATED_COLUMN)
        if name in chunks[0].columns
    }
    evidence = {
        name: np.concatenate([chunk.evidence[name] for chunk in chunks])
        for name in plan.part.evidence_names
    }
    logits = np.concatenate([chunk.values for chunk in chunks])
    outputs = Chunk(logits, inferred_columns, evidence).take(np.argsort(order))
    columns = dict(zip(plan.rows.column_names, plan.rows.columns, strict=True))
    labels = columns.pop("label", None)
    plan.part.write(replace(outputs, columns=columns | outputs.columns), labels)
