"""Pools from the directories that tipray writes."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from tipray.core.concurrency import map_in_threads
from tipray.core.errors import TiprayError
from tipray.data.content_hash import CONTENT_HASH_COLUMN, find_indices
from tipray.data.pool import Pool, Shard
from tipray.filesystem.location import Location
from tipray.store.manifest import try_read_manifest
from tipray.store.outputs import open_outputs
from tipray.store.ranking_files import RowContents
from tipray.store.run_manifest import (
    MANIFEST_KIND,
    OUTPUTS_DIRECTORY,
    RunFiles,
    RunMetadata,
    read_run_manifest,
)


def open_stored(directory: Location, open_data: Callable[..., Any]) -> Pool:
    """Open an outputs directory, or the outputs that the run in `directory` was scored from."""
    if (try_read_manifest(directory) or {})["kind"] != MANIFEST_KIND:
        return open_outputs(directory)
    facts, files = read_run_manifest(directory)
    relocation = files.find_relocation(directory)
    paths = files.pool.paths or (str(directory / OUTPUTS_DIRECTORY),)
    moved_paths = tuple(map(relocation.get_moved_path, files.pool.paths)) or paths
    errors = []
    for candidate_paths in dict.fromkeys([moved_paths, paths]):
        try:
            return _open_run_pool(candidate_paths, directory, facts, files, open_data)
        except TiprayError as error:
            errors.append(error)
    is_moved_pool_present = relocation.resolve_path(paths[0]) != paths[0]
    raise errors[0 if is_moved_pool_present else -1]


def _open_run_pool(
    paths: tuple[str, ...],
    directory: Location,
    facts: RunMetadata,
    files: RunFiles,
    open_data: Callable[..., Any],
) -> Pool:
    # Format 1 was ranked by the argmax, whatever a ``prediction`` column said.
    columns = files.pool.columns if files.format_version > 1 else {"prediction": "none"}
    pool = open_data(
        paths,
        columns=columns,
        class_names=facts.origin.classes,
        limit=files.pool.row_count,
        expected_kind=facts.origin.kind,
    )
    # The fingerprint covers paths and modification times, so a mismatch needs the content checked.
    if not isinstance(pool, Pool) or not (
        pool.fingerprint == files.pool.fingerprint or _has_ranked_content(pool, directory, files)
    ):
        raise TiprayError(
            f"{pool.name} has changed since {directory} was scored: score it with `update=True`"
        )
    return replace(pool, origin=facts.origin)


def _has_ranked_content(pool: Pool, directory: Location, files: RunFiles) -> bool:
    """Return whether each ranked row of the run is in `pool`, with its index, id and content."""
    ranked = RowContents.from_tables(files.open_ranking(directory).iter_tables(RowContents.COLUMNS))
    tables = [table for tables in map_in_threads(_read_contents, pool.shards) for table in tables]
    if pool.row_count != files.pool.row_count or not tables:
        return False
    current = RowContents.from_tables(tables)
    indices = find_indices(ranked.row_indices, current.row_indices)
    return bool(
        indices.min() >= 0
        and current.ids.take(indices).equals(ranked.ids)
        and current.compare_rows(indices, ranked, np.arange(len(ranked))).all()
    )


def _read_contents(shard: Shard) -> list[pa.Table]:
    tables = []
    for batch, _ in shard.iter_batches():
        if len(batch):
            scan = batch.scan()
            table = batch.table.select(["id", "row", CONTENT_HASH_COLUMN])
            table = table.append_column("prediction", pa.array(scan.prediction))
            tables.append(table.append_column("gini", pa.array(scan.uncertainty["gini"])))
    return tables
