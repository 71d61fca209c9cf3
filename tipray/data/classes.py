"""Encode labels as class indices."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tipray.core.errors import TiprayError
from tipray.data.imagenet import WORDNET_ID_PATTERN, get_imagenet_aliases

NO_CLASS = -1  # the label `none`: no class fits, so any prediction is an error
UNLABELLED = -2
NONE_LABEL = "none"
_NO_CLASS_PATTERN = re.compile(r"none|\(+no class\)+")
_NUMBER_PATTERN = re.compile(r"(?i)[-+]?\d{1,18}(\.\d*|,\d{0,2})?(e[-+]?\d{1,2})?")


class UnknownClassError(TiprayError):
    """A label matches no class or several. `row_index` is the first row with that label."""

    def __init__(self, message: str, row_index: int = 0) -> None:
        super().__init__(message)
        self.row_index = row_index


class ClassVocabulary:
    """A model's classes, found by index, by name or, for ImageNet's, by WordNet id.

    Case, padding and underscores for spaces do not matter unless they alone tell two classes
    apart. Where names are numbers that could also be indices, as "1" to "10" could, text is
    always a name and a number is always an index.

    >>> vocabulary = ClassVocabulary(3, ("cat", "Hot dog", "owl"))
    >>> vocabulary.encode_labels(pa.array(["hot_dog", "2", "none", None]))
    array([ 1,  2, -1, -2], dtype=int32)
    """

    def __init__(self, class_count: int, names: Sequence[str] | None = None) -> None:
        self.class_count, self.names = class_count, names
        class_names = names or ()
        self._by_exact_name = _index_by_alias([name] for name in class_names)
        self._by_normalized_name = _index_by_alias(
            [normalize_class_name(name)] for name in class_names
        )
        self._by_numeric_name = _index_by_alias([parse_integer(name)] for name in class_names)
        self._by_numeric_name.pop(None, None)
        self.has_ambiguous_numeric_names = any(
            0 <= number < class_count and indices != {number}
            for number, indices in self._by_numeric_name.items()
        )

    def encode_labels(self, labels: pa.Array | pa.ChunkedArray) -> np.ndarray:
        """Return int32 indices: ``NO_CLASS`` for `none`, ``UNLABELLED`` for an empty label."""
        if labels.null_count == len(labels):
            return np.full(len(labels), UNLABELLED, np.int32)
        distinct = pc.unique(labels)
        codes = pc.index_in(labels, distinct).to_numpy(zero_copy_only=False)
        indices = np.empty(len(distinct), np.int32)
        for code, label in enumerate(distinct.to_pylist()):
            try:
                indices[code] = self.encode_label(label)
            except UnknownClassError as error:
                raise UnknownClassError(str(error), int(np.argmax(codes == code))) from None
        return indices[codes]

    def encode_label(self, label: Any) -> int:
        if isinstance(label, bytes):
            label = label.decode(errors="replace")
        if label is None or label != label or not str(label).strip():
            return UNLABELLED
        is_text = isinstance(label, str)
        if is_text and (index := self.find_by_name(label)) is not None:
            return index
        if _NO_CLASS_PATTERN.fullmatch(normalize_class_name(str(label))):
            return NO_CLASS
        number = parse_integer(str(label))
        if self.class_count == 2:
            number = {"false": 0, "true": 1}.get(normalize_class_name(str(label)), number)
        by_name = is_text or not self.has_ambiguous_numeric_names
        if by_name and number in self._by_numeric_name:
            return _require_unique_match(self._by_numeric_name[number], label)
        by_index = not (is_text and self.has_ambiguous_numeric_names)
        if by_index and number is not None and 0 <= number < self.class_count:
            return number
        raise self._create_unknown_class_error(label, number, by_index)

    def find_by_name(self, text: str) -> int | None:
        """Return the index of the class named `text`, or None."""
        normalized = normalize_class_name(text)
        indices = self._by_exact_name.get(text) or self._by_normalized_name.get(normalized)
        if (
            not indices
            and not _NO_CLASS_PATTERN.fullmatch(normalized)
            and parse_integer(text) is None
        ):
            wordnet_id = WORDNET_ID_PATTERN.match(normalized)
            indices = self._synonyms.get(wordnet_id[0] if wordnet_id else normalized)
        return _require_unique_match(indices, text) if indices else None

    def format_label(self, index: int) -> str:
        """Return a label that encodes to `index`: the class name if unique, else the index."""
        if index == NO_CLASS:
            label = NONE_LABEL
            while label in self._by_normalized_name:
                label = "(no class)" if label == NONE_LABEL else f"({label})"
            return label
        with suppress(UnknownClassError):
            if self.names and self.encode_label(self.names[index].strip()) == index:
                return self.names[index].strip()
        return str(index)

    @cached_property
    def _synonyms(self) -> dict[str, set[int]]:
        """Index the parts of names such as "tench, Tinca tinca", then ImageNet's synonyms."""
        parts = _index_by_alias(
            map(normalize_class_name, name.split(",")) for name in self.names or ()
        )
        imagenet_aliases = get_imagenet_aliases(self.class_count, self.names)
        return (
            _index_by_alias(map(normalize_class_name, names) for names in imagenet_aliases) | parts
        )

    def _create_unknown_class_error(
        self, label: Any, number: int | None, by_index: bool
    ) -> UnknownClassError:
        valid_labels = [f"0 to {self.class_count - 1}"] * by_index
        if self.names:
            valid_labels.append(
                ", ".join(map(repr, self.names[:3])) + ", ..." * (self.class_count > 3)
            )
        hint = ""
        if number == self.class_count and by_index:
            hint = ": do the labels count from 1?"
        elif number == -1:
            none_label = self.format_label(NO_CLASS)
            hint = f": write `{none_label}` if no class fits, or leave the label empty"
        elif number is None and isinstance(label, str) and not self.names:
            hint = ", and their names are not known: pass `classes=`"
        displayed_label = label if number is None or not by_index else number
        return UnknownClassError(
            f"{displayed_label!r} is not one of the model's {self.class_count:,} classes "
            f"({', or '.join(valid_labels)}){hint}"
        )


