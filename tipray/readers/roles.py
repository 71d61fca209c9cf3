"""Resolve the columns of a table to roles, for pools, label files and class lists.

A role is filled by the `columns` parameter, else by a default column name, else by what the values
prove. Anything else is an error that lists the columns and names the option to pass.
"""

import fnmatch
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tipray.core.errors import TiprayError
from tipray.data.classes import normalize_class_name
from tipray.data.columns import (
    CLASS_LIST_ROLES,
    NO_COLUMN,
    POOL_ROLE_NAMES,
    RoleNames,
    format_names,
    is_binary_type,
    is_numeric_type,
    is_text_type,
    normalize_column_name,
)
from tipray.data.outputs import as_labels
from tipray.readers.file_kinds import IMAGES, get_file_kind

HEAD_ROW_COUNT = 500  # the rows from which roles and output formats are inferred
_MULTI_COLUMN_ROLES = ("logits", "probabilities", "label", "features", "inputs")
_IMAGE_COLUMN_NAMES = ("image", "img", "jpg", "jpeg", "png", "bytes", "image_bytes")
_UNLABELLED_COLUMN_NAMES = ("unlabeled", "unlabelled")  # in Roboflow's one-hot exports


@dataclass(frozen=True)
class ReadOptions:
    """What the caller knows about a table. See ``open_data``."""

    columns: Mapping[str, str] = field(default_factory=dict)
    class_names: Sequence[str] | None = None
    has_model: bool = False


@dataclass
class ColumnRoles:
    """The columns that fill each role in the table named `source`.

    `stated` holds the roles that the `columns` parameter filled or disabled.
    """

    source: str
    names: Sequence[str]
    columns: dict[str, tuple[str, ...]]
    stated: frozenset[str]

    def __contains__(self, role: str) -> bool:
        return role in self.columns

    def __getitem__(self, role: str) -> str:
        return self.columns[role][0]

    def get(self, role: str) -> str | None:
        return next(iter(self.get_names(role)), None)

    def is_open(self, role: str) -> bool:
        """Return whether `role` may still be inferred from the values."""
        return role not in self and role not in self.stated

    def get_names(self, *roles: str) -> list[str]:
        return [name for role in roles for name in self.columns.get(role, ())]

    def get_unassigned_names(self) -> list[str]:
        assigned = set(self.get_names(*self.columns))
        return [
            name
            for name in self.names
            if name and name not in assigned and not name.startswith("__index_level")
        ]

    def create_error(self, problem: str, **suggestion: str) -> TiprayError:
        """Return an error with `problem`, the table's columns and the option that resolves it."""
        return TiprayError(
            f"{self.source} {problem}: set `columns={suggestion}`. "
            f"Its columns are {format_names(self.names)}"
        )


def resolve_roles(
    names: Iterable[str],
    source: str,
    columns: Mapping[str, str],
    role_names: RoleNames = POOL_ROLE_NAMES,
    *,
    is_class_list: bool = False,
) -> ColumnRoles:
    """Fill the roles that `columns` states, then those that have a name in `role_names`."""
    names = list(names)
    by_normalized_name = defaultdict(list)
    for name in names:
        by_normalized_name[normalize_column_name(name)].append(name)
    roles = ColumnRoles(source, names, {}, frozenset(columns))
    for role, selector in columns.items():
        # `columns` also holds the roles of the command's other tables, such as its class list.
        if selector != NO_COLUMN and (role in CLASS_LIST_ROLES) == is_class_list:
            roles.columns[role] = _select_columns(roles, role, selector, by_normalized_name)
    assigned = set(roles.get_names(*columns)) - set(roles.get_names("id"))
    for role, default_names in role_names.items():
        candidates = (by_normalized_name.get(name) for name in default_names)
        matches = next((match for match in candidates if match and match[0] not in assigned), [])
        if role in columns or not matches:
            continue
        if len(matches) > 1:
            raise TiprayError(f"{source} has {len(matches)} columns named {matches[0]!r}")
        roles.columns[role] = (matches[0],)
    return roles


def _select_columns(
    roles: ColumnRoles, role: str, selector: str, by_normalized_name: Mapping[str, list[str]]
) -> tuple[str, ...]:
    def find_column(name: str) -> list[str]:
        matches = by_normalized_name.get(normalize_column_name(name), [])
        return [name] if matches.count(name) == 1 else matches

    selected = find_column(selector)
    if not selected and role in _MULTI_COLUMN_ROLES:
        groups = [
            find_column(part) or fnmatch.filter(roles.names, part.strip())
            for part in selector.split(",")
        ]
        if all(groups):
            return tuple(dict.fromkeys(name for group in groups for name in group))
    if len(selected) != 1:
        raise TiprayError(
            f"expected `columns={ {role: selector} }` to name one column of {roles.source}, "
            f"whose columns are {format_names(roles.names)}"
        )
    return tuple(selected)


