"""Precision, recall and F1, by class and macro-averaged, and the confusion matrix."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from tipray.accuracy.estimation import Estimator, count_values
from tipray.accuracy.forecast import Confusions
from tipray.accuracy.metric import METRIC_KINDS, ClassCounts, Metric
from tipray.accuracy.pooled_sample import PooledSample, compute_effective_weight
from tipray.accuracy.result import MetricEstimate
from tipray.labelling.label_index import SelectionRecord
from tipray.sampling.confidence_interval import ConfidenceInterval, compute_proportion_bounds

ZERO = ConfidenceInterval(0.0, 0.0, 0.0)
# A lower bound allows for this fraction of a class's misses in its most thinly sampled stratum.
HIDDEN_MISS_FRACTION = 1 / 3
# The allowance for a class's bias, as a fraction of its margin times its squared width.
LINEARIZATION_BIAS = 0.25


@dataclass(eq=False)
class ClassMetricEstimator:
    """Class metrics from the sample of `estimator`, or guesses if its accuracy is one."""

    estimator: Estimator

    def __post_init__(self) -> None:
        self.run, self.label_index = self.estimator.run, self.estimator.label_index
        self.class_count = self.run.facts.origin.class_count
        self._predicted_counts = self._count_predictions()
        self._predictions = self.label_index.predictions
        self._correctness = self.label_index.correctness

    @cached_property
    def is_guess(self) -> bool:
        return self.estimator.estimate().is_guess

    def estimate_table(self) -> pa.Table:
        """Return one row for each class. See `Run.estimate_class_metrics`."""
        columns: dict[str, Any] = {"class_index": np.arange(self.class_count)}
        if names := self.run.facts.origin.classes:
            columns["class_name"] = names
        columns["predicted_count"] = self._predicted_counts
        columns["support"] = self._counts.true_positive + self._counts.false_negative
        for kind in METRIC_KINDS:
            suffixes = ("", "_low", "_high")
            for suffix, values in zip(suffixes, self._estimate_classes(kind), strict=True):
                columns[kind + suffix] = pa.array(values, from_pandas=True)
        return pa.table(columns)

    def estimate_confusion_matrix(self) -> pa.Table:
        """Return the nonzero cells. See `Run.estimate_confusion_matrix`."""
        predictions, labels, counts = self._confusions
        cells, cell_indices = np.unique(
            self._encode_cells(predictions, labels), return_inverse=True
        )
        is_labelled = self.label_index.is_labelled
        labelled_cells = np.sort(
            self._encode_cells(self._predictions[is_labelled], self.label_index.labels[is_labelled])
        )
        row_counts = np.bincount(cell_indices, counts)
        table = {
            "prediction": cells // (self.class_count + 1),
            "label": cells % (self.class_count + 1) - 1,
            "row_count": row_counts,
            "labelled_count": np.searchsorted(labelled_cells, cells, "right")
            - np.searchsorted(labelled_cells, cells),
        }
        return pa.table(table).filter(row_counts > 0)

    def estimate_metric(self, metric: Metric) -> MetricEstimate:
        def estimate_with(failed_count: int) -> list[float | None]:
            if metric.class_index is None:
                values = self._estimate_macro(metric.kind, failed_count)
            else:
                values = self._estimate_classes(metric.kind, failed_count)[:, metric.class_index]
            return [None if np.isnan(value) else float(value) for value in values]

        value, low, high = estimate_with(0)
        gate_low = estimate_with(self.run.facts.failed)[1] if self.run.facts.failed else low
        return MetricEstimate(metric.name, value, low, high, gate_low)

    def estimate_macro_metrics(self) -> dict[str, MetricEstimate]:
        return {kind: self.estimate_metric(Metric.parse(kind, self.run)) for kind in METRIC_KINDS}

    def _count_predictions(self, rank_mask: np.ndarray | None = None) -> np.ndarray:
        counts = np.zeros(self.class_count, np.int64)
        value_counts = count_values(self.run, "prediction", rank_mask)
        counts[list(value_counts)] = list(value_counts.values())
        return counts

    def _encode_cells(self, predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return predictions.astype(np.int64) * (self.class_count + 1) + labels + 1

    @cached_property
    def _confusions(self) -> Confusions:
        """Return predictions, labels and row counts that add up to each class's predictions."""
        is_labelled, class_count = self.label_index.is_labelled, self.class_count
        predictions, labels = self._predictions[is_labelled], self.label_index.labels[is_labelled]
        # A labelled row counts once, and the sample estimates the unlabelled rows of its class.
        unlabelled_counts = self._predicted_counts - np.bincount(predictions, minlength=class_count)
        weights = np.zeros(len(is_labelled))
        if not self.is_guess and (sample := self.estimator.pooled_sample.sample):
            row_indices = self.estimator.pooled_sample.row_indices
            weights = np.bincount(row_indices, np.maximum(sample.weight - 1, 0), len(weights))
        weights = weights[is_labelled]
        totals = np.bincount(predictions, weights, class_count)
        counts = 1 + weights * (unlabelled_counts / np.where(totals > 0, totals, 1))[predictions]
        unsampled_counts = unlabelled_counts * (totals == 0)
        if not unsampled_counts.any():
            return predictions, labels, counts

        forecast = self.estimator.forecaster.forecast_confusions(self.label_index)
        guessed_predictions, guessed_labels, guessed_counts = (
            # A class that the forecast's sample missed is taken to be predicted correctly.
            np.append(array[len(predictions) :], fallback)
            for array, fallback in zip(
                forecast, (*[np.arange(class_count)] * 2, np.full(class_count, 1e-9)), strict=True
            )
        )
        scales = unsampled_counts / np.bincount(guessed_predictions, guessed_counts)
        return (
            np.append(predictions, guessed_predictions),
            np.append(labels, guessed_labels),
            np.append(counts, guessed_counts * scales[guessed_predictions]),
        )

    @cached_property
    def _counts(self) -> ClassCounts:
        return ClassCounts.from_confusions(*self._confusions, self.class_count)

    @cached_property
    def _count_intervals(self) -> list[tuple[ConfidenceInterval, ConfidenceInterval]]:
        """Return intervals on each class's numbers of true positives and false negatives."""
        estimator, ranked_count = self.estimator, self.run.facts.ranked
        is_uncovered = estimator.get_uncovered_mask(estimator.pooled_sample)
        uncovered_counts = np.zeros(self.class_count, np.int64)
        if is_uncovered is not None:
            uncovered_counts = self._count_predictions(is_uncovered)
        is_labelled, intervals = self.label_index.is_labelled, []
        for index, size in enumerate(self._predicted_counts.tolist()):
            pooled_sample, is_predicted = self._get_class_sample(index), self._predictions == index
            true_positives = false_negatives = ZERO
            if size:
                precision = pooled_sample.compute_interval(
                    self._correctness,
                    size,
                    is_predicted,
                    uncovered_count=uncovered_counts[index],
                    zero_weight=self._get_prediction_weight(pooled_sample, index),
                )
                true_positives = _scale_to_count(precision, size, self._counts.true_positive[index])
            if other_count := ranked_count - size:
                non_misses = pooled_sample.compute_interval(
                    np.where(is_labelled, self.label_index.labels != index, np.nan),
                    other_count,
                    ~is_predicted,
                    uncovered_count=uncovered_counts.sum() - uncovered_counts[index],
                    zero_weight=self._get_miss_weight(pooled_sample, index),
                )
                misses = non_misses and ConfidenceInterval(
                    1 - non_misses.point_estimate, 1 - non_misses.high, 1 - non_misses.low
                )
                guess = self._counts.false_negative[index]
                false_negatives = _scale_to_count(misses, other_count, guess)
            intervals.append((true_positives, false_negatives))
        return intervals

    def _get_class_sample(self, class_index: int) -> PooledSample:
        """Return the draws, weighted by their precision for the class if any targets it."""

        def is_targeted(selection: SelectionRecord) -> bool:
            header = selection.header
            return header.get("metric", {}).get("class") == class_index

        def get_weight(selection: SelectionRecord) -> float:
            weight = compute_effective_weight(selection)
            return selection.header.get("miss_weight", weight) if is_targeted(selection) else weight

        selections = self.estimator.selections
        if not any(map(is_targeted, selections)):
            return self.estimator.pooled_sample
        return PooledSample.from_selections(selections, self.label_index, get_weight)

    def _get_miss_weight(self, pooled_sample: PooledSample, class_index: int) -> float | None:
        """Return the weight of a false negative of the class that the sample may have missed."""
        if (sample := pooled_sample.sample) is None:
            return None
        hidden_count = HIDDEN_MISS_FRACTION * self._counts.false_negative[class_index]
        return max(pooled_sample.effective_weight, min(hidden_count, sample.weight.max()))

    def _get_prediction_weight(self, pooled_sample: PooledSample, class_index: int) -> float | None:
        """Return the largest weight among a class's predictions, if a draw oversampled them."""
        is_sampled = self._predictions[pooled_sample.row_indices] == class_index
        targets = [item.header.get("metric", {}).get("class") for item in self.estimator.selections]
        sample = pooled_sample.sample
        if sample is None or class_index not in targets or not is_sampled.any():
            return None
        return float((sample.weight * np.sqrt(sample.unsampled_fraction))[is_sampled].max())

    def _estimate_classes(self, kind: str, failed_count: int = 0) -> np.ndarray:
        """Return points, lower and upper bounds, with `failed_count` more possible misses."""
        values = np.full((3, self.class_count), np.nan)
        values[0] = self._counts.compute_metric(kind)
        if self.is_guess:
            return values
        for index, (hits, misses) in enumerate(self._count_intervals):
            size = self._predicted_counts[index]
            misses = replace(misses, high=misses.high + failed_count)
            if kind == "precision":
                values[1:, index] = (hits.low / size, hits.high / size) if size else np.nan
            elif kind == "recall":
                values[1:, index] = compute_proportion_bounds(hits, misses)
            else:  # F1 = 2 hits / (hits + size + misses)
                rest = (misses.point_estimate + size, misses.low + size, misses.high + size)
                bounds = compute_proportion_bounds(hits, ConfidenceInterval(*rest))
                values[1:, index] = np.minimum(2 * np.array(bounds), 1)
            if not size and kind != "precision":
                values[1:, index] = 0
        values[0] = values[0].clip(values[1], values[2])
        return values

    def _estimate_macro(self, kind: str, failed_count: int = 0) -> np.ndarray:
        """Return the macro average and its bounds. An undefined value counts as 0."""
        is_present = self._counts.is_present
        points, lows, highs = np.nan_to_num(self._estimate_classes(kind)[:, is_present])
        point, pooled_sample = points.mean(), self.estimator.pooled_sample
        if self.is_guess:
            return np.array([point, np.nan, np.nan])

        # One error lowers two classes' metrics, so the average is linearized in the errors.
        positive_loss, negative_loss = (
            loss * is_present * (self._predicted_counts > 0) / is_present.sum()
            for loss in self._counts.compute_sensitivities(kind)
        )
        max_loss, ranked_count = positive_loss.max() + negative_loss.max(), self.run.facts.ranked
        labels = self.label_index.labels
        losses = positive_loss[self._predictions] + negative_loss[labels.clip(0)] * (labels >= 0)
        interval = pooled_sample.compute_interval(
            1 - (1 - self._correctness) * losses / max_loss,
            ranked_count,
            uncovered_count=self.estimator.count_uncovered_rows(pooled_sample),
            zero_weight=pooled_sample.effective_weight,
        )
        assert interval is not None
        margins = np.array([interval.low, interval.high]) - interval.point_estimate
        bounds = point + margins * max_loss * ranked_count
        # The linearization is biased for classes with few labels, whose intervals are wide.
        # A class without a sampled prediction counts at its own bounds.
        is_sampled = np.isin(
            np.flatnonzero(is_present), self._predictions[pooled_sample.row_indices]
        )
        bias_fractions = np.where(is_sampled, LINEARIZATION_BIAS * (highs - lows) ** 2, 1)
        bounds += ((np.stack([lows, highs]) - points) * bias_fractions).mean(1)
        low, high = np.fmax(bounds[0], lows.mean()), np.fmin(bounds[1], highs.mean())
        if failed_count:
            failed_lows = np.nan_to_num(self._estimate_classes(kind, failed_count)[1, is_present])
            low = max(low - failed_count * negative_loss.max(), failed_lows.mean())
        return np.array([point, low, high])


def _scale_to_count(
    interval: ConfidenceInterval | None, size: int, guess: float
) -> ConfidenceInterval:
    """Convert an interval on a fraction of `size` rows to counts. `guess` replaces a NaN point."""
    assert interval is not None
    low, high, point = interval.low * size, interval.high * size, interval.point_estimate * size
    return ConfidenceInterval(min(max(guess, low), high) if np.isnan(point) else point, low, high)
