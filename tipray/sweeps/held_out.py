"""Held-out rows: a selection split chooses the best trial, and a test split evaluates it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from tipray.core.errors import TiprayError
from tipray.core.logging import get_logger
from tipray.data.batch import ALL_EVIDENCE, Batch
from tipray.data.classes import UNLABELLED
from tipray.data.content_hash import find_overlap
from tipray.data.ids import hash_ids
from tipray.pipeline.labelled_pool import MAX_REFERENCE_LOGITS, LabelledPool
from tipray.ranking.method import Scores
from tipray.ranking.metrics import compute_atpf
from tipray.ranking.order import compute_rank_order
from tipray.store.monitor import SPLITS

logger = get_logger(__name__)

MAX_EVALUATION_ROWS = 100_000


@dataclass(frozen=True)
class EvaluationSplit:
    """Unlabelled rows for a scorer, and whether the prediction on each is an error."""

    batch: Batch
    is_error: np.ndarray

    def compute_atpf(self, scores: Scores) -> float:
        """Return the ATPF of the ranking by `scores`."""
        keys = {
            "score": scores.score,
            "gini": scores.scan.uncertainty["gini"],
            "id": self.batch.ids,
        }
        return compute_atpf(self.is_error[compute_rank_order(pa.table(keys))])

    def compute_absolute_error(self, accuracy_estimate: float) -> float:
        """Return the absolute error of `accuracy_estimate`, in percentage points."""
        return float(100 * abs(accuracy_estimate - (1 - self.is_error.mean())))


def choose_evaluation_pools(
    splits: dict[str, LabelledPool], fit_name: str, seed: int
) -> tuple[LabelledPool, list[LabelledPool]]:
    """Return the rows of ``splits[fit_name]`` to fit trials on, and pools that share none."""
    pools = [data for name, data in splits.items() if name not in SPLITS]
    if pools:
        seen = [splits[name] for name in SPLITS if name in splits and name in ("train", fit_name)]
        return splits[fit_name], [_remove_seen_rows(data, seen) for data in pools]
    if fit_name == "train":  # the validation split was read without the training rows
        return splits["train"], [splits["validation"]]
    fit_data, holdout_data = split_fit_and_holdout(splits["validation"], seed)
    return fit_data, [holdout_data]


def remove_test_rows(
    data: LabelledPool, pools: Sequence[LabelledPool], test_splits: Sequence[EvaluationSplit]
) -> LabelledPool:
    """Return `data` without the rows that are in `test_splits`, the test splits of `pools`."""
    for pool, split in zip(pools, test_splits, strict=True):
        indices = split.batch.row_indices
        if pool.pool.fingerprint != data.pool.fingerprint:
            indices = _find_shared_rows(data, np.sort(pool.content_hashes[indices]))
        data = _remove_labels(data, indices)
    return data


def _remove_seen_rows(data: LabelledPool, seen_pools: Sequence[LabelledPool]) -> LabelledPool:
    for seen in seen_pools:
        indices = _find_shared_rows(data, seen.get_labelled_hashes())
        data = _remove_labels(data, indices)
        if data.pool.fingerprint == seen.pool.fingerprint or not (data.labels >= 0).any():
            raise TiprayError(
                f"{data.pool.name} cannot evaluate trials that were fitted on it: its rows are in "
                f"{seen.pool.name}. Pass held-out rows in `pools=`"
            )
        if len(indices):
            logger.warning(
                f"Left out {len(indices):,} rows of {data.pool.name}, because they are also in "
                f"{seen.pool.name}."
            )
    return data


def _find_shared_rows(data: LabelledPool, sorted_hashes: np.ndarray) -> np.ndarray:
    """Return the indices of the labelled rows whose content hash is in `sorted_hashes`."""
    indices = np.flatnonzero(data.labels >= 0)
    hash_source = data.pool.origin.hash_source
    return indices[find_overlap(data.content_hashes[indices], sorted_hashes, hash_source)]


def _remove_labels(data: LabelledPool, row_indices: np.ndarray) -> LabelledPool:
    """Return `data` with the rows at `row_indices` unlabelled, so that no fit reads them."""
    labels = data.labels.copy()
    labels[row_indices] = UNLABELLED
    return replace(data, labels=labels)


def split_fit_and_holdout(data: LabelledPool, seed: int) -> tuple[LabelledPool, LabelledPool]:
    """Return one half of the labelled rows to fit on, and the other half to hold out."""
    fit_indices, holdout_indices = _split_stratified(data, seed)
    return _remove_labels(data, holdout_indices), _remove_labels(data, fit_indices)


def create_evaluation_splits(
    data: LabelledPool, seed: int
) -> tuple[EvaluationSplit, EvaluationSplit]:
    """Return the selection split of `data`, with logits only, and its test split."""

    def read_split(row_indices: np.ndarray, evidence_names: Sequence[str]) -> EvaluationSplit:
        batch = data.pool.take(np.sort(row_indices), evidence_names)
        is_error = (data.labels != data.prediction)[batch.row_indices]
        if not is_error.any():
            raise TiprayError(
                f"{data.pool.name} has too few errors to compare options: a held-out split of "
                f"{len(batch):,} rows has none. Pass more rows in `validation=` or `pools=`"
            )
        return EvaluationSplit(batch, is_error)

    max_row_count = min(MAX_EVALUATION_ROWS, MAX_REFERENCE_LOGITS // data.pool.origin.class_count)
    selection_indices, test_indices = _split_stratified(data, seed, max_row_count)
    return read_split(selection_indices, ()), read_split(test_indices, ALL_EVIDENCE)


def _split_stratified(
    data: LabelledPool, seed: int, max_row_count: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Split the labelled rows by a hash of the id into two halves with equal error counts."""
    indices = np.flatnonzero(data.labels >= 0)
    hashes = hash_ids(data.pool.read_ids(), f"sweep {seed}")
    indices = indices[np.argsort(hashes[indices])][:max_row_count]
    indices = indices[np.argsort(data.labels[indices] != data.prediction[indices], kind="stable")]
    return indices[::2], indices[1::2]
