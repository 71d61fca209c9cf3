"""Intermediate tables that a later stage reads one range of rows at a time."""

from dataclasses import dataclass

import pyarrow as pa

from tipray.filesystem.location import Location

BYTES_PER_READ = 1 << 18


@dataclass(frozen=True)
class SpilledTable:
    """A table in memory, or in an Arrow file whose record batches have equal sizes."""

    source: pa.Table | Location

    @classmethod
    def write(cls, table: pa.Table, location: Location | None) -> SpilledTable:
        """Write `table` to `location`, or keep it in memory if `location` is None."""
        if location is None:
            return cls(table)
        batch_size = max(BYTES_PER_READ * len(table) // max(table.nbytes, 1), 1)
        table = table.replace_schema_metadata({"batch_rows": str(batch_size)})
        with location.open_atomic_writer() as stream, pa.ipc.new_file(stream, table.schema) as file:
            file.write_table(table.combine_chunks(), batch_size)
        return cls(location)

    def read(self, start: int = 0, stop: int | None = None) -> pa.Table:
        """Read the rows from `start` up to `stop`."""
        if isinstance(self.source, pa.Table):
            return self.source[start:stop]
        if stop is None:
            return pa.ipc.open_file(self.source.read_bytes()).read_all()[start:]
        # Memory-mapped pages would count towards the resident size of the process.
        with self.source.open() as file:
            reader = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(use_threads=False))
            batch_size = int(reader.schema.metadata[b"batch_rows"])
            first_batch, end_batch = start // batch_size, -(-stop // batch_size)
            batches = [reader.get_batch(index) for index in range(first_batch, end_batch)]
        return pa.Table.from_batches(batches, reader.schema).slice(start % batch_size, stop - start)
