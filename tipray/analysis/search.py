"""Test the candidate slices for excess errors, and merge those that overlap."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tipray.analysis import candidates, statistics
from tipray.analysis.candidates import CandidateFamily
from tipray.analysis.conditions import Condition, compute_conjunction
from tipray.analysis.pool_sample import PoolSample
from tipray.analysis.statistics import divide_or_zero
from tipray.kernels.linear_algebra import compute_log_odds, fit_platt_scaling, sigmoid

FAMILYWISE_ERROR_RATE = 0.05
MIN_ROW_COUNT = 10
MIN_LOG_ODDS_RATIO = np.log(1.35)
MAX_FRACTION = 0.8
MAX_CANDIDATES_PER_FAMILY = 20
MAX_SLICE_COUNT = 20
MIN_NEW_EXCESS_FRACTION = 0.5  # of its excess errors, which must lie outside earlier slices
# Where two slices explain the same errors, the one that names a cause is kept.
_MERGE_WEIGHTS = {
    candidates.PAIR: 0.8,
    candidates.PROPERTY: 0.7,
    candidates.TEXT: 0.7,
    candidates.DRIFT: 0.4,
    candidates.CLASS_PAIR: 0.3,
}
OUTPUT_KINDS = (candidates.CLASS, candidates.CONFUSION, candidates.CLUSTER)


@dataclass(frozen=True)
class GroupTotals:
    """Sums over each of some groups: first over the random rows, then over the labelled rows."""

    row_count: np.ndarray
    error_count: np.ndarray
    squared_errors: np.ndarray
    label_count: np.ndarray
    observed_errors: np.ndarray
    expected_errors: np.ndarray

    @property
    def error_rate(self) -> np.ndarray:
        return divide_or_zero(self.error_count, self.row_count)

    @property
    def label_shift(self) -> np.ndarray:
        """The log-odds by which labelled rows are wrong more often than was expected."""
        observed, expected = (
            compute_log_odds((errors + 1) / (self.label_count + 2))
            for errors in (self.observed_errors, self.expected_errors)
        )
        return observed - expected


@dataclass(frozen=True)
class ErrorEvidence:
    """The per-row terms of `GroupTotals`, as an array of shape (6, rows).

    `errors` is 0 or 1 for a labelled row, and otherwise the probability of an error.
    """

    errors: np.ndarray
    terms: np.ndarray

    @classmethod
    def from_sample(cls, sample: PoolSample, probabilities: np.ndarray) -> ErrorEvidence:
        is_labelled, is_random = sample.is_labelled, sample.is_random
        is_error = is_labelled & (sample.labels != sample.predictions)
        errors = np.where(is_labelled, is_error, probabilities)
        # Calibration on the labelled rows, however they were chosen, is the null hypothesis.
        log_odds = compute_log_odds(probabilities).clip(-15, 15)
        slope, intercept = fit_platt_scaling(log_odds[is_labelled], is_error[is_labelled], 0.1)
        expected = sigmoid(slope * log_odds + intercept) * is_labelled
        terms = [
            is_random,
            errors * is_random,
            errors**2 * is_random,
            is_labelled,
            is_error,
            expected,
        ]
        return cls(errors, np.array(terms, np.float64))

    def sum_groups(self, sum_by_group: candidates.GroupSum) -> GroupTotals:
        return GroupTotals(*map(sum_by_group, self.terms))

    def sum_mask(self, mask: np.ndarray) -> GroupTotals:
        return GroupTotals(*(self.terms @ mask)[:, None])


@dataclass(frozen=True, eq=False)
class Candidate:
    """A slice of a `PoolSample`. `merged` holds the overlapping slices that it stands for."""

    kind: str
    conditions: tuple[Condition, ...]
    mask: np.ndarray
    error_rate: float
    likelihood_ratio: float
    merged: list[Candidate] = field(default_factory=list)

    @property
    def text(self) -> str:
        separator = ", " if self.kind == candidates.CONFUSION else " and "
        return separator.join(condition.text for condition in self.conditions)


def _test_groups(
    groups: GroupTotals, parents: Sequence[GroupTotals], min_surprise: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return which groups have more errors than each of their `parents`, and their error rates.

    One test compares error probabilities. The other finds errors that the probabilities missed,
    from labels.
    """
    by_probability = by_labels = groups.row_count >= MIN_ROW_COUNT
    for parent in parents:
        variance = divide_or_zero(parent.squared_errors, parent.row_count) - parent.error_rate**2
        surprise = statistics.compute_mean_surprise(
            groups.row_count, groups.error_rate, parent.error_rate, variance
        )
        rest_rate = divide_or_zero(
            parent.error_count - groups.error_count, parent.row_count - groups.row_count
        )
        log_odds_ratio = compute_log_odds(groups.error_rate) - compute_log_odds(rest_rate)
        by_probability = (
            by_probability & (surprise > min_surprise) & (log_odds_ratio > MIN_LOG_ODDS_RATIO)
        )

        expected_rate = divide_or_zero(groups.expected_errors, groups.label_count)
        surprise = statistics.compute_binomial_surprise(
            groups.label_count,
            divide_or_zero(groups.observed_errors, groups.label_count),
            sigmoid(compute_log_odds(expected_rate) + parent.label_shift.clip(0)),
        )
        by_labels = (
            by_labels
            & (surprise > min_surprise)
            & (log_odds_ratio + groups.label_shift > MIN_LOG_ODDS_RATIO)
        )
    unlabelled_fraction = divide_or_zero(
        groups.row_count - groups.label_count, groups.row_count
    ).clip(0)
    shifted = sigmoid(
        compute_log_odds(groups.error_rate) + groups.label_shift * unlabelled_fraction
    )
    return by_probability | by_labels, np.where(by_labels, shifted, groups.error_rate)


