"""Read the labels given to `evaluate`, and join them to a run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tipray.core.errors import TiprayError
from tipray.data.classes import UNLABELLED, ClassVocabulary
from tipray.data.columns import OUTPUT_ROLES, is_scalar_type, parse_columns
from tipray.data.ids import as_arrow_array, as_ids, cast_ids
from tipray.data.outputs import Outputs
from tipray.data.pool import Pool, check_unique
from tipray.filesystem.location import Location, wrap_read_errors
from tipray.labelling.id_matching import align_label_ids, expand_id_candidates
from tipray.labelling.label_files import LabelTable, read_label_columns, read_label_frame
from tipray.labelling.label_import import parse_label_arguments
from tipray.readers import file_kinds
from tipray.readers.dispatch import open_data, parse_locations
from tipray.readers.ground_truth import (
    create_missing_labels_error,
    read_pool_labels,
    resolve_true_classes,
)
from tipray.readers.output_columns import CLASS_COLUMN_PATTERN
from tipray.readers.roles import (
    ColumnRoles,
    ReadOptions,
    extract_labels,
    find_image_columns,
    has_fractions,
    read_label_names,
    resolve_roles,
)
from tipray.readers.tables import open_parquet
from tipray.runs.stored_run import StoredRun

MAX_LABEL_TABLE_FLOAT_COLUMNS = 64


@dataclass(frozen=True)
class _GroundTruth:
    """Without `ids`, `labels` are in pool order. Without `labels`, the ids hold directories."""

    ids: Any
    labels: Any
    label_names: tuple[str, ...] | None = None
    from_text: bool = False


def read_true_classes(
    run: StoredRun, labels: Any, columns: Mapping[str, str] | None = None
) -> pa.Table:
    """Return ``id``, ``row``, ``prediction`` and ``label`` of the labelled rows, in rank order."""
    origin = run.facts.origin
    locations = parse_locations(labels) if _is_path_argument(labels) else []
    name = ", ".join(map(str, locations)) or "the labels"
    options = ReadOptions(parse_columns(columns), origin.classes)
    truth = _read_ground_truth(run, labels, locations, name, options)
    ranking = run.ranking(columns=["id", "row", "prediction"])
    if truth.ids is None:
        if len(truth.labels) != (row_count := run.facts.ranked + run.facts.failed):
            raise TiprayError(
                f"{name} has {len(truth.labels):,} labels and no ids, but the run has "
                f"{row_count:,} rows"
            )
        indices = ranking["row"]
    else:
        indices = _find_label_indices(ranking["id"], truth, name)
        ranking, indices = ranking.filter(indices.is_valid()), indices.drop_null()
    classes, _ = resolve_true_classes(
        None if truth.labels is None else truth.labels.take(indices),
        ranking["id"],
        ClassVocabulary(origin.class_count, origin.classes),
        ranking["prediction"].to_numpy(),
        name,
        truth.label_names,
        trust_labels=True,
    )
    if (classes == UNLABELLED).all():
        raise create_missing_labels_error(name)
    return ranking.append_column("label", pa.array(classes)).filter(classes != UNLABELLED)


def _is_path_argument(labels: Any) -> bool:
    """Return whether `labels` is paths. A list of strings could also be class names."""
    if not isinstance(labels, list | tuple):
        return bool(parse_locations(labels))
    first = parse_locations(labels[:1])
    return bool(first) and (len(labels) == 1 or bool(first[0].suffix or "/" in str(labels[0])))


def _read_ground_truth(
    run: StoredRun, labels: Any, locations: Sequence[Location], name: str, options: ReadOptions
) -> _GroundTruth:
    truth = None
    if locations:
        if len(locations) == 1 and locations[0].is_file() and not _is_pool_file(locations[0]):
            truth = _read_labels_from_table(run, *read_label_columns(locations[0], options))
    elif hasattr(labels, "columns") or (
        hasattr(labels, "with_format") and not isinstance(labels, Mapping)
    ):
        table, roles = read_label_frame(labels, options)
        if not find_image_columns(table.schema):
            truth = _read_labels_from_table(run, table, roles)
    elif isinstance(labels, Mapping) and not hasattr(labels, "with_format"):
        rows = parse_label_arguments(labels, None)
        truth = _GroundTruth(rows.ids, rows.labels)
    elif not isinstance(labels, Outputs | Pool | Mapping):
        truth = _GroundTruth(None, parse_label_arguments(range(len(labels)), labels).labels)
    return truth or _read_labels_from_data(run, labels, name, options)


def _is_pool_file(location: Location) -> bool:
    """Return whether a file holds images or wide outputs, which must not be read whole."""
    if (kind := file_kinds.get_file_kind(location.path)) != file_kinds.PARQUET:
        return kind == file_kinds.TAR
    with wrap_read_errors(location, "Parquet"), location.open() as file:
        schema = open_parquet(file).schema_arrow
    roles = resolve_roles(schema.names, str(location), {})
    has_lists = any(
        not is_scalar_type(schema.field(name).type) for name in roles.get_names(*OUTPUT_ROLES)
    )
    is_wide = sum(map(pa.types.is_floating, schema.types)) > MAX_LABEL_TABLE_FLOAT_COLUMNS
    return has_lists or is_wide or bool(find_image_columns(schema))


def _read_labels_from_table(
    run: StoredRun, table: pa.Table, roles: ColumnRoles, line_numbers: Sequence[int] | None = None
) -> _GroundTruth | None:
    """Return the labels of `table`, or None if it is a pool that is to be opened as data."""
    has_outputs = any(role in roles for role in OUTPUT_ROLES) or any(
        CLASS_COLUMN_PATTERN.fullmatch(name) or has_fractions(table[name][:100])
        for name in roles.get_unassigned_names()[:100]
    )
    key = roles.get("id") or ("uri" in run.columns and roles.get("path"))
    if "label" not in roles:
        if has_outputs:
            return None
        raise roles.create_error("has no labels, and needs the roles id and label", label="NAME")
    is_guessed_key = key and key in run.columns and key != "id" and "id" not in roles.stated
    if has_outputs and is_guessed_key and len(table[key].unique()) < len(table):
        key = None
    if not key and (has_outputs or not (roles.get_unassigned_names() or "path" in roles)):
        labels = extract_labels(table, roles.columns["label"])
        return _GroundTruth(None, labels, read_label_names(table.schema, roles["label"]))
    rows = LabelTable.from_table(table, roles, line_numbers)
    for row in np.flatnonzero(pc.and_(rows.labels.is_valid(), rows.ids.is_null()))[:1]:
        raise rows.create_row_error(row, "a label with no id")
    rows, is_labelled = align_label_ids(run, rows), rows.labels.is_valid()
    ids, labels = rows.ids.filter(is_labelled), rows.labels.filter(is_labelled)
    return _GroundTruth(ids, labels, rows.label_names, line_numbers is not None)


def _read_labels_from_data(
    run: StoredRun, data: Any, name: str, options: ReadOptions
) -> _GroundTruth:
    pool = open_data(data, columns=options.columns, class_names=options.class_names)
    if not isinstance(pool, Pool):
        rows = pool.read_listing()
        has_labels = "label" in rows.column_names and rows["label"].null_count < len(rows)
        truth = _GroundTruth(rows["id"], rows["label"] if has_labels else None, pool.label_names)
        if not has_labels or rows["id"].type != pa.string():
            return truth
        ids, labels = as_ids(truth.ids), as_arrow_array(truth.labels, "labels")
        table = LabelTable(ids, labels, name, id_column="path")
        return replace(truth, ids=align_label_ids(run, table).ids)
    has_ids = pool.shards[0].source.read_column("id") is not None
    if (labels := read_pool_labels(pool)) is None and not has_ids:
        raise create_missing_labels_error(name)
    return _GroundTruth(pool.read_ids() if has_ids else None, labels, pool.label_names)


def _find_label_indices(
    ranked_ids: pa.ChunkedArray, truth: _GroundTruth, name: str
) -> pa.ChunkedArray:
    """Return the row of `truth` for each ranked id, or null."""
    if not len(truth.ids):
        raise create_missing_labels_error(name)
    ids = as_ids(truth.ids)
    if truth.labels is not None and pc.count_distinct(ids).as_py() < len(ids):
        pairs = pa.table({"id": ids, "label": truth.labels}).group_by(["id", "label"]).aggregate([])
        check_unique(pairs["id"], name)  # an exact duplicate of a row is harmless
    candidates, candidate_rows = expand_id_candidates(ids, from_text=truth.from_text)
    indices = pc.index_in(ranked_ids, cast_ids(candidates, ranked_ids.type))
    if indices.null_count == len(indices):
        raise TiprayError(
            f"no id of {name} is in the run: they are like {ids[0].as_py()!r}, "
            f"and the run's are like {ranked_ids[0].as_py()!r}"
        )
    return pa.chunked_array([candidate_rows]).take(indices)
