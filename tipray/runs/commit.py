"""Storing a scored pool as a run, or in place of a run whose labels it must inherit."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from tipray.core.errors import TiprayError
from tipray.core.logging import get_logger
from tipray.data.content_hash import HASH_OF_INPUTS, find_indices
from tipray.filesystem.location import Location
from tipray.runs.lineage import (
    INPUT_KEY_COLUMN,
    POOL_VERSION_COLUMN,
    Lineage,
    compute_input_keys,
    extend_lineage,
    match_rows,
    restore_labelled_keys,
)
from tipray.runs.pool_identity import PoolDigests
from tipray.runs.records import concat_ids_and_keys, get_keys
from tipray.runs.stored_run import REPORT_FILE, StoredRun
from tipray.store.manifest import (
    commit_staged_files,
    get_staging_directory,
    is_finished,
    write_arrays,
    write_table,
)
from tipray.store.monitor import Monitor
from tipray.store.outputs_writer import PendingOutputs
from tipray.store.ranking_files import RankingFiles, RowContents
from tipray.store.records import LABELS_DIRECTORY, SELECTIONS_DIRECTORY
from tipray.store.run_manifest import (
    FAILED_FILE,
    LINEAGE_FILE,
    MANIFEST_KIND,
    MONITOR_DIRECTORY,
    OUTPUTS_DIRECTORY,
    RANKING_FILE,
    SKIPPED_FILE,
    MonitorReference,
    PoolReference,
    RunFiles,
    read_run_manifest,
    write_run_manifest,
)

logger = get_logger(__name__)


def commit_run(
    run: StoredRun,
    directory: Location,
    ranking_files: Sequence[Location],
    failed: pa.Table,
    *,
    outputs: PendingOutputs | None = None,
    columns: Mapping[str, str] | None = None,
    skipped_paths: Sequence[str] = (),
    keep_labels: bool = False,
) -> None:
    """Store `run` in the locked `directory`. An earlier run there stays whole unless this succeeds.

    `ranking_files` are under ``RANKING_FILE`` in the staging directory. `outputs` is the pool, if
    the run must hold it. Otherwise `columns` reopens it.
    """
    staging, pool, monitor = get_staging_directory(directory), run.pool, run.monitor
    stored_pool = outputs.open_pool() if outputs else pool
    paths = () if outputs or pool.paths == (str(directory / OUTPUTS_DIRECTORY),) else pool.paths
    files = RunFiles(
        PoolReference(paths, pool.row_count, stored_pool.fingerprint, dict(columns or {})),
        _stage_monitor(monitor, directory) if monitor else None,
        tuple(file.path.removeprefix(f"{staging.path}/") for file in ranking_files),
        location=str(directory),
        run_id=run.run_id,
    )
    if plain_run_id := None if keep_labels else _read_plain_run_id(directory):
        files = replace(files, run_id=plain_run_id)
    elif is_finished(directory):
        new_rows = RankingFiles(ranking_files).iter_tables(RowContents.COLUMNS)
        rescoring = _Rescoring(run, RowContents.from_tables(new_rows), directory, keep_labels)
        files = rescoring.stage_lineage(files)
    write_table(staging / FAILED_FILE, failed)
    if skipped_paths:
        write_table(staging / SKIPPED_FILE, pa.table({"path": skipped_paths}))
    if outputs:
        outputs.publish(staging / OUTPUTS_DIRECTORY)
    write_run_manifest(staging, run.facts, files)
    replaced_names = [REPORT_FILE, RANKING_FILE, LINEAGE_FILE, SKIPPED_FILE]
    if monitor and monitor.location is None:
        replaced_names.append(MONITOR_DIRECTORY)
    commit_staged_files(directory, MANIFEST_KIND, replaced_names)
    run.attach(directory, files, is_verified=True)
    if outputs:
        run.pool = replace(outputs.finish(), origin=pool.origin)


def _read_plain_run_id(directory: Location) -> str | None:
    """Return the id of the run in `directory` if it has no records and only default input keys.

    A new ranking inherits nothing else from such a run, so their rows need no matching.
    """
    if any((directory / kind).list_names() for kind in (LABELS_DIRECTORY, SELECTIONS_DIRECTORY)):
        return None
    with suppress(TiprayError):
        _, files = read_run_manifest(directory)
        return None if files.has_lineage else files.run_id
    return None


def _stage_monitor(monitor: Monitor, directory: Location) -> MonitorReference:
    """Return the manifest entry for `monitor`, staging a copy of it if it has no location."""
    run_monitor_directory = directory / MONITOR_DIRECTORY
    if monitor.location is None:
        staged_directory = get_staging_directory(directory) / MONITOR_DIRECTORY
        copy.copy(monitor).write(staged_directory, final_location=run_monitor_directory)
    path = None if monitor.location in (None, run_monitor_directory) else str(monitor.location)
    return MonitorReference(path, monitor.fit_fingerprint, copy.deepcopy(monitor.settings))


@dataclass(frozen=True)
class _Rescoring:
    """The new ranking of `run`, with its `rows`, that replaces the run in `directory`."""

    run: StoredRun
    rows: RowContents
    directory: Location
    keep_labels: bool

    def stage_lineage(self, files: RunFiles) -> RunFiles:
        """Match the rows to the previous run's, stage their lineage and return updated `files`."""
        stored = StoredRun(self.run.facts)  # reads the records even if the manifest is damaged
        stored.location = self.directory
        labels, selections = (
            concat_ids_and_keys(stored.records.read(kind))
            for kind in (LABELS_DIRECTORY, SELECTIONS_DIRECTORY)
        )
        new_keys = compute_input_keys(self.rows.ids, self.rows.content_hashes)
        try:
            previous = StoredRun.open(self.directory)
            columns = [*RowContents.COLUMNS, INPUT_KEY_COLUMN, POOL_VERSION_COLUMN]
            tables = list(previous.iter_ranking_tables(columns))
        except TiprayError as error:
            logger.warning(f"Matching labels by id and content only, because {error}")
            records = stored.records.read(SELECTIONS_DIRECTORY)
            version = 1 + max(
                (item.header["pool"].get("version", 0) for item in records), default=0
            )
            lineage = Lineage(new_keys, np.full(len(new_keys), version, np.int32))
            files, can_restore = replace(files, pool_version=version), True
        else:
            lineage, can_restore = self._follow_rows(previous, tables, new_keys, labels, selections)
            files = replace(
                files,
                run_id=previous.run_id,
                pool_version=max(previous.pool_version, int(lineage.versions.max())),
                format_1_identity=_get_format_1_identity(previous, tables),
            )
        if self.keep_labels and can_restore and len(labels):
            lineage = restore_labelled_keys(lineage, self.rows.ids, labels)
        arrays = {POOL_VERSION_COLUMN: lineage.versions} if lineage.versions.any() else {}
        if not np.array_equal(lineage.keys, new_keys):
            arrays[INPUT_KEY_COLUMN] = lineage.keys
        if arrays:
            write_arrays(get_staging_directory(self.directory) / LINEAGE_FILE, arrays)
        return replace(files, has_lineage=bool(arrays))

    def _follow_rows(
        self,
        previous: StoredRun,
        tables: list[pa.Table],
        new_keys: np.ndarray,
        labels: pa.Table,
        selections: pa.Table,
    ) -> tuple[Lineage, bool]:
        """Return the new lineage, and whether `keep_labels` may restore labels detached earlier."""
        table, old_rows = pa.concat_tables(tables), RowContents.from_tables(tables)
        old = Lineage(get_keys(table), table[POOL_VERSION_COLUMN].to_numpy())
        hash_sources = {run.facts.origin.hash_source for run in (previous, self.run)}
        if len(hash_sources) > 1:
            old_rows = replace(old_rows, content_hashes=None)
        are_input_hashes = hash_sources == {HASH_OF_INPUTS}
        match = match_rows(self.rows, old_rows, are_input_hashes=are_input_hashes)
        is_labelled, is_selected = (
            find_indices(old.keys, get_keys(records)) >= 0 for records in (labels, selections)
        )
        matches = match.by_content
        if not are_input_hashes and self.keep_labels:
            matches = match.combine_with_ids()
        elif not are_input_hashes and not match.is_same_model:
            common = match.by_id[match.by_id >= 0]
            if (is_labelled | is_selected)[common].any():
                raise TiprayError(
                    f"{match.is_changed.sum():,} of {len(common):,} ids in {self.run.pool.name} "
                    f"have other outputs than in {self.directory}, which has labels or draws for "
                    "them. If a new model ran on the same inputs, pass `keep_labels=True`. If "
                    "these are new inputs, set `out=` to a new directory"
                )
        lineage = extend_lineage(old, matches, new_keys, previous.pool_version + 1)
        if detached_count := np.sum(find_indices(old.keys[is_labelled], lineage.keys) < 0):
            can_keep = not are_input_hashes and not self.keep_labels and match.is_changed.any()
            advice = (
                " If only the outputs changed, repeat with `keep_labels=True`." if can_keep else ""
            )
            logger.warning(
                f"{detached_count:,} of {is_labelled.sum():,} labels belong to inputs that changed "
                f"or left the pool. They stay in {self.directory / LABELS_DIRECTORY}, "
                f"unused.{advice}"
            )
        return lineage, not are_input_hashes and not match.is_changed.any()


def _get_format_1_identity(previous: StoredRun, tables: list[pa.Table]) -> dict[str, object] | None:
    if previous.format_version > 1:
        return previous.format_1_identity
    digests = PoolDigests()
    for table in tables:
        digests.add(table)
    return digests.to_json(previous.facts.origin, 0)
