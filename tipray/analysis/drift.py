"""Find the groups of a pool that the monitor's labelled data lacks, and describe them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tipray.analysis import candidates, descriptions
from tipray.analysis.candidates import CandidateFamily, Factor
from tipray.analysis.conditions import Condition
from tipray.analysis.pool_sample import PoolSample
from tipray.analysis.rows import SATURATION, RowAttributes
from tipray.analysis.statistics import compute_likelihood_ratio, divide_or_zero

FALSE_ALARM_RATE = 0.01
MIN_DENSITY_RATIO = 3
MIN_FRACTION = 0.01
MIN_DUPLICATE_FRACTION = 0.05
MAX_GROUP_COUNT = 3
CLASS_PSEUDOCOUNT = 10


@dataclass(frozen=True, eq=False)
class DriftGroup:
    """Rows that are unlike the labelled data in one way.

    Attributes
    ----------
    fraction
        The group's fraction of the pool, less its fraction of the labelled data.
    conditions
        The group is their union. The first has the strongest evidence.
    mask
        The group's rows in the `PoolSample`.
    """

    description: str
    fraction: float
    conditions: tuple[Condition, ...]
    mask: np.ndarray


def find_drift_groups(
    sample: PoolSample, factors: Sequence[Factor], directions: np.ndarray, is_held_out: np.ndarray
) -> list[DriftGroup]:
    """Return the regions that are far more frequent in the pool than in the labelled data.

    Parameters
    ----------
    sample
        The rows to search. Without a monitor, there are no groups.
    factors
        Directories and columns, which say where a group is.
    directions : array of shape (clusters, dimension)
        Cluster centroids in the sample's embedding.
    is_held_out : bool array of shape (rows,)
        The random rows that `directions` were not fitted on. Only they are tested.
    """
    reference = sample.reference_rows
    if reference is None:
        return []
    weights = _compute_reference_weights(sample, reference)
    families = list(_iter_family_pairs(sample, reference, directions))
    regions = sorted(
        _iter_drifted_regions(families, sample, is_held_out, weights), key=lambda region: -region[0]
    )

    # Regions that would get the same description form one group.
    masks: dict[tuple[str, bool], tuple[list[Condition], np.ndarray, np.ndarray]] = {}
    is_covered, every_reference_row = (
        np.zeros(len(sample.rows), bool),
        np.ones(len(reference), bool),
    )
    for _, condition in regions:
        mask, reference_mask = (
            condition.compute_mask(sample.rows),
            condition.compute_mask(reference),
        )
        new_fraction = (mask & ~is_covered)[sample.is_random].mean()
        if new_fraction < max(MIN_DENSITY_RATIO * weights @ reference_mask, MIN_FRACTION / 2):
            continue
        traits = descriptions.list_traits(sample.rows, mask, reference, every_reference_row)
        location = descriptions.describe_location(sample, factors, mask)
        key = (
            location.removeprefix("nearly all ").removeprefix("mostly ") or "".join(traits[:1]),
            bool(location),
        )
        overlaps = (
            other for other, (_, rows, _) in masks.items() if (mask & rows).sum() > mask.sum() / 4
        )
        key = next(overlaps, key)
        conditions, pool_union, reference_union = masks.get(key, ([], mask, reference_mask))
        masks[key] = ([*conditions, condition], pool_union | mask, reference_union | reference_mask)
        is_covered |= mask

    groups = []
    for conditions, mask, reference_mask in masks.values():
        reference_fraction = float(weights @ reference_mask)
        fraction = (mask[sample.is_random].mean() - reference_fraction) / (1 - reference_fraction)
        if fraction >= MIN_FRACTION:
            description = _describe_group(sample, reference, factors, mask, fraction)
            groups.append(DriftGroup(description, float(fraction), tuple(conditions), mask))
    return sorted(groups, key=lambda group: -group.fraction)[:MAX_GROUP_COUNT]


def find_duplicate_group(sample: PoolSample, factors: Sequence[Factor]) -> list[DriftGroup]:
    """Return one group of the rows that duplicate another, if there are many."""
    fraction = descriptions.compute_duplicate_fraction(sample.rows, sample.is_random)
    if fraction < MIN_DUPLICATE_FRACTION:
        return []
    mask = sample.rows.table["duplicate_of"].is_valid().to_numpy()
    subject = _format_subject(fraction, descriptions.describe_location(sample, factors, mask))
    return [DriftGroup(f"{subject} are near-duplicates of other inputs", fraction, (), mask)]


def _compute_reference_weights(sample: PoolSample, reference: RowAttributes) -> np.ndarray:
    """Return weights that sum to 1 and match the pool's predicted classes.

    Without them, class prior shift would be reported as a new kind of input.
    """
    class_count, predictions = (
        sample.run.facts.origin.class_count,
        reference.table["prediction"].to_numpy(),
    )
    pool_counts = np.bincount(sample.predictions[sample.is_random], minlength=class_count)
    expected_counts = (
        np.bincount(predictions, minlength=class_count) * pool_counts.sum() / len(predictions)
    )
    weights = ((pool_counts + CLASS_PSEUDOCOUNT) / (expected_counts + CLASS_PSEUDOCOUNT))[
        predictions
    ]
    return weights / weights.sum()


def _iter_family_pairs(
    sample: PoolSample, reference: RowAttributes, directions: np.ndarray
) -> Iterator[list[CandidateFamily]]:
    """Yield the same thresholds as a family over the pool and a family over `reference`."""
    both = (sample.rows, reference)
    for column in sorted(set(sample.rows.property_columns) & set(reference.property_columns)):
        edges = np.union1d(
            candidates.compute_quantile_edges(
                sample.rows.get_numbers(column)[sample.is_random], candidates.RANGE_QUANTILES
            ),
            candidates.compute_quantile_edges(
                reference.get_numbers(column), np.array([0, 0.01, 0.99, 1])
            ),
        )
        yield [
            candidates.create_range_family(candidates.PROPERTY, rows, column, edges)
            for rows in both
        ]
    assert sample.rows.points is not None
    assert reference.points is not None
    similarities = (directions @ sample.rows.points.T, directions @ reference.points.T)
    for direction, *pair in zip(directions, *similarities, strict=True):
        edges = np.append(
            np.quantile(pair[0][sample.is_random], 1 - candidates.CLUSTER_FRACTIONS),
            np.quantile(pair[1], [0.98, 0.995]),
        )
        yield [
            candidates.create_cluster_family(direction, values, np.sort(edges)) for values in pair
        ]


def _iter_drifted_regions(
    families: list[list[CandidateFamily]],
    sample: PoolSample,
    is_held_out: np.ndarray,
    weights: np.ndarray,
) -> Iterator[tuple[float, Condition]]:
    """Yield each family's best threshold that passes the test, with its likelihood ratio."""
    effective_count = 1 / (weights @ weights)
    for pool_family, reference_family in families:
        is_tested = is_held_out if pool_family.kind == candidates.CLUSTER else sample.is_random
        fractions = divide_or_zero(pool_family.sum_by_group(is_tested), is_tested.sum())
        reference_fractions = reference_family.sum_by_group(weights)
        ratios = compute_likelihood_ratio(
            is_tested.sum(), fractions, effective_count, reference_fractions
        )
        is_drifted = ratios > np.log(max(len(families) * len(ratios), 1) / FALSE_ALARM_RATE)
        if (
            is_drifted := is_drifted & (fractions >= MIN_DENSITY_RATIO * reference_fractions)
        ).any():
            # Equal sample sizes make properties and clusters comparable.
            evidence = compute_likelihood_ratio(1, fractions, 1, reference_fractions) * is_drifted
            yield float(evidence.max()), pool_family.create_conditions(int(evidence.argmax()))[0]


