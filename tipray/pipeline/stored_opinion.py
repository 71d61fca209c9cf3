"""Another model's stored outputs as a second opinion on the same rows, without inference."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from tipray.core.errors import TiprayError
from tipray.core.options import Evidence
from tipray.data.batch import SECOND_LOGITS
from tipray.data.content_hash import CONTENT_HASH_COLUMN, HASH_OF_INPUTS, find_indices
from tipray.data.model_metadata import ModelMetadata
from tipray.data.pool import Chunk, OutputSource, Pool
from tipray.filesystem.location import Location
from tipray.readers.dispatch import open_data
from tipray.runs.lineage import find_id_indices
from tipray.store.manifest import try_read_manifest


def find_opinion_directory(evidence: Evidence | None) -> Location | None:
    """Return the run or outputs directory that ``evidence.second_opinion`` names, if it does."""
    if evidence is None or not evidence.second_opinion:
        return None
    location = Location.parse(evidence.second_opinion)
    return (
        location if (try_read_manifest(location) or {}).get("kind") in ("run", "outputs") else None
    )


def check_no_opinion_directory(evidence: Evidence) -> None:
    """Raise if `evidence` asks inference for a second opinion that is not a model."""
    if directory := find_opinion_directory(evidence):
        raise TiprayError(
            f"`second_opinion=` names the outputs in {directory}, which join only saved outputs: "
            "run `infer` first, and pass its directory as the data"
        )


def join_stored_opinion(pool: Pool, evidence: Evidence | None) -> Pool:
    """Return `pool` with ``second_logits`` from the directory that `evidence` names, if any.

    Rows are matched by content if both pools hash their inputs, and otherwise by id.
    """
    if (directory := find_opinion_directory(evidence)) is None:
        return pool
    other = open_data(directory)
    assert isinstance(other, Pool)
    classes = [
        ModelMetadata(item.origin.class_count, classes=item.origin.classes)
        for item in (pool, other)
    ]
    classes[0].merge(classes[1], pool.name, str(directory))
    rows, other_rows = _read_valid_rows(pool), _read_valid_rows(other)
    if pool.origin.hash_source == other.origin.hash_source == HASH_OF_INPUTS:
        matches = find_indices(
            *(table[CONTENT_HASH_COLUMN].to_numpy() for table in (rows, other_rows))
        )
    else:
        matches = find_id_indices(rows["id"], other_rows["id"])
    if (matches < 0).any():
        raise TiprayError(
            f"`second_opinion=` needs every row of {pool.name}, but {directory} lacks "
            f"{np.sum(matches < 0):,}, such as {rows['id'][int(matches.argmin())].as_py()!r}"
        )
    indices = np.full(pool.row_count, other_rows["row"][0].as_py())  # any will do for failed rows
    indices[rows["row"].to_numpy()] = other_rows["row"].to_numpy()[matches]
    shards = tuple(
        replace(
            shard,
            source=_JoinedSource(shard.source, other, indices[shard.start :][: shard.row_count]),
        )
        for shard in pool.shards
    )
    return replace(pool, shards=shards, paths=())  # without paths, a run stores the joined pool


def _read_valid_rows(pool: Pool) -> pa.Table:
    tables = [
        batch.table.select(["id", "row", CONTENT_HASH_COLUMN]) for batch in pool.iter_batches()
    ]
    if not tables:
        raise TiprayError(f"{pool.name} has no valid row")
    return pa.concat_tables(tables)


@dataclass(frozen=True, eq=False)
class _JoinedSource:
    """The first rows of `source`, each with the logits of `other` at its entry in `indices`."""

    source: OutputSource
    other: Pool
    indices: np.ndarray

    @property
    def row_count(self) -> int:
        return len(self.indices)

    @property
    def version_token(self) -> str:
        return f"{self.source.version_token} {self.other.fingerprint}"

    def read_column(self, name: str) -> Any | None:
        return self.source.read_column(name)

    def iter_chunks(self, evidence_names: Sequence[str], max_row_count: int) -> Iterator[Chunk]:
        start = 0
        for chunk in self.source.iter_chunks(evidence_names, max_row_count):
            indices = self.indices[start : start + len(chunk.values)]
            if len(indices) < len(chunk.values):
                chunk = chunk.take(np.arange(len(indices)))
            if SECOND_LOGITS in evidence_names:
                logits = self.other.take(indices, ()).logits
                chunk = replace(chunk, evidence=chunk.evidence | {SECOND_LOGITS: logits})
            yield chunk
            start += len(indices)
