"""Describe a group of rows by what its members have in common."""

from collections.abc import Sequence

import numpy as np

from tipray.analysis.candidates import DIRECTORY, Factor
from tipray.analysis.conditions import ClusterCondition, Condition, RangeCondition
from tipray.analysis.pool_sample import PoolSample
from tipray.analysis.rows import DERIVED_PREFIX, IMAGE_PROPERTIES, TEXT_LENGTH, RowAttributes

MIN_TRAIT_EFFECT = 0.6  # Cliff's delta: four in five pairs of rows are ordered that way
MAX_TRAIT_COUNT = 3
MAX_WORD_COUNT = 3
MIN_WORD_FRACTION, MIN_WORD_LIFT = 0.15, 3
MIN_LOCATION_FRACTION, NEARLY_ALL_FRACTION = 0.6, 0.85
_COMPARATIVES = {DERIVED_PREFIX + name: words for name, words in IMAGE_PROPERTIES.items()}
_COMPARATIVES[TEXT_LENGTH] = ("shorter", "longer")
_COMBINED_TRAITS = {("narrower", "shorter"): "smaller", ("wider", "taller"): "larger"}


def join_words(words: Sequence[str], conjunction: str = "and") -> str:
    """Return "a", "a and b" or "a, b and c"."""
    return f" {conjunction} ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def list_traits(
    rows: RowAttributes, mask: np.ndarray, other_rows: RowAttributes, other_mask: np.ndarray
) -> list[str]:
    """Return comparatives such as "darker" for the rows in `mask`, the strongest first."""
    effects: dict[str, float] = {}
    for column, (lower, higher) in _COMPARATIVES.items():
        if column in rows.table.column_names and column in other_rows.table.column_names:
            values = rows.get_numbers(column)[mask]
            others = np.sort(other_rows.get_numbers(column)[other_mask])
            if len(values) and len(others):
                ranks = sum(np.searchsorted(others, values, side) for side in ("left", "right"))
                delta = float(np.mean(ranks)) / len(others) - 1
                effects[higher if delta > 0 else lower] = abs(delta)
    for (first, second), combined in _COMBINED_TRAITS.items():
        if min(effects.get(first, 0), effects.get(second, 0)) >= MIN_TRAIT_EFFECT:
            effects[combined] = max(effects.pop(first), effects.pop(second))
    # Equally strong traits keep the order of the properties.
    strongest = sorted(effects, key=lambda name: -round(effects[name], 1))[:MAX_TRAIT_COUNT]
    return [name for name in strongest if effects[name] >= MIN_TRAIT_EFFECT]


def describe_location(sample: PoolSample, factors: Sequence[Factor], mask: np.ndarray) -> str:
    """Return the directory or column value that holds most of `mask` and little else, or ""."""
    best_contrast, description = 0.4, ""
    inside, outside = mask & sample.is_random, ~mask & sample.is_random
    for factor in factors if inside.any() and outside.any() else ():
        fractions = factor.sum_by_code(inside) / inside.sum()
        code = int(fractions.argmax())
        contrast = fractions[code] - factor.sum_by_code(outside)[code] / outside.sum()
        is_better = fractions[code] >= MIN_LOCATION_FRACTION and contrast > best_contrast
        if is_better and (condition := factor.create_condition(code)):
            quantity = "nearly all" if fractions[code] >= NEARLY_ALL_FRACTION else "mostly"
            preposition = "" if factor.kind == DIRECTORY else "where "
            best_contrast, description = contrast, f"{quantity} {preposition}{condition.text}"
    return description


def describe_predictions(
    sample: PoolSample, mask: np.ndarray, *, allows_minority: bool = False
) -> str:
    """Return up to three predicted classes that make up most of `mask`.

    If there are none, return "" or, if `allows_minority`, the most frequent ones.
    """
    counts = np.bincount(sample.predictions[mask], minlength=2)
    top = np.argsort(-counts, kind="stable")[:3].tolist()
    for indices in (top[:1], top[:2], top)[: sample.run.facts.origin.class_count // 2]:
        if counts[indices].sum() >= 0.7 * counts.sum() > 0:
            return "mostly predicted " + join_words(
                list(map(sample.format_class_name, indices)), "or"
            )
    if allows_minority and counts.any():
        names = [sample.format_class_name(index) for index in top if counts[index]]
        return f"most often predicted {join_words(names, 'or')}"
    return ""


def describe_words(rows: RowAttributes, mask: np.ndarray) -> str:
    """Return the words that are far more frequent in the texts of `mask` than elsewhere, or ""."""
    if not rows.text_column or mask.all() or not mask.any():
        return ""
    inside = rows.words.sum_by_word(mask) / mask.sum()
    outside = (rows.words.sum_by_word(~mask) + 1) / np.sum(~mask)
    is_typical = (inside >= max(MIN_WORD_FRACTION, 5 / mask.sum())) & (
        inside >= MIN_WORD_LIFT * outside
    )
    indices = np.flatnonzero(is_typical)
    weights = inside[indices] * np.log(inside[indices] / outside[indices])
    words = rows.words.vocabulary.take(indices[np.argsort(-weights)[:MAX_WORD_COUNT]]).to_pylist()
    return "often with " + join_words([f'"{word[:40]}"' for word in words]) if words else ""


def compute_duplicate_fraction(rows: RowAttributes, mask: np.ndarray) -> float:
    """Return the fraction of the rows in `mask` that duplicate another row."""
    if "duplicate_of" not in rows.table.column_names or not mask.any():
        return 0.0
    return float(rows.table["duplicate_of"].is_valid().to_numpy()[mask].mean())


def order_examples(
    sample: PoolSample, conditions: Sequence[Condition], mask: np.ndarray, priority: np.ndarray
) -> np.ndarray:
    """Return the indices of `mask`, the most typical first, and then by descending `priority`.

    A threshold is an estimate, so rows close to it are the least likely to belong to the group.
    Duplicates come last.
    """
    indices, rows = np.flatnonzero(mask), sample.rows
    keys = [-priority[indices]]
    for condition in conditions if len(indices) else ():
        if isinstance(condition, ClusterCondition):
            keys.append(-condition.compute_similarity(rows)[indices])
        elif isinstance(condition, RangeCondition):
            values = rows.get_numbers(condition.column)[indices]
            low, high = condition.low, condition.high
            depth = np.minimum(
                np.inf if low is None else values - low, np.inf if high is None else high - values
            )
            keys.append(depth < np.median(depth))
    if "duplicate_of" in rows.table.column_names:
        keys.append(rows.table["duplicate_of"].is_valid().to_numpy()[indices])
    return indices[np.lexsort(keys)]
