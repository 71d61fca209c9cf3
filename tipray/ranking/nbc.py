"""NBC, neuron boundary coverage (Ma et al., 2018).

A neuron's range is its training minimum and maximum, each moved out by half a deviation. ``nbc``
counts an input's neurons outside their range. ``nbc-greedy`` first takes, one at a time, the input
that crosses the most bounds not yet crossed, then goes on by count.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tipray.core.options import check_at_least
from tipray.data.batch import Batch
from tipray.kernels.products import as_contiguous_float32, jit_compile
from tipray.ranking.activations import ActivationLayout, ReferenceActivations
from tipray.ranking.method import Scores
from tipray.store.monitor import Arrays, Monitor

DEFAULT_DEVIATIONS = 0.5
GREEDY_SAMPLE_VALUES = 1 << 26


@jit_compile
def _count_out_of_bounds(rows: Any, lower: Any, upper: Any) -> np.ndarray:
    counts = np.empty(len(rows))
    for index in range(len(rows)):
        row, count = rows[index], np.int32(0)
        for neuron in range(len(row)):
            count = np.int32(
                count + ((row[neuron] < lower[neuron]) | (row[neuron] > upper[neuron]))
            )
        counts[index] = count
    return counts


@dataclass(frozen=True)
class BoundaryCountScorer:
    layout: ActivationLayout
    lower: np.ndarray
    upper: np.ndarray

    @property
    def evidence_names(self) -> tuple[str, ...]:
        return self.layout.evidence_names

    def score(self, batch: Batch) -> Scores:
        rows = self.layout.concat_arrays(batch)
        return Scores(_count_out_of_bounds(rows, self.lower, self.upper), batch.scan())


@dataclass(frozen=True)
class GreedyBoundaryScorer(BoundaryCountScorer):
    """A scorer that ranks `selected_ids`, the ids that add coverage, first and in that order."""

    sample_size: int
    selected_ids: list[int | str] = field(default_factory=list)

    def adapt(self, sample: Batch) -> GreedyBoundaryScorer:
        rows = self.layout.concat_arrays(sample)
        crossed = np.concatenate([rows < self.lower, rows > self.upper], axis=1)
        gains, selected_indices = crossed.sum(axis=1), []
        while gains.any():
            selected_indices.append(int(gains.argmax()))
            covered = np.flatnonzero(crossed[selected_indices[-1]])
            gains -= crossed[:, covered].sum(axis=1)
            crossed[:, covered] = False
        return replace(
            self, selected_ids=sample.ids.take(np.array(selected_indices, np.int64)).to_pylist()
        )

    def score(self, batch: Batch) -> Scores:
        count_scores = super().score(batch)
        matches = pc.index_in(batch.ids, pa.array(self.selected_ids, batch.ids.type))
        selection_index = matches.fill_null(-1).to_numpy()
        greedy_score = len(self.lower) + len(self.selected_ids) - selection_index
        return replace(
            count_scores, score=np.where(selection_index < 0, count_scores.score, greedy_score)
        )


def fit(monitor: Monitor | None, seed: int, method: str = "nbc") -> BoundaryCountScorer:
    reference = ReferenceActivations.from_monitor(monitor, method)
    deviations = reference.get_setting("deviations", DEFAULT_DEVIATIONS)
    check_at_least(0, deviations=deviations)

    def compute_ranges() -> Arrays:
        rows = reference.activations
        deviation = rows.std(axis=0, dtype=np.float64)
        return {"least": rows.min(axis=0), "most": rows.max(axis=0), "deviation": deviation}

    ranges = reference.monitor.cached("nbc-1", compute_ranges)
    margin = deviations * ranges["deviation"]
    lower, upper = (
        as_contiguous_float32(ranges["least"] - margin),
        as_contiguous_float32(ranges["most"] + margin),
    )
    return BoundaryCountScorer(reference.layout, lower, upper)


def fit_greedy(monitor: Monitor | None, seed: int) -> GreedyBoundaryScorer:
    count_scorer = fit(monitor, seed, "nbc-greedy")
    assert monitor is not None
    row_width = max(
        len(count_scorer.lower), monitor.origin.class_count
    )  # a sample holds its logits too
    return GreedyBoundaryScorer(
        count_scorer.layout,
        count_scorer.lower,
        count_scorer.upper,
        GREEDY_SAMPLE_VALUES // row_width,
    )
