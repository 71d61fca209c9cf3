"""Paired comparison of two models on one pool, from the inputs on which they disagree."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from tipray.accuracy.overlap import find_training_rows, has_input_hashes
from tipray.accuracy.pooled_sample import PooledSample
from tipray.core.errors import TiprayError
from tipray.core.logging import get_logger
from tipray.core.options import check_at_least
from tipray.data.ids import hash_ids
from tipray.data.model_metadata import ModelMetadata
from tipray.filesystem.location import PathLike
from tipray.labelling import label_files
from tipray.labelling.label_index import (
    LabelIndex,
    SelectionRecord,
    iter_ranking_batches,
)
from tipray.labelling.sampling import SamplePlan, SamplingFrame
from tipray.labelling.selection import DIFFERENCE_GOAL, check_counts, record_selection
from tipray.runs.stored_run import StoredRun
from tipray.sampling.confidence_interval import IntervalRule

logger = get_logger(__name__)

ROWS_PER_PARTITION = 1 << 23


@dataclass(frozen=True)
class PairedDifference:
    """The second model's accuracy minus the first's, on the `shared` inputs that both ranked.

    `change`, `low` and `high` are None until a sample of the disagreements is labelled.
    `excluded` counts the other inputs that both ranked, which a model was trained on.
    """

    shared: int
    disagreements: int
    change: float | None = None
    low: float | None = None
    high: float | None = None
    drawn: int = 0
    missing: int = 0
    excluded: int = 0


@dataclass(frozen=True)
class RunPair:
    """Two runs of one pool, compared on the inputs that neither model was trained on.

    `disagreement_mask` is a mask over the first run's ranks, and `digest` identifies that set.
    `shared_masks` marks the compared rows in each run's ranking.
    """

    first: StoredRun
    second: StoredRun
    disagreement_mask: np.ndarray
    shared_masks: tuple[np.ndarray, np.ndarray]
    excluded_count: int
    digest: str

    @classmethod
    def from_runs(cls, first: StoredRun, second: StoredRun) -> RunPair | None:
        """Return the pair, or None if the runs differ in their pool or classes."""
        if (
            first.facts.ranked + first.facts.failed != second.facts.ranked + second.facts.failed
            or not have_same_classes(first.facts.origin, second.facts.origin)
        ):
            return None
        runs = first, second
        training_masks = [find_training_rows(run, runs) for run in runs]
        shared_masks = np.zeros(first.facts.ranked, bool), np.zeros(second.facts.ranked, bool)
        disagreement_mask = np.zeros(first.facts.ranked, bool)
        matched_count = agreement_count = digest = 0
        for id_hashes, first_ranks, second_ranks, is_disagreement in _iter_matches(first, second):
            is_shared = ~(training_masks[0][first_ranks] | training_masks[1][second_ranks])
            shared_masks[0][first_ranks], shared_masks[1][second_ranks] = is_shared, is_shared
            disagreement_mask[first_ranks] = is_disagreement & is_shared
            digest += int(id_hashes[is_disagreement & is_shared].sum())
            matched_count += len(id_hashes)
            agreement_count += int((~is_disagreement).sum())
        if matched_count < max(first.facts.ranked - second.facts.failed, 1):
            return None
        if not all(map(has_input_hashes, runs)) and not _agree_beyond_chance(
            first, second, agreement_count, matched_count
        ):
            return None
        if not shared_masks[0].any():
            raise TiprayError(
                f"a model was trained on all {matched_count:,} inputs of the pool: "
                "compare the models on held-out inputs"
            )
        excluded_count = matched_count - int(shared_masks[0].sum())
        return cls(*runs, disagreement_mask, shared_masks, excluded_count, str(digest % 2**64))

    def select(
        self, budget: int, *, seed: int = 0, out: PathLike | None = None, overwrite: bool = False
    ) -> pa.Table:
        """Draw disagreements to label, and record the draw in the first run."""
        check_counts(budget=budget)
        check_at_least(0, seed=seed)
        target = label_files.check_output_file(out, overwrite)
        if not self.disagreement_mask.any():
            raise TiprayError("the two runs agree on every input, so they are equally accurate")
        with self.first.records.lock_selections():
            label_index, _ = self._merge_label_indices()
            plan = SamplePlan(
                self.disagreement_mask,
                min_relative_rate=1,  # one model's scores do not tell which of two is correct
                header={"disagreements": self.digest},
            )
            selections = self._filter_selections(label_index)
            frame = SamplingFrame.from_run(self.first, label_index, selections, plan)
            columns = label_files.get_template_columns(self.first)
            batch, record, design_header = frame.draw_sample(budget, seed, columns)
            header = {"goal": DIFFERENCE_GOAL, "seed": int(seed), "pool": label_index.pool_identity}
            record_selection(self.first, batch, record, header | design_header, target)
        if len(batch) < budget:
            logger.info(f"Selected all {len(batch):,} disagreements that were left.")
        return batch

    def estimate_difference(self) -> PairedDifference:
        shared_count, count = int(self.shared_masks[0].sum()), int(self.disagreement_mask.sum())
        unmeasured = PairedDifference(shared_count, count, excluded=self.excluded_count)
        if not count:
            return replace(unmeasured, change=0.0, low=0.0, high=0.0)
        label_index, second_predictions = self._merge_label_indices()
        # 0 if only the first model is correct, 1 if only the second is, and 1/2 if neither is.
        values = (1 + (label_index.labels == second_predictions) - label_index.correctness) / 2
        sample = PooledSample.from_selections(self._filter_selections(label_index), label_index)
        # Either bound can decide between the models, so both must hold over repeated draws.
        tail = sample.rule.lower_tail
        sample = replace(sample, rule=IntervalRule(tail, tail, uses_max_weight=True))
        within = self.disagreement_mask[label_index.rank_indices]
        interval = sample.compute_interval(values, count, within)
        if interval is None or np.isnan(interval.point_estimate):
            return unmeasured
        means = np.array([interval.point_estimate, interval.low, interval.high])
        change, low, high = ((2 * means - 1) * count / shared_count).tolist()
        return replace(
            unmeasured,
            change=change,
            low=low,
            high=high,
            drawn=len(sample.row_indices),
            missing=int(np.isnan(values[sample.row_indices]).sum()),
        )

    def _filter_selections(self, label_index: LabelIndex) -> list[SelectionRecord]:
        """Return the samples of these disagreements, if no input has changed since."""
        latest_version = np.flatnonzero(label_index.version_row_counts)[-1]
        return [
            selection
            for selection in label_index.selections
            if selection.sample
            and selection.header.get("disagreements") == self.digest
            and selection.pool_version >= latest_version
        ]

    def _merge_label_indices(self) -> tuple[LabelIndex, np.ndarray]:
        """Return the first run's index with both runs' records, and the second's predictions."""
        second_index = LabelIndex.from_run(
            self.second, extra_ids=LabelIndex.from_run(self.first).table["id"]
        )
        label_index = LabelIndex.from_run(self.first, extra_ids=second_index.table["id"])
        first_indices = label_index.find_ids(second_index.table["id"])
        second_predictions = np.full(len(label_index.rank_indices), -3)
        second_predictions[first_indices[first_indices >= 0]] = second_index.predictions[
            first_indices >= 0
        ]
        is_copied = (
            (first_indices >= 0)
            & second_index.is_labelled
            & ~np.append(label_index.is_labelled, True)[first_indices]
        )
        label_index.labels[first_indices[is_copied]] = second_index.labels[is_copied]
        if self.second is not self.first:
            for selection in self._filter_selections(second_index):
                remapped = replace(
                    selection,
                    row_indices=first_indices[selection.row_indices],
                    certainty_indices=first_indices[selection.certainty_indices],
                    pool_version=len(label_index.version_row_counts) - 1,
                )
                label_index.selections.append(remapped)
        return label_index, second_predictions


