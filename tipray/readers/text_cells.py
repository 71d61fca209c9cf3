"""Convert the cells of a text table to numbers and lists."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tipray.core.errors import TiprayError

# Only numbers that would be written back unchanged, so that ``007`` stays text.
_INTEGER_PATTERN = r"^(0|-?[1-9]\d{0,18})$"
_DECIMAL_PATTERN = r"(?i)^[-+]?((0|[1-9]\d{0,14})(\.\d*)?|\.\d+)(e[-+]?\d+)?$|^[-+]?(nan|inf)$"
# The reprs that end up in cells: ``np.float32(0.1)``, ``tensor([0.1], device='cuda:0')``.
_REPR_PATTERN = r"(np|numpy)\.\w+\(|(tensor|array)\(|,\s*(dtype|device|grad_fn|shape)=.*|[][()]"
_LIST_PATTERN = r"(?s)^((tensor|array)\()?[\[(].*[\])]$"
_NUMBER_PATTERN = re.compile(r"(?i)\s*[-+\u2212]?(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?\s*")


def is_number(cell: str) -> bool:
    return bool(_NUMBER_PATTERN.fullmatch(cell))


def parse_cells(
    rows: list[list[str]],
    names: Sequence[str],
    has_decimal_commas: bool,
    may_end_with_totals: bool,
    source: str,
) -> tuple[pa.Table, pa.Table, pa.Table]:
    """Return the `texts`, `typed` and `numeric` views of a ``TextTable``.

    All cells are parsed as one array, so that a table with thousands of columns is not slow.
    """
    if not names:
        return (pa.table({}),) * 3
    width, height = len(names), len(rows)
    cells = pc.list_slice(pa.array(rows, pa.list_(pa.string())), 0, width, 1, True).flatten()
    cells = pc.utf8_trim_whitespace(cells.take(np.arange(len(cells)).reshape(-1, width).T.ravel()))
    cells = pc.if_else(pc.equal(cells, ""), None, cells)
    numbers = _parse_decimals(cells, has_decimal_commas)
    is_filled, is_decimal, is_integer = (
        mask.to_numpy(zero_copy_only=False).reshape(width, height)
        for mask in (
            cells.is_valid(),
            numbers.is_valid(),
            pc.match_substring_regex(cells, _INTEGER_PATTERN).fill_null(False),
        )
    )
    row_count = height
    if may_end_with_totals:
        matrix = numbers.to_numpy(zero_copy_only=False).reshape(width, height)
        row_count -= _ends_with_totals(matrix, is_decimal, is_integer)
    filled_counts, decimal_counts, integer_counts = (
        mask[:, :row_count].sum(1).tolist() for mask in (is_filled, is_decimal, is_integer)
    )
    views = []
    for index, filled_count in enumerate(filled_counts):
        texts, decimals = (array.slice(index * height, row_count) for array in (cells, numbers))
        typed = numeric = texts
        if filled_count and integer_counts[index] == filled_count:
            typed = numeric = _parse_integers(texts)
        elif filled_count and decimal_counts[index] == filled_count:
            typed = numeric = decimals
        elif 2 * decimal_counts[index] >= filled_count > 0:
            numeric = decimals  # a cell such as "n/a" fails its row, not its class
        elif filled_count:
            typed = numeric = _parse_lists(texts, f"column {names[index]!r} of {source}")
        views.append((texts, typed, numeric))
    text_view, typed_view, numeric_view = (
        pa.table(list(columns), list(names)) for columns in zip(*views, strict=True)
    )
    return text_view, typed_view, numeric_view


def _ends_with_totals(matrix: np.ndarray, is_decimal: np.ndarray, is_integer: np.ndarray) -> bool:
    """Return whether the last cell of each column of decimals is the sum of those above it."""
    columns = matrix[(is_decimal & ~is_integer).any(1) & is_decimal[:, -1]]
    sums = np.nansum(columns[:, :-1], axis=1)
    return bool(len(columns)) and np.allclose(columns[:, -1], sums, 1e-3, 0.01)


def _parse_integers(texts: pa.Array) -> pa.Array:
    try:
        return texts.cast(pa.int64())
    except pa.ArrowInvalid:  # out of range
        return texts


def _parse_decimals(texts: pa.Array, has_decimal_commas: bool) -> pa.Array:
    """Return float64 values, with null for a cell that is not a number."""
    texts = pc.replace_substring(texts, "\u2212", "-")
    if has_decimal_commas:
        texts = pc.replace_substring(texts, ",", ".")
    is_decimal = pc.match_substring_regex(texts, _DECIMAL_PATTERN)
    return pc.if_else(is_decimal, texts, None).cast(pa.float64())


def _parse_lists(texts: pa.Array, description: str) -> pa.Array:
    """Return cells such as ``[0.1, 0.9]`` as lists of numbers, or `texts` if they are not."""
    if 2 * pc.sum(pc.match_substring_regex(texts[:100], _LIST_PATTERN), min_count=0).as_py() <= len(
        texts[:100].drop_null()
    ):
        return texts
    contents = pc.utf8_trim(pc.replace_substring_regex(texts, _REPR_PATTERN, ""), ", \r\n")
    lists = pc.split_pattern_regex(contents, r"[,\s]+")
    items = lists.flatten()
    numbers = _parse_decimals(items, has_decimal_commas=False)
    if 2 * numbers.null_count > len(numbers):
        return texts
    if pc.any(pc.equal(items, "...")).as_py():
        raise TiprayError(
            f"the arrays in {description} are truncated with '...', so their values are lost: "
            "save them as Parquet, or with `tolist()`"
        )
    return pa.ListArray.from_arrays(lists.offsets, numbers, mask=lists.is_null())
