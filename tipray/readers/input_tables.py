"""Pools whose inputs are in a table: a column of text, or whole rows."""

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tipray.core.errors import TiprayError
from tipray.core.fingerprint import compute_fingerprint
from tipray.data.columns import format_names, is_text_type
from tipray.data.modality_names import TABLE, TEXT
from tipray.readers.fetch import InputFetcher, PrefetchedInput
from tipray.readers.image_tables import concat_listings, extract_metadata_columns
from tipray.readers.input_pool import InputPool, compute_input_shard_size, hash_table
from tipray.readers.table_layout import TableLayout
from tipray.readers.tables import InMemoryTable, RowGroups, TablePart, read_part
from tipray.readers.text_files import append_text_column

_read_lock = threading.Lock()


@dataclass(frozen=True)
class InputTable:
    """One file or data frame whose `layout` has the role ``text`` or ``inputs``."""

    layout: TableLayout
    parts: Sequence[TablePart]

    @property
    def modality(self) -> str:
        return TEXT if "text" in self.layout.roles else TABLE

    @property
    def input_columns(self) -> tuple[str, ...]:
        return self.layout.roles.columns["text" if self.modality == TEXT else "inputs"]


@dataclass(slots=True, eq=False)
class TableRow:
    """Row `index` of `table`. Its buffer is `encoded_values`, which the content hash covers."""

    table: pa.Table
    index: int
    encoded_values: bytes

    def __buffer__(self, flags: int) -> memoryview:
        return memoryview(self.encoded_values)

    def __call__(self) -> TableRow:
        return self  # a row is its own fetcher

    def __reduce__(self) -> tuple[object, ...]:
        return TableRow, (self.table, self.index, self.encoded_values)


@dataclass(frozen=True, eq=False)
class TableShard:
    """The inputs in `input_columns` of `part` from row `start`, with their other columns `rows`."""

    modality: str
    part: TablePart
    input_columns: tuple[str, ...]
    start: int
    rows: pa.Table
    is_remote = False  # one read serves the whole shard

    @property
    def row_count(self) -> int:
        return len(self.rows)

    @property
    def fingerprint(self) -> str:
        source = self.part.version_token, self.start, self.input_columns
        return compute_fingerprint(self.modality, source, hash_table(self.rows))

    def open(self) -> tuple[Iterable[InputFetcher], Callable[[], pa.Table]]:
        if isinstance(self.part, RowGroups):
            with _read_lock:
                inputs = _read_row_groups(self.part, self.input_columns)
        else:
            inputs = read_part(self.part, self.input_columns)
        inputs = _copy_rows(inputs, self.start, self.row_count)
        if self.modality == TEXT:
            texts = _as_texts(inputs)
            fetchers = list(map(PrefetchedInput, texts.fill_null("").to_pylist()))
            return fetchers, partial(append_text_column, self.rows, texts)
        rows = zip(*(column.to_pylist() for column in inputs.columns), strict=True)
        return [
            TableRow(inputs, index, repr(values).encode()) for index, values in enumerate(rows)
        ], lambda: self.rows


def create_table_pool(tables: Sequence[InputTable], name: str, limit: int | None) -> InputPool:
    """Create one pool of the rows of `tables`, without reading the texts of a Parquet file."""
    first = tables[0]
    for table in tables:
        if first.modality != table.modality or (
            table.modality == TABLE and table.input_columns != first.input_columns
        ):
            raise TiprayError(
                f"the files of {name} have different inputs: {format_names(first.input_columns)} "
                f"and {format_names(table.input_columns)}"
            )
    sources = [(table, part) for table in tables for part in table.parts]
    listings = [_read_listing(table.layout, part) for table, part in sources]
    listing = concat_listings(listings, name)[:limit].drop_columns("uri")
    shard_size, offset, shards = compute_input_shard_size(len(listing)), 0, []
    for table, part in sources:
        part_rows = listing[offset : offset + part.row_count]
        shards += [
            _create_shard(table, part, start, _copy_rows(part_rows, start, shard_size))
            for start in range(0, len(part_rows), shard_size)
        ]
        offset += part.row_count
    label_names = first.layout.label_names
    return InputPool(
        shards, name, label_names=label_names, listing=listing, modality=first.modality
    )


def parse_input_cells(table: pa.Table, names: Sequence[str]) -> pa.Table:
    """Convert the cells ``NA``, ``True`` and ``007`` in the columns `names`, as pandas does.

    A model over columns was most likely trained on what ``read_csv`` returned.
    """
    from pyarrow import csv

    missing_values = pa.array([*csv.ConvertOptions().null_values, "None", "<NA>"])
    for name in names:
        if is_text_type((cells := table[name]).type):
            cells = pc.if_else(pc.is_in(cells, missing_values), None, cells)
            for column_type in (pa.int64(), pa.float64(), pa.bool_()):
                with suppress(pa.ArrowInvalid):
                    cells = cells.cast(column_type)
                    break
            table = table.set_column(table.column_names.index(name), name, cells)
    return table


def _read_listing(layout: TableLayout, part: TablePart) -> pa.Table:
    names = [*layout.roles.get_names("id", "label"), *layout.passthrough_columns.values()]
    columns = extract_metadata_columns(read_part(part, names), layout) if names else {}
    return pa.table(columns | {"uri": pa.nulls(part.row_count)})  # a table needs one column


def _create_shard(table: InputTable, part: TablePart, start: int, rows: pa.Table) -> TableShard:
    if isinstance(part, InMemoryTable):
        # The shard carries only its own inputs, and is named by them, so that a run can resume.
        inputs = _copy_rows(part.table.select(table.input_columns), start, len(rows))
        part, start = InMemoryTable(inputs, hash_table(inputs)), 0
    return TableShard(table.modality, part, table.input_columns, start, rows)


@lru_cache(maxsize=2)
def _read_row_groups(part: RowGroups, names: tuple[str, ...]) -> pa.Table:
    """Read a row group once for all its shards, which may be hundreds."""
    return read_part(part, names)


def _copy_rows(table: pa.Table, start: int, row_count: int) -> pa.Table:
    """Return a copy, because a slice is pickled with the whole table behind it."""
    table = table.slice(start, row_count)
    return table.take(np.arange(len(table)))


def _as_texts(inputs: pa.Table) -> pa.ChunkedArray:
    try:
        return inputs.column(0).cast(pa.string())
    except pa.ArrowException as error:
        column = inputs.schema.field(0)
        raise TiprayError(f"expected text in column {column.name!r}, got {column.type}") from error
