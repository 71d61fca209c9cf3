"""Resolve the true classes of labelled data, for `fit` and `evaluate` only."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tipray.core.errors import TiprayError
from tipray.core.logging import get_logger
from tipray.data.classes import (
    NONE_LABEL,
    ClassVocabulary,
    UnknownClassError,
    normalize_class_name,
    parse_integer,
)
from tipray.data.columns import is_text_type
from tipray.data.outputs import as_labels
from tipray.data.pool import Pool
from tipray.readers.roles import mask_unlabelled

logger = get_logger(__name__)

MAX_DIRECTORY_DEPTH = 3
MIN_ACCURACY_CHECK_ROWS = 50


class LabelMapping(NamedTuple):
    """One mapping of labels to class indices. `names` is the class list that it assumes."""

    description: str
    indices: np.ndarray
    names: tuple[str, ...] | None = None


def read_pool_labels(pool: Pool) -> pa.ChunkedArray | None:
    columns = [(shard.source.read_column("label"), shard.row_count) for shard in pool.shards]
    if any(column is None for column, _ in columns):
        return None
    parts = [
        pa.table({"label": as_labels(column[:row_count])})
        for column, row_count in columns
        if column is not None
    ]
    labels = pa.concat_tables(parts, promote_options="permissive")["label"]
    return labels if labels.null_count < len(labels) else None


def iter_directory_names(ids: pa.ChunkedArray) -> Iterator[pa.ChunkedArray]:
    """Yield the directory names in path-like `ids`, one level at a time from the top."""
    for level in range(MAX_DIRECTORY_DEPTH * (ids.type == pa.string())):
        names = pc.struct_field(pc.extract_regex(ids, f"^(?:[^/]*/){{{level}}}(?P<name>[^/]+)/"), 0)
        if names.null_count < len(names):
            yield names


def create_missing_labels_error(name: str) -> TiprayError:
    return TiprayError(
        f"{name} has no labels: add a `label` column, set `columns={{'label': 'NAME'}}`, or use "
        "one subdirectory per class"
    )


def resolve_true_classes(
    labels: pa.ChunkedArray | None,
    ids: pa.ChunkedArray,
    classes: ClassVocabulary,
    prediction: np.ndarray,
    name: str,
    label_names: Sequence[str] | None = None,
    *,
    trust_labels: bool = False,
) -> tuple[np.ndarray, tuple[str, ...] | None]:
    """Return each row's class index, and the class names if they were inferred.

    Classes come from `labels`, else from the directories in `ids`. Where several mappings are
    possible, such as directories 0 to 999 in numeric or in lexicographic order, the one that
    agrees most with `prediction` is used and logged. With `trust_labels`, labels that are all valid
    indices or names are used as they are, because a sample of hard cases cannot verify a mapping.
    """
    mappings: list[LabelMapping] = []
    problem = None
    columns = (
        iter_directory_names(ids) if labels is None else [mask_unlabelled(labels, label_names)]
    )
    for column in columns:
        mappings += map_by_dataset_names(column, classes, label_names)
        try:
            order = (
                "by the model's names or in numeric order" if classes.names else "in numeric order"
            )
            mappings.append(LabelMapping(order, classes.encode_labels(column)))
        except UnknownClassError as error:
            problem = problem or f"{name}, id {ids[error.row_index].as_py()!r}: {error}"
        if problem or labels is None or not trust_labels:
            mappings += _iter_alternative_mappings(column, classes)
    if not mappings:
        raise TiprayError(problem) if problem else create_missing_labels_error(name)
    best = max(
        mappings, key=lambda mapping: (np.sum(mapping.indices == prediction), not mapping.names)
    )
    is_usable = (best.indices >= 0) & (prediction >= 0)
    pair = best.indices[is_usable], prediction[is_usable]
    if problem and best.names:
        cause = diagnose_label_mismatch(*pair, classes.class_count)
        if cause := cause or _diagnose_swapped_classes(
            *pair, classes.class_count, min_count=2, ratio=2
        ):
            raise TiprayError(f"{problem}. With the labels mapped {best.description}, {cause}")
    if problem or any(not np.array_equal(best.indices, mapping.indices) for mapping in mappings):
        accuracy = np.mean(np.equal(*pair)) if is_usable.any() else 0
        logger.info(
            f"Mapped the labels of {name} to class indices {best.description} (accuracy "
            f"{accuracy:.1%}). Set `classes=` to specify the order."
        )
    has_all_names = label_names and len(label_names) == classes.class_count
    return best.indices, best.names or (tuple(label_names or ()) if has_all_names else None)


def map_by_dataset_names(
    column: pa.ChunkedArray, classes: ClassVocabulary, label_names: Sequence[str] | None
) -> Iterator[LabelMapping]:
    """Yield the mapping through a data set's own `label_names`, if the model knows them."""
    if label_names and classes.names and pa.types.is_integer(column.type):
        with suppress(UnknownClassError, pa.ArrowIndexError):
            names = pa.array(label_names).take(column)
            yield LabelMapping("by the data set's names", classes.encode_labels(names))


