"""Open a table, in a file or in memory, as outputs or as a listing of images."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import pyarrow as pa

from tipray.core.errors import TiprayError
from tipray.core.logging import get_logger
from tipray.data.columns import NO_COLUMN
from tipray.filesystem.location import Location, wrap_read_errors
from tipray.readers import image_tables, tables
from tipray.readers.arrays import OutputFile
from tipray.readers.image_tables import ImageListing
from tipray.readers.input_pool import SHARD_SIZE_RANGE, InputPool
from tipray.readers.input_tables import InputTable, create_table_pool, parse_input_cells
from tipray.readers.roles import (
    HEAD_ROW_COUNT,
    ColumnRoles,
    ReadOptions,
    holds_image_paths,
    infer_one_hot_labels,
    infer_path_role,
    resolve_roles,
)
from tipray.readers.table_layout import create_image_layout, detect_table_layout
from tipray.readers.tables import InMemoryTable, RowGroups, TablePart
from tipray.readers.text_tables import TextTable, read_text_table

logger = get_logger(__name__)


def create_empty_data_error(name: str) -> TiprayError:
    return TiprayError(f"{name} is empty: it has no rows")


def get_stated_names(options: ReadOptions) -> list[str]:
    """Return the column names in `options`, which help to find the header of a text file."""
    return [
        name
        for selector in options.columns.values()
        for name in selector.split(",")
        if selector != NO_COLUMN and not name.isdecimal()
    ]


def _read_head(part: TablePart, names: list[str]) -> pa.Table:
    return pa.table(next(part.iter_batches(names, HEAD_ROW_COUNT))) if names else pa.table({})


def open_in_memory_table(
    schema: pa.Schema,
    parts: Sequence[TablePart],
    name: str,
    options: ReadOptions,
    limit: int | None,
) -> OutputFile | InputPool:
    """Open a data frame, or the blocks of a Ray data set."""
    if not (parts := [part for part in parts if part.row_count]):
        raise create_empty_data_error(name)
    layout = detect_table_layout(schema, partial(_read_head, parts[0]), name, options)
    if layout.output_columns:
        if isinstance(parts[0], InMemoryTable):
            parts = tables.split_table(parts[0], layout.shard_size)
        return tables.open_table_parts(layout, parts)
    if layout.has_inputs:
        return create_table_pool([InputTable(layout, parts)], name, limit)
    if "image" in layout.roles:
        return image_tables.create_in_memory_image_pool(layout, schema, parts, limit)
    table = pa.concat_tables(tables.read_part(part, schema.names) for part in parts)
    listing = image_tables.list_manifest_images(table, layout, Location.parse("."))
    return image_tables.create_image_pool([listing], name, limit)


def open_parquet_file(
    location: Location, version_token: str, options: ReadOptions
) -> OutputFile | ImageListing | InputTable:
    with wrap_read_errors(location, "Parquet"), location.open() as file:
        parquet = tables.open_parquet(file)
        schema, metadata = parquet.schema_arrow, parquet.metadata
        if not metadata.num_rows:
            return OutputFile([], str(location))
        groups = tuple(range(metadata.num_row_groups))
        part = RowGroups(location, groups, metadata.num_rows, version_token)
        layout = detect_table_layout(schema, partial(_read_head, part), str(location), options)
        if layout.output_columns:
            parts = tables.split_row_groups(part, metadata, layout.shard_size)
            return tables.open_table_parts(layout, parts)
        if layout.has_inputs:
            return InputTable(layout, tables.split_row_groups(part, metadata, SHARD_SIZE_RANGE[1]))
        if "image" in layout.roles:
            return image_tables.list_embedded_images(location, parquet, layout, version_token)
        return image_tables.list_manifest_images(parquet.read(), layout, location.parent)


def open_text_file(
    location: Location, version_token: str, options: ReadOptions
) -> OutputFile | ImageListing | InputTable:
    text = read_text_table(location, get_stated_names(options))
    if not len(text.texts):
        return OutputFile([], str(location))
    if not text.has_header and text.texts.num_columns == 2 and not options.columns:
        is_path = [holds_image_paths(column) for column in text.texts.columns]
        if sum(is_path) == 1:
            text = text.rename_columns(["path" if flag else "label" for flag in is_path])
    names = text.texts.column_names
    if names[0] == "" and "path" not in names and holds_image_paths(text.texts.column(0)):
        text = text.rename_columns(["path", *names[1:]])  # a data frame's unnamed index
    head = InMemoryTable(text.numeric)
    layout = detect_table_layout(
        text.numeric.schema, partial(_read_head, head), str(location), options
    )
    table = select_text_columns(text, layout.roles, layout.output_columns)
    if (id_column := layout.roles.get("id")) and table[id_column].null_count:
        row = table[id_column].to_pylist().index(None)
        position = f"line {text.line_numbers[row]}" if text.line_numbers else f"row {row + 1}"
        raise TiprayError(f"{position} of {location} has no id in the column {id_column!r}")
    if layout.has_inputs:
        if text.line_numbers:  # JSON has types of its own
            table = parse_input_cells(table, layout.roles.get_names("inputs"))
        return InputTable(layout, [InMemoryTable(table)])
    if not layout.output_columns:
        return image_tables.list_manifest_images(table, layout, location.parent)
    if not text.has_header:
        layout = replace(layout, classes=None)  # column positions are not class names
    parts = tables.split_table(InMemoryTable(table, version_token), layout.shard_size)
    return tables.open_table_parts(layout, parts)


def read_metadata(location: Location, options: ReadOptions) -> ImageListing | None:
    """Read a table that describes the images beside it. Return None if it lists none of them."""
    try:
        return _read_metadata(location, options)
    except TiprayError as error:
        if options.columns:
            raise
        logger.warning(f"Ignored {location.name}, because {error}.")
        return None


def _read_metadata(location: Location, options: ReadOptions) -> ImageListing:
    if location.suffix == ".parquet":
        with wrap_read_errors(location, "Parquet"), location.open() as file:
            table = tables.open_parquet(file).read()
        text = TextTable(table, table, table, None)
    else:
        text = read_text_table(location, get_stated_names(options))
    roles = resolve_roles(text.typed.column_names, str(location), options.columns)
    infer_path_role(roles, text.typed, is_required=False)
    if "path" not in roles or not len(text.typed):
        raise roles.create_error("has no column of file names", path="NAME")
    roles.columns.pop("id", None)  # the ids of a directory are its paths
    infer_one_hot_labels(roles, text.typed, options.class_names)
    layout = create_image_layout(roles, text.typed.schema)
    table = select_text_columns(text, roles)
    table = table.filter(table[roles["path"]].is_valid())
    return image_tables.list_manifest_images(table, layout, location.parent)


def select_text_columns(
    text: TextTable, roles: ColumnRoles, score_columns: Sequence[str] = ()
) -> pa.Table:
    """Type each column by its role: scores are numbers, and ids, paths and labels are verbatim."""
    labels = roles.get_names("label")
    numeric_names = {*score_columns, *roles.get_names("features"), *(labels if labels[1:] else ())}
    text_names = set(roles.get_names("path", "label", "id", "text"))
    columns = []
    for index, name in enumerate(text.typed.column_names):
        column = text.typed.column(index)
        if name in numeric_names:
            column = text.numeric.column(index)
        elif name in text_names and not pa.types.is_nested(column.type):
            is_integer_id = name == roles.get("id") and column.type == pa.int64()
            column = column if is_integer_id else text.texts.column(index)
        columns.append(column)
    return pa.table(columns, text.typed.column_names)
