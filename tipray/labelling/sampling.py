"""Draw a recorded random sample from a run's ranking."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from tipray.labelling.label_index import (
    CERTAINTY_STRATUM,
    LabelIndex,
    SelectionRecord,
    compute_membership_mask,
    iter_ranking_batches,
)
from tipray.runs.stored_run import StoredRun
from tipray.sampling.design import (
    PopulationCounts,
    SamplingDesign,
    compute_rank_blocks,
    compute_variance_blocks,
)

# Their scores approximate an error probability well enough to allocate labels.
PROBABILITY_LIKE_METHODS = ("auto", "mlp-ensemble", "gini", "msp", "margin")
# A draw records the version of the interval rule that was fixed before its labels were seen.
INTERVAL_VERSION = 2
# A targeted design's rates span orders of magnitude, so its bands are narrower.
TARGETED_BAND_OPTIONS = {"labels_per_band": 10, "max_band_count": 64}
# A false negative's typical weight is a power mean, which a few large weights do not dominate.
MISS_WEIGHT_POWER = 0.75


@dataclass(frozen=True)
class SamplePlan:
    """The population and allocation of a draw. Arrays have one value for each rank.

    Attributes
    ----------
    population_mask
        The rows to sample from, or None for the whole ranking.
    is_stratified
        False for a simple random sample.
    variance, min_relative_rate
        Each row's contribution to the variance of the target, from 0 to 1, and the lowest sampling
        rate as a fraction of the average. Without them the target is accuracy.
    miss_probability
        The probability that a row is a false negative of the targeted class.
    header
        JSON values to record with the draw.
    """

    population_mask: np.ndarray | None = None
    is_stratified: bool = True
    variance: np.ndarray | None = None
    min_relative_rate: float | None = None
    miss_probability: np.ndarray | None = None
    header: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class SamplingFrame:
    """The rows that a new draw may take: those neither labelled nor pending in an earlier draw.

    Attributes
    ----------
    certainty_mask, pending_mask
        Masks over `label_index`. A certainty row enters the estimate with weight 1. The rows of a
        draw without any label are themselves a random sample, so the new draw's weights include
        them, and that draw can be abandoned.
    """

    run: StoredRun
    label_index: LabelIndex
    certainty_mask: np.ndarray
    pending_mask: np.ndarray
    plan: SamplePlan

    @classmethod
    def from_run(
        cls,
        run: StoredRun,
        label_index: LabelIndex,
        earlier_selections: Sequence[SelectionRecord],
        plan: SamplePlan,
    ) -> SamplingFrame:
        certainty_mask = label_index.is_labelled
        pending_mask = np.zeros_like(certainty_mask)
        for selection in earlier_selections:
            # The weights of a simple random sample cannot include a stratified sample's rows.
            is_uneven = selection.goal == "accuracy" and not plan.is_stratified
            if is_uneven or label_index.is_labelled[selection.row_indices].any():
                certainty_mask[selection.row_indices] = True
            else:
                # Under other blocks, its rows are not spread evenly over the new bands.
                pending_mask[selection.row_indices] = (
                    has_current_order(selection, label_index)
                    and "metric" not in selection.header
                    and plan.variance is None
                )
        if plan.population_mask is not None:
            certainty_mask &= plan.population_mask[label_index.rank_indices]
        return cls(run, label_index, certainty_mask, pending_mask & ~certainty_mask, plan)

    def count_population(self) -> PopulationCounts:
        plan, population = self.plan, PopulationCounts(self.plan.min_relative_rate)
        uses_scores = (
            plan.is_stratified
            and plan.variance is None
            and self.run.facts.method in PROBABILITY_LIKE_METHODS
        )
        for rank_indices, indices, batch in self._iter_eligible_batches(["score"] * uses_scores):
            population.add_eligible_rows(
                self._compute_blocks(rank_indices),
                batch["prediction"].to_numpy()[indices],
                batch["score"].to_numpy()[indices].clip(0, 1) if uses_scores else None,
                None if plan.variance is None else plan.variance[rank_indices],
            )
        pending_ranks = self.label_index.rank_indices[self.pending_mask]
        population.add_pending_rows(self._compute_blocks(pending_ranks))
        return population

    def draw_sample(
        self, budget: int, seed: int, columns: Sequence[str]
    ) -> tuple[pa.Table, pa.Table, dict[str, Any]]:
        """Return `columns` of up to `budget` shuffled rows, and the table and header to record."""
        population = self.count_population()
        budget = min(budget, int(population.eligible_counts.sum()))
        if not budget:
            return self.label_index.table[:0], self.label_index.table[:0], {}
        # The same seed twice must still give independent draws.
        rng = np.random.default_rng([seed, len(self.label_index.selections)])
        options = {} if self.plan.variance is None else TARGETED_BAND_OPTIONS
        design = SamplingDesign.draw(
            population, budget, rng, stratified=self.plan.is_stratified, **options
        )
        tables, sample_indices, drawn_ranks = [], [], []
        for rank_indices, indices, batch in self._iter_eligible_batches(columns):
            matches, batch_sample_indices = design.find_sampled_rows(
                self._compute_blocks(rank_indices), batch["prediction"].to_numpy()[indices]
            )
            tables.append(batch.select(columns).take(indices[matches]))
            sample_indices.append(batch_sample_indices)
            drawn_ranks.append(rank_indices[matches])
        permutation = rng.permutation(budget)
        order = np.argsort(np.concatenate(sample_indices))[permutation]
        drawn_rows, weight = pa.concat_tables(tables).take(order), design.sample.weight[permutation]
        certainty_ids = self.label_index.table["id"].filter(self.certainty_mask)
        record = {
            "id": pa.chunked_array(drawn_rows["id"].chunks + certainty_ids.chunks),
            "stratum": np.append(
                design.sample.stratum[permutation], np.full(len(certainty_ids), CERTAINTY_STRATUM)
            ),
            "weight": np.append(weight, np.ones(len(certainty_ids))),
        }
        header = {"interval_version": INTERVAL_VERSION, **self.plan.header}
        if self.plan.miss_probability is not None:
            miss_counts = weight * self.plan.miss_probability[np.concatenate(drawn_ranks)[order]]
            mean_power = np.average(weight**MISS_WEIGHT_POWER, weights=miss_counts + 1e-30)
            header["miss_weight"] = float(mean_power ** (1 / MISS_WEIGHT_POWER))
        return drawn_rows, pa.table(record), header

    def _compute_blocks(self, rank_indices: np.ndarray) -> np.ndarray:
        if self.plan.variance is None:
            return compute_rank_blocks(rank_indices, self.run.facts.ranked)
        return compute_variance_blocks(self.plan.variance[rank_indices])

    def _iter_eligible_batches(
        self, columns: Sequence[str]
    ) -> Iterator[tuple[np.ndarray, np.ndarray, pa.Table]]:
        """Yield the eligible rows' rank indices, their indices in the batch, and the batch."""
        excluded_ranks = self.label_index.rank_indices[self.certainty_mask | self.pending_mask]
        for rank_indices, batch in iter_ranking_batches(self.run, ["prediction", *columns]):
            is_eligible = ~compute_membership_mask(rank_indices, excluded_ranks)
            if self.plan.population_mask is not None:
                is_eligible &= self.plan.population_mask[rank_indices]
            indices = np.flatnonzero(is_eligible)
            yield rank_indices[indices], indices, batch


def has_current_order(selection: SelectionRecord, label_index: LabelIndex) -> bool:
    """Return whether the ranking has the same rows in the same order as at `selection`."""
    return (
        selection.header["pool"]["order"] == label_index.pool_identity["order"]
        and selection.pool_version >= np.flatnonzero(label_index.version_row_counts)[-1]
    )
