"""Concatenate files of outputs, or whole pools, into one pool."""

import posixpath
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tipray.core.concurrency import map_in_threads
from tipray.core.errors import TiprayError
from tipray.core.logging import get_logger
from tipray.data.batch import ALL_EVIDENCE
from tipray.data.columns import DEPLOYED_PREDICTION_COLUMN, format_names
from tipray.data.content_hash import HASH_OF_OUTPUTS
from tipray.data.ids import as_ids, hash_ids
from tipray.data.model_metadata import ModelMetadata
from tipray.data.output_format import (
    MIN_FORMAT_DETECTION_ROWS,
    SIGMOID,
    OutputFormat,
    detect_output_format,
)
from tipray.data.pool import FAILURE_COLUMN, Chunk, OutputSource, Pool, Shard
from tipray.filesystem.location import Location
from tipray.kernels.devices import to_host
from tipray.readers.arrays import OutputFile
from tipray.readers.roles import HEAD_ROW_COUNT
from tipray.readers.table_files import create_empty_data_error

logger = get_logger(__name__)


def concat_output_files(files: Sequence[OutputFile], name: str, expected_kind: str | None) -> Pool:
    """Create a pool from `files`, each with its own output format."""
    if not (files := [file for file in files if file.sources]):
        raise create_empty_data_error(name)
    summaries = list(map_in_threads(_summarize_file, files))
    heads = [head for head, _ in summaries]
    names = [file.name for file in files]
    _check_equal(names, [head.shape[1] for head in heads], "numbers of classes")
    _check_equal(names, [file.classes for file in files], "class columns")
    _check_equal(names, [column_names for _, column_names in summaries], "columns")
    formats = _detect_file_formats(files, heads, expected_kind)
    _check_equal(names, [output_format.kind for output_format in formats], "kinds of output")
    first, kind = files[0], formats[0].kind
    if first.declared_kind is None and first.classes and expected_kind is None:
        logger.info(f"Read the columns {format_names(first.classes)} of {name} as {kind}.")
    if expected_kind is None and any(
        output_format.transform == SIGMOID for output_format in formats
    ):
        logger.info(f"Read the logits of {name} as sigmoid scores, since all are from 0 to 1.")
    shards, start = [], 0
    for file, output_format in zip(files, formats, strict=True):
        for source in file.sources:
            shards.append(Shard(source, start, source.row_count, output_format))
            start += source.row_count
    origin = ModelMetadata(max(heads[0].shape[1], 2), kind, first.classes)
    return Pool(tuple(shards), origin, name, label_names=first.label_names)


def _summarize_file(file: OutputFile) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return the first rows of outputs, and the names of the other columns."""
    chunk = next(file.sources[0].iter_chunks(ALL_EVIDENCE, HEAD_ROW_COUNT))
    return to_host(chunk.values), tuple(sorted([*chunk.columns, *chunk.evidence]))


def _check_equal(names: Sequence[str], values: Sequence[Any], description: str) -> None:
    for name, value in zip(names, values, strict=True):
        if value != values[0]:
            raise TiprayError(
                f"{names[0]} and {name} have different {description}: "
                f"{values[0]!s:.200} and {value!s:.200}"
            )


def _detect_file_formats(
    files: Sequence[OutputFile], heads: Sequence[np.ndarray], expected_kind: str | None
) -> list[OutputFormat]:
    """Detect each file's format. Files with too few usable rows to tell are judged together."""
    formats: dict[int, OutputFormat] = {}
    small_files = defaultdict(list)
    for index, (file, head) in enumerate(zip(files, heads, strict=True)):
        if np.sum(~np.isnan(head).any(1)) >= MIN_FORMAT_DETECTION_ROWS:
            formats[index] = detect_output_format(
                head, file.declared_kind, file.name, expected_kind
            )
        else:
            small_files[file.declared_kind].append(index)
    for declared_kind, indices in small_files.items():
        head = np.concatenate([heads[index] for index in indices[:HEAD_ROW_COUNT]])
        peers = (formats[index] for index in formats if files[index].declared_kind == declared_kind)
        # A few rows follow a larger file with the same declared kind, unless they contradict it.
        output_format = next(peers, None)
        if output_format is None or _is_contradicted(output_format, head):
            name = files[indices[0]].name
            output_format = detect_output_format(head, declared_kind, name, expected_kind)
        formats |= dict.fromkeys(indices, output_format)
    return [formats[index] for index in range(len(files))]


