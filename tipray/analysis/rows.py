"""The attributes of ranked rows that a slice can be defined by."""

import string
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tipray.analysis.embedding import Embedding
from tipray.data.batch import PROPERTIES, Batch

# The columns of the evidence array, each with the words for lower and higher values.
IMAGE_PROPERTIES = {
    "brightness": ("darker", "brighter"),
    "contrast": ("lower in contrast", "higher in contrast"),
    "sharpness": ("blurrier", "sharper or noisier"),
    "saturation": ("less saturated", "more saturated"),
    "width": ("narrower", "wider"),
    "height": ("shorter", "taller"),
}
DERIVED_PREFIX = "tipray:"  # separates derived columns from a manifest's
ALTERNATIVE_CLASS = f"{DERIVED_PREFIX}alternative_class"
SATURATION = f"{DERIVED_PREFIX}saturation"
TEXT_LENGTH = f"{DERIVED_PREFIX}text length"
_WORD_DELIMITERS = string.punctuation + "\u2018\u2019\u201c\u201d\u2026"


@dataclass(frozen=True, eq=False)
class RowAttributes:
    """Rows of a ranking, and what is derived from their outputs.

    Attributes
    ----------
    table
        Ranking columns, and derived columns whose names start with ``DERIVED_PREFIX``.
    points : array of shape (rows, dimension), or None
        The embedded outputs.
    text_column
        The column that holds the input of a text model.
    """

    table: pa.Table
    points: np.ndarray | None = None
    text_column: str | None = None

    @classmethod
    def from_ranking(
        cls,
        table: pa.Table,
        text_column: str | None,
        outputs: Batch | None = None,
        embedding: Embedding | None = None,
    ) -> RowAttributes:
        """Derive attributes from `table` and from `outputs`, which has the same rows."""
        if text_column in table.column_names:
            table = table.append_column(TEXT_LENGTH, pc.utf8_length(table[text_column]))
        if outputs is None:
            return cls(table, None, text_column)
        if "prediction" in table.column_names:
            alternatives = compute_alternative_classes(table, outputs)
            table = table.append_column(ALTERNATIVE_CLASS, [alternatives])
        if PROPERTIES in outputs.evidence:
            columns = outputs.evidence[PROPERTIES].astype(np.float32).T
            for name, values in zip(IMAGE_PROPERTIES, columns, strict=True):
                table = table.append_column(DERIVED_PREFIX + name, [values.copy()])
        return cls(table, embedding.transform(outputs) if embedding else None, text_column)

    def __len__(self) -> int:
        return len(self.table)

    @property
    def property_columns(self) -> list[str]:
        """The names of the image property columns that are present."""
        names = (DERIVED_PREFIX + name for name in IMAGE_PROPERTIES)
        return [name for name in names if name in self.table.column_names]

    def get_numbers(self, column: str) -> np.ndarray:
        """Return a numeric or temporal column as float64, with NaN for nulls."""
        values = self.table[column]
        if pa.types.is_temporal(values.type):
            values = values.cast(pa.int64() if values.type.bit_width == 64 else pa.int32())
        return values.cast(pa.float64(), safe=False).to_numpy()

    def get_strings(self, column: str) -> pa.ChunkedArray:
        """Return a column as strings."""
        return self.table[column].cast(pa.large_string())

    @cached_property
    def words(self) -> WordIndex:
        assert self.text_column is not None
        return WordIndex.from_texts(self.table[self.text_column].combine_chunks())


@dataclass(frozen=True)
class WordIndex:
    """The distinct (row index, word index) pairs of some texts."""

    vocabulary: pa.Array
    row_indices: np.ndarray
    word_indices: np.ndarray

    @classmethod
    def from_texts(cls, texts: pa.Array) -> WordIndex:
        tokens = pc.utf8_split_whitespace(pc.utf8_lower(texts.cast(pa.large_string())))
        words = pc.utf8_trim(tokens.flatten(), _WORD_DELIMITERS)
        is_word = pc.not_equal(words, "")
        encoded = words.filter(is_word).dictionary_encode()
        row_indices = pc.list_parent_indices(tokens).filter(is_word).to_numpy()
        word_count = max(len(encoded.dictionary), 1)
        pairs = pc.unique(pa.array(row_indices * word_count + encoded.indices.to_numpy()))
        return cls(encoded.dictionary, *np.divmod(pairs.to_numpy(), word_count))

    def sum_by_word(self, values: np.ndarray) -> np.ndarray:
        """Return, for each word, the sum of `values` over the rows that contain it."""
        return np.bincount(self.word_indices, values[self.row_indices], len(self.vocabulary))


def compute_alternative_classes(table: pa.Table, outputs: Batch) -> np.ndarray:
    """Return each row's suggested class or, where that is the prediction, the runner-up."""
    predictions = table["prediction"].to_numpy()
    logits = outputs.logits.copy()
    logits[np.arange(len(logits)), predictions] = -np.inf
    suggested = table["suggested"].to_numpy() if "suggested" in table.column_names else predictions
    return np.where(suggested == predictions, logits.argmax(1), suggested)