def find_image_columns(schema: pa.Schema) -> list[str]:
    """Return the columns of Hugging Face image structs, plain bytes or Ray's decoded pixels."""

    def holds_images(column: pa.Field) -> bool:
        if pa.types.is_struct(column.type):
            return column.type.get_field_index("bytes") >= 0
        if column.name == "image" and isinstance(column.type, pa.BaseExtensionType):
            return True
        return is_binary_type(column.type) and column.name != "id"

    return [column.name for column in schema if holds_images(column)]


def get_default_image_column(schema: pa.Schema) -> str | None:
    """Return the only image column, or the first with a conventional name, or None."""
    names = find_image_columns(schema)
    conventional = (name for name in _IMAGE_COLUMN_NAMES if name in names)
    return names[0] if len(names) == 1 else next(conventional, None)


def holds_image_paths(column: pa.ChunkedArray) -> bool:
    """Return whether most of the first values of `column` end in an image suffix."""
    cells = column[:20].drop_null().to_pylist() if is_text_type(column.type) else []
    return 2 * sum(get_file_kind(cell) == IMAGES for cell in cells) > len(cells)


def has_fractions(column: pa.Array | pa.ChunkedArray) -> bool:
    """Return whether `column` holds a finite number that is not an integer."""
    if not pa.types.is_floating(column.type):
        return False
    values = column.to_numpy(zero_copy_only=False)
    return bool((np.isfinite(values) & (values != values.round())).any())


def infer_path_role(roles: ColumnRoles, head: pa.Table, *, is_required: bool) -> None:
    """Fill ``path`` with the only column of image file names. Several are ambiguous."""
    if not roles.is_open("path"):
        return
    excluded = set(roles.get_names("label"))
    names = [
        name
        for name, column in zip(head.column_names, head.columns, strict=True)
        if name not in excluded and holds_image_paths(column)
    ]
    if len(names) > 1 and roles.get("id") in names:
        names.remove(roles["id"])
    if len(names) > 1 and is_required:
        raise roles.create_error(f"has file names in {format_names(names)}", path=names[0])
    if len(names) == 1:
        roles.columns["path"] = (names[0],)


def infer_one_hot_labels(
    roles: ColumnRoles, head: pa.Table, class_names: Sequence[str] | None
) -> None:
    """Fill ``label`` with one indicator column per class.

    The proof is that they have the names in `class_names`, or that they are the table's only
    numeric columns and nearly every row has exactly one 1.
    """
    if not roles.is_open("label"):
        return
    unassigned = set(roles.get_unassigned_names())
    columns = zip(head.column_names, head.columns, strict=True)
    converted = {name: _as_numbers(column) for name, column in columns if name in unassigned}
    numeric = {name: values for name, values in converted.items() if values is not None}
    known = set(map(normalize_class_name, class_names or ()))
    named = [name for name in numeric if normalize_class_name(name) in known]
    names = named if len(named) > 1 else list(numeric)
    if len(names) < 2:
        return
    matrix = np.column_stack([numeric[name] for name in names])
    if np.isin(matrix, (0, 1)).all() and (names is named or np.mean(matrix.sum(1) == 1) >= 0.9):
        roles.columns["label"] = tuple(names)


def _as_numbers(column: pa.ChunkedArray) -> np.ndarray | None:
    """Return a column of numbers or booleans, also ones written as text, with null as 0."""
    if is_text_type(column.type) and column.null_count < len(column):
        try:
            column = column.cast(pa.bool_())
        except pa.ArrowInvalid:
            return None
    if not (is_numeric_type(column.type) or column.type == pa.bool_()):
        return None
    return column.cast(pa.float64(), safe=False).fill_null(0).to_numpy()


def extract_labels(table: pa.Table, names: Sequence[str]) -> pa.Array:
    """Return the labels in the columns `names`. One-hot columns give their own names."""
    if len(names) == 1:
        return as_labels(table[names[0]])
    columns = [values for name in names if (values := _as_numbers(table[name])) is not None]
    if len(columns) < len(names):
        raise TiprayError(f"expected 0 or 1 in the columns {format_names(names)}")
    matrix = np.column_stack(columns)
    labels = [None if name.casefold() in _UNLABELLED_COLUMN_NAMES else name for name in names]
    return pa.array(labels, pa.string()).take(as_labels(matrix))


def read_label_names(schema: pa.Schema, label_column: str | None) -> tuple[str, ...] | None:
    """Return the names of the Hugging Face ``ClassLabel`` in `label_column`, if it is one."""
    description = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    feature = description.get("info", {}).get("features", {}).get(label_column)
    names = feature.get("names") if isinstance(feature, dict) else None
    return tuple(names) if names else None


def mask_unlabelled[Labels: (pa.Array, pa.ChunkedArray)](
    labels: Labels, label_names: Sequence[str] | None
) -> Labels:
    """Replace -1 by null in a ``ClassLabel``, where it marks an unlabelled row."""
    if not label_names or not pa.types.is_integer(labels.type):
        return labels
    return pc.if_else(pc.equal(labels, -1), None, labels)
