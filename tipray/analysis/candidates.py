"""Enumerate the candidate slices of a sample, in families that are summed in bulk."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, takewhile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tipray.analysis.conditions import (
    ClusterCondition,
    Condition,
    PrefixCondition,
    RangeCondition,
    ValueCondition,
    WordCondition,
)
from tipray.analysis.pool_sample import PoolSample
from tipray.analysis.rows import (
    ALTERNATIVE_CLASS,
    DERIVED_PREFIX,
    SATURATION,
    TEXT_LENGTH,
    RowAttributes,
)
from tipray.data.columns import RESERVED_COLUMNS

DIRECTORY, COLUMN, PAIR, PROPERTY, TEXT = "directory", "column", "pair", "property", "text"
CLASS, CONFUSION, CLUSTER = "class", "confusion", "cluster"
DRIFT = "drift"  # a cluster that the labelled data lacks
CLASS_PAIR = "class pair"  # a directory or a column, with a predicted class

MAX_DIRECTORY_DEPTH = 5
MAX_COLUMN_COUNT = 100
MAX_PAIRED_FACTORS = 16
MAX_CATEGORICAL_NUMBERS = 12  # a numeric column with more distinct values is cut into ranges
MAX_VALUE_LENGTH = 60
MAX_CONFIDENCE_CORRELATION = 0.9
_TAIL_QUANTILES = np.array(
    [0.005, 0.01, 0.02, 0.03, 0.04, 0.06, 0.08, 0.1, 0.125, 0.15, 0.2, 0.3, 0.4]
)
RANGE_QUANTILES = np.concatenate([_TAIL_QUANTILES, [0.5], 1 - _TAIL_QUANTILES[::-1]])
COLUMN_QUANTILES = np.union1d(RANGE_QUANTILES, np.arange(1, 40) / 40)
PAIR_QUANTILES = np.array([0.25, 0.5, 0.75])
CLUSTER_FRACTIONS = np.geomspace(0.005, 1 / 3, 32)
MAX_FAMILIAR_CLUSTER_FRACTION = 0.15  # a larger one only collects the uncertain rows

type GroupSum = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class CandidateFamily:
    """Numbered groups of rows.

    Attributes
    ----------
    sum_by_group
        Maps one value a row to one sum a group.
    create_conditions
        Maps a group's number to its definition.
    parent_sums
        For pairs: each maps one value a row to the sum over each group's parent.
    is_nested
        Whether the groups are thresholds on one quantity, of which only the best is kept.
    """

    kind: str
    sum_by_group: GroupSum
    create_conditions: Callable[[int], tuple[Condition, ...]]
    parent_sums: Sequence[GroupSum] = ()
    is_nested: bool = False


@dataclass(frozen=True)
class Factor:
    """A partition of the rows. `create_condition` returns None for a code that is no group."""

    kind: str
    codes: np.ndarray
    create_condition: Callable[[int], Condition | None]

    def sum_by_code(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.codes, values)

    def to_family(self) -> CandidateFamily:
        def create_conditions(code: int) -> tuple[Condition, ...]:
            condition = self.create_condition(code)
            return (condition,) if condition else ()

        return CandidateFamily(self.kind, self.sum_by_code, create_conditions)


def iter_candidate_families(
    sample: PoolSample,
    factors: Sequence[Factor],
    directions: np.ndarray,
    drifted: Sequence[Condition],
) -> Iterator[CandidateFamily]:
    """Yield every family, given `list_metadata_factors` and the cluster `directions`.

    The clusters among the `drifted` regions, and their cores, are candidates too.
    """
    rows, is_random = sample.rows, sample.is_random
    yield from (factor.to_family() for factor in factors)
    paired = list(factors)
    for column in _list_numeric_columns(sample):
        edges = compute_quantile_edges(rows.get_numbers(column)[is_random], COLUMN_QUANTILES)
        yield create_range_family(COLUMN, rows, column, edges, has_inner_ranges=True)
        paired.append(_create_quartile_factor(sample, column))
    for column in rows.property_columns + [TEXT_LENGTH] * bool(rows.text_column):
        edges = compute_quantile_edges(rows.get_numbers(column)[is_random], RANGE_QUANTILES)
        yield create_range_family(TEXT if column == TEXT_LENGTH else PROPERTY, rows, column, edges)
    if rows.text_column:
        yield _create_word_family(rows, rows.text_column)
    predicted = _create_class_factor(sample, "prediction", "predicted {}")
    alternative = _create_class_factor(sample, ALTERNATIVE_CLASS, "confused with {}")
    yield predicted.to_family()
    yield _create_pair_family(CONFUSION, predicted, alternative)
    for first, second in combinations([*paired[:MAX_PAIRED_FACTORS], predicted], 2):
        if not first.kind == second.kind == DIRECTORY:
            yield _create_pair_family(CLASS_PAIR if second is predicted else PAIR, first, second)
    assert rows.points is not None
    for direction, similarity in zip(directions, directions @ rows.points.T, strict=True):
        fractions = CLUSTER_FRACTIONS[CLUSTER_FRACTIONS <= MAX_FAMILIAR_CLUSTER_FRACTION]
        edges = np.quantile(similarity[is_random], 1 - fractions[::-1])
        yield create_cluster_family(direction, similarity, edges)
    for condition in drifted:
        if isinstance(condition, ClusterCondition):
            similarity = condition.compute_similarity(rows)
            edges = np.quantile(similarity[is_random], 1 - CLUSTER_FRACTIONS)
            edges = np.unique(np.append(edges, 0).clip(condition.min_similarity))
            family = create_cluster_family(np.array(condition.direction), similarity, edges)
            yield replace(family, kind=DRIFT)


def list_metadata_factors(sample: PoolSample) -> list[Factor]:
    """Return a factor for each directory depth and each categorical column of the manifest."""
    factors = list(_iter_directory_factors(sample.rows))
    numeric_columns = _list_numeric_columns(sample)
    for column in _list_manifest_columns(sample):
        if column not in numeric_columns or pa.types.is_integer(sample.rows.table[column].type):
            factors.append(_create_value_factor(sample.rows, column))
        else:  # ranges cover the finite values
            is_non_finite = ~np.isfinite(sample.rows.get_numbers(column))
            factors.append(_create_value_factor(sample.rows, column, is_non_finite))
    # A factor with one group, or with a group for nearly every row, defines no slice.
    return [factor for factor in factors if 0 < factor.codes.max() < 0.9 * len(sample.rows)]


def _list_manifest_columns(sample: PoolSample) -> list[str]:
    """Return the manifest's columns, except any that restate the model's confidence."""
    rows = sample.rows
    gini_ranks = rows.get_numbers("gini").argsort().argsort()

    def is_confidence(column: str) -> bool:
        if not pa.types.is_floating(rows.table[column].type) or len(rows) < 3:
            return False
        values = rows.get_numbers(column)
        ranks = np.searchsorted(np.sort(values), values)
        return (
            bool(ranks.any())
            and abs(np.corrcoef(ranks, gini_ranks)[0, 1]) > MAX_CONFIDENCE_CORRELATION
        )

    excluded = {*RESERVED_COLUMNS, rows.text_column}
    columns = [column for column in sample.run.columns if column not in excluded]
    return [column for column in columns[:MAX_COLUMN_COUNT] if not is_confidence(column)]


def _list_numeric_columns(sample: PoolSample) -> list[str]:
    type_checks = (
        pa.types.is_integer,
        pa.types.is_floating,
        pa.types.is_decimal,
        pa.types.is_temporal,
    )
    return [
        column
        for column in _list_manifest_columns(sample)
        if any(is_type(sample.rows.table[column].type) for is_type in type_checks)
        and len(pc.unique(sample.rows.table[column])) > MAX_CATEGORICAL_NUMBERS
    ]


def _encode_strings(values: pa.ChunkedArray) -> tuple[np.ndarray, pa.Array]:
    encoded = values.combine_chunks().dictionary_encode(null_encoding="encode")
    return encoded.indices.to_numpy().astype(np.int64), encoded.dictionary


def _iter_directory_factors(rows: RowAttributes) -> Iterator[Factor]:
    """Yield a factor for each depth below the common directory of the ids, or else of the URIs."""
    for column in ("id", "uri"):
        if column not in rows.table.column_names:
            continue
        paths = rows.get_strings(column).fill_null("")
        codes, distinct = _encode_strings(pc.replace_substring_regex(paths, r"[^/\\]+$", ""))
        if len(distinct) == 1:
            continue
        segments = [re.findall(r"[^/\\]*[/\\]", directory) for directory in distinct.to_pylist()]
        root_depth = len(
            list(takewhile(lambda names: len(set(names)) == 1, zip(*segments, strict=False)))
        )
        root = "".join(segments[0][:root_depth])
        max_depth = min(max(map(len, segments)), root_depth + MAX_DIRECTORY_DEPTH)
        for depth in range(root_depth + 1, max_depth + 1):
            prefixes = ["".join(parts[:depth]) * (len(parts) >= depth) for parts in segments]
            yield _create_directory_factor(column, root, prefixes, codes)
        return


def _create_directory_factor(
    column: str, root: str, prefixes: list[str], directory_codes: np.ndarray
) -> Factor:
    codes, distinct = _encode_strings(pa.chunked_array([prefixes], pa.string()))

    def create_condition(code: int) -> Condition | None:
        prefix = distinct[code].as_py()
        return (
            PrefixCondition(f"under {prefix.removeprefix(root)}", column, prefix)
            if prefix
            else None
        )

    return Factor(DIRECTORY, codes[directory_codes], create_condition)


def _create_value_factor(
    rows: RowAttributes, column: str, mask: np.ndarray | None = None
) -> Factor:
    """Return a group for each value of `column`, or for each value of the rows in `mask`."""
    mask = np.ones(len(rows), bool) if mask is None else mask
    masked_codes, distinct = _encode_strings(rows.get_strings(column).filter(mask))
    codes = np.full(len(rows), len(distinct))
    codes[mask] = masked_codes

    def create_condition(code: int) -> Condition | None:
        if code == len(distinct):
            return None
        value = distinct[code].as_py()
        text = (
            f"{column} is missing"
            if value is None
            else f"{column} = {value[:MAX_VALUE_LENGTH] or repr('')}"
        )
        return ValueCondition(text, column, value)

    return Factor(COLUMN, codes, create_condition)


def _create_class_factor(sample: PoolSample, column: str, template: str) -> Factor:
    def create_condition(index: int) -> Condition:
        return ValueCondition(template.format(sample.format_class_name(index)), column, str(index))

    return Factor(CLASS, sample.rows.table[column].to_numpy().astype(np.int64), create_condition)


def _create_pair_family(kind: str, first: Factor, second: Factor) -> CandidateFamily:
    width = second.codes.max() + 1
    distinct, codes = np.unique(first.codes * width + second.codes, return_inverse=True)
    first_codes, second_codes = np.divmod(distinct, width)

    def create_conditions(code: int) -> tuple[Condition, ...]:
        left = first.create_condition(int(first_codes[code]))
        right = second.create_condition(int(second_codes[code]))
        return (left, right) if left and right else ()

    parent_sums: list[GroupSum] = [
        lambda values: first.sum_by_code(values)[first_codes],
        lambda values: second.sum_by_code(values)[second_codes],
    ]
    return CandidateFamily(
        kind,
        lambda values: np.bincount(codes, values),
        create_conditions,
        () if kind == CONFUSION else parent_sums,
    )


def compute_quantile_edges(values: np.ndarray, quantiles: np.ndarray) -> np.ndarray:
    """Return the distinct `quantiles` of the finite `values`, and the values just below them.

    The latter let ``value > edge`` select a value that many rows share, such as an image width.
    """
    distinct = np.unique(values := values[np.isfinite(values)])
    if not len(distinct):
        return distinct
    indices = np.searchsorted(distinct, np.quantile(values, quantiles, method="lower"))
    is_repeated = np.append(False, indices[1:] == indices[:-1])
    return distinct[np.union1d(indices, np.maximum(indices[is_repeated] - 1, 0))]


def _assign_bins(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return each value's bin, from 0 to ``len(edges)``. NaN gets the bin after those."""
    return np.searchsorted(edges, values) + np.isnan(values)


