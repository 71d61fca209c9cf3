"""Compute the report's statistics, each from a bounded part of the ranking."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from tipray.analysis.pool_analysis import PoolAnalysis
from tipray.analysis.pool_sample import PoolSample
from tipray.analysis.rows import ALTERNATIVE_CLASS
from tipray.labelling.label_index import LabelIndex

MAX_BUDGET_COUNT = 6
MAX_CONFUSION_COUNT = 8
MAX_CHANGED_CLASSES = 6
CURVE_POINTS = 120


@dataclass(frozen=True)
class ErrorForecast:
    """A weighted sample of the unlabelled rows in rank order: the top rows, then random ones.

    Attributes
    ----------
    weight
        The number of rows that each row represents.
    alternative_class
        The most likely class if the prediction is wrong.
    """

    weight: np.ndarray
    error_probability: np.ndarray
    prediction: np.ndarray
    alternative_class: np.ndarray

    @classmethod
    def from_analysis(cls, analysis: PoolAnalysis) -> ErrorForecast | None:
        """Return the forecast, or None if every row is labelled."""
        sample = analysis.sample
        is_top = (sample.rank_indices < sample.top_rank_count) & ~sample.is_labelled
        is_tail = sample.is_random & ~sample.is_labelled & ~is_top
        if not (is_used := is_top | is_tail).any():
            return None
        unlabelled_count = sample.run.facts.ranked - sample.label_index.is_labelled.sum()
        tail_weight = max(unlabelled_count - is_top.sum(), 0) / max(is_tail.sum(), 1)
        return cls(
            np.where(is_top, 1, tail_weight)[is_used],
            analysis.error_probabilities[is_used],
            sample.predictions[is_used],
            sample.rows.table[ALTERNATIVE_CLASS].to_numpy()[is_used],
        )

    @property
    def row_count(self) -> int:
        return round(self.weight.sum())

    @property
    def expected_error_count(self) -> float:
        return float(self.error_probability @ self.weight)

    def compute_expected_errors(self, budgets: Any) -> np.ndarray:
        """Return the expected error count in the first `budgets` unlabelled rows."""
        rows, errors = np.cumsum(self.weight), np.cumsum(self.weight * self.error_probability)
        return np.interp(budgets, np.append(0, rows), np.append(0, errors))

    def tabulate_budgets(self) -> list[tuple[int, float]]:
        """Return ascending round budgets, each with its expected error count."""
        round_numbers = [10, 25, 50, 100, 250, 500, *(10**power for power in range(3, 10))]
        budgets = [budget for budget in round_numbers if budget < self.row_count] or [
            self.row_count
        ]
        for optional_budget in (25, 250, 10, 500, 50):
            if len(budgets) > MAX_BUDGET_COUNT:
                budgets.remove(optional_budget)
        return list(zip(budgets, self.compute_expected_errors(budgets).tolist(), strict=True))

    def compute_recall_curve(self) -> list[tuple[float, float]]:
        """Return (fraction of rows inspected, fraction of errors found) points."""
        fractions = np.linspace(0, 1, CURVE_POINTS) ** 2
        recall = self.compute_expected_errors(fractions * self.row_count) / max(
            self.expected_error_count, 1e-300
        )
        return list(zip(fractions.tolist(), recall.tolist(), strict=True))


def find_top_confusions(
    forecast: ErrorForecast | None, label_index: LabelIndex
) -> list[dict[str, Any]]:
    """Return the most frequent confusions, with `confirmed` and `expected` error counts."""
    is_error = label_index.correctness == 0
    pairs = zip(
        label_index.predictions[is_error].tolist(),
        label_index.labels[is_error].tolist(),
        strict=True,
    )
    confirmed = Counter(pairs)
    expected: dict[tuple[int, int], float] = {}
    if forecast is not None:
        class_pairs = np.column_stack([forecast.prediction, forecast.alternative_class])
        distinct, pair_indices = np.unique(class_pairs, axis=0, return_inverse=True)
        sums = np.bincount(pair_indices.ravel(), forecast.weight * forecast.error_probability)
        expected = dict(zip(map(tuple, distinct.tolist()), sums.tolist(), strict=True))
    totals = {pair: expected.get(pair, 0) + confirmed[pair] for pair in (*expected, *confirmed)}
    top_pairs = sorted(totals, key=totals.__getitem__, reverse=True)[:MAX_CONFUSION_COUNT]
    return [
        {"pair": pair, "confirmed": confirmed[pair], "expected": expected.get(pair, 0)}
        for pair in top_pairs
        if totals[pair] >= 0.5
    ]


@dataclass(frozen=True)
class DistributionShift:
    """The pool's predictions and those on the monitor's `split`, as (reference, pool) pairs."""

    split: str
    accuracy: float
    mean_gini: tuple[float, float]
    changed_classes: dict[int, tuple[float, float]]

    @classmethod
    def from_sample(
        cls, sample: PoolSample, row_counts: dict[int, int]
    ) -> DistributionShift | None:
        """Compare `row_counts`, by predicted class, with the monitor. Return None without one."""
        monitor, split = sample.run.monitor, sample.reference_split
        if monitor is None or sample.reference is None or split is None:
            return None
        scan, totals = sample.reference.scan(), monitor.splits[split]
        counts = np.bincount(scan.prediction, minlength=sample.run.facts.origin.class_count)
        before, after = counts / counts.sum(), np.zeros(len(counts))
        after[list(row_counts)] = np.array(list(row_counts.values())) / sample.run.facts.ranked
        pool_gini = sample.rows.get_numbers("gini")[sample.is_random].mean()
        changed = np.argsort(-np.abs(after - before), kind="stable")[:MAX_CHANGED_CLASSES].tolist()
        return cls(
            split,
            1 - totals["errors"] / totals["rows"],
            (float(scan.uncertainty["gini"].mean()), float(pool_gini)),
            {index: (float(before[index]), float(after[index])) for index in changed},
        )
