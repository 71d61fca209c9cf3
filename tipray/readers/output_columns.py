"""Find the columns of a table that hold a model's outputs."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from tipray.core.errors import TiprayError
from tipray.data.classes import normalize_class_name
from tipray.data.columns import (
    OUTPUT_ROLES,
    find_class_prefix,
    format_names,
    is_numeric_type,
    is_scalar_type,
)
from tipray.data.ids import as_arrow_array
from tipray.data.output_format import (
    LOGITS,
    MIN_TOP_K_DETECTION_ROWS,
    PROBABILITIES,
    create_top_k_error,
    is_descending,
)
from tipray.data.outputs import column_to_matrix
from tipray.readers.roles import ColumnRoles, ReadOptions, has_fractions

# The column of one class, such as ``logit_3``, ``prob_cat``, ``p3`` or ``probs[3]``.
CLASS_COLUMN_PATTERN = re.compile(
    r"(?i)\s*(logits?|probabilit(?:y|ies)|proba?s?|p(?![ .:-]))(?:[ _.:-]|(?=\d)|[\[(])"
    r"(.+?)[\])]?\s*"
)
_STATISTIC_PATTERN = re.compile(
    r"(?i)max|min|mean|sum|std|var|norm|margin|gap|diff|entropy|energy|top_?\w|pred(icted)?|true"
)
_TOP_K_INDEX_PATTERN = re.compile(
    r"(?i)(top_?(k|\d+)_?)?(index|indices|idx|class(es)?|preds?|predictions?|labels?)(_?\d+)?"
)
_SCORE_SUFFIX_PATTERN = re.compile(r"(?i)[ _.](prob[a-z]*|score|conf(idence)?)$")
_MAX_SUM_ERROR = 0.02
_MAX_LEAST_SQUARES_WIDTH = 400


@dataclass(frozen=True)
class OutputColumns:
    """One column of lists, a binary model's single score, or one column per class."""

    names: tuple[str, ...]
    declared_kind: str | None
    classes: tuple[str, ...] | None = None

    def sort_by_class(self, class_names: Sequence[str] | None) -> OutputColumns:
        """Return the columns in the order of `class_names`, if those are their classes."""
        columns = dict(zip(map(normalize_class_name, self.classes or ()), self.names, strict=False))
        keys = list(map(normalize_class_name, class_names or ()))
        if not class_names or len(columns) != len(self.names) or sorted(columns) != sorted(keys):
            return self
        names = tuple(columns[key] for key in keys)
        return OutputColumns(names, self.declared_kind, tuple(class_names))


def find_output_columns(
    roles: ColumnRoles, head: pa.Table, options: ReadOptions, *, has_images: bool
) -> OutputColumns | None:
    """Return the output columns among the first rows `head`, or None if nothing proves any."""
    for kind in OUTPUT_ROLES:
        if kind in roles and kind in roles.stated:
            return _read_stated_columns(roles, head, kind, options.columns[kind])
    columns = dict(zip(head.column_names, head.columns, strict=True))
    unassigned = {name: columns[name] for name in roles.get_unassigned_names() if name in columns}
    numeric = {name: column for name, column in unassigned.items() if is_numeric_type(column.type)}
    for kind in OUTPUT_ROLES:
        if kind in roles.stated:
            continue
        if outputs := _find_prefixed_columns(roles, unassigned, numeric, kind):
            return outputs
        if kind in roles and roles[kind] in columns:
            column_type = columns[roles[kind]].type
            # Beside an image, a single number is metadata about it.
            if not is_scalar_type(column_type) or (is_numeric_type(column_type) and not has_images):
                return OutputColumns((roles[kind],), kind)
    if has_images and options.has_model:
        return None
    known = {normalize_class_name(name): name for name in numeric}
    by_class = [known.get(normalize_class_name(name), "") for name in options.class_names or ()]
    if by_class and all(by_class) and any(has_fractions(numeric[name]) for name in by_class):
        return OutputColumns(tuple(by_class), None, tuple(options.class_names or ()))
    if not (has_images or options.has_model) and (
        names := _find_numbered_columns(unassigned, numeric)
    ):
        return OutputColumns(names, None, None if _is_range(names) else names)
    if names := _find_normalized_columns(roles, numeric):
        return _create_class_columns(names, None, find_class_prefix(names))
    lists = [name for name, column in unassigned.items() if _holds_probability_lists(column)]
    return OutputColumns((lists[0],), PROBABILITIES) if len(lists) == 1 else None


