"""Open the `data` argument, in any supported form, as a pool of outputs or of inputs."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tipray.core.concurrency import map_in_threads
from tipray.core.errors import TiprayError
from tipray.core.options import check_at_least
from tipray.data.columns import format_names, parse_columns
from tipray.data.ids import as_arrow_table
from tipray.data.outputs import Outputs, as_numeric_array
from tipray.data.pool import Pool
from tipray.filesystem.location import Location
from tipray.readers import arrays, file_kinds, image_tables, table_files
from tipray.readers.arrays import OutputFile
from tipray.readers.concatenation import concat_output_files, concat_pools
from tipray.readers.image_tables import ImageListing
from tipray.readers.input_pool import VERSION_TOKEN_COLUMN, InputPool
from tipray.readers.input_tables import InputTable, create_table_pool
from tipray.readers.listing import FileListing, list_files
from tipray.readers.roles import ReadOptions
from tipray.readers.stored import open_stored
from tipray.readers.tables import InMemoryTable
from tipray.readers.text_files import lists_documents, read_files_as_text
from tipray.readers.webdataset import create_tar_shards
from tipray.store.manifest import MANIFEST_FILE


def open_data(
    data: Any,
    *,
    columns: Mapping[str, str] | None = None,
    limit: int | None = None,
    expected_kind: str | None = None,
    class_names: Sequence[str] | None = None,
    has_model: bool = False,
    listing_filter: Callable[[FileListing], FileListing] | None = None,
) -> Pool | InputPool:
    """Open paths, ``Outputs``, an array, a data frame or a ``ray.data.Dataset``.

    Parameters
    ----------
    columns
        The column that fills each role in a table, such as ``{"id": "ImageId"}``.
    limit
        Keep only this many rows.
    expected_kind
        Logits or probabilities, for outputs with too few rows to tell.
    class_names
        The model's classes. Columns with exactly these names hold their scores or labels.
    has_model
        Whether a model will be run. A table with paths is then a manifest, unless a column is
        named as outputs.
    listing_filter
        A function that may replace the listing of files, as a resumed run does.

    Returns
    -------
    Pool or InputPool
    """
    check_at_least(1, limit=limit)
    options = ReadOptions(parse_columns(columns), class_names, has_model)
    locations = parse_locations(data)
    name = ", ".join(map(str, locations[:3])) + " and more" * (len(locations) > 3) or "the data"
    paths = tuple(map(str, locations))
    opened: Any
    if isinstance(data, Pool):
        opened = data
    elif not locations:
        opened = _open_in_memory(data, name, options, limit)
    elif len(locations) == 1 and _is_stored(locations[0]):
        opened = open_stored(locations[0], open_data)
    elif any(map(_is_stored, locations)):
        pools = [
            open_data(
                location, columns=columns, expected_kind=expected_kind, class_names=class_names
            )
            for location in locations
        ]
        if not all(isinstance(pool, Pool) for pool in pools):
            raise TiprayError(f"{name} mixes images and saved outputs")
        opened = replace(concat_pools(pools, locations, name), paths=paths)  # type: ignore[arg-type]
    else:
        files = list_files(locations)
        opened = _open_files(
            listing_filter(files) if listing_filter else files, name, options, limit
        )
        if isinstance(opened, list):
            opened = concat_output_files(opened, name, expected_kind)
        files.log_skipped_files()
        opened = replace(opened, paths=paths, skipped_count=files.skipped_count)
    if isinstance(opened, OutputFile):
        opened = concat_output_files([opened], name, expected_kind)
    if not opened.row_count:
        raise table_files.create_empty_data_error(name)
    return opened.head(limit) if isinstance(opened, Pool) else opened


def parse_locations(data: Any) -> list[Location]:
    """Return the locations in `data`, or an empty list if it is not a path or a list of paths."""
    items = data if isinstance(data, list | tuple) else [data]
    if all(isinstance(item, str | os.PathLike | Location) for item in items):
        return [Location.parse(item) for item in items]
    return []


def _is_stored(location: Location) -> bool:
    is_remote_file = not location.is_local and file_kinds.get_file_kind(location.path)
    return not is_remote_file and (location / MANIFEST_FILE).is_file()


def _open_in_memory(
    data: Any, name: str, options: ReadOptions, limit: int | None
) -> OutputFile | InputPool:
    if isinstance(data, Outputs):
        return arrays.open_in_memory_outputs(data, name)
    if "ray.data" in sys.modules and isinstance(data, sys.modules["ray.data"].Dataset):
        from tipray.readers.ray_dataset import open_dataset_blocks

        schema, blocks = open_dataset_blocks(data if limit is None else data.limit(limit))
        return table_files.open_in_memory_table(schema, blocks, name, options, limit)
    if isinstance(data, Mapping) and hasattr(data, "column_names"):
        raise TiprayError(
            f"expected one data set, got the splits {format_names(map(str, data))}: choose one"
        )
    if hasattr(data, "columns") or hasattr(data, "column_names"):
        table = as_arrow_table(data)
        parts = [InMemoryTable(table)]
        return table_files.open_in_memory_table(table.schema, parts, name, options, limit)
    values = data if isinstance(data, Mapping) else {"array": data}
    named_arrays = {str(key): as_numeric_array(value, name) for key, value in values.items()}
    return arrays.open_named_arrays(named_arrays, name, os.urandom(8).hex(), options)


def _open_files(
    listing: FileListing, name: str, options: ReadOptions, limit: int | None
) -> InputPool | list[OutputFile]:
    if listing.kind == file_kinds.IMAGES:
        return _open_image_files(listing, name, options, limit)
    if listing.kind == file_kinds.DOCUMENTS or (options.has_model and lists_documents(listing)):
        return read_files_as_text(_open_image_files(listing, name, options, limit))
    files = listing.get_versioned_locations()
    if listing.kind == file_kinds.TAR:
        return InputPool(create_tar_shards(files, limit, options.columns), name)
    opened = list(map_in_threads(lambda file: _open_file(file[0], file[1], options), files))
    output_files = [file for file in opened if isinstance(file, OutputFile)]
    image_listings = [file for file in opened if isinstance(file, ImageListing)]
    if input_tables := [file for file in opened if isinstance(file, InputTable)]:
        if image_listings or any(file.sources for file in output_files):
            raise TiprayError(f"{name} mixes a model's inputs with images or saved outputs")
        return create_table_pool(input_tables, name, limit)
    if not image_listings:
        return output_files
    if any(file.sources for file in output_files):
        raise TiprayError(f"{name} mixes images and saved outputs")
    return image_tables.create_image_pool(image_listings, name, limit)


def _open_image_files(
    listing: FileListing, name: str, options: ReadOptions, limit: int | None
) -> InputPool:
    table = listing.files.rename_columns({"version_token": VERSION_TOKEN_COLUMN})
    metadata = [table_files.read_metadata(file, options) for file in listing.metadata_files]
    if metadata_listings := list(filter(None, metadata)):
        table = image_tables.join_metadata(table, metadata_listings, name)
    return image_tables.create_image_pool([ImageListing(table)], name, limit)


def _open_file(
    location: Location, version_token: str, options: ReadOptions
) -> OutputFile | ImageListing | InputTable:
    kind = file_kinds.get_file_kind(location.path)
    if kind == file_kinds.ARRAYS:
        named_arrays = arrays.read_named_arrays(location)
        return arrays.open_named_arrays(named_arrays, str(location), version_token, options)
    if kind == file_kinds.PARQUET:
        return table_files.open_parquet_file(location, version_token, options)
    return table_files.open_text_file(location, version_token, options)
