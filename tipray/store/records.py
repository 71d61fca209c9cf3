"""A run's labels and draws, as append-only directories of Parquet files."""

import json
import uuid
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import pyarrow as pa

from tipray.filesystem.location import Location
from tipray.store.checksums import check_parquet_checksum
from tipray.store.lock import lock_directory
from tipray.store.manifest import (
    FORMAT_VERSION,
    check_format_version,
    wrap_stored_file_errors,
    write_table,
)

LABELS_DIRECTORY = "labels"
SELECTIONS_DIRECTORY = "draws"
HEADER_KEY = b"tipray"


@dataclass(frozen=True)
class Record:
    """One file: a `table` with an ``id`` column, and a JSON `header` in its schema metadata."""

    table: pa.Table
    header: dict[str, Any]
    name: str = ""

    def __deepcopy__(self, memo: dict[int, Any]) -> Record:
        return self  # immutable


class RecordLog:
    """The records under the run directory `location`, or in memory if it is None."""

    def __init__(self, location: Location | None = None) -> None:
        self.location = location
        self._cache: dict[str, dict[str, Record]] = {LABELS_DIRECTORY: {}, SELECTIONS_DIRECTORY: {}}

    def read(self, kind: str) -> list[Record]:
        """Return the records of `kind`, oldest first, including those of other processes."""
        records = self._cache[kind]
        if self.location is not None:
            for name in (self.location / kind).list_names():
                if name.endswith(".parquet") and name[0].isdecimal() and name not in records:
                    records[name] = _read_record(self.location / kind / name)
        return [records[name] for name in sorted(records)]

    def append(self, kind: str, table: pa.Table, header: dict[str, Any]) -> None:
        """Add a record of `kind`."""
        # A sequence number orders the files, because the clocks of two machines may differ.
        self.read(kind)
        sequence_number = int(max(self._cache[kind], default="0").partition("-")[0]) + 1
        name = f"{sequence_number:06}-{uuid.uuid4().hex[:12]}.parquet"
        timestamp = datetime.now(UTC).isoformat(timespec="seconds")
        record = Record(table, {"format": FORMAT_VERSION, "time": timestamp, **header}, name)
        if self.location is not None:
            _write_record(self.location / kind / name, record)
        self._cache[kind][name] = record

    def lock_selections(self) -> AbstractContextManager[None]:
        """Return the lock that keeps two commands from selecting the same inputs."""
        return (
            nullcontext()
            if self.location is None
            else lock_directory(self.location / SELECTIONS_DIRECTORY)
        )


def _write_record(location: Location, record: Record) -> None:
    metadata = {HEADER_KEY: json.dumps(record.header)}
    write_table(location, record.table.replace_schema_metadata(metadata))


def _read_record(location: Location) -> Record:
    import pyarrow.parquet as pq

    with wrap_stored_file_errors(location):
        content = pa.py_buffer(location.read_bytes())
        table = pq.ParquetFile(content).read()
        header = json.loads(table.schema.metadata[HEADER_KEY])
        check_format_version(header["format"], location)
    if header["format"] > 1:
        check_parquet_checksum(content, location, is_required=True)
    return Record(table.replace_schema_metadata(None), header, location.name)
