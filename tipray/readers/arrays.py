"""Read outputs from arrays: in memory, or in .npy, .npz and .pt files."""

import math
import re
import struct
import uuid
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.lib import format as npy

from tipray.core.errors import TiprayError
from tipray.data.batch import ALL_EVIDENCE, FEATURES
from tipray.data.classes import ClassVocabulary
from tipray.data.columns import LABEL_SYNONYMS, OUTPUT_ROLES, POOL_ROLE_NAMES
from tipray.data.ids import as_arrow_array
from tipray.data.output_format import create_top_k_error, is_descending
from tipray.data.outputs import Outputs, as_numeric_array, check_arrays
from tipray.data.pool import Chunk, OutputSource, compute_shard_size, is_evidence_requested
from tipray.filesystem.location import Location, wrap_read_errors
from tipray.kernels.devices import to_host
from tipray.readers.output_columns import check_not_top_1
from tipray.readers.predictions import encode_predictions, find_prediction_vocabulary
from tipray.readers.roles import HEAD_ROW_COUNT, ColumnRoles, ReadOptions, resolve_roles

_ZIP_HEADER_BYTES = 30
_ARRAY_ROLE_NAMES = {
    **POOL_ROLE_NAMES,
    "label": (*POOL_ROLE_NAMES["label"], "label_ids", *LABEL_SYNONYMS[:6]),
    "path": (*POOL_ROLE_NAMES["path"], "paths", "filenames", "file_names", "files", "image_paths"),
}
_TOP_K_INDEX_PATTERN = re.compile(r"(?i).*(index|indices|idx|classes|preds?|predictions?)")


@dataclass(frozen=True)
class OutputFile:
    """The outputs of one file: its sources in order, the declared kind and any class names."""

    sources: Sequence[OutputSource]
    name: str
    declared_kind: str | None = None
    classes: tuple[str, ...] | None = None
    label_names: tuple[str, ...] | None = None


@dataclass(frozen=True)
class StoredArray:
    """An array in NumPy's format at `offset` of a file, or of a compressed zip `member`."""

    location: Location
    member: str | None
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    is_fortran_order: bool

    def __len__(self) -> int:
        return self.shape[0]

    def iter_slices(self, start: int, stop: int, step: int) -> Iterator[np.ndarray]:
        if self.dtype.hasobject:
            raise TiprayError(
                f"{self.location} holds Python objects, which only pickle can read: "
                "save text with `array.astype(str)`"
            )
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        with wrap_read_errors(self.location, "a NumPy array"), self._open() as (file, read):
            if self.is_fortran_order:
                file.seek(self.offset)
                array = np.frombuffer(read(len(self) * row_bytes), self.dtype)
                yield from _iter_slices(array.reshape(self.shape, order="F"), start, stop, step)
                return
            file.seek(self.offset + start * row_bytes)
            for slice_start in range(start, stop, step):
                row_count = min(step, stop - slice_start)
                values = np.frombuffer(read(row_count * row_bytes), self.dtype)
                native = values.astype(self.dtype.newbyteorder("="), copy=False)
                yield native.reshape(row_count, *self.shape[1:])

    @contextmanager
    def _open(self) -> Iterator[tuple[Any, Any]]:
        with self.location.open(memory_map=True) as file:
            if self.member is None:
                yield file, file.read_buffer
            else:
                with zipfile.ZipFile(file).open(self.member) as stream:
                    yield stream, stream.read


def _iter_slices(array: Any, start: int, stop: int, step: int) -> Iterator[Any]:
    if isinstance(array, StoredArray):
        return array.iter_slices(start, stop, step)
    return (
        array[slice_start : min(slice_start + step, stop)]
        for slice_start in range(start, stop, step)
    )


