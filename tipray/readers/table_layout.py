"""Decide whether a table holds outputs, images or paths, and which columns hold what."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import pyarrow as pa

from tipray.core.errors import TiprayError
from tipray.data.batch import ALL_EVIDENCE, FEATURES, VIEWS
from tipray.data.classes import ClassVocabulary
from tipray.data.columns import (
    INPUT_ROLES,
    OUTPUT_ROLES,
    format_names,
    get_passthrough_columns,
    is_scalar_type,
    is_text_type,
)
from tipray.data.modality_names import TEXT_COLUMN
from tipray.data.output_format import check_shape, check_width
from tipray.data.pool import compute_shard_size, is_evidence_requested
from tipray.readers.input_roles import has_stated_inputs, infer_input_roles
from tipray.readers.output_columns import (
    OutputColumns,
    check_not_top_k,
    find_output_columns,
    read_output_matrix,
)
from tipray.readers.predictions import find_prediction_vocabulary
from tipray.readers.roles import (
    ColumnRoles,
    ReadOptions,
    find_image_columns,
    get_default_image_column,
    infer_one_hot_labels,
    infer_path_role,
    read_label_names,
    resolve_roles,
)

# More input columns than this are a vector, such as pixels, and would only bloat the ranking.
MAX_CARRIED_INPUT_COLUMNS = 64


@dataclass(frozen=True)
class TableLayout:
    """The meaning of a table's columns.

    It holds outputs if it has `output_columns`, else a model's inputs if it `has_inputs`, else
    images if it has the role ``image``, else paths.
    `passthrough_columns` maps names in the ranking to names in the table.
    """

    roles: ColumnRoles
    passthrough_columns: dict[str, str]
    label_names: tuple[str, ...] | None
    output_columns: tuple[str, ...] = ()
    output_width: int = 0
    declared_kind: str | None = None
    classes: tuple[str, ...] | None = None
    prediction_vocabulary: ClassVocabulary | None = None
    evidence_columns: dict[str, tuple[str, ...]] = field(default_factory=dict)
    evidence_widths: dict[str, int] = field(default_factory=dict)

    @property
    def has_inputs(self) -> bool:
        """Whether the inputs are a column of text, or the rows themselves."""
        return any(role in self.roles for role in INPUT_ROLES)

    @property
    def shard_size(self) -> int:
        return compute_shard_size(self.output_width + sum(self.evidence_widths.values()))


def detect_table_layout(
    schema: pa.Schema, read_head: Callable[[list[str]], pa.Table], source: str, options: ReadOptions
) -> TableLayout:
    """Resolve the columns of a pool's table. `read_head` returns the first rows of some columns."""
    for name, count in Counter(filter(None, schema.names)).most_common(1):
        if count > 1:
            raise TiprayError(f"{source} has {count} columns named {name!r}")
    roles = resolve_roles(schema.names, source, options.columns)
    image_columns = find_image_columns(schema)
    head = read_head([name for name in schema.names if name and name not in image_columns])
    if "image" in roles and is_text_type(schema.field(roles["image"]).type):
        roles.columns["path"] = roles.columns.pop("image")
    elif roles.get("path") in image_columns:
        del roles.columns["path"]
    if has_stated_inputs(roles):
        return _create_input_layout(roles, schema)
    infer_path_role(roles, head, is_required=False)
    if "image" not in roles.stated:
        has_images = bool(image_columns) or "path" in roles
        if outputs := find_output_columns(roles, head, options, has_images=has_images):
            return _create_output_layout(roles, schema, head, outputs, options)
    if roles.is_open("image") and image_columns and "path" not in roles.stated:
        if (image_column := get_default_image_column(schema)) is None:
            problem = f"has images in the columns {format_names(image_columns)}"
            raise roles.create_error(problem, image=image_columns[0])
        roles.columns["image"] = (image_column,)
    if "image" not in roles:
        infer_path_role(roles, head, is_required=True)
        if infer_input_roles(roles, head, options):
            return _create_input_layout(roles, schema)
        if "path" not in roles:
            raise _create_no_inputs_error(roles)
    infer_one_hot_labels(roles, head, options.class_names)
    return create_image_layout(roles, schema)


