"""The ``duplicate_of`` column, which needs every shard of a pool."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tipray.core.concurrency import map_in_threads
from tipray.data.content_hash import CONTENT_HASH_COLUMN, HASH_OF_INPUTS
from tipray.data.pool import Pool
from tipray.kernels.row_hash import hash_rows
from tipray.ranking.duplicates import (
    SKETCH_COLUMN,
    SKETCH_LENGTH,
    find_equal_pairs,
    find_near_pairs,
    find_originals,
)
from tipray.store.spill import SpilledTable

DUPLICATE_OF_COLUMN = "duplicate_of"
PRECISION_SAMPLE_ROWS, MAX_COLLISION_FRACTION = 4096, 0.002


@dataclass(frozen=True)
class DuplicateIndex:
    """The pool index of each copy, and the id of the first row that it is a copy of."""

    row_indices: np.ndarray
    original_ids: pa.ChunkedArray | None = None

    def get_column(self, table: pa.Table) -> pa.Array | pa.ChunkedArray:
        """Return the ``duplicate_of`` value for each row of `table`."""
        if self.original_ids is None:
            return pa.nulls(len(table), table["id"].type)
        return self.original_ids.take(pc.index_in(table["row"], pa.array(self.row_indices)))


def find_duplicates(pool: Pool, scores: Sequence[SpilledTable]) -> DuplicateIndex:
    """Find the copies in `scores`, one table per shard. It holds about 120 bytes per row."""
    parts = list(map_in_threads(_read_keys, scores))
    row_indices, hashes, sketches = map(np.concatenate, zip(*parts, strict=True))
    del parts
    pairs = find_equal_pairs(hashes)
    if pairs.size and not _has_identifying_hashes(pool):
        pairs = pairs[:, :0]
    if sketches.size:
        pairs = np.concatenate([pairs, find_near_pairs(sketches)], axis=1)
    if not pairs.size:
        return DuplicateIndex(row_indices[:0])
    copies, originals = find_originals(pairs)
    return DuplicateIndex(row_indices[copies], pool.read_ids().take(row_indices[originals]))


def _read_keys(scores: SpilledTable) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the pool indices, hashes and sketches of `scores`, in the order of the pool."""
    table = scores.read()
    row_indices = table["row"].to_numpy()
    order = np.argsort(row_indices, kind="stable")
    sketches: np.ndarray = np.zeros((len(table), 0), np.int8)
    if SKETCH_COLUMN in table.column_names:
        column = table[SKETCH_COLUMN].take(order).combine_chunks()
        sketches = np.frombuffer(column.buffers()[1], np.int8, len(table) * SKETCH_LENGTH)
        sketches = sketches.reshape(len(table), SKETCH_LENGTH)
    return row_indices[order], table[CONTENT_HASH_COLUMN].to_numpy()[order], sketches


def _has_identifying_hashes(pool: Pool) -> bool:
    """Return whether equal content hashes imply equal inputs.

    Rounded, saturated or very short outputs also coincide by chance. Distinct rows then often
    agree in half of their columns.
    """
    if pool.origin.hash_source == HASH_OF_INPUTS:
        return True
    logits = pool.sample(PRECISION_SAMPLE_ROWS, ()).logits
    distinct_count = len(np.unique(hash_rows(logits)))
    half_count = min(len(np.unique(hash_rows(logits[:, start::2]))) for start in (0, 1))
    # Two classes have one degree of freedom, which collides in a large pool even in float32.
    return logits.shape[1] > 2 and half_count >= (1 - MAX_COLLISION_FRACTION) * distinct_count