def _iter_matches(first: StoredRun, second: StoredRun) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield the id hashes, both rank indices and the disagreement of the inputs in both runs."""
    partition_count = -(-first.facts.ranked // ROWS_PER_PARTITION)
    columns = ["prediction"] + ["content_hash"] * all(map(has_input_hashes, (first, second)))
    for partition in range(partition_count):
        left, right = (
            _read_hash_partition(run, columns, partition, partition_count)
            for run in (first, second)
        )
        if not len(right["id"]):
            continue
        indices = np.searchsorted(right["id"], left["id"]).clip(max=len(right["id"]) - 1)
        is_match = np.all([right[key][indices] == left[key] for key in ("id", *columns[1:])], 0)
        indices = indices[is_match]
        is_disagreement = left["prediction"][is_match] != right["prediction"][indices]
        yield left["id"][is_match], left["rank"][is_match], right["rank"][indices], is_disagreement


def _read_hash_partition(
    run: StoredRun, columns: list[str], partition: int, partition_count: int
) -> dict[str, np.ndarray]:
    """Return the id hashes, rank indices and `columns` of one partition, sorted by id hash."""
    chunks = []
    for rank_indices, batch in iter_ranking_batches(run, ["id", *columns]):
        hashes = hash_ids(batch["id"])
        in_partition = hashes % np.uint64(partition_count) == partition
        arrays = [hashes, rank_indices, *(batch[name].to_numpy() for name in columns)]
        chunks.append([array[in_partition] for array in arrays])
    arrays = [np.concatenate(parts) for parts in zip(*chunks, strict=True)]
    order = np.argsort(arrays[0])
    return {
        name: array[order] for name, array in zip(["id", "rank", *columns], arrays, strict=True)
    }


def _agree_beyond_chance(
    first: StoredRun, second: StoredRun, agreement_count: int, shared_count: int
) -> bool:
    """Return whether the predictions are correlated, which equal ids alone do not show."""
    chance_agreement = compute_class_distribution(first) @ compute_class_distribution(second)
    sampling_error = 4 * np.sqrt(chance_agreement * (1 - chance_agreement) / shared_count)
    # The test has no power on a small pool.
    return (
        sampling_error > 0.25 or agreement_count / shared_count >= chance_agreement + sampling_error
    )


def compute_class_distribution(run: StoredRun) -> np.ndarray:
    """Return each class's fraction of the predictions."""
    counts = np.zeros(run.facts.origin.class_count)
    for _, batch in iter_ranking_batches(run, ["prediction"]):
        counts += np.bincount(batch["prediction"].to_numpy(), minlength=len(counts))
    return counts / run.facts.ranked


def have_same_classes(first: ModelMetadata, second: ModelMetadata) -> bool:
    """Return whether the class counts are equal, and the names too where both have them."""
    names = {first.classes, second.classes} - {None}
    return first.class_count == second.class_count and len(names) <= 1
