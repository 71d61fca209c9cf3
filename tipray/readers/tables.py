"""Read outputs from tables: Parquet files, text files and data frames."""

import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import pyarrow as pa

from tipray.data.pool import Chunk, is_evidence_requested
from tipray.filesystem.location import Location, wrap_read_errors
from tipray.readers.arrays import OutputFile
from tipray.readers.output_columns import read_output_matrix
from tipray.readers.predictions import encode_predictions
from tipray.readers.roles import extract_labels
from tipray.readers.table_layout import TableLayout


class TablePart(Protocol):
    """A range of rows of a table, from which columns can be read selectively."""

    @property
    def row_count(self) -> int: ...

    @property
    def version_token(self) -> str: ...

    def iter_batches(
        self, columns: list[str], batch_size: int
    ) -> Iterator[pa.Table | pa.RecordBatch]: ...


@dataclass(frozen=True)
class RowGroups:
    location: Location
    groups: tuple[int, ...]
    row_count: int
    version_token: str

    def iter_batches(self, columns: list[str], batch_size: int) -> Iterator[pa.RecordBatch]:
        with wrap_read_errors(self.location, "Parquet"), self.location.open() as file:
            parquet = open_parquet(
                file, streamed=self.row_count > batch_size or self.location.is_local
            )
            yield from parquet.iter_batches(batch_size, self.groups, columns, use_threads=False)


@dataclass(frozen=True, eq=False)
class InMemoryTable:
    table: pa.Table
    version_token: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def row_count(self) -> int:
        return len(self.table)

    def iter_batches(self, columns: list[str], batch_size: int) -> Iterator[pa.Table]:
        table = self.table.select(columns)
        return (table.slice(start, batch_size) for start in range(0, len(table), batch_size))


def open_parquet(file: pa.NativeFile, *, streamed: bool = False) -> Any:
    import pyarrow.parquet as pq

    return pq.ParquetFile(file, buffer_size=streamed << 22, pre_buffer=not streamed)


def read_part(part: TablePart, names: Sequence[str]) -> pa.Table:
    """Return every row of the columns `names`."""
    batches = part.iter_batches(list(dict.fromkeys(names)), part.row_count)
    return pa.concat_tables(map(pa.table, batches))


@dataclass(frozen=True)
class TableSource:
    """The outputs in one part of a table."""

    part: TablePart
    layout: TableLayout

    @property
    def row_count(self) -> int:
        return self.part.row_count

    @property
    def version_token(self) -> str:
        return self.part.version_token

    def read_column(self, name: str) -> pa.Array | pa.ChunkedArray | None:
        if not (names := self.layout.roles.get_names(name)):
            return None
        table = read_part(self.part, names)
        return table.column(0) if len(names) == 1 else extract_labels(table, names)

    def iter_chunks(self, evidence_names: Sequence[str], max_row_count: int) -> Iterator[Chunk]:
        layout = self.layout
        evidence_columns = {
            name: columns
            for name, columns in layout.evidence_columns.items()
            if is_evidence_requested(name, evidence_names)
        }
        names = [
            *layout.output_columns,
            *(name for columns in evidence_columns.values() for name in columns),
            *layout.passthrough_columns.values(),
            *(layout.roles.get_names("prediction") if layout.prediction_vocabulary else ()),
        ]
        batch_size = min(max_row_count, layout.shard_size)
        for batch in self.part.iter_batches(list(dict.fromkeys(names)), batch_size):
            columns = {name: batch[saved] for name, saved in layout.passthrough_columns.items()}
            if layout.prediction_vocabulary:
                predictions = batch[layout.roles["prediction"]]
                columns |= encode_predictions(predictions, layout.prediction_vocabulary)
            evidence = {
                name: read_output_matrix(batch, saved_names, layout.evidence_widths[name])
                for name, saved_names in evidence_columns.items()
            }
            values = read_output_matrix(batch, layout.output_columns, layout.output_width)
            yield Chunk(values, columns, evidence)


def open_table_parts(layout: TableLayout, parts: Sequence[TablePart]) -> OutputFile:
    sources = [TableSource(part, layout) for part in parts if part.row_count]
    return OutputFile(
        sources, layout.roles.source, layout.declared_kind, layout.classes, layout.label_names
    )


def split_table(table: InMemoryTable, shard_size: int) -> list[InMemoryTable]:
    return [
        InMemoryTable(table.table.slice(start, shard_size), f"{table.version_token} {start}")
        for start in range(0, table.row_count, shard_size)
    ]


def split_row_groups(file: RowGroups, metadata: Any, shard_size: int) -> list[RowGroups]:
    """Join consecutive row groups until they fill a shard. A larger group is streamed."""
    sizes = {group: metadata.row_group(group).num_rows for group in file.groups}
    shards: list[list[int]] = []
    row_count = shard_size
    for group in filter(sizes.get, sizes):
        if (row_count := row_count + sizes[group]) > shard_size:
            shards.append([])
            row_count = sizes[group]
        shards[-1].append(group)
    return [
        RowGroups(
            file.location,
            tuple(groups),
            sum(sizes[group] for group in groups),
            f"{file.version_token} {groups[0]}",
        )
        for groups in shards
    ]
