"""A run's labels and draws, which refer to its rows by input key."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tipray.core.errors import TiprayError
from tipray.data.content_hash import find_indices
from tipray.data.ids import as_ids, cast_ids
from tipray.runs.lineage import INPUT_KEY_COLUMN, compute_input_keys, find_id_indices
from tipray.store.records import LABELS_DIRECTORY, SELECTIONS_DIRECTORY, Record, RecordLog

# The stratum of a row that was excluded from a draw, and enters its estimate with weight 1.
CERTAINTY_STRATUM = -1
# The stratum of a row of the draw's base that is not one of its certainty rows.
RELEASED_STRATUM = -2
BASE_KEY = "base"


@dataclass(frozen=True)
class RunRecords:
    """The record `log` of a run whose ranking `iter_tables` yields.

    A draw's certainty rows are mostly the rows of an earlier draw. Its file names that draw as its
    base and stores only the differences, so the records grow linearly with the labels.
    """

    log: RecordLog
    iter_tables: Callable[[Sequence[str]], Iterator[pa.Table]]

    def read(self, kind: str) -> list[Record]:
        """Return the records of `kind`, oldest first, each with an ``input_key`` column."""
        return [
            record
            if INPUT_KEY_COLUMN in record.table.column_names
            else replace(record, table=_append_keys(record.table, _compute_format_1_keys(record)))
            for record in self.log.read(kind)
        ]

    def append(self, kind: str, table: pa.Table, header: dict[str, Any]) -> None:
        """Add a record of `kind` about the ranked rows in the ``id`` column of `table`."""
        if INPUT_KEY_COLUMN not in table.column_names:
            table = _append_keys(table, self._look_up_keys(table["id"]))
        if kind == LABELS_DIRECTORY:
            self._check_selected_content(table)
        elif "stratum" in table.column_names:
            table, header = _encode_draw(table, header, self.read(kind))
        self.log.append(kind, table, header)

    def lock_selections(self) -> AbstractContextManager[None]:
        """Return the lock that keeps two commands from selecting the same inputs."""
        return self.log.lock_selections()

    def _check_selected_content(self, labels: pa.Table) -> None:
        """Raise if `labels` answer selections, and an id has named another input since then."""
        selected = concat_ids_and_keys(self.read(SELECTIONS_DIRECTORY))
        indices = find_id_indices(labels["id"], selected["id"])
        if (indices < 0).any():
            return
        labelled_keys = get_keys(concat_ids_and_keys(self.read(LABELS_DIRECTORY)))
        is_stale = find_indices(get_keys(labels), get_keys(selected)) < 0
        is_stale &= find_indices(get_keys(selected)[indices], labelled_keys) < 0
        if is_stale.any():
            example = labels["id"].filter(is_stale)[0].as_py()
            raise TiprayError(
                f"{is_stale.sum():,} of these ids, such as {example!r}, name other inputs than "
                "when they were selected, because the run was rescored. Remove their labels, and "
                "select the new inputs"
            )

    def _look_up_keys(self, ids: pa.ChunkedArray) -> pa.ChunkedArray:
        tables = []
        for table in self.iter_tables(["id", INPUT_KEY_COLUMN]):
            table = table.set_column(0, "id", as_ids(table["id"]))
            ids = cast_ids(ids, table["id"].type)
            tables.append(table.filter(pc.is_in(table["id"], ids)))
        rows = pa.concat_tables(tables).combine_chunks()
        keys = rows[INPUT_KEY_COLUMN].take(pc.index_in(ids, rows["id"]))
        if keys.null_count:
            raise TiprayError("the run was rescored while this command ran: repeat the command")
        return keys


def get_keys(table: pa.Table) -> np.ndarray:
    """Return the ``input_key`` column of `table`."""
    return table[INPUT_KEY_COLUMN].to_numpy()


def concat_ids_and_keys(records: Sequence[Record]) -> pa.Table:
    """Return the ``id``, as a string, and ``input_key`` of the rows of `records`, latest first."""
    schema = pa.schema({"id": pa.string(), INPUT_KEY_COLUMN: pa.uint64()})
    tables = [record.table.select(schema.names).cast(schema) for record in reversed(records)]
    return pa.concat_tables(tables or [schema.empty_table()]).drop_null()


def decode_draws(records: Iterable[Record]) -> dict[str, np.ndarray]:
    """Return the input keys of the drawn and certainty rows of each draw, by record name."""
    keys_by_name: dict[str, np.ndarray] = {}
    for record in records:
        if "stratum" in record.table.column_names:
            keys, base = get_keys(record.table), record.header.get(BASE_KEY)
            if base is not None and base not in keys_by_name:
                raise TiprayError(f"the draw {record.name} needs {base}, which is missing")
            is_released = record.table["stratum"].to_numpy() == RELEASED_STRATUM
            base_keys = keys[:0] if base is None else keys_by_name[base]
            inherited_keys = base_keys[find_indices(base_keys, keys) < 0]
            keys_by_name[record.name] = np.concatenate([keys[~is_released], inherited_keys])
    return keys_by_name


def _encode_draw(
    table: pa.Table, header: dict[str, Any], earlier_records: Sequence[Record]
) -> tuple[pa.Table, dict[str, Any]]:
    """Return the draw `table` as its differences from the closest of `earlier_records`."""
    keys = get_keys(table)
    is_certain = table["stratum"].to_numpy() == CERTAINTY_STRATUM
    encoded = table, header
    for name, base_keys in decode_draws(earlier_records).items():
        is_inherited = is_certain & (find_indices(keys, base_keys) >= 0)
        released_keys = base_keys[find_indices(base_keys, keys) < 0]
        if len(table) - is_inherited.sum() + len(released_keys) < len(encoded[0]):
            strata = pa.repeat(
                pa.scalar(RELEASED_STRATUM, table["stratum"].type), len(released_keys)
            )
            released = pa.table({INPUT_KEY_COLUMN: released_keys, "stratum": strata})
            tables = [table.filter(~is_inherited), released]
            encoded = pa.concat_tables(tables, promote_options="default"), header | {BASE_KEY: name}
    return encoded


def _compute_format_1_keys(record: Record) -> np.ndarray:
    return compute_input_keys(record.table["id"], None)


def _append_keys(table: pa.Table, keys: Any) -> pa.Table:
    return table.append_column(
        INPUT_KEY_COLUMN, pa.array(keys) if isinstance(keys, np.ndarray) else keys
    )
