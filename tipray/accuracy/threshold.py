"""The score at or below which predictions reach a required precision, and its verification."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from tipray.accuracy.estimation import Estimator
from tipray.accuracy.pooled_sample import PooledSample, get_answered_selections
from tipray.core.errors import TiprayError
from tipray.labelling.label_index import SelectionRecord
from tipray.labelling.sampling import SamplePlan, has_current_order
from tipray.labelling.selection import THRESHOLD_GOAL
from tipray.sampling.betting import (
    OrderedSample,
    apply_fallback_procedure,
    compute_anytime_p_value,
)

SIGNIFICANCE_LEVEL = 0.05
CANDIDATE_COUNT = 200
CURVE_POINT_COUNT = 20
# Labels go to the rows whose expected error rate is at most this multiple of the allowed one.
RISK_MARGIN = 1.5
MIN_SAMPLED_FRACTION = 0.2
# The tests start where a sample expects these multiples of the fewest labels that can pass.
START_MULTIPLES = (2, 4, 8)


@dataclass(frozen=True)
class ThresholdResult:
    """Rows whose ``score`` is at most `threshold` can be accepted without review.

    Attributes
    ----------
    threshold
        Negative infinity if no row can be accepted.
    coverage, accepted_count
        The accepted rows, as a fraction of the pool with its failed inputs, and as a count.
    precision
        The required fraction of correct predictions among the accepted rows.
    is_verified
        Whether labels show that precision at 95% confidence. Otherwise `threshold` is a guess.
    sample_size, missing_count
        The number of rows drawn for the verification, and of those without a label.
    """

    threshold: float
    coverage: float
    accepted_count: int
    precision: float
    is_verified: bool
    sample_size: int
    missing_count: int
    _finder: ThresholdFinder = field(repr=False, compare=False)

    @property
    def curve(self) -> pa.Table:
        """The risk-coverage curve, where risk is the error rate among the accepted rows.

        Its columns are ``coverage``, ``threshold``, the ``expected_risk`` from the scores, and
        the sampled ``risk`` with ``risk_low`` and ``risk_high``, which are null without labels.
        """
        return self._finder.curve

    def to_json(self) -> dict[str, Any]:
        """Return the fields as JSON values. `threshold` is None if no row is accepted."""
        threshold = self.threshold if self.accepted_count else None
        fields = {name: value for name, value in vars(self).items() if name != "_finder"}
        return fields | {"threshold": threshold, "curve": self.curve.to_pylist()}

    def __str__(self) -> str:
        target = f"{100 * self.precision:g}% precision"
        accepted = (
            f"score <= {self.threshold!r} accepts {self.accepted_count:,} inputs "
            f"({self.coverage:.1%} of the pool) at {target}"
        )
        if self.is_verified:
            text = f"Verified at 95% confidence: {accepted}."
        elif self.sample_size:
            text = f"No threshold is verified at {target} by {self.sample_size:,} sampled labels."
        elif self.accepted_count:
            text = f"Unverified, from the scores alone: {accepted}."
        else:
            text = f"Unverified, from the scores alone: no threshold reaches {target}."
        if self.missing_count:
            text += (
                f"\n{self.missing_count:,} sampled inputs have no label and count as errors: "
                "`select --goal threshold --again` lists them."
            )
        return text


def check_precision(precision: float | None) -> float:
    if not isinstance(precision, float | np.floating) or not 0 < precision < 1:
        raise TiprayError(f"`precision=` must be between 0 and 1, such as 0.99, got {precision!r}")
    return float(precision)


def compute_min_label_count(precision: float) -> int:
    """Return about the smallest sample that verifies `precision`, if it holds no error."""
    return math.ceil(-1.45 * math.log(SIGNIFICANCE_LEVEL) / (1 - precision))


@dataclass(eq=False)
class ThresholdFinder:
    """Thresholds of one run. Each candidate is given by the number of rows that it accepts."""

    estimator: Estimator

    def __post_init__(self) -> None:
        self.run, self.label_index = self.estimator.run, self.estimator.label_index
        self._scores = self.run.ranking(columns=["score"])["score"].to_numpy()
        self._sorted_scores = np.sort(self._scores)
        # The size of the smallest accepted set that holds each indexed row.
        self._positions = self._count_accepted(self._scores[self.label_index.rank_indices])
        self._correctness = self.label_index.correctness
        samples = [
            selection
            for selection in self.label_index.selections
            if selection.goal in (THRESHOLD_GOAL, "random")
            and selection.sample
            and "subset" not in selection.header
            and has_current_order(selection, self.label_index)
        ]
        self._selections = get_answered_selections(samples, self.label_index.is_labelled)

    def find_threshold(self, precision: float) -> ThresholdResult:
        precision = check_precision(precision)
        accepted_count = self._find_verified_count(precision)
        is_verified = accepted_count > 0
        drawn = np.concatenate(
            [item.row_indices for item in self._selections] or [np.zeros(0, int)]
        )
        drawn = np.unique(drawn)
        is_census = self.label_index.is_labelled.sum() == self.run.facts.ranked
        was_tested = any(item.goal == THRESHOLD_GOAL for item in self._selections)
        if not (was_tested or is_census or (is_verified and len(drawn))):
            drawn = drawn[:0]
            if (guessed_count := self._find_guessed_count(1 - precision)) > accepted_count:
                accepted_count, is_verified = guessed_count, False
        return ThresholdResult(
            float(self._sorted_scores[accepted_count - 1]) if accepted_count else -math.inf,
            accepted_count / (self.run.facts.ranked + self.run.facts.failed),
            accepted_count,
            precision,
            is_verified,
            len(drawn),
            int((~self.label_index.is_labelled[drawn]).sum()),
            self,
        )

    def plan_sample(self, precision: float | None, budget: int) -> SamplePlan:
        """Return a simple random sample of the rows that the threshold may come to accept."""
        precision, ranked_count = check_precision(precision), self.run.facts.ranked
        limit = ranked_count
        if self.run.monitor is not None:  # the model's own confidence may be far too low
            limit = self._find_guessed_count(RISK_MARGIN * (1 - precision))
        limit = max(limit, math.ceil(MIN_SAMPLED_FRACTION * ranked_count))
        if self._selections:
            limit = max(limit, self._get_limit(self._selections[-1]))
            if self._find_verified_count(precision) >= 0.98 * limit:
                limit = math.ceil(1.5 * limit)
        limit = max(limit, budget + int(self.label_index.is_labelled.sum()))
        score_limit = self._sorted_scores[min(limit, ranked_count) - 1]
        header = {"precision": precision, "limit": int(self._count_accepted(score_limit))}
        return SamplePlan(self._scores <= score_limit, is_stratified=False, header=header)

    @cached_property
    def curve(self) -> pa.Table:
        """Return the risk-coverage curve. See `ThresholdResult.curve`."""
        fractions = np.arange(1, CURVE_POINT_COUNT + 1) / CURVE_POINT_COUNT
        sizes = self._round_to_candidates(fractions * self.run.facts.ranked)
        risks = np.array([self._estimate_risk(size) for size in sizes.tolist()])
        columns = {
            "coverage": sizes / (self.run.facts.ranked + self.run.facts.failed),
            "threshold": self._sorted_scores[sizes - 1],
            "expected_risk": self._compute_expected_risks(sizes),
        }
        for name, values in zip(("risk", "risk_low", "risk_high"), risks.T, strict=True):
            columns[name] = pa.array(values, from_pandas=True)
        return pa.table(columns)

    def _count_accepted(self, thresholds: Any) -> np.ndarray:
        return np.searchsorted(self._sorted_scores, thresholds, side="right")

    def _round_to_candidates(self, sizes: np.ndarray) -> np.ndarray:
        """Round `sizes` up to include tied scores, which no threshold separates."""
        indices = np.ceil(sizes).astype(np.int64).clip(1, len(self._scores)) - 1
        return np.unique(self._count_accepted(self._sorted_scores[indices]))

    @cached_property
    def _candidates(self) -> np.ndarray:
        count = len(self._scores)
        sizes = [space(1, count, CANDIDATE_COUNT) for space in (np.linspace, np.geomspace)]
        return self._round_to_candidates(np.concatenate(sizes))

    def _get_limit(self, selection: SelectionRecord) -> int:
        return selection.header.get("limit", self.run.facts.ranked)

    @cached_property
    def _expected_error_counts(self) -> tuple[np.ndarray, np.ndarray]:
        """Return accepted set sizes, and the expected number of errors at each."""
        rank_indices, probability, _ = self.estimator.forecaster.rows
        scores = self._scores[rank_indices]
        order = np.argsort(scores, kind="stable")
        scale = len(self._scores) / max(len(order), 1)
        counts = np.cumsum(np.append(0, probability[order]), dtype=np.float64) * scale
        return np.arange(len(counts)) * scale, counts

    def _compute_expected_risks(self, sizes: np.ndarray) -> np.ndarray:
        return np.interp(sizes, *self._expected_error_counts) / sizes

    def _find_guessed_count(self, max_risk: float) -> int:
        """Return the largest candidate that the scores allow and the labels do not rule out."""
        sizes = self._candidates[self._compute_expected_risks(self._candidates) <= max_risk]
        for size in sizes[::-1].tolist():
            known_risk = np.sum(self._correctness[self._positions <= size] == 0) / size
            if known_risk <= max_risk and not self._estimate_risk(size)[0] > max_risk:
                return size
        return 0

    def _estimate_risk(self, size: int) -> tuple[float, float, float]:
        """Return the error rate of the `size` lowest scores and its bounds, or NaN."""
        selections = self.estimator.selections + [
            selection
            for selection in self._selections
            if selection.goal == THRESHOLD_GOAL and size <= self._get_limit(selection)
        ]
        pooled_sample = PooledSample.from_selections(selections, self.label_index)
        uncovered_count = 0
        if (is_uncovered := self.estimator.get_uncovered_mask(pooled_sample)) is not None:
            uncovered_count = np.sum(self._scores[is_uncovered] <= self._sorted_scores[size - 1])
        interval = pooled_sample.compute_interval(
            self._correctness, size, self._positions <= size, uncovered_count=uncovered_count
        )
        if interval is None or np.isnan(interval.point_estimate):
            return np.nan, np.nan, np.nan
        return 1 - interval.point_estimate, 1 - interval.high, 1 - interval.low

    def _find_verified_count(self, precision: float) -> int:
        """Return the largest candidate whose precision the labels show, or 0."""
        sizes = self._candidates
        allowed_errors = np.floor((1 - precision) * sizes + 1e-9).astype(np.int64)
        correct_counts, error_counts = (
            np.searchsorted(np.sort(self._positions[self._correctness == value]), sizes, "right")
            for value in (1, 0)
        )
        is_verified = sizes - correct_counts <= allowed_errors  # true even if the rest are errors
        if self._selections:
            is_verified |= apply_fallback_procedure(
                lambda index: self._compute_p_value(sizes[index], allowed_errors[index] + 1),
                self._allocate_levels(precision),
            )
        return int(sizes[is_verified & (error_counts <= allowed_errors)].max(initial=0))

    def _allocate_levels(self, precision: float) -> np.ndarray:
        """Split the significance level over starting candidates, by the first draw's design."""
        limit, sample_size = (
            self._get_limit(self._selections[0]),
            len(self._selections[0].row_indices),
        )
        starts = np.array(START_MULTIPLES) * math.log(1 / SIGNIFICANCE_LEVEL) / (1 - precision)
        starts = np.minimum(starts / sample_size, 0.6) * limit
        indices = np.searchsorted(self._candidates, starts, "right").clip(1) - 1
        return np.bincount(indices, minlength=len(self._candidates)) * (
            SIGNIFICANCE_LEVEL / len(starts)
        )

    def _compute_p_value(self, size: int, null_error_count: int) -> float:
        is_error, samples = self._correctness != 1, []  # a missing label counts as an error
        for selection in self._selections:
            if size <= self._get_limit(selection):
                drawn, known = (
                    is_error[indices[self._positions[indices] <= size]]
                    for indices in (selection.row_indices, selection.certainty_indices)
                )
                samples.append(OrderedSample(drawn, len(known), int(known.sum())))
        return compute_anytime_p_value(samples, size, null_error_count)
