"""A model's outputs in memory."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tipray.core.errors import TiprayError, summarize_error
from tipray.data.batch import ADAPTED_LOGITS, FEATURES, LAYERS, SECOND_LOGITS, SECOND_OPINION, VIEWS
from tipray.data.classes import as_class_names
from tipray.data.columns import find_class_prefix
from tipray.data.ids import as_arrow_array, as_ids
from tipray.data.output_format import LOGITS, PROBABILITIES, check_shape, check_width
from tipray.kernels.devices import has_cupy, is_on_device, to_device, to_host


class Outputs:
    """A classifier's outputs for a set of inputs.

    Arrays may be lists or come from NumPy, torch, CuPy, pandas, Polars or Arrow. They are
    never changed and seldom copied, so leave them as they are while a run made from them is in
    use. Arrays on a GPU are scored there.

    Parameters
    ----------
    logits, probabilities : array of shape (rows, classes)
        Give one of them. A binary model's single column is the score of class 1.
    labels : array of shape (rows,), or one-hot
        Class indices or names. Only `fit` and `evaluate` read them.
    features : array of shape (rows, width)
        The layer before the logits.
    ids : array of shape (rows,)
        Unique integers or strings. By default, row numbers from 0.
    classes : sequence of str, or mapping between names and indices
        A name for each column. By default, the column names of a data frame.
    layers : mapping of name to array of shape (rows, channels)
    views : array of shape (rows, views, classes)
        Logits for altered copies of each input.
    second_opinion : array of shape (rows, width)
        Another model's features.
    second_logits : array of shape (rows, classes)
        Logits of a second classifier with the same classes.
    adapted_logits : array of shape (rows, classes)
        Logits of this model with its batch normalization statistics re-estimated on the pool.

    Examples
    --------
    >>> Outputs([[2.0, 0.0], [0.1, 0.2]], ids=["a", "b"])
    Outputs(2 rows of 2 logits, with ids)
    """

    def __init__(
        self,
        logits: Any = None,
        *,
        probabilities: Any = None,
        labels: Any = None,
        features: Any = None,
        ids: Any = None,
        classes: Sequence[Any] | Mapping[Any, Any] | None = None,
        layers: Mapping[str, Any] | None = None,
        views: Any = None,
        second_opinion: Any = None,
        second_logits: Any = None,
        adapted_logits: Any = None,
    ) -> None:
        if (logits is None) == (probabilities is None):
            raise TiprayError("pass exactly one of `logits` and `probabilities`")
        self.declared_kind = LOGITS if probabilities is None else PROBABILITIES
        self.values = as_numeric_array(
            probabilities if logits is None else logits, self.declared_kind
        )
        self.labels = None if labels is None else as_labels(labels)
        self.ids = None if ids is None else as_ids(ids)
        self.classes = _resolve_classes(classes, probabilities if logits is None else logits)
        evidence = {FEATURES: features, VIEWS: views, SECOND_OPINION: second_opinion}
        evidence |= {SECOND_LOGITS: second_logits, ADAPTED_LOGITS: adapted_logits}
        evidence |= {f"{LAYERS}/{name}": array for name, array in (layers or {}).items()}
        self.evidence = {
            name: as_numeric_array(array, name)
            for name, array in evidence.items()
            if array is not None
        }
        check_arrays(self.declared_kind, self.values, self.get_columns(), self.evidence)

    def get_columns(self) -> dict[str, Any]:
        columns = {"id": self.ids, "label": self.labels}
        return {name: column for name, column in columns.items() if column is not None}

    def __len__(self) -> int:
        return len(self.values)

    def __repr__(self) -> str:
        attachments = ", ".join([*(f"{name}s" for name in self.get_columns()), *self.evidence])
        width = self.values.shape[1] if self.values.ndim == 2 else 1
        description = f"{len(self):,} rows of {width:,} {self.declared_kind}"
        return (
            f"Outputs({description}, with {attachments})"
            if attachments
            else f"Outputs({description})"
        )


def _resolve_classes(classes: Any, values: Any) -> tuple[str, ...] | None:
    """Return the names in `classes` or, without it, the column names of a data frame."""
    column_names = getattr(values, "column_names", getattr(values, "columns", ()))
    names = [str(name) for name in column_names]
    prefix = find_class_prefix(names)
    names = [name.removeprefix(prefix) for name in names]
    if len(names) < 2 or names == list(map(str, range(len(names)))):
        names = []
    if classes is None:
        return tuple(names) or None
    class_names = as_class_names(classes)
    if tuple(names) != class_names and sorted(names) == sorted(class_names):
        raise TiprayError(
            f"`classes=` is in another order than the columns of the outputs: "
            f"{list(class_names)[:5]} and {names[:5]}"
        )
    return class_names


def check_arrays(name: str, values: Any, columns: dict[str, Any], evidence: dict[str, Any]) -> None:
    """Validate the shapes and types of arrays, without reading their values."""
    check_shape(values.shape, values.dtype, name)
    for array_name, array in (columns | evidence).items():
        if len(array) != len(values):
            raise TiprayError(
                f"{name} has {len(values):,} rows, but `{array_name}` has {len(array):,}"
            )
    for array_name, array in evidence.items():
        check_width(array.shape[1:], array_name)
        if array.dtype.kind not in "fiub":
            raise TiprayError(f"expected `{array_name}` to be numbers, got {array.dtype}")
        if array_name in (SECOND_LOGITS, ADAPTED_LOGITS):
            class_count = max(math.prod(values.shape[1:]), 2)
            if array.shape[1:] != (class_count,):
                raise TiprayError(
                    f"expected `{array_name}` of shape (rows, {class_count}), got {array.shape}"
                )
    if VIEWS in evidence and evidence[VIEWS].shape[2:] != values.shape[1:]:
        raise TiprayError(
            f"expected views of shape (rows, views, classes), got {evidence[VIEWS].shape}"
        )


def as_numeric_array(values: Any, name: str) -> np.ndarray:
    """Return a NumPy array, or a CuPy array for values on a GPU, without a copy if possible."""
    try:
        if hasattr(values, "detach"):
            tensor = values.detach()
            tensor = tensor if tensor.is_cuda and has_cupy() else tensor.cpu()
            values = tensor.float() if "bfloat16" in str(tensor.dtype) else tensor
        if is_on_device(values):
            return to_device(values)
        if hasattr(values, "to_arrow"):
            values = values.to_arrow()
        if isinstance(values, pa.Table | pa.RecordBatch):
            return np.hstack([column_to_matrix(column) for column in values.columns])
        if isinstance(values, pa.Array | pa.ChunkedArray):
            return column_to_matrix(values)
        array = np.asarray(values)
        if array.dtype == object:  # a pandas column of lists, or nullable numbers
            array = np.array(array.tolist(), np.float64)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TiprayError(
            f"`{name}` is not an array of numbers: {summarize_error(error)}"
        ) from error
    if not array.ndim:
        raise TiprayError(f"expected `{name}` to be an array, got {type(values).__name__}")
    return array


def column_to_matrix(column: pa.Array | pa.ChunkedArray, width: int | None = None) -> np.ndarray:
    """Convert a column of lists or numbers to shape (rows, width). Other rows become NaN."""
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    if not hasattr(column.type, "value_type"):
        return column.to_numpy(zero_copy_only=False)[:, None]
    lengths = np.nan_to_num(column.value_lengths().to_numpy(zero_copy_only=False)).astype(np.int64)
    width = width or max(int(np.bincount(lengths, lengths > 0, 1).argmax()), 1)
    is_complete = lengths == width
    if is_complete.all():
        return column.flatten().to_numpy(zero_copy_only=False).reshape(-1, width)
    matrix = np.full((len(column), width), np.nan, np.float32)
    matrix[is_complete] = column_to_matrix(column.filter(is_complete), width)
    return matrix


def as_labels(labels: Any) -> pa.Array:
    """Return one label per row. One-hot and smoothed rows become their class index."""
    shape: tuple[int, ...] = getattr(labels, "shape", ())
    if len(shape) == 2 and shape[1] > 1:
        matrix = to_host(as_numeric_array(labels, "labels"))
    else:
        if len(shape) == 2 and hasattr(labels, "columns"):
            labels = np.asarray(labels)
        column = as_arrow_array(labels, "labels")
        if not hasattr(column.type, "value_type"):
            return column
        matrix = column_to_matrix(column)
        if matrix.shape[1] == 1:
            return as_arrow_array(matrix, "labels")
    row_sums = matrix.sum(1, dtype=np.float64)
    if (row_sums > 1.05).any():
        raise TiprayError(
            f"row {np.argmax(row_sums > 1.05)} of the labels has several classes: "
            "expected one class per input, got multi-label data"
        )
    return pa.array(matrix.argmax(1), mask=~(row_sums > 0))