def _compute_likelihood_ratio(
    groups: GroupTotals, rates: np.ndarray, pool: GroupTotals
) -> np.ndarray:
    rest_count = pool.row_count - groups.row_count
    rest_rate = divide_or_zero(pool.error_count - groups.error_count, rest_count)
    return statistics.compute_likelihood_ratio(groups.row_count, rates, rest_count, rest_rate)


def create_candidate(
    kind: str, conditions: tuple[Condition, ...], sample: PoolSample, evidence: ErrorEvidence
) -> Candidate:
    """Return the slice that `conditions` define, without testing it."""
    mask = compute_conjunction(conditions, sample.rows)
    totals, pool = evidence.sum_mask(mask), evidence.sum_mask(np.ones(len(mask)))
    ratio = _compute_likelihood_ratio(totals, totals.error_rate, pool)
    return Candidate(kind, conditions, mask, totals.error_rate.item(), ratio.item())


def iter_significant_candidates(
    families: Iterable[CandidateFamily], sample: PoolSample, evidence: ErrorEvidence
) -> Iterator[Candidate]:
    """Yield the groups that have significantly more errors than the pool and their parents.

    Bonferroni's correction splits ``FAMILYWISE_ERROR_RATE`` evenly among the kinds, the two tests
    and the groups of a kind, so that thousands of pairs do not hide one directory.
    """
    pool = evidence.sum_mask(np.ones(len(sample.rows)))
    summed = [(family, evidence.sum_groups(family.sum_by_group)) for family in families]
    test_counts: Counter[str] = Counter()
    for family, groups in summed:
        test_counts[family.kind] += 2 * int(np.sum(groups.row_count >= MIN_ROW_COUNT))
    for family, groups in summed:
        test_count = max(test_counts[family.kind], 1) * len(test_counts)
        parents = [pool, *map(evidence.sum_groups, family.parent_sums)]
        is_significant, rates = _test_groups(
            groups, parents, np.log(test_count / FAMILYWISE_ERROR_RATE)
        )
        is_significant &= groups.row_count <= MAX_FRACTION * pool.row_count
        ratios = _compute_likelihood_ratio(groups, rates, pool) * is_significant
        for index in np.argsort(-ratios, kind="stable")[
            : 1 if family.is_nested else MAX_CANDIDATES_PER_FAMILY
        ]:
            if ratios[index] > 0 and (conditions := family.create_conditions(int(index))):
                mask = compute_conjunction(conditions, sample.rows)
                yield Candidate(
                    family.kind, conditions, mask, float(rates[index]), float(ratios[index])
                )


def merge_candidates(
    pinned: Sequence[Candidate], others: Sequence[Candidate], evidence: ErrorEvidence
) -> list[Candidate]:
    """Return `pinned`, and each of `others` whose excess errors the earlier ones do not explain.

    Slices of the inputs are considered before slices of the outputs, and in each the strongest
    evidence first.
    """

    def get_priority(candidate: Candidate) -> tuple[bool, float]:
        weight = _MERGE_WEIGHTS.get(candidate.kind, 1)
        return candidate.kind in OUTPUT_KINDS, -weight * candidate.likelihood_ratio

    kept = [replace(candidate, merged=[]) for candidate in pinned]
    is_covered = np.logical_or.reduce(
        [np.zeros(len(evidence.errors), bool), *(one.mask for one in kept)]
    )
    for candidate in sorted(others, key=get_priority):
        totals, new = (
            evidence.sum_mask(candidate.mask),
            evidence.sum_mask(candidate.mask & ~is_covered),
        )
        rest_rate = evidence.sum_mask(~candidate.mask & ~is_covered).error_rate
        label_correction = candidate.error_rate - totals.error_rate
        new_excess = new.row_count * (new.error_rate + label_correction - rest_rate)
        excess = totals.row_count * (candidate.error_rate - rest_rate)
        if new_excess > max(MIN_NEW_EXCESS_FRACTION * excess, 0) and len(kept) < MAX_SLICE_COUNT:
            kept.append(candidate)
            is_covered |= candidate.mask
        else:
            for other in kept:
                if (other.mask & candidate.mask).sum() > (other.mask | candidate.mask).sum() / 2:
                    other.merged.append(candidate)
    return kept
