"""The sort order of every ranking: descending score, then descending Gini, then id."""

from bisect import bisect_left
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tipray.core.concurrency import map_in_threads
from tipray.core.jit import jit_compile
from tipray.kernels.arrays import as_read_only

SORT_KEYS = {"score": "descending", "gini": "descending", "id": "ascending"}
# Counting the cores imports joblib, which takes longer than reordering fewer rows.
MIN_ROWS_FOR_THREADS = 50_000


def sort_table(table: pa.Table) -> pa.Table:
    order = pa.array(compute_rank_order(table))
    if len(table) < MIN_ROWS_FOR_THREADS:
        return table.take(order)
    columns = map_in_threads(lambda column: column.combine_chunks().take(order), table.columns)
    return pa.table(list(columns), table.column_names)


def compute_rank_order(table: pa.Table) -> np.ndarray:
    """Return the row indices of `table` in rank order.

    Sorting integers is several times faster than an argsort, so each row's index is packed
    below the leading bits of its score. Only rows that tie on those bits are sorted by the
    whole key.
    """
    index_bits = np.uint64(max(len(table) - 1, 1).bit_length())
    scores = as_read_only(table["score"].to_numpy(), np.float64).view(np.uint64)
    packed = _pack_sort_keys(scores, index_bits)
    packed.sort()
    tied_indices = _unpack_sort_keys(packed, index_bits)
    order = packed.view(np.int64)
    if len(tied_indices):
        rows = order[tied_indices]
        exact_order = pc.sort_indices(
            table.select(list(SORT_KEYS)).take(rows), list(SORT_KEYS.items())
        )
        order[tied_indices] = rows[exact_order.to_numpy()]
    return order


@jit_compile
def _pack_sort_keys(scores: np.ndarray, index_bits: Any) -> np.ndarray:
    sign = np.uint64(1 << 63)
    packed = np.empty(len(scores), np.uint64)
    for index in range(len(scores)):
        bits = scores[index]
        descending = bits if bits > sign else ~(bits | sign)  # -0.0 equals 0.0
        packed[index] = (descending >> index_bits << index_bits) | np.uint64(index)
    return packed


@jit_compile
def _unpack_sort_keys(packed: np.ndarray, index_bits: Any) -> np.ndarray:
    """Reduce `packed` to row indices in place, and return the positions with tied score bits."""
    tied_indices = np.empty(len(packed), np.int64)
    count, ties_previous = 0, False
    for position in range(len(packed)):
        leading = packed[position] >> index_bits
        ties_next = position + 1 < len(packed) and packed[position + 1] >> index_bits == leading
        if ties_previous or ties_next:
            tied_indices[count] = position
            count += 1
        ties_previous = ties_next
        packed[position] -= leading << index_bits
    return tied_indices[:count]


def count_rows_before(sorted_table: pa.Table, bounds: pa.Table) -> np.ndarray:
    """Return, for each row of `bounds`, the number of rows of `sorted_table` ranked before it."""
    descending, bound_scores = -sorted_table["score"].to_numpy(), -bounds["score"].to_numpy()
    counts, ends = (np.searchsorted(descending, bound_scores, side) for side in ("left", "right"))

    def get_tie_key(table: pa.Table, row: int) -> tuple[float, Any]:
        return -table["gini"][row].as_py(), table["id"][row].as_py()

    for bound in np.flatnonzero(ends > counts).tolist():
        tied_range = range(counts[bound], ends[bound])
        counts[bound] += bisect_left(
            tied_range, get_tie_key(bounds, bound), key=lambda row: get_tie_key(sorted_table, row)
        )
    return counts
