"""A pool with its true classes, as `fit` uses it."""

from dataclasses import dataclass, replace

import numpy as np

from tipray.core.concurrency import Mapper, map_in_threads
from tipray.core.errors import TiprayError
from tipray.core.logging import get_logger
from tipray.core.progress import track_progress
from tipray.data.batch import Batch
from tipray.data.classes import UNLABELLED, ClassVocabulary
from tipray.data.content_hash import CONTENT_HASH_COLUMN, find_overlap
from tipray.data.ids import hash_ids
from tipray.data.pool import Pool, Shard
from tipray.pipeline.failures import FailureCounter, order_probe_shards_first
from tipray.readers.ground_truth import (
    diagnose_label_mismatch,
    read_pool_labels,
    resolve_true_classes,
)

logger = get_logger(__name__)

REFERENCE_SAMPLE_ROWS = 50_000
MAX_REFERENCE_LOGITS = 1 << 27


@dataclass(frozen=True, eq=False)
class LabelledPool:
    """A pool with one class index per row in `labels` and `prediction`. Negative excludes a row."""

    pool: Pool
    labels: np.ndarray
    prediction: np.ndarray
    content_hashes: np.ndarray

    @classmethod
    def from_pool(
        cls, pool: Pool, check_accuracy: bool = True, mapper: Mapper = map_in_threads
    ) -> LabelledPool:
        """Read the labels and predictions of `pool`."""
        prediction = np.empty(pool.row_count, np.int32)
        content_hashes = np.zeros(pool.row_count, np.uint64)
        failure_counter = FailureCounter(pool.name, pool.row_count)
        with track_progress("Reading", pool.row_count) as advance:
            for start, shard_prediction, shard_hashes, reasons in mapper(
                _predict_shard, order_probe_shards_first(pool.shards)
            ):
                prediction[start : start + len(shard_prediction)] = shard_prediction
                content_hashes[start : start + len(shard_hashes)] = shard_hashes
                failure_counter.add(len(shard_prediction), reasons)
                advance(len(shard_prediction))
        origin = pool.origin
        classes = ClassVocabulary(origin.class_count, origin.classes)
        labels, class_names = resolve_true_classes(
            read_pool_labels(pool),
            pool.read_ids(),
            classes,
            prediction,
            pool.name,
            pool.label_names,
        )
        labels[prediction < 0] = UNLABELLED
        if not (is_usable := labels >= 0).any():
            raise TiprayError(f"{pool.name} has no usable row with a label")
        if not is_usable.all():
            failed_count = failure_counter.reasons.total()
            logger.warning(
                f"Left out of {pool.name}: {failed_count:,} failed rows, "
                f"{np.sum(~is_usable) - failed_count:,} with no class."
            )
        if check_accuracy:
            check_label_agreement(
                labels[is_usable], prediction[is_usable], origin.class_count, pool.name
            )
        return cls(
            replace(pool, origin=replace(origin, classes=origin.classes or class_names)),
            labels,
            prediction,
            content_hashes,
        )

    def get_labelled_hashes(self) -> np.ndarray:
        """Return the sorted content hashes of the rows that are not excluded."""
        return np.sort(self.content_hashes[self.labels >= 0])

    def exclude_rows_of(self, training: LabelledPool) -> LabelledPool:
        """Return this held-out pool without the rows that are also in `training`."""
        row_indices = np.flatnonzero(self.labels >= 0)
        is_shared = find_overlap(
            self.content_hashes[row_indices],
            training.get_labelled_hashes(),
            self.pool.origin.hash_source,
        )
        if is_shared.all():
            raise TiprayError(
                f"all {len(row_indices):,} rows of {self.pool.name} are also in `train=`: set "
                "`validation=` to data that the model was not trained on"
            )
        if is_shared.any():
            logger.warning(
                f"Left out {is_shared.sum():,} of the {len(row_indices):,} rows of "
                f"{self.pool.name}, because they are also training rows."
            )
        labels = self.labels.copy()
        labels[row_indices[is_shared]] = UNLABELLED
        return replace(self, labels=labels)

    def count_rows_and_errors(self) -> dict[str, int]:
        """Return the counts that a monitor stores for this split."""
        is_usable = self.labels >= 0
        return {
            "rows": int(is_usable.sum()),
            "errors": int(np.sum(is_usable & (self.labels != self.prediction))),
        }

    def draw_reference_sample(self, seed: int) -> Batch:
        """Return about ``REFERENCE_SAMPLE_ROWS`` shuffled rows, stratified by class."""
        hashes = hash_ids(self.pool.read_ids(), f"reference {seed}")
        row_indices = np.flatnonzero(self.labels >= 0)
        row_indices = row_indices[np.argsort(hashes[row_indices])]
        sample_size = min(
            REFERENCE_SAMPLE_ROWS, MAX_REFERENCE_LOGITS // self.pool.origin.class_count
        )
        if len(row_indices) > sample_size:
            labels = self.labels[row_indices]
            class_sizes = np.bincount(labels)
            by_class = np.argsort(labels, kind="stable")
            index_in_class = np.arange(len(row_indices)) - np.repeat(
                np.cumsum(class_sizes) - class_sizes, class_sizes
            )
            is_sampled = index_in_class < np.repeat(
                class_sizes * sample_size / len(row_indices), class_sizes
            )
            row_indices = row_indices[np.sort(by_class[is_sampled])]
        sample = self.pool.take(row_indices)
        evidence = {
            name: array.astype(np.float32) if array.itemsize > 4 else array
            for name, array in sample.evidence.items()
        }
        predictions = sample.predictions if sample.has_deployed_predictions else None
        labels = self.labels[sample.row_indices]
        return Batch.from_arrays(sample.logits, labels, predictions=predictions, **evidence)


def _predict_shard(shard: Shard) -> tuple[int, np.ndarray, np.ndarray, list[str]]:
    prediction, reasons = np.full(shard.row_count, -1, np.int32), []
    hashes = np.zeros(shard.row_count, np.uint64)
    for batch, failed_rows in shard.iter_batches():
        prediction[batch.row_indices - shard.start] = batch.predictions
        hashes[batch.row_indices - shard.start] = batch.table[CONTENT_HASH_COLUMN].to_numpy()
        reasons += failed_rows["reason"].to_pylist()
    return shard.start, prediction, hashes, reasons


def check_label_agreement(
    labels: np.ndarray, prediction: np.ndarray, class_count: int, name: str
) -> None:
    """Raise if `labels` and `prediction` agree too rarely to index the same classes."""
    if diagnosis := diagnose_label_mismatch(labels, prediction, class_count):
        raise TiprayError(
            f"on {name}, {diagnosis}. If the model is that inaccurate, pass `check_accuracy=False`"
        )
