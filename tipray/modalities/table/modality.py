"""Table rows as a ``Modality``. A decoded input maps each column's name to its value."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, ClassVar

import pyarrow as pa

from tipray.readers.input_tables import TableRow


class RowMapping(Mapping[str, Any]):
    """A view of one row, which converts a value only when it is read."""

    def __init__(self, row: TableRow) -> None:
        self.table, self.index = row.table, row.index

    def __getitem__(self, name: str) -> Any:
        return self.table[name][self.index].as_py()

    def __iter__(self) -> Iterator[str]:
        return iter(self.table.column_names)

    def __len__(self) -> int:
        return self.table.num_columns


class TableModality:
    plural_name = "rows"
    column_role = "inputs"
    default_second_opinion: str | None = None
    batch_sizes: ClassVar[dict[str, int] | None] = {"cpu": 512, "cuda": 1024}
    has_variable_length = False

    def decode_input(self, content: TableRow) -> RowMapping:
        return RowMapping(content)

    def create_probe_inputs(self, example: RowMapping) -> list[RowMapping]:
        return [example, example]  # a synthetic row could have a category that the model rejects

    def create_signature_input(self) -> None:
        return None

    def iter_preprocess_variants(self, preprocess: Any) -> Iterator[Any]:
        yield preprocess

    def measure_input(self, decoded: RowMapping) -> tuple[int, ...]:
        return (len(decoded),)

    def collate_inputs(self, decoded: Sequence[RowMapping]) -> Any:
        """Return a pandas data frame."""
        runs = [list(rows) for _, rows in groupby(decoded, lambda row: id(row.table))]
        tables = [rows[0].table.take([row.index for row in rows]) for rows in runs]
        table = pa.concat_tables(tables, promote_options="permissive")
        return table.to_pandas(use_threads=False, ignore_metadata=True)
