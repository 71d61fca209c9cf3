"""A run: one pool, ranked by one method."""

import copy
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa

from tipray.core.errors import TiprayError
from tipray.core.fingerprint import compute_fingerprint
from tipray.data.content_hash import CONTENT_HASH_COLUMN, find_indices, find_overlap
from tipray.data.pool import Pool
from tipray.filesystem.location import Location, PathLike
from tipray.ranking.method import Scorer, adapt_scorer
from tipray.ranking.registry import fit_method
from tipray.readers.dispatch import open_data
from tipray.runs.lineage import INPUT_KEY_COLUMN, POOL_VERSION_COLUMN, compute_input_keys
from tipray.runs.records import RunRecords
from tipray.store.manifest import (
    FORMAT_VERSION,
    MANIFEST_FILE,
    read_arrays,
    read_table,
    wrap_stored_file_errors,
)
from tipray.store.monitor import Monitor
from tipray.store.ranking_files import RankingFiles
from tipray.store.records import RecordLog
from tipray.store.relocation import URI_SAMPLE_ROWS, PrefixChange, Relocation, replace_uri_prefix
from tipray.store.run_manifest import (
    FAILED_FILE,
    LINEAGE_FILE,
    MONITOR_DIRECTORY,
    RANKING_FILE,
    RunFiles,
    RunMetadata,
    read_run_manifest,
)

REPORT_FILE = "report.html"
BATCH_ROWS = 1 << 17


