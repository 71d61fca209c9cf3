"""Query strategies: the likeliest errors, and the rows of highest ensemble entropy."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from tipray.core.concurrency import map_in_threads
from tipray.labelling.label_index import LabelIndex, compute_membership_mask, iter_ranking_batches
from tipray.ranking.method import LabelFeedbackScorer
from tipray.ranking.mlp_ensemble.scorer import load_or_train_ensemble
from tipray.runs.stored_run import StoredRun

# Listed by name, so that other methods are not fitted only to check their protocol.
LABEL_FEEDBACK_METHODS = ("auto",)
MIN_CANDIDATE_COUNT = 20_000
CANDIDATES_PER_LABEL = 10
MAX_VALUES_IN_MEMORY = 1 << 26  # logits and features held at once


def select_likely_errors(
    run: StoredRun,
    label_index: LabelIndex,
    excluded_mask: np.ndarray,
    budget: int,
    per_class: int | None,
    columns: Sequence[str],
    rank_mask: np.ndarray | None = None,
) -> pa.Table:
    """Return the top `budget` rows, without the rows of `label_index` in `excluded_mask`.

    A scorer that learns from labels first reorders a larger set of candidates. `rank_mask`
    restricts the selection to a subset of the ranking.
    """
    excluded_ranks = label_index.rank_indices[excluded_mask]
    scorer = run.get_scorer() if run.facts.method in LABEL_FEEDBACK_METHODS else None
    columns = [*columns, "row", "prediction"]
    if scorer is None or not isinstance(scorer, LabelFeedbackScorer):
        return read_top_ranked_rows(run, excluded_ranks, budget, per_class, columns, rank_mask)
    probe = next(run.pool.head(1).iter_batches(scorer.evidence_names), None)
    evidence = probe.evidence.values() if probe else ()
    max_row_count = MAX_VALUES_IN_MEMORY // (
        run.facts.origin.class_count + sum(array.size for array in evidence)
    )
    candidate_count = max(
        min(max(MIN_CANDIDATE_COUNT, CANDIDATES_PER_LABEL * budget), max_row_count), budget
    )
    top_rows = read_top_ranked_rows(
        run,
        excluded_ranks,
        candidate_count,
        per_class and per_class * candidate_count // budget,
        columns,
        rank_mask,
    )
    if not len(top_rows) or candidate_count > max_row_count:  # too large to reorder in memory
        return top_rows

    labelled_indices = np.flatnonzero(label_index.is_labelled)
    label_count = min(len(labelled_indices), max_row_count)
    positions = np.linspace(0, len(labelled_indices) - 1, label_count).astype(np.int64)
    labelled_indices = labelled_indices[positions]
    row_indices = np.append(
        top_rows["row"].to_numpy(), label_index.table["row"].to_numpy()[labelled_indices]
    )
    outputs = run.pool.take(row_indices, scorer.evidence_names)
    candidates = outputs.take(np.arange(len(top_rows)))
    labelled = outputs.take(np.arange(len(top_rows), len(row_indices))).with_labels(
        label_index.labels[labelled_indices].astype(np.int64)
    )
    top_rows = top_rows.take(scorer.rank_candidates(candidates, labelled, budget))
    if per_class:
        remaining_quota = np.full(run.facts.origin.class_count, per_class)
        top_rows = top_rows.filter(
            _apply_class_quota(top_rows["prediction"].to_numpy(), remaining_quota)
        )
    return top_rows[:budget]


def read_top_ranked_rows(
    run: StoredRun,
    excluded_ranks: np.ndarray,
    row_count: int,
    per_class: int | None,
    columns: Sequence[str],
    rank_mask: np.ndarray | None = None,
) -> pa.Table:
    """Return the top `row_count` rows outside `excluded_ranks`, at most `per_class` a class."""
    remaining_quota, parts = np.full(run.facts.origin.class_count, per_class or row_count), []
    for rank_indices, batch in iter_ranking_batches(run, columns):
        eligible_indices = np.flatnonzero(~compute_membership_mask(rank_indices, excluded_ranks))
        if rank_mask is not None:
            eligible_indices = eligible_indices[rank_mask[rank_indices[eligible_indices]]]
        if per_class:
            eligible_indices = eligible_indices[
                _apply_class_quota(
                    batch["prediction"].to_numpy()[eligible_indices], remaining_quota
                )
            ]
        parts.append(batch.take(eligible_indices[:row_count]))
        row_count -= len(parts[-1])
        if not (row_count and remaining_quota.any()):
            break
    return pa.concat_tables(parts)


def _apply_class_quota(classes: np.ndarray, remaining_quota: np.ndarray) -> np.ndarray:
    """Return a mask of each class's first rows, and subtract them from `remaining_quota`."""
    candidate_indices = np.flatnonzero(remaining_quota[classes] > 0)
    order = candidate_indices[np.argsort(classes[candidate_indices], kind="stable")]
    sorted_classes = classes[order]
    mask = np.zeros(len(classes), bool)
    mask[order] = (
        np.arange(len(order)) - np.searchsorted(sorted_classes, sorted_classes)
        < remaining_quota[sorted_classes]
    )
    remaining_quota -= np.bincount(classes[mask], minlength=len(remaining_quota))
    return mask


def select_most_uncertain(
    run: StoredRun,
    label_index: LabelIndex,
    excluded_mask: np.ndarray,
    budget: int,
    columns: Sequence[str],
) -> pa.Table:
    """Return the rows with the highest mean entropy over the ensemble (Shao et al., 2020)."""
    ensemble, excluded_rows = (
        load_or_train_ensemble(run.monitor),
        label_index.table["row"].to_numpy()[excluded_mask],
    )

    def keep_top_entropy(tables: Sequence[pa.Table]) -> pa.Table:
        table = pa.concat_tables(tables)
        return table.take(np.argsort(-table["entropy"].to_numpy(), kind="stable")[:budget])

    top_tables: list[pa.Table] = []
    for batch in run.pool.iter_batches():
        parts = np.array_split(batch.logits, -(-len(batch) // (1 << 14)))
        entropy = np.concatenate(list(map_in_threads(ensemble.compute_entropy, parts)))
        table = batch.table.select(columns).append_column("entropy", pa.array(entropy))
        top_tables = [
            keep_top_entropy(
                [*top_tables, table.filter(~np.isin(batch.row_indices, excluded_rows))]
            )
        ]
    return top_tables[0]
