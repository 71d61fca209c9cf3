"""Read a model's class names from the `classes` parameter."""

import ast
import json
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from tipray.core.errors import TiprayError
from tipray.core.options import ModelSpec
from tipray.data.classes import as_class_names, parse_integer
from tipray.data.columns import CLASS_LIST_ROLES, normalize_column_name, parse_columns
from tipray.data.imagenet import WORDNET_ID_PATTERN
from tipray.filesystem.location import Location, wrap_read_errors
from tipray.readers.roles import resolve_roles
from tipray.readers.text_tables import convert_records, parse_text_table, read_text

_PREFIXES = ("class", "label", "category")
CLASS_ROLE_NAMES = {
    "name": (
        *(prefix + joint + "name" for prefix in _PREFIXES for joint in ("_", "")),
        *("name", "display_name", *_PREFIXES),
    )
}
_INDEX_NAMES = frozenset(
    joint.join(filter(None, (prefix, suffix)))
    for prefix in ("", *_PREFIXES)
    for suffix in ("", "index", "idx", "id", "number", "no")
    for joint in ("_", "")
)
_CONTAINER_KEYS = (
    *("id2label", "names", "class_names", "classes", "labels", "class_to_idx", "label2id"),
    *("label_names", "categories"),
)
_HEADER_PATTERN = re.compile(
    r'(?i)(?:(?:class|label|category|name|index|idx|id)(?:es|s)?|[\s_,;|"])+'
)
_NUMBERED_LINE_PATTERNS = (
    re.compile(r'"?(?P<index>\d+)(?:\.0)?"?(?:\s*[,;:|]\s*|\.?\s+)(?P<name>.+)'),
    re.compile(r'(?P<name>.+?)(?:\s*[,;:|]\s*|\s+)"?(?P<index>\d+)"?'),
)


def read_class_names(classes: Any, columns: Mapping[str, str] | None = None) -> tuple[str, ...]:
    """Return the class names in index order.

    Parameters
    ----------
    classes
        A sequence, a mapping between names and indices, a comma-separated string, or a file:
        JSON, YAML, a Python literal, a table, or one name per line, optionally numbered.
    columns
        The columns with the roles ``index`` and ``name``, if the file is a table.
    """
    if not isinstance(classes, str | os.PathLike):
        return as_class_names(classes)
    if "," in str(classes) and not os.path.isfile(classes):
        return tuple(name.strip() for name in str(classes).split(","))
    location = Location.parse(classes)
    text, source = read_text(location), str(location)
    columns = {role: name for role, name in (columns or {}).items() if role in CLASS_LIST_ROLES}
    with wrap_read_errors(location, "class names in text, JSON, YAML or a Python literal"):
        document = _parse_document(text, location.suffix)
        if document is None:
            names = _parse_text_names(text, source, columns)
        else:
            names = _parse_document_names(document, source, columns)
    if not names:
        raise TiprayError(f"{location} has no class names")
    return tuple(names)


def resolve_spec_classes(model: Any, columns: Mapping[str, str] | None) -> Any:
    """Return `model` with the class list of its spec read into a tuple, which can be stored."""
    if not isinstance(model, ModelSpec) or model.classes is None:
        return model
    names: Any = read_class_names(model.classes, parse_columns(columns))
    return replace(model, classes=names)


def _parse_document(text: str, suffix: str) -> Any:
    """Parse structured text. Return None for plain text."""
    if suffix in (".yaml", ".yml"):
        import yaml

        return yaml.load(text, yaml.BaseLoader) or []  # strings only: the class "no" is not False
    if suffix == ".json":
        return json.loads(text)
    literal = re.fullmatch(r"(?s)\s*(?:\w+\s*=\s*)?([\[{(].*[\"'].*[\]})])\s*", text)
    return ast.literal_eval(literal[1]) if literal else None


def _parse_document_names(document: Any, source: str, columns: Mapping[str, str]) -> list[str]:
    if isinstance(document, dict):
        nested = (document.get(key) for key in _CONTAINER_KEYS)
        document = next((value for value in nested if isinstance(value, list | dict)), document)
    if isinstance(document, list) and any(isinstance(item, dict) for item in document):
        if names := _parse_table_names(convert_records(document), source, columns):
            return names
        raise TiprayError(f"expected each class in {source} to have a `name` and an `id`")
    return list(as_class_names(document, source))


