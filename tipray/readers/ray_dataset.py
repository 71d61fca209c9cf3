"""Read a ``ray.data.Dataset`` as table parts, which stay in the object store until needed."""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from tipray.engine.datasets import fetch_block_table, materialize_blocks
from tipray.readers.tables import InMemoryTable


@dataclass(frozen=True)
class DatasetBlock:
    reference: Any
    row_count: int
    version_token: str = field(default_factory=lambda: uuid.uuid4().hex)

    def read_table(self) -> pa.Table:
        return fetch_block_table(self.reference)

    def iter_batches(self, columns: list[str], batch_size: int) -> Iterator[pa.Table]:
        return InMemoryTable(self.read_table()).iter_batches(columns, batch_size)


def open_dataset_blocks(dataset: Any) -> tuple[pa.Schema, list[DatasetBlock]]:
    """Execute `dataset` once, preserving its order so that row numbers are stable."""
    blocks = [
        DatasetBlock(reference, row_count) for reference, row_count in materialize_blocks(dataset)
    ]
    return blocks[0].read_table().schema if blocks else pa.schema([]), blocks
