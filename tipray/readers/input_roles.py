"""Decide whether a table holds the inputs of a text model or of a model over its columns."""

import pyarrow as pa

from tipray.data.columns import INPUT_ROLES, is_text_type, normalize_column_name
from tipray.readers.roles import ColumnRoles, ReadOptions, holds_image_paths

_DOCUMENT_SUFFIXES = (".txt", ".md", ".html", ".htm", ".pdf", ".json", ".eml")
TEXT_COLUMN_NAMES = ("text", "sentence")


def has_stated_inputs(roles: ColumnRoles) -> bool:
    """Return whether the `columns` parameter names the model's inputs."""
    return any(role in roles and role in roles.stated for role in INPUT_ROLES)


def infer_input_roles(roles: ColumnRoles, head: pa.Table, options: ReadOptions) -> bool:
    """Fill ``text`` or ``inputs`` for a table without outputs or images. Return whether one is.

    A column is the text if it has a conventional name, or is the only one beside ids and labels.
    Otherwise a model takes every such column.
    """
    if "path" in roles and not _names_documents(roles, head):
        return False
    if "prediction" in roles and not options.has_model:
        return False
    names = [name for name in roles.get_unassigned_names() if name in head.column_names]
    text_names = [
        name
        for name in names
        if is_text_type(head[name].type) and not holds_image_paths(head[name])
    ]
    by_name = (
        name
        for known_name in TEXT_COLUMN_NAMES
        for name in names
        if normalize_column_name(name) == known_name
    )
    text_name = next(by_name, None)
    if options.has_model and len(names) == len(text_names) == 1:
        text_name = text_names[0]
    if text_name and roles.is_open("text"):
        roles.columns["text"] = (text_name,)
    elif options.has_model and "path" not in roles:
        # A column such as `features` or `prediction` is an input like any other.
        excluded_names = roles.get_names("id", "label")
        names = [name for name in head.column_names if name not in excluded_names]
        if names := [name for name in names if not name.startswith("__index_level")]:
            roles.columns["inputs"] = tuple(names)
    return any(role in roles for role in INPUT_ROLES)


def _names_documents(roles: ColumnRoles, head: pa.Table) -> bool:
    """Return whether the ``path`` column only records which document a text came from."""
    if "path" in roles.stated or roles["path"] not in head.column_names:
        return False
    cells = head[roles["path"]][:20].drop_null().to_pylist()
    return bool(cells) and all(str(cell).lower().endswith(_DOCUMENT_SUFFIXES) for cell in cells)