@dataclass(frozen=True, eq=False)
class ArraySource:
    """`row_count` rows from `start` of arrays that are in memory or are ``StoredArray``."""

    values: Any
    columns: Mapping[str, Any]
    evidence: Mapping[str, Any]
    row_count: int
    start: int = 0
    version_token: str = field(default_factory=lambda: uuid.uuid4().hex)
    prediction_vocabulary: ClassVocabulary | None = None

    def read_column(self, name: str) -> Any | None:
        return (
            next(self._read(self.columns[name], self.row_count)) if name in self.columns else None
        )

    def iter_chunks(self, evidence_names: Sequence[str], max_row_count: int) -> Iterator[Chunk]:
        step = min(max_row_count, self._get_shard_size())
        columns = {name: self._read(array, step) for name, array in self.columns.items()}
        columns.pop("label", None)
        evidence = {
            name: self._read(array, step)
            for name, array in self.evidence.items()
            if is_evidence_requested(name, evidence_names)
        }
        for values in self._read(self.values, step):
            chunk_columns = _read_next_slices(columns)
            if "uri" in chunk_columns:
                chunk_columns["uri"] = as_arrow_array(chunk_columns["uri"], "path").cast("string")
            if self.prediction_vocabulary:
                predictions = chunk_columns.pop("prediction")
                chunk_columns |= encode_predictions(predictions, self.prediction_vocabulary)
            yield Chunk(values.reshape(len(values), -1), chunk_columns, _read_next_slices(evidence))

    def split(self) -> list[ArraySource]:
        """Split into shard-sized sources. A compressed file cannot seek, so it stays whole."""
        arrays = (self.values, *self.columns.values(), *self.evidence.values())
        if any(getattr(array, "member", None) for array in arrays):
            return [self] if self.row_count else []
        step = self._get_shard_size()
        return [
            self._slice_rows(start, min(step, self.row_count - start))
            for start in range(0, self.row_count, step)
        ]

    def _slice_rows(self, start: int, row_count: int) -> ArraySource:
        part = replace(
            self, start=start, row_count=row_count, version_token=f"{self.version_token} {start}"
        )
        if isinstance(self.values, StoredArray):
            return part

        # Slice the arrays, so that a worker receives only the rows of its shard.
        def slice_arrays(arrays: Mapping[str, Any]) -> dict[str, Any]:
            return {name: array[start : start + row_count] for name, array in arrays.items()}

        return replace(
            part,
            values=self.values[start : start + row_count],
            columns=slice_arrays(self.columns),
            evidence=slice_arrays(self.evidence),
            start=0,
        )

    def _get_shard_size(self) -> int:
        arrays = (self.values, *self.evidence.values())
        return compute_shard_size(sum(math.prod(array.shape[1:]) for array in arrays))

    def _read(self, array: Any, step: int) -> Iterator[Any]:
        return _iter_slices(array, self.start, self.start + self.row_count, step)


def _read_next_slices(readers: dict[str, Iterator[Any]]) -> dict[str, Any]:
    return {name: next(reader) for name, reader in readers.items()}


def open_in_memory_outputs(outputs: Outputs, name: str) -> OutputFile:
    source = ArraySource(outputs.values, outputs.get_columns(), outputs.evidence, len(outputs))
    return OutputFile(source.split(), name, outputs.declared_kind, outputs.classes)


def resolve_array_roles(
    arrays: Mapping[str, Any], source: str, columns: Mapping[str, str]
) -> ColumnRoles:
    return resolve_roles(arrays, source, columns, _ARRAY_ROLE_NAMES)


def open_named_arrays(
    arrays: Mapping[str, Any], name: str, version_token: str, options: ReadOptions
) -> OutputFile:
    """Resolve `arrays` to roles. A lone array, or a matrix of ``predictions``, is the outputs."""
    roles = resolve_array_roles(arrays, name, options.columns)
    kinds = sorted(
        (kind for kind in OUTPUT_ROLES if kind in roles),
        key=roles.stated.__contains__,
        reverse=True,
    )
    declared_kind = next(iter(kinds), None)
    if declared_kind:
        values = arrays[roles[declared_kind]]
    elif "prediction" in roles and arrays[roles["prediction"]].dtype.kind == "f":
        values = arrays[roles.columns.pop("prediction")[0]]
    elif len(arrays) == 1 and not roles.columns:
        values = next(iter(arrays.values()))
    else:
        raise roles.create_error("has no `logits` or `probabilities`", logits="NAME")
    columns = {role: arrays[roles[role]] for role in ("id", "label") if role in roles}
    for role, column_name, kind_codes in (
        ("path", "uri", "US"),
        ("prediction", "prediction", "USiubf"),
    ):
        if role in roles and (
            role in roles.stated or _is_column(arrays[roles[role]], values, kind_codes)
        ):
            columns[column_name] = arrays[roles[role]]
    evidence = {
        key: array for key, array in arrays.items() if is_evidence_requested(key, ALL_EVIDENCE)
    }
    if FEATURES in roles.stated:
        evidence[FEATURES] = arrays[roles[FEATURES]]
    check_arrays(name, values, columns, evidence)
    if not len(values):
        return OutputFile([], name)
    head = _read_head(values)
    head = head.reshape(len(head), -1)
    has_indices = any(
        _TOP_K_INDEX_PATTERN.fullmatch(key)
        and array.dtype.kind in "iu"
        and array.shape == values.shape
        for key, array in arrays.items()
    )
    if has_indices and head.shape[1] > 1 and is_descending(head):
        raise create_top_k_error(name)
    classes = (
        tuple(map(_decode_name, read_full_array(arrays["classes"])))
        if "classes" in arrays
        else None
    )
    vocabulary = None
    if head.shape[1] == 1 and "prediction" in columns:
        check_not_top_1(roles, head[:, 0], {roles["prediction"]: _read_head(columns["prediction"])})
    if "prediction" in columns:
        predictions = _read_head(columns["prediction"])
        vocabulary = find_prediction_vocabulary(
            roles, predictions, head, classes or options.class_names
        )
    if vocabulary is None:
        columns.pop("prediction", None)
    source = ArraySource(values, columns, evidence, len(values), 0, version_token, vocabulary)
    return OutputFile(source.split(), name, declared_kind, classes)


