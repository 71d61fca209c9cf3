"""Input selection and per-class fitting for the methods that read activations."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tipray.core.concurrency import get_core_count, map_with_prefetch
from tipray.core.errors import TiprayError
from tipray.data.batch import FEATURES, LAYERS, Batch
from tipray.kernels import ScanResult
from tipray.kernels.arrays import as_read_only
from tipray.ranking.method import Scores, require_monitor
from tipray.store.monitor import Arrays, Monitor

FALLBACK_CLASS = -1
MAX_FALLBACK_ROWS = 5000
MIN_CLASS_ROWS = 2
ROWS_PER_TASK = 1024


@dataclass(frozen=True)
class ActivationLayout:
    """The names and widths of the evidence arrays that `method` was fitted on."""

    method: str
    widths: Mapping[str, int]

    @property
    def evidence_names(self) -> tuple[str, ...]:
        return (FEATURES,) if FEATURES in self.widths else (LAYERS,)

    def get_arrays(self, batch: Batch) -> list[np.ndarray]:
        """Return one read-only, C-ordered float32 array of shape (rows, width) per layer."""
        return [as_read_only(array) for array in self._require_arrays(batch)]

    def concat_arrays(self, batch: Batch) -> np.ndarray:
        """Return the arrays of `get_arrays`, concatenated along the columns."""
        arrays = self._require_arrays(batch)
        return as_read_only(arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis=1))

    def _require_arrays(self, batch: Batch) -> list[np.ndarray]:
        if FEATURES in self.widths:
            batch.require_features(self.method)
        for name, width in self.widths.items():
            if name not in batch.evidence:
                raise TiprayError(
                    f"method {self.method!r} was fitted on {name!r}, which the pool lacks: infer "
                    "the pool with the same `layers=` as the monitor"
                )
            if batch.evidence[name].shape[1] != width:
                raise TiprayError(
                    f"{self.method} expected {width:,} columns in {name}, got "
                    f"{batch.evidence[name].shape[1]:,}"
                )
        return [batch.evidence[name] for name in self.widths]


@dataclass(frozen=True)
class ReferenceActivations:
    """A monitor's training sample, or its validation sample if only that has activations."""

    monitor: Monitor
    batch: Batch
    layout: ActivationLayout

    @classmethod
    def from_monitor(cls, monitor: Monitor | None, method: str) -> ReferenceActivations:
        monitor = require_monitor(monitor, method)
        batch = monitor.train
        if batch is None or not (batch.layers or batch.features is not None):
            batch = monitor.validation or batch
        assert batch is not None
        arrays = {f"{LAYERS}/{name}": array for name, array in batch.layers.items()}
        arrays = arrays or {FEATURES: batch.require_features(method)}
        widths = {name: array.shape[1] for name, array in arrays.items()}
        return cls(monitor, batch, ActivationLayout(method, widths))

    @property
    def activations(self) -> np.ndarray:
        return self.layout.concat_arrays(self.batch)

    def get_setting(self, name: str, default: Any) -> Any:
        return self.monitor.settings.get(self.layout.method, {}).get(name, default)


def group_rows_by_class(classes: np.ndarray) -> dict[int, np.ndarray]:
    """Return the ascending row indices of each class that occurs in `classes`."""
    narrow_classes = classes.astype(np.min_scalar_type(classes.max(initial=0)))  # for a radix sort
    counts = np.bincount(narrow_classes)
    groups = np.split(np.argsort(narrow_classes, kind="stable"), np.cumsum(counts)[:-1])
    return {index: row_indices for index, row_indices in enumerate(groups) if len(row_indices)}


def create_finite_scores(score: np.ndarray, scan: ScanResult) -> Scores:
    """Return `Scores` with each overflowed score replaced by the largest float32."""
    return Scores(np.where(np.isfinite(score), score, float(np.finfo(np.float32).max)), scan)


# (fitted arrays of one class, activations, row indices) -> one score per row index
type SurpriseFunction = Callable[[Arrays, np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class PerClassScorer:
    """A scorer that applies the model of the predicted class to each row."""

    layout: ActivationLayout
    models: Mapping[int, Arrays]
    compute_surprise: SurpriseFunction

    @property
    def evidence_names(self) -> tuple[str, ...]:
        return self.layout.evidence_names

    def score(self, batch: Batch) -> Scores:
        activations, scan = self.layout.concat_arrays(batch), batch.scan()
        score = np.empty(len(batch))
        tasks = [
            (
                self.models.get(index) or self.models[FALLBACK_CLASS],
                row_indices[start:][:ROWS_PER_TASK],
            )
            for index, row_indices in group_rows_by_class(scan.prediction).items()
            for start in range(0, len(row_indices), ROWS_PER_TASK)
        ]

        def score_tasks(task_slice: slice) -> None:
            with np.errstate(all="ignore"):
                for model, row_indices in tasks[task_slice]:
                    score[row_indices] = self.compute_surprise(model, activations, row_indices)

        if len(batch) <= ROWS_PER_TASK:
            score_tasks(slice(None))
        else:
            thread_count = get_core_count()
            list(
                map_with_prefetch(
                    score_tasks,
                    [slice(first, None, thread_count) for first in range(thread_count)],
                    thread_count,
                )
            )
        return create_finite_scores(score, scan)


def fit_per_class(
    reference: ReferenceActivations,
    cache_name: str,
    fit_class: Callable[[np.ndarray, np.ndarray], Arrays],
    compute_surprise: SurpriseFunction,
    classes: np.ndarray | None = None,
) -> PerClassScorer:
    """Fit one model per class with ``fit_class(activations, row_indices)``.

    Rows are grouped by `classes`, or by predicted class if it is None. Classes with fewer than
    `MIN_CLASS_ROWS` rows share a fallback model, fitted on evenly spaced rows of all classes.
    """

    def fit_models() -> Arrays:
        activations = reference.activations
        groups = group_rows_by_class(
            reference.batch.scan().prediction if classes is None else classes
        )
        groups = {index: group for index, group in groups.items() if len(group) >= MIN_CLASS_ROWS}
        if len(groups) < reference.batch.logits.shape[1]:
            groups[FALLBACK_CLASS] = np.arange(
                0, len(activations), -(-len(activations) // MAX_FALLBACK_ROWS)
            )
        return {
            f"{index}/{name}": array
            for index, row_indices in groups.items()
            for name, array in fit_class(activations, row_indices).items()
        }

    models: dict[int, Arrays] = {}
    for key, array in reference.monitor.cached(cache_name, fit_models).items():
        index, name = key.split("/")
        models.setdefault(int(index), {})[name] = np.require(array, requirements=["C", "A", "W"])
    return PerClassScorer(reference.layout, models, compute_surprise)
