"""Column roles, and the column names that identify them."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence

import pyarrow as pa

from tipray.core.errors import TiprayError
from tipray.data.modality_names import TRUNCATED_COLUMN

TIPRAY_ID_COLUMN = "tipray_id"  # in the files of tools that use `id` for their own counter
DEPLOYED_PREDICTION_COLUMN = "deployed_prediction"  # class indices, in a batch's table
OUTPUT_ROLES = ("logits", "probabilities")
CLASS_LIST_ROLES = ("index", "name")
INPUT_ROLES = ("text", "inputs")
ROLES = (
    *("id", "label", "path", "image", *INPUT_ROLES),
    *(*OUTPUT_ROLES, "prediction", "features", *CLASS_LIST_ROLES),
)
NO_COLUMN = "none"  # as in ``prediction=none``, which leaves that role unfilled

type RoleNames = Mapping[str, Sequence[str]]
# The default names of each role, in order of precedence.
POOL_ROLE_NAMES: RoleNames = {
    "id": (TIPRAY_ID_COLUMN, "id", "ids"),
    "label": ("label", "labels"),
    "logits": ("logits", "logit"),
    "probabilities": ("probabilities", "probability", "probs", "prob", "pred_probs"),
    "path": (
        *("uri", "path", "image_path", "file_path", "filepath", "file_name", "filename", "file"),
        "image",
    ),
    "prediction": (
        *("prediction", "predictions", "predicted", "pred", "preds", "y_pred", "pred_label"),
        *("pred_class", "predicted_label", "predicted_class", "prediction_label", "predict"),
    ),
    "features": ("features",),
}
# In a pool these may be metadata, so they are labels only in arrays and label files.
LABEL_SYNONYMS = (
    *("y_true", "true_label", "true_class", "ground_truth", "target", "targets", "class"),
    *("class_id", "class_name", "label_id", "label_name", "category", "category_id", "classname"),
)
# Columns that tipray writes. An input's column of the same name is renamed to ``input_NAME``.
RESERVED_COLUMNS = frozenset(
    (
        *("id", "row", "rank", "prediction", "class_name", "score", "gini", "uri", "failure"),
        *("verdict", "dist_fpc", "suggested", "suggested_name", "label", "logits"),
        *("content_hash", "input_key", "pool_version", "unknown_score", "duplicate_of"),
        "duplicate_sketch",
        DEPLOYED_PREDICTION_COLUMN,
        TRUNCATED_COLUMN,
    )
)
_TEXT_COLUMN_NAMES = ("text", "sentence", "content", "review", "question", "message", "title")
_MAX_DISPLAYED_NAMES = 12


def parse_columns(columns: str | Mapping[str, str] | None) -> dict[str, str]:
    """Validate the `columns` parameter, and return it as a mapping from role to column name.

    A role with one column per class takes a comma-separated list of names, or a glob pattern.

    >>> parse_columns("id=ImageId,probabilities=cat,dog")
    {'id': 'ImageId', 'probabilities': 'cat,dog'}
    """
    if isinstance(columns, str):
        items = [item.partition("=") for item in re.split(r",(?=\s*\w+\s*=)", columns) if item]
        pairs = [(role.strip(), name.strip()) for role, _, name in items]
    elif columns is None or isinstance(columns, Mapping):
        pairs = [(role, _format_column_selector(name)) for role, name in (columns or {}).items()]
    else:
        raise TiprayError(f"expected `columns=` to map roles to column names, got {columns!r}")
    for role, name in pairs:
        if role not in ROLES or not name:
            raise TiprayError(
                f"expected `columns=` to be ROLE=NAME pairs with a role among {', '.join(ROLES)}, "
                f"got {columns!r}"
            )
    if len(dict(pairs)) < len(pairs):
        raise TiprayError(f"expected each role once in `columns=`, got {columns!r}")
    return dict(pairs)


def _format_column_selector(name: object) -> str:
    if isinstance(name, Iterable) and not isinstance(name, str):
        return ",".join(map(str, name))
    return NO_COLUMN if name is None else str(name)


def normalize_column_name(name: str) -> str:
    """Normalize case, padding and word separators."""
    return re.sub(r"[\s-]+", "_", str(name).strip().casefold())


def format_names(names: Iterable[str]) -> str:
    """Return `names` for a message, abbreviated if there are many."""
    quoted = [repr(name[:60]) for name in names]
    extra_count = len(quoted) - _MAX_DISPLAYED_NAMES
    return ", ".join(quoted[:_MAX_DISPLAYED_NAMES]) + f" and {extra_count:,} more" * (
        extra_count > 0
    )


def find_class_prefix(names: Sequence[str]) -> str:
    """Return the common prefix of class columns that marks them as scores or precedes an index.

    >>> find_class_prefix(["y_pred_proba_cat", "y_pred_proba_cow"]), find_class_prefix(["c0", "c1"])
    ('y_pred_proba_', 'c')
    """
    shared = itertools.takewhile(lambda group: len(set(group)) == 1, zip(*names, strict=False))
    prefix = "".join(group[0] for group in shared)
    stem = prefix.rstrip("0123456789")
    if {name.removeprefix(stem) for name in names} == set(map(str, range(len(names)))):
        return stem
    match = re.match(r"(?i)(.*(?:prob|pred|score|logit|conf|class)[a-z]*[_.:]|p_)", prefix)
    return match[0] if match else ""


def get_passthrough_columns(schema: pa.Schema, used_names: Iterable[str]) -> dict[str, str]:
    """Map each scalar column that is not in `used_names` to its name in the ranking."""
    excluded = set(used_names)
    return {
        column.name: f"input_{column.name}"
        if normalize_column_name(column.name) in RESERVED_COLUMNS
        else column.name
        for column in schema
        if column.name not in excluded
        and column.name
        and not column.name.startswith("__index_level")
        and is_scalar_type(column.type)
    }


def find_text_column(table: pa.Table) -> str | None:
    """Return the passthrough column that holds the input of a text model, or None."""
    texts = {
        column.name: [text for text in table[column.name].to_pylist() if text]
        for column in table.schema
        if column.name not in RESERVED_COLUMNS and is_text_type(column.type)
    }
    by_name = (name for known in _TEXT_COLUMN_NAMES for name in texts if name.casefold() == known)
    by_content = (name for name, cells in texts.items() if _is_free_text(cells))
    return next(by_name, None) or next(by_content, None)


def _is_free_text(cells: list[str]) -> bool:
    return len(set(cells)) > 0.8 * len(cells) and "".join(cells).count(" ") >= 4 * len(cells)


def is_binary_type(column_type: pa.DataType) -> bool:
    return column_type in (pa.binary(), pa.large_binary(), pa.binary_view())


def is_text_type(column_type: pa.DataType) -> bool:
    return column_type in (pa.string(), pa.large_string(), pa.string_view())


def is_numeric_type(column_type: pa.DataType) -> bool:
    return pa.types.is_floating(column_type) or pa.types.is_integer(column_type)


def is_scalar_type(column_type: pa.DataType) -> bool:
    """Return whether a value is one number, text or date, and not a list, struct or bytes."""
    return not (
        pa.types.is_nested(column_type)
        or is_binary_type(column_type)
        or isinstance(column_type, pa.BaseExtensionType)
    )