def _holds_probability_lists(column: pa.ChunkedArray) -> bool:
    item_type = getattr(column.type, "value_type", pa.null())
    if not pa.types.is_floating(item_type):
        return False
    values = column_to_matrix(column)
    is_one_hot = (values == values.round()).all()
    return not (is_one_hot or (values < 0).any()) and _compute_sum_error(values) <= _MAX_SUM_ERROR


def _read_stated_columns(
    roles: ColumnRoles, head: pa.Table, kind: str, selector: str
) -> OutputColumns:
    names = roles.columns[kind]
    for name in names:
        column_type = head.schema.field(name).type
        if is_scalar_type(column_type) and not is_numeric_type(column_type):
            raise TiprayError(f"expected numbers in column {name!r} of {roles.source}")
    if len(names) == 1:
        return OutputColumns(names, kind)
    if "*" in selector and "," not in selector:
        return _create_class_columns(names, kind, selector.partition("*")[0])
    prefix = find_class_prefix(names)
    return OutputColumns(names, kind, _as_classes([name.removeprefix(prefix) for name in names]))


def _find_prefixed_columns(
    roles: ColumnRoles,
    columns: dict[str, pa.ChunkedArray],
    numeric: dict[str, pa.ChunkedArray],
    kind: str,
) -> OutputColumns | None:
    """Find a family of columns such as ``logit_0``, ``logit_1``."""
    families: dict[str, dict[str, str]] = defaultdict(dict)
    for name in columns:
        match = CLASS_COLUMN_PATTERN.fullmatch(name)
        if match and match[1].lower().startswith("l") == (kind == LOGITS):
            families[match[1].lower()][name] = match[2].strip()
    candidates = [family for family in families.values() if len(family.keys() & numeric) > 1]
    if not candidates:
        return None
    if kind == PROBABILITIES and (names := _find_normalized_columns(roles, numeric, candidates)):
        suffixes = next((family for family in candidates if set(names) <= family.keys()), None)
        if suffixes is None:
            return _create_class_columns(names, kind, find_class_prefix(names))
        return _order_class_columns({name: suffixes[name] for name in names}, kind)
    family = candidates[0]
    if kind == PROBABILITIES and "path" in roles and not all(map(_is_long_prefix, family)):
        return None  # such as p1 and p2 in a manifest
    if text_names := [name for name in family if name not in numeric]:
        problem = f"has only missing, NaN or text values in {format_names(text_names)}"
        raise roles.create_error(problem, **{kind: "NAME,NAME,..."})
    is_numbered = sum(suffix.isdecimal() for suffix in family.values()) > max(len(family) / 2, 1)
    ambiguous = [
        name
        for name, suffix in family.items()
        if (is_numbered and not suffix.isdecimal())
        or (_STATISTIC_PATTERN.fullmatch(suffix) and "false" not in map(str.lower, family.values()))
    ]
    if ambiguous := ambiguous + [name for other in candidates[1:] for name in other]:
        problem = f"has {format_names(ambiguous)}, which may or may not be classes"
        raise roles.create_error(problem, **{kind: "NAME,NAME,..."})
    return _order_class_columns(family, kind)


def _is_long_prefix(name: str) -> bool:
    return name.strip().lower().startswith("prob")


def _find_numbered_columns(
    columns: dict[str, pa.ChunkedArray], numeric: dict[str, pa.ChunkedArray]
) -> tuple[str, ...]:
    """Find the columns of a bare matrix, which are numbered or have no header."""
    names = [name for name in columns if name.removeprefix("-").isdecimal()]
    is_decimal = [name in numeric and has_fractions(numeric[name]) for name in names]
    if not any(is_decimal):
        return ()
    # Without a header, ids may precede the matrix. Integers after it may be labels.
    start = next(
        index
        for index, name in enumerate(names)
        if name in numeric and pa.types.is_floating(numeric[name].type)
    )
    return tuple(names[start:]) if all(is_decimal[start:]) else ()


