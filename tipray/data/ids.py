"""Row ids (int64 or strings), and a hash of them that is the same on every machine."""

from typing import Any

import numba
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tipray.core.errors import TiprayError, summarize_error
from tipray.core.fingerprint import compute_fingerprint
from tipray.core.jit import jit_compile
from tipray.data.columns import POOL_ROLE_NAMES, normalize_column_name
from tipray.kernels.arrays import as_read_only
from tipray.kernels.devices import to_host


def as_arrow_array(values: Any, name: str) -> pa.Array:
    """Convert a list or a NumPy, CuPy, torch, pandas, Polars or Arrow column to one array."""
    try:
        if hasattr(values, "detach"):
            values = values.detach().cpu().numpy()
        values = to_host(values)
        if isinstance(values, np.ndarray) and values.ndim == 2 and values.shape[1] == 1:
            values = values[:, 0]
        if hasattr(values, "to_arrow"):
            values = values.to_arrow()
        if not isinstance(values, pa.Array | pa.ChunkedArray):
            values = pa.array(values, from_pandas=True)
        if isinstance(values, pa.ChunkedArray):
            values = values.combine_chunks()
    except (pa.ArrowException, TypeError, OverflowError) as error:
        raise TiprayError(
            f"{name} must have one value per row: {summarize_error(error)}"
        ) from error
    return values.cast(_get_canonical_type(values.type))


def as_arrow_table(frame: Any) -> pa.Table:
    """Convert a pandas or Polars data frame, or a Hugging Face data set, to a table."""
    try:
        if hasattr(frame, "with_format"):
            frame = frame.with_format("arrow")[:]
        frame = _add_index_as_ids(frame)
        table = pa.table(frame.to_arrow() if hasattr(frame, "to_arrow") else frame)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise TiprayError(f"cannot read the data frame: {summarize_error(error)}") from error
    columns = [column.with_type(_get_canonical_type(column.type)) for column in table.schema]
    return table.cast(pa.schema(columns, table.schema.metadata))


def _add_index_as_ids(frame: Any) -> Any:
    """Turn the named index of a pandas frame into a column and, if it is unique, into the ids."""
    index: Any = getattr(frame, "index", None)
    if getattr(index, "name", None) is None or index.name in frame.columns:
        return frame
    frame = frame.reset_index()
    names = set(map(normalize_column_name, frame.columns))
    is_valid = (
        index.is_unique and not index.hasnans and index.inferred_type in ("integer", "string")
    )
    return frame.assign(id=index) if is_valid and names.isdisjoint(POOL_ROLE_NAMES["id"]) else frame


def _get_canonical_type(column_type: pa.DataType) -> pa.DataType:
    """Return the equivalent type that every Arrow compute function supports."""
    if pa.types.is_dictionary(column_type):
        return _get_canonical_type(column_type.value_type)
    replacements = {
        pa.string_view(): pa.large_string(),
        pa.binary_view(): pa.large_binary(),
        pa.float16(): pa.float32(),
    }
    return next((new for old, new in replacements.items() if old == column_type), column_type)


def as_ids(values: Any) -> pa.Array:
    ids = as_arrow_array(values, "ids")
    if ids.null_count:
        raise TiprayError(f"{ids.null_count:,} rows have no id")
    is_numeric = pa.types.is_integer(ids.type) or pa.types.is_floating(ids.type)
    try:
        return ids.cast(pa.int64() if is_numeric else pa.string())
    except pa.ArrowException as error:
        raise TiprayError(f"ids must be int64 or strings: {summarize_error(error)}") from error


def cast_ids(values: Any, id_type: pa.DataType) -> pa.Array:
    """Cast `values` to `id_type`, with null for a string that is not a valid integer id."""
    ids = as_ids(values)
    if ids.type == pa.string() and id_type == pa.int64():
        texts = pc.utf8_trim_whitespace(ids).to_pylist()
        return pa.array([_parse_int64(text) for text in texts], id_type)
    return ids.cast(id_type)


def _parse_int64(text: str) -> int | None:
    digits = text.removesuffix(".0")
    return (
        int(digits) if digits.removeprefix("-").isdecimal() and abs(int(digits)) < 2**63 else None
    )


def hash_ids(ids: pa.Array | pa.ChunkedArray, salt: str = "") -> np.ndarray:
    """Return a uniform uint64 hash of each id. Different salts give independent orders."""
    if isinstance(ids, pa.ChunkedArray):
        ids = ids.chunk(0) if ids.num_chunks == 1 else ids.combine_chunks()
    seed = np.uint64(int(compute_fingerprint(salt), 16))
    if pa.types.is_integer(ids.type):
        return _hash_numbers(as_read_only(ids.to_numpy().view(np.uint64), np.uint64), seed)
    _, offsets, text = ids.buffers()
    bounds = np.frombuffer(offsets or b"", np.int32)[ids.offset : ids.offset + len(ids) + 1]
    characters = np.frombuffer(text or b"", np.uint8)
    return _hash_strings(as_read_only(characters, np.uint8), as_read_only(bounds, np.int32), seed)


@numba.njit(inline="always")
def _mix_bits(value: Any) -> Any:
    """Apply SplitMix64's finalizer. It is a bijection, so integer ids never collide."""
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@jit_compile
def _hash_numbers(numbers: np.ndarray, seed: Any) -> np.ndarray:
    hashes = np.empty(len(numbers), np.uint64)
    for index in range(len(numbers)):
        hashes[index] = _mix_bits(numbers[index] * np.uint64(0x9E3779B97F4A7C15) + seed)
    return hashes


@jit_compile
def _hash_strings(text: np.ndarray, bounds: np.ndarray, seed: Any) -> np.ndarray:
    hashes = np.empty(max(len(bounds) - 1, 0), np.uint64)
    for index in range(len(hashes)):
        state = seed
        for position in range(bounds[index], bounds[index + 1]):
            state = (state ^ np.uint64(text[position])) * np.uint64(0x9E3779B97F4A7C15)
            state ^= state >> np.uint64(32)
        hashes[index] = _mix_bits(state)
    return hashes