def _iter_alternative_mappings(
    column: pa.ChunkedArray, classes: ClassVocabulary
) -> Iterator[LabelMapping]:
    """Yield the other ways in which training code may have numbered these labels."""
    class_count, is_text = classes.class_count, is_text_type(column.type)
    if classes.has_ambiguous_numeric_names:
        with suppress(UnknownClassError):
            if is_text:
                yield LabelMapping("as indices", ClassVocabulary(class_count).encode_labels(column))
            else:
                yield LabelMapping("as names", classes.encode_labels(column.cast(pa.string())))
        return
    if not is_text:
        return
    names = sorted(name for name in pc.unique(column.drop_null()).to_pylist() if name.strip())
    if len(names) != class_count:  # otherwise `none` may be a class
        names = [name for name in names if normalize_class_name(name) != NONE_LABEL]
    is_number = [parse_integer(name) is not None for name in names]
    if all(is_number) and set(names) <= set(all_indices := sorted(map(str, range(class_count)))):
        names = all_indices  # a subset of the directories keeps the indices of the full set
    # An order is inferred only for a complete list of names that the model does not know.
    if len(names) != class_count or any(is_number) != all(is_number):
        return
    known_names = set(map(normalize_class_name, classes.names or ()))
    if not any(is_number) and not known_names.isdisjoint(map(normalize_class_name, names)):
        return
    orders = {"in lexicographic order": names}
    if all(is_number):
        orders = {
            "in numeric order": sorted(names, key=lambda name: parse_integer(name) or 0)
        } | orders
    else:
        from natsort import natsorted, ns

        orders["in natural order"] = natsorted(names, alg=ns.IGNORECASE)  # as timm sorts
        orders["in case-insensitive order"] = sorted(names, key=str.casefold)
    for description, order in orders.items():
        indices = ClassVocabulary(class_count, order).encode_labels(column)
        yield LabelMapping(description, indices, tuple(order))


def diagnose_label_mismatch(
    labels: np.ndarray, prediction: np.ndarray, class_count: int
) -> str | None:
    """Return why `labels` and `prediction` cannot refer to the same classes, or None."""
    if len(labels) < MIN_ACCURACY_CHECK_ROWS:
        return None
    accuracy, chance = np.mean(labels == prediction), 1 / class_count
    sampling_error = 2.5 * np.sqrt(chance * (1 - chance) / len(labels))
    permuted_accuracy = _compute_permuted_accuracy(labels, prediction, class_count)
    is_reordered = permuted_accuracy > max(2 * accuracy, accuracy + 0.3)
    if accuracy >= chance + max(0.05 * (1 - chance), sampling_error) and not is_reordered:
        return _diagnose_swapped_classes(labels, prediction, class_count, min_count=10, ratio=5)
    shifted_accuracy = np.mean(labels - 1 == prediction)
    if not is_reordered:
        cause = "check the preprocessing (`mean=`, `std=`, `image_size=`), weights and class order"
    elif shifted_accuracy > 0.9 * permuted_accuracy and labels.min() > 0:
        cause = (
            f"the labels seem to count from 1, and counted from 0 they give {shifted_accuracy:.0%}"
        )
    else:
        cause = f"the class order seems wrong: another gives {permuted_accuracy:.0%} (`classes=`)"
    return f"the model's accuracy is only {accuracy:.1%}, where chance is {chance:.1%}: {cause}"


def _find_commonest_predictions(
    labels: np.ndarray, prediction: np.ndarray, class_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each class's most frequent prediction, and that prediction's count."""
    pairs, counts = np.unique(labels * np.int64(class_count) + prediction, return_counts=True)
    order = np.argsort(counts, kind="stable")
    commonest, commonest_counts = np.arange(class_count), np.zeros(class_count, int)
    commonest[pairs[order] // class_count] = pairs[order] % class_count
    commonest_counts[pairs[order] // class_count] = counts[order]
    return commonest, commonest_counts


def _diagnose_swapped_classes(
    labels: np.ndarray, prediction: np.ndarray, class_count: int, min_count: int, ratio: int
) -> str | None:
    """Report a cycle of classes, each predicted as the next `ratio` times as often as itself."""
    commonest, counts = _find_commonest_predictions(labels, prediction, class_count)
    correct_counts = np.bincount(labels[labels == prediction], minlength=class_count)
    displaced = set(np.flatnonzero((counts >= min_count) & (counts > ratio * correct_counts)))
    while displaced != (remaining := displaced.intersection(commonest[list(displaced)])):
        displaced = remaining
    if not displaced:
        return None
    index = min(displaced)
    return (
        f"the class order seems wrong: {len(displaced)} classes are predicted as one another, such "
        f"as {index} as {commonest[index]} (see `classes=`)"
    )


def _compute_permuted_accuracy(
    labels: np.ndarray, prediction: np.ndarray, class_count: int
) -> float:
    """Map each class to its commonest prediction, and return the accuracy on held-out rows.

    Return 0 if that merges classes, as it does for a model with nearly constant predictions.
    """
    indices = np.random.default_rng(0).permutation(len(labels))[:200_000]
    training, held_out = indices[::2], indices[1::2]
    mapping, _ = _find_commonest_predictions(labels[training], prediction[training], class_count)
    present = np.unique(labels)
    if len(np.unique(mapping[present])) <= 0.8 * len(present):
        return 0.0
    return float(np.mean(mapping[labels[held_out]] == prediction[held_out]))
