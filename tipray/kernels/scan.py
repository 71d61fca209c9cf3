"""The row kernel's inputs and outputs, and the choice of back end."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tipray.kernels.arrays import as_read_only
from tipray.kernels.devices import is_on_device, to_device, to_host
from tipray.kernels.row import IN_CORRECT_BOX, IN_ERROR_BOX, USE_ANGLE, USE_DISTANCE

UNCERTAINTY_MEASURES = ("gini", "msp", "margin", "entropy")


@dataclass(frozen=True, eq=False)
class BoxTables:
    """The boxes of all classes. Class c has those from ``starts[c]`` up to ``starts[c + 1]``.

    Starts are int64 of shape (classes + 1,). Bounds are float32 of shape (boxes, 2, classes),
    lower then upper. Each error box has one float32 centroid.
    """

    correct_starts: np.ndarray
    correct_bounds: np.ndarray
    error_starts: np.ndarray
    error_bounds: np.ndarray
    centroids: np.ndarray

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> BoxTables:
        """Build the tables from the arrays of ``boxes.safetensors``."""
        return cls(
            arrays["correct_starts"],
            arrays["correct_bounds"],
            arrays["error_starts"],
            arrays["error_bounds"],
            arrays["centroids"],
        )

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays by their keys in ``boxes.safetensors``, in kernel argument order."""
        return {
            "correct_starts": self.correct_starts,
            "correct_bounds": self.correct_bounds,
            "error_starts": self.error_starts,
            "error_bounds": self.error_bounds,
            "centroids": self.centroids,
        }

    @cached_property
    def host_arrays(self) -> tuple[Any, ...]:
        squares = np.einsum("ij,ij->i", self.centroids, self.centroids, dtype=np.float64)
        arrays = (*self.to_arrays().values(), np.sqrt(squares).astype(np.float32))
        return tuple(as_read_only(array, array.dtype).reshape(-1) for array in arrays)

    @cached_property
    def device_arrays(self) -> tuple[Any, ...]:
        return tuple(map(to_device, self.host_arrays))


_EMPTY_STARTS, _EMPTY_BOUNDS = np.zeros(1, np.int64), np.zeros((0, 2, 0), np.float32)
_EMPTY_BOXES = BoxTables(
    _EMPTY_STARTS, _EMPTY_BOUNDS, _EMPTY_STARTS, _EMPTY_BOUNDS, np.zeros((0, 0), np.float32)
)


@dataclass(frozen=True)
class ScanResult:
    """NumPy arrays with one value per row. A non-finite row has prediction -1 and no other value.

    `uncertainty` holds ``gini`` and, if requested, ``msp``, ``margin`` and ``entropy``. All four
    increase with uncertainty, so ``msp`` and ``margin`` are 1 minus the usual quantity.
    """

    prediction: Any
    uncertainty: dict[str, Any]
    membership: Any
    dist_fpc: Any

    @property
    def in_correct_box(self) -> np.ndarray:
        return self.membership & IN_CORRECT_BOX != 0

    @property
    def in_error_box(self) -> np.ndarray:
        return self.membership & IN_ERROR_BOX != 0


def scan_logits(
    logits: Any,
    boxes: BoxTables | None = None,
    *,
    distance: bool = True,
    angle: bool = True,
    all_measures: bool = False,
) -> ScanResult:
    """Compute each row's prediction, uncertainty and, given `boxes`, box membership and DistFPC.

    Parameters
    ----------
    logits : NumPy or CuPy array of shape (rows, classes)
        A CuPy array is scanned on its GPU.
    boxes : BoxTables, optional
        A row is compared with the boxes of its predicted class.
    distance, angle : bool
        The factors of DistFPC. With neither, it is not computed.
    all_measures : bool
        Compute every measure of uncertainty, not only Gini.

    Returns
    -------
    ScanResult
    """
    row_count, width = logits.shape
    if boxes is not None and len(boxes.error_starts) != width + 1:
        raise ValueError(f"expected {len(boxes.error_starts) - 1} columns, got {width}")
    tables = boxes or _EMPTY_BOXES
    if is_on_device(logits):
        from tipray.kernels.gpu import launch_kernel

        values = logits.astype(np.float32, order="C", copy=False)
        table_arrays, order = tables.device_arrays, np.empty(0, np.int64, like=values)
    else:
        from tipray.kernels.cpu import compute_cache_friendly_order, launch_kernel

        values = as_read_only(logits)
        table_arrays, order = (
            tables.host_arrays,
            compute_cache_friendly_order(values, tables.centroids),
        )
    terms = USE_DISTANCE * distance + USE_ANGLE * angle
    measure_count = len(UNCERTAINTY_MEASURES) if all_measures else 1
    results = (
        np.empty(row_count, np.int32, like=values),
        np.zeros((measure_count, row_count), np.float64, like=values),
        np.zeros(row_count if boxes else 0, np.int8, like=values),
        np.zeros(row_count if boxes and terms else 0, np.float32, like=values),
    )
    inputs = (order, values.reshape(-1), np.int64(width), *table_arrays, np.int64(terms))
    launch_kernel(row_count, width, (*inputs, *results))
    prediction, uncertainty, membership, dist_fpc = map(to_host, results)
    measures = dict(zip(UNCERTAINTY_MEASURES, uncertainty, strict=False))
    return ScanResult(prediction, measures, membership, dist_fpc)