def _parse_text_names(text: str, source: str, columns: Mapping[str, str]) -> list[str]:
    known_names = {*CLASS_ROLE_NAMES["name"], *_INDEX_NAMES, *columns.values()} - {""}
    try:
        table = parse_text_table(text, source, known_names)
    except TiprayError:  # a name holds an unquoted separator, so this is read line by line
        if columns:
            raise
    else:
        is_table = table.has_header and (table.texts.num_columns > 1 or columns)
        if is_table and (names := _parse_table_names(table.texts, source, columns)):
            return names
    lines = [line.strip().rstrip(",;") for line in text.splitlines() if line.strip(" \t,;")]
    if lines and _HEADER_PATTERN.fullmatch(lines[0]):
        del lines[0]
    if len(lines) == 1:
        return [_strip_quotes(name) for name in lines[0].split(",")]
    for pattern in _NUMBERED_LINE_PATTERNS:
        matches = filter(None, map(pattern.fullmatch, lines))
        by_index = {int(match["index"]): match["name"] for match in matches}
        # In "grade 1", "grade 2" or "2 stars", "3 stars" the number is part of the name.
        if _is_index_range(by_index, len(lines)) and len(set(by_index.values())) > 0.9 * len(lines):
            lines = [by_index[index] for index in sorted(by_index)]
            break
    return [_strip_quotes(line) for line in lines]


def _parse_table_names(table: pa.Table, source: str, columns: Mapping[str, str]) -> list[str]:
    """Return the names in a table that has a column of indices, or an empty list."""
    cells = {
        name: [str(cell or "" if cell != 0 else 0).strip() for cell in column.to_pylist()]
        for name, column in zip(table.column_names, table.columns, strict=True)
    }
    numeric = [name for name in cells if _is_mostly_integers(cells[name])]
    roles = resolve_roles(cells, source, columns, {}, is_class_list=True)
    text_roles = resolve_roles(cells.keys() - numeric, source, {}, CLASS_ROLE_NAMES)
    any_roles = resolve_roles(cells, source, {}, CLASS_ROLE_NAMES)
    index_names = roles.get_names("index") or [
        name for name in numeric if normalize_column_name(name) in _INDEX_NAMES
    ]
    other_names = [name for name in cells if name not in numeric]
    name_column = roles.get("name") or text_roles.get("name")
    if not name_column and index_names and len(other_names) == 1:
        name_column = other_names[0]
    if not (name_column := name_column or any_roles.get("name")):
        if index_names:
            raise roles.create_error("has no column of class names", name="NAME")
        return []
    rows = [row for row, name in enumerate(cells[name_column]) if name]  # totals have no name
    if not (names := [cells[name_column][row] for row in rows]):
        raise TiprayError(f"{source} has no class names in the column {name_column!r}")
    indices: dict[str, Any] = {
        name: [parse_integer(cells[name][row]) for row in rows]
        for name in index_names
        if name != name_column
    }
    if not indices:
        return names if numeric or columns else []
    ranges = {
        name: values for name, values in indices.items() if _is_index_range(values, len(rows))
    }
    if not ranges:
        problem = f"does not number its {len(rows)} classes from 0 or 1 in {next(iter(indices))!r}"
        raise roles.create_error(problem, index="NAME")
    # A column without a name is only a data frame's row numbers.
    if len({tuple(np.argsort(values)) for name, values in ranges.items() if name}) > 1:
        problem = f"has the columns {list(ranges)}, which number the classes differently"
        raise roles.create_error(problem, index=max(ranges, key=bool))
    for name, column in cells.items():
        wordnet_ids = [column[row] for row in rows]
        if name != name_column and all(map(WORDNET_ID_PATTERN.fullmatch, wordnet_ids)):
            names = [" ".join(pair) for pair in zip(wordnet_ids, names, strict=True)]
    return [name for _, name in sorted(zip(ranges[max(ranges, key=bool)], names, strict=True))]


def _is_mostly_integers(cells: list[str]) -> bool:
    return 2 * sum(parse_integer(cell) is not None for cell in cells) > len(cells)


def _is_index_range(numbers: Collection[Any], count: int) -> bool:
    return set(numbers) in (set(range(count)), set(range(1, count + 1)))


def _strip_quotes(name: str) -> str:
    name = name.strip()
    return name[1:-1].replace('""', '"') if name[:1] == name[-1:] == '"' else name