def _find_normalized_columns(
    roles: ColumnRoles,
    numeric: dict[str, pa.ChunkedArray],
    families: Sequence[dict[str, str]] = (),
) -> tuple[str, ...]:
    """Find the columns that sum to 1 in nearly every row, also as percentages or logarithms."""
    if len(numeric) < 2:
        return ()
    names = np.array(list(numeric), object)
    matrix = np.column_stack([column.to_numpy() for column in numeric.values()]).astype(np.float64)
    is_float = np.array([pa.types.is_floating(column.type) for column in numeric.values()])
    family_masks = [np.array([name in family for name in names]) for family in families]
    is_float |= np.any(family_masks, axis=0)
    # A class that is always 0 or 1 is written as integers. It lies between the other classes.
    is_enclosed = np.maximum.accumulate(is_float) & np.maximum.accumulate(is_float[::-1])[::-1]
    with np.errstate(all="ignore"):
        for values in (matrix, matrix / 100, np.exp(matrix)):
            is_valid = ~np.isfinite(values) | ((values >= -0.001) & (values <= 1.001))
            is_candidate = (is_valid.mean(0) >= 0.9) & is_enclosed & ~np.isnan(values).all(0)
            errors = {}
            for mask in _iter_column_subsets(names, values, is_candidate, family_masks):
                if (error := _compute_sum_error(values[:, mask])) <= _MAX_SUM_ERROR:
                    errors[tuple(names[mask])] = round(error, 6)
            if errors:
                break
        else:
            return ()
    best = min(errors, key=lambda subset: (errors[subset], -len(subset)))
    if not families and not any(has_fractions(numeric[name]) for name in best):
        return ()  # one-hot labels or features
    for other in errors:
        if set(other).isdisjoint(best):
            if families:
                return next((subset for subset in errors if set(subset) <= families[0].keys()), ())
            problem = f"has two groups of columns that sum to 1: {best[0]!r} and {other[0]!r}"
            raise roles.create_error(problem, probabilities=f"{find_class_prefix(best)}*")
    return best


def _iter_column_subsets(
    names: np.ndarray, values: np.ndarray, is_candidate: np.ndarray, families: list[np.ndarray]
) -> Iterator[np.ndarray]:
    """Yield masks: all candidates, those that share a prefix, and a least-squares solution."""
    prefixes = np.array(
        [re.sub(r"[^\W_]*$", "", name) or name.rstrip("0123456789") for name in names]
    )
    distinct, counts = np.unique(prefixes[is_candidate], return_counts=True)
    groups = [prefixes == prefix for prefix in distinct[counts > 1][:50]]
    yield from (mask & is_candidate for mask in (*families, *groups, is_candidate))
    candidates = values[:, is_candidate]
    candidates = candidates[np.isfinite(candidates).all(1)]
    if 1 < candidates.shape[1] <= min(len(candidates) - 2, _MAX_LEAST_SQUARES_WIDTH):
        weights = np.linalg.lstsq(candidates, np.ones(len(candidates)))[0]
        if (np.abs(weights - weights.round().clip(0, 1)) < 0.2).all():
            mask = is_candidate.copy()
            mask[is_candidate] = (weights > 0.5) | ~candidates.any(0)
            yield mask


def _compute_sum_error(values: np.ndarray) -> float:
    """Return the 80th percentile of the distance between a row's sum and 1."""
    sums = values.sum(1)
    sums = sums[np.isfinite(sums) & (sums != 0)]
    if values.shape[1] < 2 or not len(sums):
        return np.inf
    return float(np.quantile(np.abs(sums - 1), 0.8))


