"""One interval from several draws and from labels that were not drawn at random.

Each draw estimates its whole population: the rows that were labelled before it enter with weight
1, and its sample estimates the rest. That is unbiased however those rows were chosen (Des Raj,
1956), so the draws are averaged, in proportion to their sampling rates. A draw has no part in the
average for rows that entered the pool after it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tipray.labelling.label_index import LabelIndex, SelectionRecord
from tipray.sampling.confidence_interval import (
    ConfidenceInterval,
    IntervalRule,
    StratifiedSample,
    compute_mean_interval,
)
from tipray.sampling.error_spending import FIRST_TAIL_PROBABILITY, compute_look_tail

MIN_ANSWERED_FRACTION = 0.5
UPPER_TAIL_PROBABILITY = 0.05 - FIRST_TAIL_PROBABILITY
# In a sample allocated by score, collapsed strata overstate the variance by about this much.
ALLOCATED_UPPER_TAIL_PROBABILITY = 0.035
VERSION_1_RULE = IntervalRule(uses_max_weight=True)


def get_answered_selections(
    selections: Sequence[SelectionRecord], is_labelled: np.ndarray
) -> list[SelectionRecord]:
    """Return the `selections` in which at least `MIN_ANSWERED_FRACTION` of rows have a label."""
    return [
        selection
        for selection in selections
        if is_labelled[selection.row_indices].mean() >= MIN_ANSWERED_FRACTION
    ]


def create_interval_rule(
    sample_sizes: Sequence[int], *, is_allocated_by_score: bool = True
) -> IntervalRule:
    """Return the rule for the look that follows draws of `sample_sizes`."""
    upper_tail = (
        ALLOCATED_UPPER_TAIL_PROBABILITY if is_allocated_by_score else UPPER_TAIL_PROBABILITY
    )
    rule = IntervalRule(compute_look_tail(tuple(sample_sizes)), upper_tail)
    # The far tails of later looks are sensitive to errors in thinly sampled strata.
    return rule if len(sample_sizes) == 1 else replace(rule, min_lower_weight=1.0)


def compute_effective_weight(selection: SelectionRecord) -> float:
    """Return the weight at which a uniform sample is about as precise as `selection`."""
    assert selection.sample is not None
    weight = selection.sample.weight
    if "metric" in selection.header:  # a targeted design is inefficient for other quantities
        return float(np.average(weight, weights=weight))
    return float(weight.sum() + len(selection.certainty_indices)) / len(weight)


def _is_allocated_by_score(selection: SelectionRecord) -> bool:
    assert selection.sample is not None
    weight = selection.sample.weight
    return "metric" not in selection.header and weight.max() > 1.5 * weight.min()


@dataclass(frozen=True)
class PooledSample:
    """The answered draws, combined. Indices and masks refer to the rows of a ``LabelIndex``.

    Attributes
    ----------
    certainty_weight
        The part of the average in which each row enters with weight 1.
    pool_version
        The latest version of the pool that a draw covers, and `is_covered` the rows up to it.
    effective_weight
        The effective weight of the combined sample.
    """

    sample: StratifiedSample | None
    row_indices: np.ndarray
    certainty_weight: np.ndarray
    is_covered: np.ndarray
    pool_version: int = -1
    rule: IntervalRule = VERSION_1_RULE
    effective_weight: float = np.inf

    @classmethod
    def from_selections(
        cls,
        selections: Sequence[SelectionRecord],
        label_index: LabelIndex,
        get_weight: Callable[[SelectionRecord], float] = compute_effective_weight,
    ) -> PooledSample:
        """Combine the answered `selections` in inverse proportion to `get_weight`."""
        is_labelled, versions = label_index.is_labelled, label_index.pool_versions
        answered = get_answered_selections(selections, is_labelled)
        certainty_weight = np.zeros(len(is_labelled))
        if not answered:
            return cls(None, np.zeros(0, np.int64), certainty_weight, np.zeros_like(is_labelled))

        rates = np.array([1 / get_weight(selection) for selection in answered])
        draw_versions = [selection.pool_version for selection in answered]
        version_rates = np.bincount(draw_versions, rates)[::-1].cumsum()[::-1]
        fractions = []
        for selection, rate in zip(answered, rates, strict=True):
            fractions.append(rate / version_rates[versions[selection.row_indices]])
            indices = selection.certainty_indices
            certainty_weight[indices] += rate / version_rates[versions[indices]]

        rule = VERSION_1_RULE
        if any("interval_version" in selection.header for selection in answered):
            # A draw that was abandoned after some labels was a look too.
            last_index = next(
                index for index, item in enumerate(selections) if item is answered[-1]
            )
            looks = [item.row_indices for item in selections[: last_index + 1]]
            rule = create_interval_rule(
                [len(rows) for rows in looks if is_labelled[rows].any()],
                is_allocated_by_score=all(map(_is_allocated_by_score, answered)),
            )
        return cls(
            StratifiedSample.combine([item.sample for item in answered if item.sample], fractions),
            np.concatenate([selection.row_indices for selection in answered]),
            certainty_weight,
            versions <= max(draw_versions),
            max(draw_versions),
            rule,
            1 / rates.sum(),
        )

    def compute_interval(
        self,
        values: np.ndarray,
        size: int,
        within: np.ndarray | None = None,
        *,
        uncovered_count: int = 0,
        zero_weight: float | None = None,
    ) -> ConfidenceInterval | None:
        """Estimate the mean of `values` over a domain of `size` rows.

        Parameters
        ----------
        values
            From 0 to 1, and NaN for an unlabelled row.
        within
            The indexed rows that belong to the domain.
        uncovered_count
            The rows of the domain that entered the pool after `pool_version`. Each bound takes
            the worst case for those without a label.
        zero_weight
            As for `compute_mean_interval`.

        Returns
        -------
        ConfidenceInterval or None
            None without a sample, unless every row is labelled. The point estimate is NaN if the
            domain has no sampled row, or if most of them have no label.
        """
        within = np.ones(len(values), bool) if within is None else within
        is_known = within & ~np.isnan(values)
        minimum = values[is_known].sum() / size
        maximum = minimum + (size - is_known.sum()) / size
        if is_known.sum() == size:
            return ConfidenceInterval(float(minimum), float(minimum), float(minimum))
        if self.sample is None:
            return None
        is_sampled = within[self.row_indices]
        sampled_part = compute_mean_interval(
            self.sample, values[self.row_indices], is_sampled, self.rule, zero_weight
        )
        weight = np.where(self.is_covered, self.certainty_weight, is_known)
        known_part = weight[is_known] @ values[is_known] / size
        unknown_count = uncovered_count - (is_known & ~self.is_covered).sum()
        unknown_fraction = (weight[within & ~is_known].sum() + unknown_count) / size
        fraction = max(1 - weight[is_known].sum() / size - unknown_fraction, 0)
        point = known_part + (fraction + unknown_fraction) * sampled_part.point_estimate
        if is_known[self.row_indices].sum() < MIN_ANSWERED_FRACTION * is_sampled.sum():
            point = np.nan
        low = known_part + fraction * sampled_part.low
        high = known_part + fraction * sampled_part.high + unknown_fraction
        point, low, high = np.clip([point, low, high], minimum, maximum).tolist()
        return ConfidenceInterval(
            point, low, high, sampled_part.variance * fraction**2, sampled_part.step * fraction
        )