def as_class_names(classes: Any, source: str = "`classes=`") -> tuple[str, ...]:
    """Return the names in index order, from a sequence or a mapping between names and indices.

    >>> as_class_names({"dog": 1, "cat": 0}), as_class_names({"1": "dog", "0": "cat"})
    (('cat', 'dog'), ('cat', 'dog'))
    """
    if isinstance(classes, str | set | frozenset) or not isinstance(classes, Iterable):
        raise TiprayError(
            f"expected {source} to be an ordered list or a mapping, got {type(classes).__name__}"
        )
    if isinstance(classes, Mapping):
        classes = _order_class_mapping(classes, source)
    # Keras gives each ImageNet class as a pair of its WordNet id and its name.
    return tuple(
        " ".join(map(str, name)) if isinstance(name, list | tuple) else str(name)
        for name in classes
    )


def _order_class_mapping(mapping: Mapping[Any, Any], source: str) -> list[Any]:
    index_to_name = (list(mapping), list(mapping.values()))
    orientations = [index_to_name, index_to_name[::-1]]
    # Where both sides are numbers, as in {"0": 0, "1": 1, "10": 2}, the text is the name.
    orientations.sort(key=lambda sides: any(isinstance(key, str) for key in sides[0]))
    hint = ""
    for keys, names in orientations:
        indices = [parse_integer(str(key)) for key in keys]
        if set(indices) == set(range(len(indices))):
            by_index = dict(zip(indices, names, strict=True))
            return [by_index[index] for index in range(len(indices))]
        if set(indices) == set(range(1, len(indices) + 1)):
            hint = ": it counts from 1, so list the names in the order of the model's outputs"
    raise TiprayError(
        f"expected {source} to be a mapping between class names and the indices from 0 to "
        f"{len(mapping) - 1}, got the keys {list(mapping)[:5]}{hint}"
    )


def _index_by_alias(aliases_by_class: Iterable[Iterable[Any]]) -> dict[Any, set[int]]:
    classes: dict[Any, set[int]] = {}
    for index, aliases in enumerate(aliases_by_class):
        for alias in aliases:
            classes.setdefault(alias, set()).add(index)
    return classes


def _require_unique_match(indices: set[int], label: Any) -> int:
    if len(indices) > 1:
        raise UnknownClassError(f"{label!r} names the classes {sorted(indices)}: use the index")
    return min(indices)


def parse_integer(text: str) -> int | None:
    """Parse "7", "007", "+7", "7.0" or "7.00E+00". Return None for any other text."""
    if not _NUMBER_PATTERN.fullmatch(text.strip()):
        return None
    number = Decimal(text.replace(",", "."))
    return int(number) if number == int(number) else None


def normalize_class_name(name: str) -> str:
    """Normalize case, whitespace and Unicode form, and strip a spreadsheet's text prefix."""
    normalized = (
        unicodedata.normalize("NFKC", name).casefold().replace("_", " ").replace("\u2019", "'")
    )
    return " ".join(normalized.split()).removeprefix("'")
