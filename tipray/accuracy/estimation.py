"""A run's accuracy: an interval once a sample is labelled, and a label-free guess until then."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tipray.accuracy.forecast import Forecaster
from tipray.accuracy.overlap import find_retrained_rows
from tipray.accuracy.pooled_sample import (
    MIN_ANSWERED_FRACTION,
    PooledSample,
    create_interval_rule,
)
from tipray.accuracy.reference_methods import (
    REFERENCE_METHODS,
    MethodUnavailableError,
    ReferenceEstimator,
)
from tipray.accuracy.result import Estimate, MetricEstimate
from tipray.core.errors import TiprayError
from tipray.core.options import check_choice
from tipray.data.classes import NO_CLASS
from tipray.labelling.label_index import LabelIndex, compute_membership_mask, iter_ranking_batches
from tipray.labelling.sampling import SamplePlan, SamplingFrame
from tipray.labelling.selection import SAMPLE_GOALS, get_accuracy_selections
from tipray.runs.stored_run import StoredRun
from tipray.sampling.confidence_interval import compute_required_sample_size

METHODS = ("auto", "guess", *REFERENCE_METHODS, "random")
MAX_SLICE_COUNT = 50_000
INTERVAL_HINT = "For an interval, label a sample from `select --goal accuracy`."
PENDING_HINT = "`select --goal accuracy --again` lists them"


@dataclass(eq=False)
class Estimator:
    """A run's estimates from its present labels. `estimate_slices` groups by `column`."""

    run: StoredRun
    column: str | None = None

    def __post_init__(self) -> None:
        if self.column is not None and self.column not in self.run.columns:
            raise TiprayError(
                f"the ranking has no column {self.column!r}: it has {', '.join(self.run.columns)}"
            )
        columns = (self.column,) if self.column else ()
        self.label_index = LabelIndex.from_run(self.run, columns=columns)
        self.selections = get_accuracy_selections(self.label_index)
        self.pooled_sample = PooledSample.from_selections(self.selections, self.label_index)
        self.forecaster = Forecaster(self.run, columns)
        self._reference_estimator = ReferenceEstimator(self.run, self.label_index)
        self._correctness = self.label_index.correctness

    def estimate(self, method: str = "auto") -> Estimate:
        check_choice(METHODS, method=method)
        facts = self.run.facts
        if method in REFERENCE_METHODS:
            estimate = self._reference_estimator.estimate(method)
        elif method == "guess":
            estimate = self._estimate_pool(None)
        elif method == "random":
            estimate = self._estimate_by_simple_sample()
        else:
            estimate = self._estimate_pool(self.pooled_sample)
            estimate = replace(
                estimate,
                notes=tuple(self._iter_notes(estimate)),
                unknown_fraction=self._estimate_unknown_fraction(estimate),
            )
        if method in ("auto", "random") and facts.origin.training_hashes:
            estimate = self._account_for_retrained_rows(estimate)
        return replace(
            estimate,
            ranked=facts.ranked,
            failed=facts.failed,
            labelled=int(self.label_index.is_labelled.sum()),
            gate_low=estimate.gate_low
            and estimate.gate_low * (facts.ranked / (facts.ranked + facts.failed)),
        )

    def estimate_all_methods(self) -> dict[str, Estimate | str]:
        """Return each method's estimate, or the reason that it is unavailable."""
        estimates: dict[str, Estimate | str] = {}
        for method in METHODS:
            try:
                estimates[method] = self.estimate(method)
            except MethodUnavailableError as error:
                estimates[method] = str(error)
        return estimates

    def estimate_subset(
        self, rank_mask: np.ndarray, *, row_count: int | None = None, subset_key: str | None = None
    ) -> Estimate:
        """Estimate the accuracy of the rows in `rank_mask`, which has one value for each rank.

        `row_count` is their number, if `rank_mask` marks only a part of them that includes all of
        those in `label_index`. The draws from the subset `subset_key` count too.
        """
        pooled_sample = self.pooled_sample
        if subset_key is not None:
            selections = get_accuracy_selections(self.label_index, subset_key)
            pooled_sample = PooledSample.from_selections(selections, self.label_index)
        marked_count = int(rank_mask.sum())
        row_count = marked_count if row_count is None else row_count
        uncovered_count = 0
        if (is_uncovered := self.get_uncovered_mask(pooled_sample)) is not None:
            uncovered_count = int((is_uncovered & rank_mask).sum() * row_count / marked_count)
        return self._estimate_domain(
            pooled_sample,
            row_count,
            rank_mask[self.label_index.rank_indices],
            uncovered_count,
            lambda: self._compute_mean_error_probability(rank_mask),
        )

    def estimate_slices(self, *, use_sample: bool = True) -> dict[Any, Estimate]:
        """Return an estimate for each value of `column`, or guesses unless `use_sample`."""
        assert self.column is not None
        sizes = count_values(self.run, self.column)
        is_uncovered = self.get_uncovered_mask(self.pooled_sample)
        uncovered = (
            {} if is_uncovered is None else count_values(self.run, self.column, is_uncovered)
        )
        values = pa.array(list(sizes), self.label_index.table[self.column].type)
        codes = pc.index_in(self.label_index.table[self.column], values).fill_null(-1).to_numpy()

        def estimate_slice(code: int, value: Any) -> Estimate:
            return self._estimate_domain(
                self.pooled_sample if use_sample else None,
                sizes[value],
                codes == code,
                uncovered.get(value, 0),
                lambda: self._slice_error_probabilities.get(value, self._mean_error_probability),
            )

        return {value: estimate_slice(code, value) for code, value in enumerate(sizes)}

    def estimate_required_labels(self, width: float) -> int:
        """Return about how many more sampled labels make `high - low` equal `width`."""
        if not 0 < width < 1:
            raise TiprayError(f"width must be between 0 and 1, such as 0.05, got {width}")
        estimate, ranked_count = self._estimate_pool(self.pooled_sample), self.run.facts.ranked
        if estimate.low is not None and estimate.high is not None:
            if estimate.high - estimate.low <= width:
                return 0
            interval = self.pooled_sample.compute_interval(self._correctness, ranked_count)
            assert interval is not None
            scale = estimate.drawn / max(1 - estimate.drawn / ranked_count, 1e-9)
            variance, step = interval.variance * scale, interval.step * scale
        else:
            variance, step = estimate.accuracy * (1 - estimate.accuracy), 1.0
        population_size = ranked_count - estimate.labelled + estimate.drawn
        earlier_sizes = [len(item.row_indices) for item in self.selections if estimate.drawn]

        def compute_count(next_size: int) -> int:
            rule = create_interval_rule([*earlier_sizes, next_size])
            total = compute_required_sample_size(
                width, variance=variance, step=step, population_size=population_size, rule=rule
            )
            return max(total - estimate.drawn, 1)

        # The design and the rule depend on the count, so a first count is refined.
        count = compute_count(max(estimate.drawn, 1))
        if estimate.is_guess and self.run.facts.method == "auto":
            frame = SamplingFrame.from_run(self.run, self.label_index, [], SamplePlan())
            variance, step = frame.count_population().forecast_variance_and_step(count)
        return compute_count(count)

    def count_uncovered_rows(self, pooled_sample: PooledSample) -> int:
        """Return the number of rows that entered the pool after every draw of `pooled_sample`."""
        return int(self.label_index.version_row_counts[pooled_sample.pool_version + 1 :].sum())

    def get_uncovered_mask(self, pooled_sample: PooledSample) -> np.ndarray | None:
        """Return those rows as a mask over ranks, or None without such rows or without a draw."""
        if pooled_sample.sample is None or not self.count_uncovered_rows(pooled_sample):
            return None
        return self._pool_versions > pooled_sample.pool_version

    @cached_property
    def _pool_versions(self) -> np.ndarray:
        return self.run.ranking(columns=["pool_version"])["pool_version"].to_numpy()

    def _estimate_pool(self, pooled_sample: PooledSample | None) -> Estimate:
        estimate = self._estimate_domain(
            pooled_sample,
            self.run.facts.ranked,
            np.ones(len(self._correctness), bool),
            self.count_uncovered_rows(pooled_sample) if pooled_sample else 0,
            lambda: self._mean_error_probability,
        )
        if estimate.low is None or estimate.high is None or estimate.method == "census":
            return estimate
        assert pooled_sample is not None
        low, high, point = estimate.low, estimate.high, estimate.accuracy
        if (is_uncovered := self.get_uncovered_mask(pooled_sample)) is not None:
            # New rows may differ from the sampled ones, which their scores show.
            is_uncovered[self.label_index.rank_indices[self.label_index.is_labelled]] = False
            guess = 1 - self._compute_mean_error_probability(is_uncovered)
            point = min(max(point + float(is_uncovered.mean()) * (guess - point), low), high)
        equivalent_count = compute_required_sample_size(
            high - low,
            variance=point * (1 - point),
            step=1,
            population_size=self.run.facts.ranked,
        )
        return replace(estimate, accuracy=point, equivalent_random_labels=equivalent_count)

    def _estimate_domain(
        self,
        pooled_sample: PooledSample | None,
        size: int,
        within: np.ndarray,
        uncovered_count: int,
        get_error_probability: Callable[[], float],
    ) -> Estimate:
        """Estimate the accuracy of `size` rows, of which the indexed ones are `within`."""
        is_labelled = self.label_index.is_labelled
        labelled_count = int((within & is_labelled).sum())

        def compute_guess() -> float:
            expected_count = (1 - get_error_probability()) * (size - labelled_count)
            return float(np.nansum(self._correctness[within]) + expected_count) / size

        interval = pooled_sample and pooled_sample.compute_interval(
            self._correctness, size, within, uncovered_count=uncovered_count
        )
        if pooled_sample is None or not interval:
            return Estimate(compute_guess(), ranked=size, labelled=labelled_count)
        sampled_indices = pooled_sample.row_indices[within[pooled_sample.row_indices]]
        missing_count = int((~is_labelled[sampled_indices]).sum())
        unmeasured_fraction = max(
            missing_count / max(len(sampled_indices), 1), uncovered_count / size
        )
        if unmeasured_fraction > 1 - MIN_ANSWERED_FRACTION and labelled_count < size:
            return Estimate(compute_guess(), ranked=size, labelled=labelled_count)
        point = compute_guess() if np.isnan(interval.point_estimate) else interval.point_estimate
        return Estimate(
            min(max(point, interval.low), interval.high),
            interval.low,
            interval.high,
            "census" if labelled_count == size else "sample",
            ranked=size,
            labelled=labelled_count,
            drawn=len(sampled_indices),
            missing=missing_count,
            gate_low=interval.low,
        )

    def _estimate_by_simple_sample(self) -> Estimate:
        selections = [selection for selection in self.selections if selection.goal == "random"]
        estimate = self._estimate_pool(PooledSample.from_selections(selections, self.label_index))
        if estimate.is_guess:
            raise MethodUnavailableError("this method needs the labels of `select --goal random`")
        return replace(estimate, method="random")

    def _estimate_unknown_fraction(self, accuracy: Estimate) -> MetricEstimate | None:
        """Estimate the fraction of rows of no class, if the scorer or a label has found any."""
        name, ranked_count = "inputs of no known class", self.run.facts.ranked
        is_labelled, is_unknown = self.label_index.is_labelled, self.label_index.labels == NO_CLASS
        is_detected = self.run.facts.findings.get("unknown_fraction", 0) > 0
        if not (is_detected or is_unknown.any()):
            return None
        if not accuracy.is_guess:
            interval = self.pooled_sample.compute_interval(
                np.where(is_labelled, ~is_unknown, np.nan),
                ranked_count,
                uncovered_count=self.count_uncovered_rows(self.pooled_sample),
            )
            assert interval is not None
            return MetricEstimate(
                name, 1 - interval.point_estimate, 1 - interval.high, 1 - interval.low
            )
        expected_count = float(is_unknown.sum())
        if is_detected and "unknown_score" in self.run.columns:
            labelled_ranks = self.label_index.rank_indices[is_labelled]
            for rank_indices, batch in iter_ranking_batches(self.run, ["unknown_score"]):
                is_unlabelled = ~compute_membership_mask(rank_indices, labelled_ranks)
                expected_count += float(batch[0].to_numpy()[is_unlabelled].sum(dtype=np.float64))
        return MetricEstimate(name, expected_count / ranked_count)

    def _account_for_retrained_rows(self, estimate: Estimate) -> Estimate:
        """Note the accuracy on the rows that the model was not retrained on, and gate on it too."""
        is_retrained = find_retrained_rows(self.run, [self.run])
        if not is_retrained.any():
            return estimate
        note, gate_low = f"The model was retrained on {is_retrained.sum():,} of these inputs.", None
        if not is_retrained.all():
            held_out = self.estimate_subset(~is_retrained)
            note += (
                f" On the others its accuracy is {held_out.accuracy:.1%} ({held_out.range_text})."
            )
            if estimate.low is not None and held_out.low is not None:
                gate_low = min(estimate.low, held_out.low)
        return replace(estimate, notes=(note, *estimate.notes), gate_low=gate_low)

    def _iter_notes(self, estimate: Estimate) -> Iterator[str]:
        is_pending = np.zeros(len(self._correctness), bool)
        for selection in self.selections:
            is_pending[selection.row_indices] = True
        is_pending &= ~self.label_index.is_labelled
        if pending_count := int(is_pending.sum()) - estimate.missing:
            yield (
                f"{pending_count:,} inputs are in a sample that counts once half of it is "
                f"labelled: {PENDING_HINT}."
            )
        if estimate.missing:
            yield (
                f"{estimate.missing:,} sampled inputs have no label, which widens the interval by "
                f"their worst case: {PENDING_HINT}."
            )
        if estimate.method != "census":
            if self.pooled_sample.sample and (
                count := self.count_uncovered_rows(self.pooled_sample)
            ):
                yield (
                    f"{count:,} inputs arrived or changed after the last sample, and count at "
                    "their worst case until the next one."
                )
            selections = self.label_index.selections
            if any(item.goal in SAMPLE_GOALS and not item.sample for item in selections):
                yield "A sample predates a change of pool: its labels count only for themselves."
        if estimate.is_guess and self.run.monitor is None:
            yield "With no monitor, the guess rests on the model's own confidence."
        elif estimate.is_guess and (fitted_count := int(self.run.find_monitor_rows().sum())):
            yield (
                f"The monitor was fitted on {fitted_count:,} of these inputs, so the guess does "
                "not show the accuracy on new ones."
            )
        if estimate.is_guess and not is_pending.any():
            yield INTERVAL_HINT

    @cached_property
    def _is_unlabelled_forecast_row(self) -> np.ndarray:
        labelled_ranks = self.label_index.rank_indices[self.label_index.is_labelled]
        return ~np.isin(self.forecaster.rows[0], labelled_ranks)

    @cached_property
    def _mean_error_probability(self) -> float:
        probability = self.forecaster.rows[1][self._is_unlabelled_forecast_row]
        return float(probability.sum(dtype=np.float64)) / max(len(probability), 1)

    def _compute_mean_error_probability(self, rank_mask: np.ndarray) -> float:
        rank_indices, probability, _ = self.forecaster.rows
        probability = probability[rank_mask[rank_indices] & self._is_unlabelled_forecast_row]
        if not len(probability):
            return self._mean_error_probability
        return float(probability.mean(dtype=np.float64))

    @cached_property
    def _slice_error_probabilities(self) -> dict[Any, float]:
        _, probability, table = self.forecaster.rows
        rows = pa.table({"value": table[self.column], "probability": probability})
        groups = rows.filter(self._is_unlabelled_forecast_row).group_by("value")
        means = groups.aggregate([("probability", "mean")]).to_pydict()
        return dict(zip(means["value"], means["probability_mean"], strict=True))


def count_values(
    run: StoredRun, column: str, rank_mask: np.ndarray | None = None
) -> dict[Any, int]:
    """Return the number of ranked rows, or of those in `rank_mask`, with each sorted value."""
    counts = None
    for rank_indices, batch in iter_ranking_batches(run, [column]):
        values = (
            batch[column] if rank_mask is None else batch[column].filter(rank_mask[rank_indices])
        )
        batch_counts = pa.Table.from_struct_array(pc.value_counts(values))
        merged = batch_counts if counts is None else pa.concat_tables([counts, batch_counts])
        counts = merged.group_by("values").aggregate([("counts", "sum")])
        counts = counts.rename_columns(["values", "counts"])
        if len(counts) > MAX_SLICE_COUNT:
            raise TiprayError(
                f"{column!r} has over {MAX_SLICE_COUNT:,} values: too many to slice by"
            )
    assert counts is not None
    return dict(zip(*counts.sort_by("values").to_pydict().values(), strict=True))