def _format_subject(fraction: float, location: str) -> str:
    return f"{fraction:.0%} of inputs" + (f", {location}," if location else "")


def _has_unknown_classes(sample: PoolSample, mask: np.ndarray, fraction: float) -> bool:
    """Return whether the rows that the method takes for unknown classes are most of `mask`."""
    unknown_fraction = sample.run.facts.findings.get("unknown_fraction", 0)
    if unknown_fraction < fraction / 2 or "unknown_score" not in sample.run.columns:
        return False
    scores = sample.rows.get_numbers("unknown_score")
    min_score = np.quantile(scores[sample.is_random], 1 - unknown_fraction)
    return bool(np.mean(scores[mask & sample.is_random] >= min_score) > 0.5)


def _describe_group(
    sample: PoolSample,
    reference: RowAttributes,
    factors: Sequence[Factor],
    mask: np.ndarray,
    fraction: float,
) -> str:
    rows, split = (
        sample.rows,
        {"train": "training data"}.get(sample.reference_split or "", "validation"),
    )
    subject = _format_subject(fraction, descriptions.describe_location(sample, factors, mask))
    if traits := descriptions.list_traits(
        rows, mask & sample.is_random, reference, np.ones(len(reference), bool)
    ):
        is_greyscale = np.median(rows.get_numbers(SATURATION)[mask]) == 0
        suffix = ": they are greyscale" * bool(is_greyscale and "less saturated" in traits)
        return f"{subject} are {descriptions.join_words(traits)} than {split}{suffix}"
    own_traits = descriptions.list_traits(rows, mask, rows, ~mask)
    details = [
        "mostly near-duplicates" * (descriptions.compute_duplicate_fraction(rows, mask) > 0.5),
        f"{descriptions.join_words(own_traits)} than the rest" * bool(own_traits),
        "they resemble no known class" * _has_unknown_classes(sample, mask, fraction),
        descriptions.describe_words(rows, mask),
        descriptions.describe_predictions(sample, mask),
    ]
    space = "features" if sample.embedding.uses_features else "logits"
    return ": ".join(
        filter(
            None,
            [f"{subject} are unlike {split} in their {space}", "; ".join(filter(None, details))],
        )
    )
