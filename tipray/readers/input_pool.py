"""A pool of inputs, split into shards that any worker can read independently."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import xxhash

from tipray.core.fingerprint import compute_fingerprint
from tipray.data.modality_names import IMAGE
from tipray.filesystem.location import Location
from tipray.readers.fetch import (
    InputFetcher,
    StoredImage,
    read_image_cell,
)
from tipray.readers.tables import TablePart

TARGET_SHARD_COUNT = 64
SHARD_SIZE_RANGE = (32, 2048)
VERSION_TOKEN_COLUMN = "__stamp__"


class InputShard(Protocol):
    @property
    def row_count(self) -> int:
        """Return the row count. For a large tar file it is an estimate until the file is read."""

    @property
    def fingerprint(self) -> str: ...

    @property
    def is_remote(self) -> bool: ...

    def open(self) -> tuple[Iterable[InputFetcher], Callable[[], pa.Table]]:
        """Return a fetcher for each input, and a function that returns the rows afterwards.

        The rows have ``id``, any ``uri``, ``text`` and ``label``, and the passthrough columns.
        """


@dataclass(frozen=True)
class InputPool:
    shards: Sequence[InputShard]
    name: str
    paths: tuple[str, ...] = ()
    skipped_count: int = 0
    label_names: tuple[str, ...] | None = None
    listing: pa.Table | None = None  # every row, if the rows are known before reading
    modality: str = IMAGE

    @property
    def row_count(self) -> int:
        return sum(shard.row_count for shard in self.shards)

    def read_listing(self) -> pa.Table:
        """Return the listing, reading through the shards if it is not known in advance."""
        if self.listing is not None:
            return self.listing
        tables = []
        for fetchers, get_rows in (shard.open() for shard in self.shards):
            deque(fetchers, maxlen=0)
            tables.append(get_rows())
        return pa.concat_tables(tables)


@dataclass(frozen=True, eq=False)
class ListedImages:
    table: pa.Table

    @property
    def row_count(self) -> int:
        return len(self.table)

    @property
    def fingerprint(self) -> str:
        return hash_table(self.table)

    @property
    def is_remote(self) -> bool:
        return not (self.table["uri"][0].as_py() or "/").startswith(("/", "file:"))

    def open(self) -> tuple[Iterable[InputFetcher], Callable[[], pa.Table]]:
        files = zip(
            self.table["uri"].to_pylist(), self.table[VERSION_TOKEN_COLUMN].to_pylist(), strict=True
        )
        fetchers = [StoredImage(uri, version_token) for uri, version_token in files]
        return fetchers, partial(self.table.drop_columns, VERSION_TOKEN_COLUMN)

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickling a slice would serialize the whole listing.
        return ListedImages, (self.table.take(pa.array(range(self.row_count))),)


@dataclass(frozen=True, eq=False)
class InMemoryImages:
    """Images that are in memory, in `column` of `part` from row `start`."""

    part: TablePart
    column: str
    start: int
    table: pa.Table
    is_remote = False

    @property
    def row_count(self) -> int:
        return len(self.table)

    @property
    def fingerprint(self) -> str:
        return compute_fingerprint(self.part.version_token, self.start, self.row_count)

    def open(self) -> tuple[Iterable[InputFetcher], Callable[[], pa.Table]]:
        images = next(self.part.iter_batches([self.column], self.part.row_count))[self.column]
        row_indices = range(self.start, self.start + self.row_count)
        return [
            partial(read_image_cell, images, row, Location.parse(".")) for row in row_indices
        ], lambda: self.table


def hash_table(table: pa.Table) -> str:
    """Return a digest of the column names and values of `table`."""
    # `take` copies the slice, so that no bytes of neighbouring rows are serialized.
    table = table.take(np.arange(len(table))).combine_chunks()
    digests = [xxhash.xxh3_128_hexdigest(batch.serialize()) for batch in table.to_batches()]
    return compute_fingerprint(table.column_names, digests)


def compute_input_shard_size(row_count: int) -> int:
    return min(max(-(-row_count // TARGET_SHARD_COUNT), SHARD_SIZE_RANGE[0]), SHARD_SIZE_RANGE[1])


def split_listing(listing: pa.Table) -> list[ListedImages]:
    step = compute_input_shard_size(len(listing))
    return [ListedImages(listing.slice(start, step)) for start in range(0, len(listing), step)]