def create_image_layout(roles: ColumnRoles, schema: pa.Schema) -> TableLayout:
    passthrough = get_passthrough_columns(schema, roles.get_names("id", "label", "path", "image"))
    return TableLayout(
        roles,
        {name: saved for saved, name in passthrough.items()},
        read_label_names(schema, roles.get("label")),
    )


def _create_input_layout(roles: ColumnRoles, schema: pa.Schema) -> TableLayout:
    if labels := set(roles.get_names("label")) & set(roles.get_names("text", "inputs")):
        raise TiprayError(f"the label {format_names(labels)} of {roles.source} cannot be an input")
    used_names = roles.get_names("id", "label", "text")
    if len(roles.get_names("inputs")) > MAX_CARRIED_INPUT_COLUMNS:
        used_names += roles.get_names("inputs")
    passthrough = {
        f"input_{name}" if name == TEXT_COLUMN and "text" in roles else name: saved_name
        for saved_name, name in get_passthrough_columns(schema, used_names).items()
    }
    return TableLayout(roles, passthrough, read_label_names(schema, roles.get("label")))


def _create_no_inputs_error(roles: ColumnRoles) -> TiprayError:
    if "prediction" in roles:
        problem = "has a predicted class or top-1 score, but no score for every class"
    else:
        problem = "has no column of logits, probabilities, images or paths, and none that sum to 1"
    return TiprayError(
        f"{roles.source} {problem}: set `columns={{'logits': 'NAME,NAME,...'}}`, "
        f"`columns={{'probabilities': 'NAME'}}` or `columns={{'path': 'NAME'}}`. "
        f"Its columns are {format_names(roles.names)}"
    )


def _create_output_layout(
    roles: ColumnRoles,
    schema: pa.Schema,
    head: pa.Table,
    outputs: OutputColumns,
    options: ReadOptions,
) -> TableLayout:
    outputs = outputs.sort_by_class(options.class_names)
    values = read_output_matrix(head, outputs.names, None)
    check_shape(values.shape, values.dtype, f"the outputs of {roles.source}")
    check_not_top_k(roles, head, outputs, values)
    evidence_columns: dict[str, tuple[str, ...]] = {
        column.name: (column.name,)
        for column in head.schema
        if is_evidence_requested(column.name, ALL_EVIDENCE)
        and column.name not in (VIEWS, FEATURES)
        and hasattr(getattr(column.type, "storage_type", column.type), "value_type")
    }
    if FEATURES in roles and (
        FEATURES in roles.stated or not is_scalar_type(schema.field(roles[FEATURES]).type)
    ):
        evidence_columns[FEATURES] = roles.columns[FEATURES]
    evidence_widths = {}
    for name, columns in evidence_columns.items():
        matrix = read_output_matrix(head, columns, None)
        check_shape((*matrix.shape[:1], 2), matrix.dtype, f"{name} in {roles.source}")
        check_width(matrix.shape[1:], name)
        evidence_widths[name] = matrix.shape[1]
    used_names = [
        *outputs.names,
        *roles.get_names("id", "label", "path", *OUTPUT_ROLES),
        *(name for columns in evidence_columns.values() for name in columns),
    ]
    passthrough = {
        name: roles[role]
        for role, name in (("id", "id"), ("path", "uri"))
        if role in roles and not schema.field(roles[role]).type.num_fields
    }
    is_own_file = b"tipray" in (schema.metadata or {})
    for saved, name in get_passthrough_columns(schema, used_names).items():
        passthrough[saved if is_own_file else name] = saved
    vocabulary = None
    if "prediction" in roles and roles["prediction"] not in outputs.names:
        classes = outputs.classes or options.class_names
        vocabulary = find_prediction_vocabulary(roles, head[roles["prediction"]], values, classes)
    return TableLayout(
        roles,
        passthrough,
        read_label_names(schema, roles.get("label")),
        outputs.names,
        values.shape[1],
        outputs.declared_kind,
        outputs.classes,
        vocabulary,
        evidence_columns,
        evidence_widths,
    )
