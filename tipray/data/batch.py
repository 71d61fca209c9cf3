"""The batch of model outputs that methods fit on and score."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tipray.core.errors import TiprayError
from tipray.data.columns import DEPLOYED_PREDICTION_COLUMN
from tipray.kernels import BoxTables, ScanResult, scan_logits
from tipray.kernels.devices import move_like, to_host

FEATURES = "features"
VIEWS = "views"
SECOND_OPINION = "second_opinion"
LAYERS = "layers"
SECOND_LOGITS = "second_logits"
ADAPTED_LOGITS = "adapted_logits"
HAS_COSTLY_EVIDENCE = "has_costly_evidence"
PROPERTIES = "properties"
ALL_EVIDENCE = (
    *(FEATURES, VIEWS, SECOND_OPINION, LAYERS),
    *(SECOND_LOGITS, ADAPTED_LOGITS, HAS_COSTLY_EVIDENCE, PROPERTIES),
)


@dataclass(frozen=True, eq=False)
class Batch:
    """Finite model outputs for some rows. The arrays may be the caller's: never write to them.

    `logits` and `evidence` are NumPy arrays, or CuPy arrays for a scorer that supports a GPU.

    Attributes
    ----------
    logits : float32 array of shape (rows, classes)
        Probabilities arrive as their logarithms, floored at -69.
    table : pyarrow.Table
        ``id``, ``row`` (the index in the pool's listing) and any passthrough columns.
    evidence : mapping of name to array, in any float type
        Any of ``features`` (rows, width), ``views`` (rows, views, classes),
        ``second_opinion`` (rows, width), ``second_logits`` and ``adapted_logits`` (rows, classes),
        ``has_costly_evidence``, ``properties`` and each ``layers/NAME`` (rows, channels).
    labels : int64 array of shape (rows,), or None
        Class indices. A pool's batches never have them.
    """

    logits: np.ndarray
    table: pa.Table
    evidence: Mapping[str, np.ndarray] = field(default_factory=dict)
    labels: np.ndarray | None = None

    @classmethod
    def from_arrays(
        cls,
        logits: Any,
        labels: Any = None,
        *,
        predictions: Any = None,
        **evidence: np.ndarray | None,
    ) -> Batch:
        """Create a batch from arrays, with row numbers as ids."""
        row_indices = np.arange(len(logits))
        columns = {"id": row_indices, "row": row_indices}
        if predictions is not None:
            columns[DEPLOYED_PREDICTION_COLUMN] = np.asarray(predictions, np.int32)
        return cls(
            np.asarray(logits, np.float32),
            pa.table(columns),
            {name: array for name, array in evidence.items() if array is not None},
            None if labels is None else np.asarray(labels, np.int64),
        )

    @classmethod
    def concat(cls, batches: Sequence[Batch]) -> Batch:
        first = batches[0]
        if len(batches) == 1:
            return first
        labels = [batch.labels for batch in batches if batch.labels is not None]
        return cls(
            np.concatenate([batch.logits for batch in batches]),
            pa.concat_tables([batch.table for batch in batches], promote_options="permissive"),
            {
                name: np.concatenate([batch.evidence[name] for batch in batches])
                for name in first.evidence
            },
            np.concatenate(labels) if labels else None,
        )

    def __len__(self) -> int:
        return len(self.logits)

    @property
    def ids(self) -> pa.ChunkedArray:
        return self.table["id"]

    @property
    def row_indices(self) -> np.ndarray:
        return self.table["row"].to_numpy()

    @property
    def has_deployed_predictions(self) -> bool:
        """Return whether the input stated its decisions in a ``prediction`` column."""
        return DEPLOYED_PREDICTION_COLUMN in self.table.column_names

    @property
    def predictions(self) -> np.ndarray:
        """Return the class to judge for each row: the deployed prediction, else the argmax."""
        if self.has_deployed_predictions:
            return self.table[DEPLOYED_PREDICTION_COLUMN].to_numpy()
        return to_host(self.logits.argmax(1)).astype(np.int32)

    @property
    def features(self) -> np.ndarray | None:
        return self.evidence.get(FEATURES)

    @property
    def layers(self) -> dict[str, np.ndarray]:
        """Return the saved activations by layer name, in name order."""
        prefix = f"{LAYERS}/"
        names = sorted(name for name in self.evidence if name.startswith(prefix))
        return {name.removeprefix(prefix): self.evidence[name] for name in names}

    def require_features(self, method: str) -> np.ndarray:
        if self.features is None:
            raise TiprayError(
                f"{method} needs features, for the labelled data and for the pool: pass images "
                "with `model=`, or save a `features` array beside the logits"
            )
        return self.features

    def take(self, indices: np.ndarray) -> Batch:
        """Return a copy of the rows at the integer `indices`."""
        return Batch(
            self.logits[indices],
            self.table.take(indices),
            {name: array[indices] for name, array in self.evidence.items()},
            None if self.labels is None else self.labels[indices],
        )

    def slice_rows(self, rows: slice) -> Batch:
        """Return a view of the consecutive `rows`."""
        return Batch(
            self.logits[rows],
            self.table[rows],
            {name: array[rows] for name, array in self.evidence.items()},
            None if self.labels is None else self.labels[rows],
        )

    def select_pool_rows(self, row_indices: np.ndarray) -> Batch:
        """Return the rows whose pool index is in `row_indices`, in that order."""
        if np.array_equal(row_indices, self.row_indices):
            return self
        indices = pc.index_in(pa.array(row_indices, pa.int64()), self.table["row"])
        return self.take(indices.drop_null().to_numpy())

    def with_labels(self, labels: np.ndarray | None) -> Batch:
        return replace(self, labels=labels)

    def scan(self, boxes: BoxTables | None = None, **options: bool) -> ScanResult:
        """Run the row kernel, on the GPU if the logits are there.

        The result follows `predictions`. Where a deployed prediction is not the argmax, ``msp``
        and ``margin`` refer to that class, and the row is in no box.
        """
        scan = scan_logits(self.logits, boxes, **options)
        if not self.has_deployed_predictions:
            return scan
        predictions = self.predictions
        overridden = np.flatnonzero(predictions != to_host(scan.prediction))
        logits = to_host(self.logits[overridden]).astype(np.float64)
        weights = np.exp(logits - logits.max(1, keepdims=True))
        top_probability = 1 / weights.sum(1)
        probability = weights[np.arange(len(logits)), predictions[overridden]] * top_probability
        measures = {"msp": 1 - probability, "margin": 1 - probability + top_probability}
        for name in measures.keys() & scan.uncertainty.keys():
            scan.uncertainty[name][overridden] = move_like(measures[name], scan.prediction)
        if boxes is not None:
            scan.membership[overridden] = 0
        return replace(scan, prediction=move_like(predictions, scan.prediction))