def _create_range_condition(
    rows: RowAttributes, column: str, edges: np.ndarray, start: int, stop: int
) -> RangeCondition:
    """Return the condition for the bins from `start` up to, but excluding, `stop`."""
    column_type = rows.table[column].type

    def format_edge(edge: float | None) -> str:
        if edge is None or not pa.types.is_temporal(column_type):
            return f"{edge:,.0f}" if edge and abs(edge) >= 1000 else f"{edge or 0:.3g}"
        storage_type = pa.int64() if column_type.bit_width == 64 else pa.int32()
        text = pa.scalar(int(edge), storage_type).cast(column_type).cast(pa.string()).as_py()
        return re.sub(r"\.\d+", "", text)

    low = float(edges[start - 1]) if start else None
    high = float(edges[stop - 1]) if stop <= len(edges) else None
    bounds = [f"above {format_edge(low)}"] * (low is not None)
    bounds += [f"up to {format_edge(high)}"] * (high is not None)
    text = f"{column.removeprefix(DERIVED_PREFIX)} {' and '.join(bounds)}"
    is_greyscale = column == SATURATION and high == 0
    return RangeCondition("greyscale" if is_greyscale else text, column, low, high)


def create_range_family(
    kind: str,
    rows: RowAttributes,
    column: str,
    edges: np.ndarray,
    *,
    has_inner_ranges: bool = False,
) -> CandidateFamily:
    """Return the ranges below and above each of `edges` and, optionally, those between two."""
    bins, bin_count = _assign_bins(rows.get_numbers(column), edges), len(edges) + 1
    starts, stops = np.triu_indices(bin_count + 1, 1)
    open_end_count = (starts == 0).astype(int) + (stops == bin_count)
    is_kept = open_end_count < 2 if has_inner_ranges else open_end_count == 1
    starts, stops = starts[is_kept], stops[is_kept]

    def sum_by_range(values: np.ndarray) -> np.ndarray:
        cumulative = np.append(0, np.bincount(bins, values, bin_count).cumsum())
        return cumulative[stops] - cumulative[starts]

    def create_conditions(index: int) -> tuple[Condition, ...]:
        return (_create_range_condition(rows, column, edges, starts[index], stops[index]),)

    return CandidateFamily(kind, sum_by_range, create_conditions, is_nested=True)