def _create_class_columns(names: Sequence[str], kind: str | None, prefix: str) -> OutputColumns:
    classes = {name: name.removeprefix(prefix).strip() for name in names}
    if all(map(_SCORE_SUFFIX_PATTERN.search, classes.values())):
        classes = {name: _SCORE_SUFFIX_PATTERN.sub("", text) for name, text in classes.items()}
    return _order_class_columns(classes, kind)


def _order_class_columns(suffixes: dict[str, str], kind: str | None) -> OutputColumns:
    names = list(suffixes)
    if all(suffix.isdecimal() for suffix in suffixes.values()):
        suffixes = {name: str(int(suffix)) for name, suffix in suffixes.items()}
        names.sort(key=lambda name: int(suffixes[name]))
    return OutputColumns(tuple(names), kind, _as_classes([suffixes[name] for name in names]))


def _as_classes(names: Sequence[str]) -> tuple[str, ...] | None:
    return None if _is_range(names) else tuple(names)


def _is_range(names: Sequence[str]) -> bool:
    return list(names) == [str(index) for index in range(len(names))]


def check_not_top_k(
    roles: ColumnRoles, head: pa.Table, outputs: OutputColumns, values: np.ndarray
) -> None:
    """Refuse scores of the top classes only, whose columns are ranks and not classes."""
    index_columns = [
        column
        for name, column in zip(head.column_names, head.columns, strict=True)
        if _TOP_K_INDEX_PATTERN.fullmatch(name) and name not in outputs.names
    ]
    width = values.shape[1]
    if width > 1:
        lists = [column for column in index_columns if hasattr(column.type, "value_type")]
        has_indices = len(index_columns) >= width or any(
            isinstance(cell := column[0].as_py(), list) and len(set(cell)) == len(cell) == width
            for column in lists
        )
        if has_indices and is_descending(values) and (len(values) >= 10 or width > 3):
            raise create_top_k_error(roles.source)
        return
    columns = {name: head[name] for name in head.column_names if name not in outputs.names}
    check_not_top_1(roles, values[:, 0], columns)


def check_not_top_1(roles: ColumnRoles, scores: np.ndarray, columns: Mapping[str, Any]) -> None:
    """Refuse a single score that is the confidence of the class in another of the `columns`."""
    if not roles.stated.isdisjoint(OUTPUT_ROLES):
        return
    for name, values in columns.items():
        if name != roles.get("prediction") and not _TOP_K_INDEX_PATTERN.fullmatch(name):
            continue
        column = as_arrow_array(values, name)
        if (
            not is_scalar_type(column.type)
            or has_fractions(column)
            or pa.types.is_null(column.type)
        ):
            continue
        class_count = len(column.drop_null().unique())
        if name == roles.get("prediction"):
            is_top_1 = not _is_threshold_of(column, scores)
        else:  # the top probability is never below chance
            is_conclusive = MIN_TOP_K_DETECTION_ROWS <= len(scores) > class_count > 1
            is_top_1 = (
                is_conclusive and 1 / class_count <= np.nanmin(scores) <= np.nanmax(scores) <= 1
            )
        if is_top_1:
            raise roles.create_error(
                f"has only the top-1 confidence of the predicted class in {name!r}: save a score "
                "for every class. If it is a binary model's score of class 1",
                probabilities=next(iter(roles.get_names(*OUTPUT_ROLES)), "NAME"),
            )


def _is_threshold_of(predictions: pa.Array, scores: np.ndarray) -> bool:
    """Return whether `predictions` has at most two classes, and `scores` mostly separates them."""
    codes = predictions.dictionary_encode().indices
    codes = codes.drop_null().to_numpy()[np.argsort(scores[np.asarray(codes.is_valid())])]
    change_count = np.count_nonzero(np.diff(codes))
    return bool(codes.max(initial=0) < 2 and change_count <= 1 + len(codes) // 50)


def read_output_matrix(table: pa.Table, names: Sequence[str], width: int | None) -> np.ndarray:
    """Return the columns `names` as shape (rows, classes). `width` applies to a list column."""
    if len(names) == 1:
        return column_to_matrix(table[names[0]], width)
    return np.hstack([column_to_matrix(column) for column in table.select(names).columns])
