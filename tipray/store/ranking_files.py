"""Reading of a stored ranking, and its comparison with other rows."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from tipray.data.content_hash import CONTENT_HASH_COLUMN
from tipray.data.ids import as_ids
from tipray.filesystem.location import Location
from tipray.store.checksums import check_parquet_checksum
from tipray.store.manifest import wrap_stored_file_errors

# Rows without comparable content hashes are compared by Gini, which varies with the hardware.
GINI_RELATIVE_TOLERANCE, GINI_ABSOLUTE_TOLERANCE = 1e-3, 1e-7


@dataclass
class RankingFiles:
    """The Parquet `files` of a ranking, in rank order. Each is verified when it is first read."""

    files: Sequence[Location]
    has_checksums: bool = True
    verified_files: set[Location] = field(default_factory=set)

    def iter_tables(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """Yield one table per row group, with those of `columns` that the ranking has."""
        import pyarrow.parquet as pq

        for location in self.files:
            with wrap_stored_file_errors(location), location.open() as file:
                source = file
                if self.has_checksums and location not in self.verified_files:
                    source = file.read_buffer()
                    check_parquet_checksum(source, location, is_required=True)
                    self.verified_files.add(location)
                parquet = pq.ParquetFile(source, pre_buffer=True)
                for group in range(parquet.num_row_groups):
                    yield parquet.read_row_group(group, columns)


@dataclass(frozen=True, eq=False)
class RowContents:
    """What identifies each of some ranked rows. Format 1 has no `content_hashes`."""

    COLUMNS = ("id", "row", "prediction", "gini", CONTENT_HASH_COLUMN)

    ids: pa.ChunkedArray
    row_indices: np.ndarray
    predictions: np.ndarray
    gini: np.ndarray
    content_hashes: np.ndarray | None

    @classmethod
    def from_tables(cls, tables: Iterable[pa.Table]) -> RowContents:
        """Collect ``COLUMNS`` from `tables`."""
        table = pa.concat_tables(tables)
        has_hashes = CONTENT_HASH_COLUMN in table.column_names
        return cls(
            pa.chunked_array([as_ids(chunk) for chunk in table["id"].chunks]),
            table["row"].to_numpy(),
            table["prediction"].to_numpy(),
            table["gini"].to_numpy(),
            table[CONTENT_HASH_COLUMN].to_numpy() if has_hashes else None,
        )

    def __len__(self) -> int:
        return len(self.row_indices)

    @property
    def has_positional_ids(self) -> bool:
        return self.ids.equals(pa.chunked_array([self.row_indices]))

    def compare_rows(
        self, indices: np.ndarray, other: RowContents, other_indices: np.ndarray
    ) -> np.ndarray:
        """Return whether each row at `indices` has the content of `other` at `other_indices`."""
        if self.content_hashes is not None and other.content_hashes is not None:
            return self.content_hashes[indices] == other.content_hashes[other_indices]
        return (self.predictions[indices] == other.predictions[other_indices]) & np.isclose(
            self.gini[indices],
            other.gini[other_indices],
            GINI_RELATIVE_TOLERANCE,
            GINI_ABSOLUTE_TOLERANCE,
        )
