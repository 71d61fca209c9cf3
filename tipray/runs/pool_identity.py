"""The digests of a ranking that a record stores, to be matched with a later ranking."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from tipray.core.fingerprint import compute_fingerprint
from tipray.data.ids import as_ids, hash_ids
from tipray.data.model_metadata import ModelMetadata
from tipray.runs.lineage import INPUT_KEY_COLUMN
from tipray.store.records import Record

ID_DETECTION_ROWS = 100


class PoolDigests:
    """Sums over the rows of a ranking. They wrap around, and do not depend on the batch sizes."""

    COLUMNS = ("id", "row", "prediction", INPUT_KEY_COLUMN)
    _KEYS = ("ids", "predictions", "order", "inputs")

    def __init__(self) -> None:
        self._sums = np.zeros(len(self._KEYS), np.uint64)
        self._row_count = 0
        self._has_positional_ids = False

    def add(self, table: pa.Table) -> None:
        """Add the next rows of the ranking."""
        if not self._row_count:
            self._has_positional_ids = starts_with_positional_ids(table)
        hashes = hash_ids(as_ids(table["id"]))
        ranks = np.arange(self._row_count, self._row_count + len(table), dtype=np.uint64)
        predictions = table["prediction"].to_numpy().astype(np.uint64)
        key_sum = table[INPUT_KEY_COLUMN].to_numpy().sum()
        self._sums += np.array([hashes.sum(), hashes @ predictions, hashes @ ranks, key_sum])
        self._row_count += len(table)

    def to_json(self, origin: ModelMetadata, pool_version: int) -> dict[str, Any]:
        """Return the ``pool`` entry of a record's header."""
        return dict(zip(self._KEYS, map(str, self._sums), strict=True)) | {
            "version": pool_version,
            "class_count": origin.class_count,
            "class_names": origin.classes and compute_fingerprint(origin.classes),
            "row_numbers": self._has_positional_ids,
        }


def starts_with_positional_ids(table: pa.Table) -> bool:
    """Return whether the first ids of a ranking `table` are row numbers."""
    head = table[:ID_DETECTION_ROWS]
    return head["id"].equals(head["row"])


def is_compatible_record(
    record: Record, identity: Mapping[str, Any], format_1_identity: Mapping[str, Any]
) -> bool:
    """Return whether the class indices and keys of `record` apply to the pool with `identity`.

    `format_1_identity` describes the last ranking that the run had in format 1.
    """
    recorded = record.header["pool"]
    class_names = {recorded["class_names"], identity["class_names"]} - {None}
    if recorded["class_count"] != identity["class_count"] or len(class_names) > 1:
        return False
    # Format 1 has only ids. A row number does not identify an input, unless the outputs agree.
    if "inputs" not in recorded and (recorded["row_numbers"] or format_1_identity["row_numbers"]):
        return all(recorded[key] == format_1_identity[key] for key in ("ids", "predictions"))
    return True


def get_sampled_version(
    record: Record, identity: Mapping[str, Any], format_1_identity: Mapping[str, Any]
) -> int | None:
    """Return the latest pool version that the draw `record` is a sample of, or None."""
    recorded = record.header["pool"]
    if "inputs" not in recorded:
        return 0 if recorded["ids"] == format_1_identity["ids"] else None
    # A pool can return to an earlier set of inputs, as after a trial with `limit`.
    return identity["version"] if recorded["inputs"] == identity["inputs"] else recorded["version"]