class StoredRun:
    """The ranking, outputs, monitor and records of one run. `location` is None in memory."""

    def __init__(
        self,
        facts: RunMetadata,
        *,
        pool: Pool | None = None,
        monitor: Monitor | None = None,
        scorer: Scorer | None = None,
        keep_alive: object = None,
    ) -> None:
        self.facts = facts
        self.location: Location | None = None
        self._pool, self._monitor, self._scorer = pool, monitor, scorer
        self._keep_alive = keep_alive
        self._tables: dict[str, pa.Table] = {}
        self._stored: _StoredFiles | None = None
        self.run_id = uuid.uuid4().hex  # kept when the run is rescored or moved

    @classmethod
    def open(cls, path: PathLike | Location) -> Self:
        """Open a finished run.

        Parameters
        ----------
        path
            The `out` of `score`.

        Returns
        -------
        Run
        """
        location = Location.parse(path)
        facts, files = read_run_manifest(location)
        run = cls(facts)
        run.attach(location, files)
        return run

    def attach(self, location: Location, files: RunFiles, *, is_verified: bool = False) -> None:
        """Read from `files` in `location`, skipping the ranking's checksums if `is_verified`."""
        self.location, self._stored = location, _StoredFiles(location, files)
        self.run_id = files.run_id or compute_fingerprint(str(location))
        if is_verified:
            self._stored.ranking.verified_files.update(self._stored.ranking.files)

    def ranking(
        self, limit: int | None = None, *, columns: Sequence[str] | None = None
    ) -> pa.Table:
        """Return the ranked rows, from the most likely error to the least likely.

        Parameters
        ----------
        limit
            The maximum number of rows. By default, all of them.
        columns
            The columns to read. By default, all of them.

        Returns
        -------
        pyarrow.Table
        """
        tables, row_count = [], 0
        for table in self.iter_ranking_tables(columns):
            tables.append(table)
            if limit is not None and (row_count := row_count + len(table)) >= limit:
                break
        return pa.concat_tables(tables)[:limit]

    def iter_ranking_tables(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """Yield the ranking in order, as tables of bounded size.

        Parameters
        ----------
        columns
            The columns to read, by default all. ``input_key`` and ``pool_version`` are computed
            on request.

        Yields
        ------
        pyarrow.Table
        """
        self.reload_if_rescored()
        derived_columns = {INPUT_KEY_COLUMN, POOL_VERSION_COLUMN}.intersection(columns or ())
        if columns is None or not derived_columns:
            yield from self._iter_stored_tables(columns)
            return
        lineage, start = self._stored.lineage if self._stored else {}, 0
        stored_columns = [name for name in columns if name not in derived_columns]
        if INPUT_KEY_COLUMN in derived_columns - lineage.keys():
            stored_columns += ["id", CONTENT_HASH_COLUMN]
        for table in self._iter_stored_tables(list(dict.fromkeys(stored_columns or ["row"]))):
            arrays = dict(zip(table.column_names, table.columns, strict=True))
            arrays |= {name: array[start : start + len(table)] for name, array in lineage.items()}
            arrays.setdefault(POOL_VERSION_COLUMN, np.zeros(len(table), np.int32))
            if INPUT_KEY_COLUMN in derived_columns - lineage.keys():
                hashes = table[CONTENT_HASH_COLUMN].to_numpy() if self.format_version > 1 else None
                arrays[INPUT_KEY_COLUMN] = compute_input_keys(table["id"], hashes)
            yield pa.table({name: arrays[name] for name in columns if name in arrays})
            start += len(table)

    def _iter_stored_tables(self, columns: Sequence[str] | None) -> Iterator[pa.Table]:
        if stored := self._stored:
            for table in stored.ranking.iter_tables(columns):
                has_uris = "uri" in table.column_names
                yield replace_uri_prefix(table, stored.uri_change) if has_uris else table
            return
        table = self._tables[RANKING_FILE]
        table = table if columns is None else table.select(columns)
        yield from (table.slice(start, BATCH_ROWS) for start in range(0, len(table), BATCH_ROWS))

    def reload_if_rescored(self) -> None:
        """Read the manifest again if another call has replaced the run since it was opened."""
        if (stored := self._stored) and stored.read_manifest_bytes() != stored.manifest_bytes:
            self.facts, files = read_run_manifest(stored.location)
            self._pool = self._monitor = self._scorer = None
            vars(self).pop("columns", None)
            self.attach(stored.location, files)

    def find_monitor_rows(self) -> np.ndarray:
        """Return a mask, in rank order, of the rows that the run's monitor was fitted on."""
        mask = np.zeros(self.facts.ranked, bool)
        if self.format_version == 1 or (monitor := self.monitor) is None:
            return mask
        for fitted_hashes in map(monitor.get_content_hashes, monitor.splits):
            # Most pools have no match at all, which takes no more memory than one table to see.
            tables = self.iter_ranking_tables([CONTENT_HASH_COLUMN])
            if any(find_indices(table[0].to_numpy(), fitted_hashes).max() >= 0 for table in tables):
                hashes = self.ranking(columns=[CONTENT_HASH_COLUMN])[0].to_numpy()
                mask |= find_overlap(hashes, fitted_hashes, self.facts.origin.hash_source)
        return mask

    def failed(self) -> pa.Table:
        """Return the inputs that could not be ranked.

        Returns
        -------
        pyarrow.Table
            The ``id`` and ``reason`` of each.
        """
        self.reload_if_rescored()
        if self._stored is None:
            return self._tables[FAILED_FILE]
        return read_table(self._stored.location / FAILED_FILE, has_checksum=self.format_version > 1)

    @property
    def format_version(self) -> int:
        return self._stored.files.format_version if self._stored else FORMAT_VERSION

    @property
    def pool_version(self) -> int:
        """The number of rescorings in which inputs arrived."""
        return self._stored.files.pool_version if self._stored else 0

    @property
    def format_1_identity(self) -> dict[str, Any] | None:
        """The digests of the last format-1 ranking, if the run has been rescored since."""
        return self._stored.files.format_1_identity if self._stored else None

    @property
    def column_roles(self) -> dict[str, str]:
        """The `columns` that the pool was read with."""
        return self._stored.files.pool.columns if self._stored else {}

    @property
    def records(self) -> RunRecords:
        return RunRecords(self._record_log, self.iter_ranking_tables)

    @cached_property
    def _record_log(self) -> RecordLog:
        return RecordLog(self.location)

    @cached_property
    def columns(self) -> list[str]:
        """The names of the ranking's columns."""
        return self.ranking(1).column_names

    @property
    def pool(self) -> Pool:
        """The outputs that were scored. The ranking's ``row`` column indexes them."""
        if self._pool is None:
            pool = open_data(self.location)
            assert isinstance(pool, Pool)
            self._pool = pool
        return self._pool

    @pool.setter
    def pool(self, pool: Pool) -> None:
        self._pool = pool

    @property
    def monitor(self) -> Monitor | None:
        """The monitor that scored the run, with the `settings` that it had then."""
        if self._monitor is None and self._stored:
            self._monitor = self._stored.open_monitor()
        return self._monitor

    def get_scorer(self) -> Scorer:
        """Return the run's method, fitted and adapted to its pool."""
        if self._scorer is None:
            self._scorer = adapt_scorer(
                fit_method(self.facts.method, self.monitor, self.facts.seed), self.pool
            )
        return self._scorer

    def set_result_tables(self, ranking: pa.Table, failed: pa.Table) -> Self:
        self._tables = {RANKING_FILE: ranking, FAILED_FILE: failed}
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # Tables, outputs and fitted methods are immutable, so copies share them.
        run = copy.copy(self)
        run._record_log = copy.deepcopy(self._record_log, memo)
        return run

    def __repr__(self) -> str:
        facts = self.facts
        suffix = f" in {self.location}" if self.location else ""
        return f"Run({facts.ranked:,} ranked by {facts.method}, {facts.failed:,} failed{suffix})"


class _StoredFiles:
    """The `files` of the run in `location`, read on first use."""

    def __init__(self, location: Location, files: RunFiles) -> None:
        self.location, self.files = location, files
        self.ranking: RankingFiles = files.open_ranking(location)
        self.manifest_bytes = self.read_manifest_bytes()

    def read_manifest_bytes(self) -> bytes:
        with wrap_stored_file_errors(self.location / MANIFEST_FILE):
            return (self.location / MANIFEST_FILE).read_bytes()

    @cached_property
    def relocation(self) -> Relocation:
        return self.files.find_relocation(self.location)

    @cached_property
    def lineage(self) -> dict[str, np.ndarray]:
        return read_arrays(self.location / LINEAGE_FILE) if self.files.has_lineage else {}

    @cached_property
    def uri_change(self) -> PrefixChange | None:
        if not self.relocation.has_moved:
            return None
        uris = next(self.ranking.iter_tables(["uri"]))["uri"][:URI_SAMPLE_ROWS]
        return self.relocation.find_uri_change(uris.cast(pa.string()).to_pylist())

    def open_monitor(self) -> Monitor | None:
        if (reference := self.files.monitor) is None:
            return None
        path = reference.path or str(self.location / MONITOR_DIRECTORY)
        paths = [self.relocation.resolve_path(path), path] if reference.path else [path]
        for candidate in dict.fromkeys(paths):
            if candidate != paths[0] and not Location.parse(candidate).is_directory():
                continue
            monitor = Monitor.open(candidate)
            # The fingerprint in format 1 includes the settings of that time.
            format_1_fingerprints = monitor.fingerprint, replace(monitor, settings={}).fingerprint
            if reference.fingerprint in (monitor.fit_fingerprint, *format_1_fingerprints):
                monitor.settings |= copy.deepcopy(reference.settings)
                return monitor
        raise TiprayError(
            f"{paths[0]} has changed since {self.location} was scored: score the pool again "
            "with `overwrite=True`"
        )