def _is_contradicted(output_format: OutputFormat, head: np.ndarray) -> bool:
    head = head[~np.isnan(head).any(1)]
    if not len(head):
        return False
    is_normalized = head.shape[1] > 1 and head.min() >= 0 and np.allclose(head.sum(1), 1, 0, 1e-4)
    if is_normalized or len(head) >= MIN_FORMAT_DETECTION_ROWS:
        return True
    return len(output_format.to_logits(head)[1]) == len(head)


@dataclass(frozen=True)
class _ConcatenatedSource:
    """A source of one of several pools, with the columns that all share and optional id prefix."""

    source: OutputSource
    start: int
    id_prefix: str | None
    shared_names: frozenset[str]

    @property
    def row_count(self) -> int:
        return self.source.row_count

    @property
    def version_token(self) -> str:
        return f"{self.source.version_token} {self.id_prefix}"

    def read_column(self, name: str) -> Any | None:
        column = self.source.read_column(name)
        return self._add_prefix(column, 0, self.row_count) if name == "id" else column

    def iter_chunks(self, evidence_names: Sequence[str], max_row_count: int) -> Iterator[Chunk]:
        offset = 0
        for chunk in self.source.iter_chunks(evidence_names, max_row_count):
            columns, evidence = (
                {name: value for name, value in values.items() if name in self.shared_names}
                for values in (chunk.columns, chunk.evidence)
            )
            columns["id"] = self._add_prefix(chunk.columns.get("id"), offset, len(chunk.values))
            offset += len(chunk.values)
            yield replace(chunk, columns=columns, evidence=evidence)

    def _add_prefix(self, ids: Any, offset: int, row_count: int) -> pa.Array:
        ids = as_ids(self.start + offset + np.arange(row_count) if ids is None else ids)
        if self.id_prefix is None:
            return ids
        return pc.binary_join_element_wise(self.id_prefix, ids.cast(pa.string()), "/")


def concat_pools(pools: Sequence[Pool], locations: Sequence[Location], name: str) -> Pool:
    """Concatenate pools of one model. If ids collide, each gets its pool's name as a prefix."""
    if len(set(locations)) < len(locations):
        raise TiprayError(f"{name} names the same directory twice")
    origin = reduce(
        lambda merged, pool: merged.merge(pool.origin, pools[0].name, pool.name),
        pools[1:],
        pools[0].origin,
    )
    if len({pool.origin.hash_source for pool in pools}) > 1:
        origin = replace(origin, hash_source=HASH_OF_OUTPUTS)
    ids = [pool.read_ids() for pool in pools]
    hashes = np.concatenate([hash_ids(pool_ids) for pool_ids in ids])
    needs_prefix = len({part.type for part in ids}) > 1 or len(np.unique(hashes)) < len(hashes)
    root = posixpath.commonpath([location.parent.path for location in locations])
    chunks = [next(pool.shards[0].source.iter_chunks(ALL_EVIDENCE, 1)) for pool in pools]
    has_predictions = [DEPLOYED_PREDICTION_COLUMN in chunk.columns for chunk in chunks]
    _check_equal([pool.name for pool in pools], has_predictions, "uses of a prediction column")
    names = [frozenset([*chunk.columns, *chunk.evidence, FAILURE_COLUMN]) for chunk in chunks]
    shared_names = frozenset.intersection(*names)
    shards, start = [], 0
    for pool, location in zip(pools, locations, strict=True):
        prefix = posixpath.relpath(location.path, root) if needs_prefix else None
        for shard in pool.shards:
            source = _ConcatenatedSource(shard.source, shard.start, prefix, shared_names)
            shards.append(replace(shard, source=source, start=start))
            start += shard.row_count
    skipped_count = sum(pool.skipped_count for pool in pools)
    return Pool(tuple(shards), origin, name, (), skipped_count, pools[0].label_names)
