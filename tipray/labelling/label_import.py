"""Validate returned labels, and add all of them or none."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tipray.core.errors import TiprayError
from tipray.data.classes import UNLABELLED, ClassVocabulary, UnknownClassError
from tipray.data.columns import parse_columns
from tipray.data.ids import as_arrow_array, as_ids, cast_ids
from tipray.data.outputs import as_labels
from tipray.labelling.id_matching import align_label_ids, expand_id_candidates
from tipray.labelling.label_files import (
    LabelTable,
    read_label_file,
    read_label_frame,
)
from tipray.labelling.label_index import LabelIndex
from tipray.readers.ground_truth import map_by_dataset_names
from tipray.readers.roles import ReadOptions
from tipray.runs.stored_run import StoredRun
from tipray.store.records import LABELS_DIRECTORY

_ROUNDED_NUMBER_PATTERN = re.compile(r"\d([.,]\d+)?E\+\d+|\d{15}0+", re.IGNORECASE)


@dataclass(frozen=True)
class LabelSummary:
    """Counts from one import of labels. `errors` counts those that differ from the prediction."""

    new: int
    changed: int
    unchanged: int
    errors: int
    empty: int
    failed: int
    total: int

    def __str__(self) -> str:
        other_counts = {
            "already known": self.unchanged,
            "left empty": self.empty,
            "skipped, as their inputs failed": self.failed,
        }
        counts = "".join(
            f", {count:,} {description}" for description, count in other_counts.items() if count
        )
        return (
            f"Labels: {self.new:,} new, {self.changed:,} changed{counts}. "
            f"{self.errors:,} differ from the prediction. The run now has {self.total:,}."
        )


def parse_label_arguments(
    ids: Any,
    labels: Any,
    columns: Mapping[str, str] | None = None,
    class_names: Sequence[str] | None = None,
) -> LabelTable:
    """Parse `ids` and `labels`, or one file, data frame or dictionary in `ids` that has both."""
    if labels is None:
        options = ReadOptions(parse_columns(columns), class_names)
        if isinstance(ids, str | os.PathLike):
            return read_label_file(ids, options)
        if hasattr(ids, "columns") or hasattr(ids, "with_format"):
            return LabelTable.from_table(*read_label_frame(ids, options))
        if not isinstance(ids, Mapping):
            raise TiprayError("expected `labels` with a label for each id, got None")
        ids, labels = list(ids), list(ids.values())
    if isinstance(labels, list | tuple) and any(isinstance(label, str) for label in labels):
        return parse_label_arguments(ids, pa.array([_label_to_string(label) for label in labels]))
    rows = LabelTable(as_arrow_array(ids, "ids"), as_labels(labels), "the labels")
    if len(rows.ids) != len(rows.labels):
        raise TiprayError(f"got {len(rows.ids):,} ids and {len(rows.labels):,} labels")
    return rows


def _label_to_string(label: Any) -> str | None:
    """Convert to text, so that a list may mix indices with names and ``"none"``."""
    return None if label is None or label != label else str(label)


def add_labels(run: StoredRun, source: LabelTable) -> LabelSummary:
    """Store the labels. Each replaces any earlier label of its id; an empty one is ignored."""
    source = align_label_ids(run, source)
    labels = _encode_labels(run, source)
    given_rows = np.flatnonzero(labels != UNLABELLED)
    empty, labels, ids = (
        len(labels) - len(given_rows),
        labels[given_rows],
        source.ids.take(given_rows),
    )
    if ids.null_count:
        raise source.create_row_error(given_rows[np.argmax(ids.is_null())], "a label with no id")
    candidates, candidate_rows = expand_id_candidates(
        as_ids(ids), from_text=source.line_numbers is not None
    )
    label_index = LabelIndex.from_run(run, extra_ids=candidates)
    matches = label_index.find_ids(candidates)
    rows = np.full(len(given_rows), -1)
    matched, first = np.unique(candidate_rows[matches >= 0], return_index=True)
    rows[matched] = matches[matches >= 0][first]

    if (rows < 0).any():
        failed = run.failed()["id"]
        is_failed = pc.is_in(cast_ids(candidates, failed.type), failed).to_numpy(False)
        for row in np.setdiff1d(np.flatnonzero(rows < 0), candidate_rows[is_failed])[:1]:
            raise source.create_row_error(
                given_rows[row],
                _format_unknown_id_message(ids[row].as_py(), label_index.table["id"].type),
            )
    ranked = np.flatnonzero(rows >= 0)
    distinct, first, group = np.unique(rows[ranked], return_index=True, return_inverse=True)
    earlier = ranked[first[group]]
    for conflict in np.flatnonzero(labels[ranked] != labels[earlier])[:1]:
        row, earlier_row = given_rows[ranked[conflict]], given_rows[earlier[conflict]]
        raise source.create_row_error(
            row,
            f"the id {source.ids[row].as_py()!r} has the label {source.labels[row].as_py()!r}, "
            f"but {source.labels[earlier_row].as_py()!r} in {source.format_position(earlier_row)}",
        )

    before, after = label_index.labels[distinct], labels[ranked[first]]
    if (differs := before != after).any():
        record = pa.table(
            {"id": label_index.table["id"].take(distinct[differs]), "label": after[differs]}
        )
        run.records.append(LABELS_DIRECTORY, record, {"pool": label_index.pool_identity})
    new = int((before == UNLABELLED).sum())
    return LabelSummary(
        new=new,
        changed=int(differs.sum()) - new,
        unchanged=int((~differs).sum()),
        errors=int((after != label_index.predictions[distinct]).sum()),
        empty=empty,
        failed=len(rows) - len(ranked),
        total=int(label_index.is_labelled.sum()) + new,
    )


def _encode_labels(run: StoredRun, source: LabelTable) -> np.ndarray:
    vocabulary = ClassVocabulary(run.facts.origin.class_count, run.facts.origin.classes)
    for mapping in map_by_dataset_names(source.labels, vocabulary, source.label_names):
        return mapping.indices
    try:
        return vocabulary.encode_labels(source.labels)
    except UnknownClassError as error:
        raise source.create_row_error(error.row_index, error) from None


def _format_unknown_id_message(given_id: object, id_type: pa.DataType) -> str:
    lost_zeros = id_type == pa.string() and str(given_id).isdecimal()
    is_coerced = lost_zeros or _ROUNDED_NUMBER_PATTERN.fullmatch(str(given_id))
    hint = ": if a spreadsheet made it a number, import that column as text" if is_coerced else ""
    return f"this run has no input with the id {given_id!r}{hint}"
