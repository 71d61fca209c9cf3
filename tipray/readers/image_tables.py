"""List the images of a table: a manifest of paths, embedded images, or a directory's metadata."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import pyarrow as pa
import pyarrow.compute as pc

from tipray.core.errors import TiprayError
from tipray.data.ids import as_ids
from tipray.data.pool import check_unique
from tipray.filesystem.location import Location
from tipray.readers.fetch import resolve_path
from tipray.readers.input_pool import (
    VERSION_TOKEN_COLUMN,
    InMemoryImages,
    InputPool,
    compute_input_shard_size,
    split_listing,
)
from tipray.readers.listing import MISSING_TOKEN, get_version_tokens
from tipray.readers.roles import extract_labels, get_default_image_column, holds_image_paths
from tipray.readers.table_layout import TableLayout
from tipray.readers.tables import TablePart, read_part

_PATH_COLUMN = "__path__"  # an embedded image's own path, which is its id if all are distinct
_COMMON_SUFFIXES = (".jpg", ".png", ".jpeg", ".JPEG", ".JPG", ".tif", ".tiff")
_WINDOWS_ROOT_PATTERN = re.compile(r"[A-Za-z]:[\\/]|\\\\")


@dataclass(frozen=True)
class ImageListing:
    """The rows of one table, with ``uri``, a version token and any other columns."""

    table: pa.Table
    label_names: tuple[str, ...] | None = None


def extract_metadata_columns(table: pa.Table, layout: TableLayout) -> dict[str, Any]:
    """Return the ``id``, ``label`` and passthrough columns that `table` has."""
    roles, columns = layout.roles, {}
    if "id" in roles:
        columns["id"] = as_ids(table[roles["id"]])
    if "label" in roles:
        columns["label"] = extract_labels(table, roles.columns["label"])
    return columns | {name: table[saved] for name, saved in layout.passthrough_columns.items()}


def list_manifest_images(table: pa.Table, layout: TableLayout, directory: Location) -> ImageListing:
    """Resolve the paths of a manifest, using the first interpretation under which a file exists."""
    paths = table[layout.roles["path"]].cast(pa.string())
    for ids, relative_paths, base in _iter_path_interpretations(paths, directory):
        texts = relative_paths.fill_null("").to_pylist()
        locations = [resolve_path(text, base) if text else None for text in texts]
        tokens = iter(get_version_tokens(list(filter(None, locations))))
        version_tokens = [next(tokens) if location else MISSING_TOKEN for location in locations]
        if set(version_tokens) != {MISSING_TOKEN}:
            uris = [str(location or "") for location in locations]
            columns = extract_metadata_columns(table, layout)
            columns = {"id": columns.pop("id") if "id" in columns else as_ids(ids)} | columns
            columns |= {"uri": uris, VERSION_TOKEN_COLUMN: version_tokens}
            return ImageListing(pa.table(columns), layout.label_names)
    example = next(filter(None, paths[:100].to_pylist()), "")
    if not _WINDOWS_ROOT_PATTERN.match(example):
        example = str(resolve_path(example, directory))
    raise layout.roles.create_error(
        f"lists no file that exists, such as {example!r}. Make the paths relative to it or, if it "
        "holds a model's outputs",
        probabilities="NAME,NAME,...",
    )


def _iter_path_interpretations(
    paths: pa.ChunkedArray, directory: Location
) -> Iterator[tuple[pa.ChunkedArray, pa.ChunkedArray, Location]]:
    """Yield ids, paths, and the directory that those paths are relative to."""
    bases = (directory, Location.parse("."))
    slashed = pc.replace_substring(paths, "\\", "/")
    for candidate in (slashed,) if slashed.equals(paths) else (slashed, paths):
        yield from ((candidate, candidate, base) for base in bases)
    if not holds_image_paths(paths):  # stems, as in Kaggle's label files
        for suffix in _COMMON_SUFFIXES:
            yield slashed, pc.binary_join_element_wise(slashed, suffix, ""), directory
    # An absolute Windows path names a directory that was copied here. Drop its leading parts.
    example = next(filter(None, paths[:100].to_pylist()), "")
    if _WINDOWS_ROOT_PATTERN.match(example):
        relative_paths = slashed
        for _ in re.findall(r"[\\/]+", example)[:-1]:
            relative_paths = pc.replace_substring_regex(
                relative_paths, "^[^/]*/+", "", max_replacements=1
            )
            yield relative_paths, relative_paths, directory


def list_embedded_images(
    location: Location, parquet: Any, layout: TableLayout, version_token: str
) -> ImageListing:
    """List the rows of a Parquet file with image bytes, without reading those bytes."""
    schema, metadata = parquet.schema_arrow, parquet.metadata
    image_column = layout.roles["image"]
    names = _get_metadata_column_names(layout)
    if _has_image_paths(schema, layout):
        names.append(f"{image_column}.path")
    is_default = image_column == get_default_image_column(schema)
    suffix = "" if is_default else f"&column={quote(image_column)}"
    uris = [
        f"{location}#group={group}&row={row}{suffix}"
        for group in range(metadata.num_row_groups)
        for row in range(metadata.row_group(group).num_rows)
    ]
    columns = _extract_embedded_metadata(parquet.read(names), layout)
    columns |= {"uri": uris, VERSION_TOKEN_COLUMN: pa.repeat(version_token, len(uris))}
    return ImageListing(pa.table(columns), layout.label_names)


def _get_metadata_column_names(layout: TableLayout) -> list[str]:
    names = [*layout.roles.get_names("id", "label", "path"), *layout.passthrough_columns.values()]
    return list(dict.fromkeys(names))


def _has_image_paths(schema: pa.Schema, layout: TableLayout) -> bool:
    image_type = schema.field(layout.roles["image"]).type
    return pa.types.is_struct(image_type) and image_type.get_field_index("path") >= 0


def _extract_embedded_metadata(table: pa.Table, layout: TableLayout) -> dict[str, Any]:
    columns, roles = extract_metadata_columns(table, layout), layout.roles
    if "path" in roles:
        columns[_PATH_COLUMN] = table[roles["path"]].cast(pa.string())
    elif roles["image"] in table.column_names:
        columns[_PATH_COLUMN] = pc.struct_field(table[roles["image"]], "path").cast(pa.string())
    return columns


def concat_listings(tables: Sequence[pa.Table], name: str) -> pa.Table:
    """Concatenate `tables`, add ids if they have none, and check that the ids are unique."""
    try:
        listing = pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException as error:
        raise TiprayError(f"the files of {name} have columns of different types") from error
    if "id" not in listing.column_names:
        paths = listing[_PATH_COLUMN] if _PATH_COLUMN in listing.column_names else None
        is_unique = paths is not None and pc.count_distinct(paths).as_py() == len(listing)
        ids = paths if is_unique else pa.array(range(len(listing)), pa.int64())
        listing = listing.add_column(0, "id", ids)
    check_unique(pa.chunked_array([as_ids(listing["id"])]), name)
    return listing.select([column for column in listing.column_names if column != _PATH_COLUMN])


def create_image_pool(listings: Sequence[ImageListing], name: str, limit: int | None) -> InputPool:
    table = concat_listings([listing.table for listing in listings], name)[:limit]
    return InputPool(split_listing(table), name, label_names=listings[0].label_names, listing=table)


def create_in_memory_image_pool(
    layout: TableLayout, schema: pa.Schema, parts: Sequence[TablePart], limit: int | None
) -> InputPool:
    """Create a pool of the images in tables that are in memory."""
    name, image_column = layout.roles.source, layout.roles["image"]
    names = _get_metadata_column_names(layout) + [image_column] * _has_image_paths(schema, layout)
    tables = [
        pa.table(
            (_extract_embedded_metadata(read_part(part, names), layout) if names else {})
            | {"uri": pa.nulls(part.row_count, pa.string())}
        )
        for part in parts
    ]
    listing = concat_listings(tables, name)[:limit]
    shard_size, offset, shards = compute_input_shard_size(len(listing)), 0, []
    for part in parts:
        rows = listing[offset : offset + part.row_count]
        shards += [
            InMemoryImages(part, image_column, start, rows[start : start + shard_size])
            for start in range(0, len(rows), shard_size)
        ]
        offset += part.row_count
    return InputPool(shards, name, label_names=layout.label_names, listing=listing)


def join_metadata(files: pa.Table, listings: Sequence[ImageListing], name: str) -> pa.Table:
    """Add to `files` the labels and other columns that the metadata `listings` give each image."""
    try:
        tables = [listing.table for listing in listings]
        metadata = pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException as error:
        raise TiprayError(f"the metadata files of {name} have different column types") from error
    if "label" in metadata.column_names:
        pairs = metadata.group_by(["uri", "label"]).aggregate([])
        check_unique(pairs["uri"].filter(pc.not_equal(pairs["uri"], "")), f"the metadata of {name}")
    rows = metadata.take(pc.index_in(files["uri"], metadata["uri"].combine_chunks()))
    for column in rows.column_names:
        if column not in files.column_names:
            files = files.append_column(column, rows[column])
    return files
