"""Predicates on rows. A slice is a conjunction of them, and a draw stores it as JSON."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pyarrow.compute as pc

from tipray.analysis.rows import DERIVED_PREFIX, TEXT_LENGTH, RowAttributes


@dataclass(frozen=True)
class Condition:
    """A predicate on `column`. `text` states it in plain words."""

    text: str
    column: str

    @property
    def needs_outputs(self) -> bool:
        """Whether the predicate reads the pool's outputs, and not only the ranking."""
        return self.column.startswith(DERIVED_PREFIX) and self.column != TEXT_LENGTH

    def is_defined_on(self, rows: RowAttributes) -> bool:
        """Return whether `rows` have what the predicate reads, which rescoring may change."""
        return self.column in rows.table.column_names

    def compute_mask(self, rows: RowAttributes) -> np.ndarray:
        raise NotImplementedError


@dataclass(frozen=True)
class ValueCondition(Condition):
    """The column, cast to a string, equals `value`. None matches nulls."""

    value: str | None

    def compute_mask(self, rows: RowAttributes) -> np.ndarray:
        values = rows.get_strings(self.column)
        matches = values.is_null() if self.value is None else pc.equal(values, self.value)
        return matches.fill_null(False).to_numpy()


@dataclass(frozen=True)
class PrefixCondition(Condition):
    """The column holds a path under the directory `prefix`."""

    prefix: str

    def compute_mask(self, rows: RowAttributes) -> np.ndarray:
        matches = pc.starts_with(rows.get_strings(self.column), self.prefix)
        return matches.fill_null(False).to_numpy()


@dataclass(frozen=True)
class RangeCondition(Condition):
    """``low < column <= high``. None leaves that end open."""

    low: float | None
    high: float | None

    def compute_mask(self, rows: RowAttributes) -> np.ndarray:
        values = rows.get_numbers(self.column)
        low = -np.inf if self.low is None else self.low
        return (values > low) & (values <= (np.inf if self.high is None else self.high))


@dataclass(frozen=True)
class WordCondition(Condition):
    """The text contains `word`, in any case."""

    word: str

    def compute_mask(self, rows: RowAttributes) -> np.ndarray:
        words, mask = rows.words, np.zeros(len(rows), bool)
        word_index = words.vocabulary.index(self.word).as_py()
        mask[words.row_indices[words.word_indices == word_index]] = True
        return mask


@dataclass(frozen=True)
class ClusterCondition(Condition):
    """The embedded outputs have a cosine above `min_similarity` with `direction`."""

    direction: Sequence[float]
    min_similarity: float

    @classmethod
    def from_direction(cls, direction: np.ndarray, min_similarity: float) -> ClusterCondition:
        column = f"{DERIVED_PREFIX}embedding"
        text = "a cluster of similar inputs"
        return cls(text, column, tuple(direction.tolist()), float(min_similarity))

    def is_defined_on(self, rows: RowAttributes) -> bool:
        return rows.points is not None and rows.points.shape[1] == len(self.direction)

    def compute_similarity(self, rows: RowAttributes) -> np.ndarray:
        assert rows.points is not None
        return rows.points @ np.array(self.direction, np.float32)

    def compute_mask(self, rows: RowAttributes) -> np.ndarray:
        return self.compute_similarity(rows) > self.min_similarity


_CONDITION_TYPES: dict[str, type[Condition]] = {
    "value": ValueCondition,
    "prefix": PrefixCondition,
    "range": RangeCondition,
    "word": WordCondition,
    "cluster": ClusterCondition,
}


def compute_conjunction(conditions: Sequence[Condition], rows: RowAttributes) -> np.ndarray:
    """Return the mask of the `rows` that satisfy all `conditions`."""
    return np.logical_and.reduce([condition.compute_mask(rows) for condition in conditions])


def serialize_condition(condition: Condition) -> dict[str, Any]:
    """Return `condition` as JSON values. The field names are part of the stored format."""
    names = {condition_type: name for name, condition_type in _CONDITION_TYPES.items()}
    return {"type": names[type(condition)], **asdict(condition)}


def parse_condition(stored: dict[str, Any]) -> Condition:
    """Invert `serialize_condition`."""
    fields = dict(stored)
    return _CONDITION_TYPES[fields.pop("type")](**fields)
