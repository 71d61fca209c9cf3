"""XXH3 checksums, embedded in the files that they protect so that workers write them alone."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from tipray.core.errors import TiprayError
from tipray.filesystem.location import Location

CHECKSUM_KEY = "tipray-xxh3"
_MARKER = CHECKSUM_KEY.encode()
_BLOCK_BYTES = len(_MARKER) + 8
_PARQUET_TRAILER_BYTES = 8  # the footer's length, and the magic number


class DamagedFileError(TiprayError):
    """A stored file differs from what was written."""


def create_damaged_file_error(location: Location, reason: str) -> DamagedFileError:
    return DamagedFileError(f"{location} is damaged: {reason}")


def finish_parquet_file(stream: pa.BufferOutputStream) -> pa.Buffer:
    """Return the Parquet file in `stream`, with a checksum of all its bytes before its footer.

    Nothing refers to that position, so every Parquet reader ignores it, and a program that
    rewrites the table drops it.
    """
    stream.write(bytes(_BLOCK_BYTES))  # the footer moves into this space, which saves a copy
    buffer = stream.getvalue()
    data = np.frombuffer(buffer, np.uint8)
    content = data[:-_BLOCK_BYTES]
    start = _find_footer(content)
    tail = _MARKER + xxhash.xxh3_64_digest(content.data) + content[start:].tobytes()
    data[start:] = np.frombuffer(tail, np.uint8)
    return buffer


def check_parquet_checksum(content: Any, location: Location, *, is_required: bool) -> None:
    """Raise if the Parquet file `content` does not match its checksum, or lacks a required one."""
    data = np.frombuffer(content, np.uint8)
    stop = _find_footer(data)
    start = max(stop - _BLOCK_BYTES, 0)
    block = data[start:stop].tobytes()
    if block.startswith(_MARKER) or is_required:
        digest = xxhash.xxh3_64(data[:start])
        digest.update(data[stop:])
        if block != _MARKER + digest.digest():
            raise create_damaged_file_error(location, "it does not match its checksum")


def compute_arrays_checksum(arrays: Mapping[str, np.ndarray]) -> str:
    """Return a checksum of the names, types, shapes and values of contiguous `arrays`."""
    digest = xxhash.xxh3_64()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(array.reshape(-1).view(np.uint8))
    return digest.hexdigest()


def _find_footer(data: np.ndarray) -> int:
    footer_bytes = int.from_bytes(data[-_PARQUET_TRAILER_BYTES:-4].tobytes(), "little")
    return max(len(data) - _PARQUET_TRAILER_BYTES - footer_bytes, 0)