def _create_quartile_factor(sample: PoolSample, column: str) -> Factor:
    values = sample.rows.get_numbers(column)
    edges = compute_quantile_edges(values[sample.is_random], PAIR_QUANTILES)

    def create_condition(code: int) -> Condition | None:
        if code > len(edges) or not len(edges):
            return None
        return _create_range_condition(sample.rows, column, edges, code, code + 1)

    return Factor(COLUMN, _assign_bins(values, edges), create_condition)


def _create_word_family(rows: RowAttributes, column: str) -> CandidateFamily:
    def create_conditions(index: int) -> tuple[Condition, ...]:
        word = rows.words.vocabulary[index].as_py()
        return (WordCondition(f'contains "{word[:MAX_VALUE_LENGTH]}"', column, word),)

    return CandidateFamily(TEXT, rows.words.sum_by_word, create_conditions)


def create_cluster_family(
    direction: np.ndarray, similarity: np.ndarray, edges: np.ndarray
) -> CandidateFamily:
    """Return the rows whose `similarity` to `direction` is above each of the ascending `edges`."""
    bins = np.searchsorted(edges, similarity)

    def sum_by_threshold(values: np.ndarray) -> np.ndarray:
        return np.bincount(bins, values, len(edges) + 1)[::-1].cumsum()[::-1][1:]

    def create_conditions(index: int) -> tuple[Condition, ...]:
        return (ClusterCondition.from_direction(direction, edges[index]),)

    return CandidateFamily(CLUSTER, sum_by_threshold, create_conditions, is_nested=True)