def _is_column(array: Any, values: Any, kind_codes: str) -> bool:
    return array.shape == values.shape[:1] and array.dtype.kind in kind_codes


def _decode_name(name: Any) -> str:
    return name.decode(errors="replace") if isinstance(name, bytes) else str(name)


def _read_head(array: Any) -> np.ndarray:
    return to_host(next(_iter_slices(array, 0, len(array), HEAD_ROW_COUNT)))


def read_full_array(array: Any) -> Any:
    return next(_iter_slices(array, 0, len(array), max(len(array), 1)), np.empty(0))


def read_named_arrays(location: Location) -> dict[str, Any]:
    """Return the arrays of a file by name. NumPy arrays are located, and read on demand."""
    if location.suffix in (".pt", ".pth"):
        return _read_tensors(location)
    with wrap_read_errors(location, "a NumPy file"), location.open() as file:
        if location.suffix == ".npy":
            return {"array": _read_array_header(location, file, None)}
        arrays = {}
        archive = zipfile.ZipFile(file)
        for member in archive.infolist():
            if member.compress_type == zipfile.ZIP_STORED:
                file.seek(member.header_offset + _ZIP_HEADER_BYTES - 4)
                file.seek(sum(struct.unpack("<HH", file.read(4))), 1)
                array = _read_array_header(location, file, None)
            else:
                array = _read_array_header(location, archive.open(member), member.filename)
            if array.shape:
                arrays[member.filename.removesuffix(".npy")] = array
        return arrays


def _read_array_header(location: Location, file: Any, member: str | None) -> StoredArray:
    is_first_version = npy.read_magic(file) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, is_fortran_order, dtype = read_header(file)
    end = file.tell() + math.prod(shape) * dtype.itemsize
    if member is None and not dtype.hasobject and end > file.size():
        raise TiprayError(f"{location} is truncated: it ends before its last row")
    return StoredArray(location, member, file.tell(), shape, dtype, is_fortran_order)


def _read_tensors(location: Location) -> dict[str, Any]:
    import torch

    with (
        wrap_read_errors(location, "tensors, without running pickled code"),
        location.open() as file,
    ):
        saved = torch.load(file, map_location="cpu", weights_only=True)
        if (
            isinstance(saved, tuple | list)
            and len({getattr(item, "ndim", 0) for item in saved}) > 1
        ):
            raise TiprayError(
                f"{location} holds a tuple of unnamed tensors: save a dictionary, such as "
                "{'probabilities': ..., 'labels': ...}"
            )
        tensors = saved if isinstance(saved, dict) else {"array": saved}
        return {
            name: as_numeric_array(torch.cat(value) if _is_batch_list(name, value) else value, name)
            for name, value in tensors.items()
            if isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
        }


def _is_batch_list(name: str, value: Any) -> bool:
    """Return whether `value` is a list of batches, as an evaluation loop accumulates."""
    if not isinstance(value, list | tuple):
        return False
    is_column = bool(resolve_array_roles({name: value}, name, {}).get_names("id", "label"))
    dimensions = {getattr(part, "ndim", 0) for part in value}
    if dimensions == {2} and len({part.dtype for part in value}) > 1:
        raise TiprayError(
            f"`{name}` is a tuple of tensors of different types, as top-k outputs are: save a "
            "dictionary with the score of every class"
        )
    return dimensions == {1 if is_column else 2}
