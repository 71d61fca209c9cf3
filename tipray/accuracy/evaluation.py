"""`evaluate`: the quality of a ranking, measured against true labels."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tipray.accuracy.overlap import find_retrained_rows
from tipray.accuracy.pooled_sample import PooledSample
from tipray.core.errors import TiprayError
from tipray.data.classes import UNLABELLED
from tipray.labelling.label_index import LabelIndex
from tipray.labelling.selection import get_accuracy_selections
from tipray.labelling.true_labels import read_true_classes
from tipray.ranking import metrics
from tipray.runs.stored_run import StoredRun

BUDGETS = (10, 50, 100, 200, 500, 1_000, 5_000, 10_000, 100_000, 1_000_000)
MAX_MEAN_RANK_DEVIATIONS = 3


@dataclass(frozen=True)
class Evaluation:
    """Metrics over the `labelled` of the `ranked` rows. An undefined metric is None.

    Attributes
    ----------
    accuracy
        The accuracy on the labelled rows, if they are the whole ranking or spread evenly over it.
        For a sample from `Run.select` it is the weighted estimate. For other rows that depend on
        the scores it is None.
    errors_found, rauc_by_budget
        Keyed by the number of inputs inspected from the top of the ranking.
    excluded
        The number of other labelled rows, which the monitor was fitted or the model retrained on.
    """

    method: str
    ranked: int
    labelled: int
    errors: int
    accuracy: float | None
    atpf: float | None
    apfd: float | None
    rauc: float | None
    auroc: float | None
    errors_found: dict[int, int]
    rauc_by_budget: dict[int, float | None]
    excluded: int = 0

    def __repr__(self) -> str:
        metric_values = {
            "ATPF": self.atpf,
            "APFD": self.apfd,
            "RAUC": self.rauc,
            "AUROC": self.auroc,
        }
        metrics_text = "".join(
            f", {name} {value:.4g}" for name, value in metric_values.items() if value is not None
        )
        return (
            f"Evaluation({self.method}: {self.errors:,} errors in {self.labelled:,}{metrics_text})"
        )

    def format_summary(self) -> str:
        """Return the counts and the accuracy as sentences."""
        text = f"{self.errors:,} errors in {self.labelled:,} labelled of {self.ranked:,} inputs."
        if self.accuracy is None:
            text += " They are not a random sample, so they give no accuracy."
        elif self.labelled + self.excluded == self.ranked:
            text += f" Accuracy {self.accuracy:.2%}."
        else:
            text += f" Estimated accuracy {self.accuracy:.2%}."
        if self.excluded:
            text += (
                f" Excluded {self.excluded:,} more that the monitor was fitted on, or the model "
                "retrained on."
            )
        return text


def evaluate_ranking(
    run: StoredRun, labels: Any, columns: Mapping[str, str] | None = None
) -> Evaluation:
    table = read_true_classes(run, labels, columns)
    is_labelled = np.isin(run.ranking(columns=["row"])["row"].to_numpy(), table["row"].to_numpy())
    labels_by_rank = np.full(run.facts.ranked, UNLABELLED, np.int32)
    labels_by_rank[is_labelled] = table["label"].to_numpy()
    is_held_out = ~(run.find_monitor_rows() | find_retrained_rows(run, [run]))
    is_error = (table["label"].to_numpy() != table["prediction"].to_numpy())[
        is_held_out[is_labelled]
    ]
    if not len(is_error):
        raise TiprayError(
            f"the monitor was fitted on, or the model retrained on, all {len(table):,} labelled "
            "inputs, which would overstate every metric: evaluate on held-out inputs"
        )
    budgets = [budget for budget in BUDGETS if budget < len(is_error)]

    def replace_nan(value: float) -> float | None:
        return None if math.isnan(value) else value

    return Evaluation(
        method=run.facts.method,
        ranked=run.facts.ranked,
        labelled=len(is_error),
        errors=int(is_error.sum()),
        accuracy=_estimate_accuracy(run, labels_by_rank, is_held_out, is_error),
        excluded=len(table) - len(is_error),
        atpf=replace_nan(metrics.compute_atpf(is_error)),
        apfd=replace_nan(metrics.compute_apfd(is_error)),
        rauc=replace_nan(metrics.compute_rauc(is_error)),
        auroc=replace_nan(metrics.compute_auroc(is_error)),
        errors_found={budget: metrics.count_errors_found(is_error, budget) for budget in budgets},
        rauc_by_budget={
            budget: replace_nan(metrics.compute_rauc(is_error, budget)) for budget in budgets
        },
    )


def _estimate_accuracy(
    run: StoredRun, labels_by_rank: np.ndarray, is_held_out: np.ndarray, is_error: np.ndarray
) -> float | None:
    """Return the accuracy on the held-out rows, or None if the labelled rows do not show it."""
    is_labelled, row_count = labels_by_rank != UNLABELLED, int(is_held_out.sum())
    if len(is_error) == row_count:
        return float(1 - is_error.mean())
    label_index = LabelIndex.from_run(run)
    label_index = replace(label_index, labels=labels_by_rank[label_index.rank_indices])
    selected_count = sum(
        label_index.is_labelled[item.row_indices].sum() for item in label_index.selections
    )
    if selected_count < len(is_error) / 2:
        # The rows were not chosen by this run, but may have been by a similar ranking.
        positions = (np.flatnonzero(is_labelled[is_held_out]) + 0.5) / row_count
        deviation = np.sqrt((1 - len(positions) / row_count) / (12 * len(positions)))
        if abs(positions.mean() - 0.5) <= MAX_MEAN_RANK_DEVIATIONS * deviation:
            return float(1 - is_error.mean())
    sample = PooledSample.from_selections(get_accuracy_selections(label_index), label_index)
    if label_index.version_row_counts[sample.pool_version + 1 :].any():
        return None
    within = is_held_out[label_index.rank_indices]
    interval = sample.compute_interval(label_index.correctness, row_count, within)
    return (
        None if interval is None or np.isnan(interval.point_estimate) else interval.point_estimate
    )
