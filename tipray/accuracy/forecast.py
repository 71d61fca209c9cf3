"""Label-free error probabilities of a run's rows, from the default method."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from tipray.data.batch import Batch
from tipray.labelling.label_index import LabelIndex, iter_ranking_batches
from tipray.ranking.method import AdaptiveScorer, Scorer
from tipray.ranking.registry import DEFAULT_METHOD, fit_method
from tipray.runs.stored_run import StoredRun

MAX_SAMPLE_ROWS = 100_000  # a standard error under 0.2 points
MAX_SAMPLE_VALUES = 1 << 25
MAX_SCORE_ROWS = 1 << 22
ALTERNATIVE_TEMPERATURE = 1.5  # networks are overconfident about the runner-up too
EMPTY_INDICES = np.zeros(0, np.int64)

type Confusions = tuple[np.ndarray, np.ndarray, np.ndarray]  # predictions, labels and row counts


def get_sample_size(run: StoredRun) -> int:
    """Return the number of rows whose logits may be held in memory."""
    return min(MAX_SAMPLE_ROWS, MAX_SAMPLE_VALUES // run.facts.origin.class_count)


@dataclass(eq=False)
class Forecaster:
    """Error probabilities for an even sample of the ranking, which is all of a small run's."""

    run: StoredRun
    columns: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        self._adapted: tuple[Scorer, Batch] | None = None

    @cached_property
    def rows(self) -> tuple[np.ndarray, np.ndarray, pa.Table]:
        """Return the sample's rank indices, error probabilities, and columns of the ranking."""
        columns = ["row", "prediction", *self.columns]
        if self.run.facts.method == DEFAULT_METHOD:
            step = -(-self.run.facts.ranked // MAX_SCORE_ROWS)
            table = pa.concat_tables(
                batch.filter(rank_indices % step == 0)
                for rank_indices, batch in iter_ranking_batches(self.run, [*columns, "score"])
            )
            return np.arange(len(table)) * step, table["score"].to_numpy(), table
        scorer, sample = self._adapted or self.adapt_default_scorer()[:2]
        index = LabelIndex.from_run(self.run, extra_ids=sample.ids, columns=columns)
        indices = index.find_ids(sample.ids)
        order = np.flatnonzero(indices >= 0)
        order = order[np.argsort(indices[order])]
        probability = scorer.score(sample).score[order] if len(order) else np.zeros(0)
        return index.rank_indices[indices[order]], probability, index.table.take(indices[order])

    def adapt_default_scorer(
        self, extra_row_indices: np.ndarray = EMPTY_INDICES
    ) -> tuple[Scorer, Batch, Batch]:
        """Return the adapted default scorer, its sample, and the rows `extra_row_indices`.

        They share one pass over the pool, which takes seconds for a wide Parquet file.
        """
        scorer, pool = fit_method(DEFAULT_METHOD, self.run.monitor), self.run.pool
        sample_size = (
            scorer.sample_size if isinstance(scorer, AdaptiveScorer) else get_sample_size(self.run)
        )
        sample_indices = pool.sample_row_indices(sample_size)
        outputs = pool.take(np.union1d(sample_indices, extra_row_indices), scorer.evidence_names)
        sample = outputs.select_pool_rows(sample_indices)
        if isinstance(scorer, AdaptiveScorer):
            scorer = scorer.adapt(sample)
        self._adapted = scorer, sample
        return scorer, sample, outputs.select_pool_rows(extra_row_indices)

    def forecast_confusions(self, label_index: LabelIndex) -> Confusions:
        """Return predictions, true classes and expected row counts. Pairs may repeat.

        Labelled rows count by their labels. Another row's error probability goes to the likeliest
        class other than its prediction.
        """
        is_labelled = label_index.is_labelled
        labelled = label_index.predictions[is_labelled], label_index.labels[is_labelled]
        rank_indices, probability, table = self.rows
        indices = np.flatnonzero(~np.isin(rank_indices, label_index.rank_indices[is_labelled]))
        if not len(indices):
            return *labelled, np.ones(is_labelled.sum())
        indices = indices[:: -(-len(indices) // get_sample_size(self.run))]
        predictions = table["prediction"].to_numpy()[indices]
        logits = self.run.pool.take(table["row"].to_numpy()[indices], ()).logits
        alternatives = compute_alternative_probabilities(logits, predictions).argmax(1)
        weight = (self.run.facts.ranked - is_labelled.sum()) / len(indices)
        error_counts = weight * probability[indices].astype(np.float64)
        return (
            np.concatenate([labelled[0], predictions, predictions]),
            np.concatenate([labelled[1], predictions, alternatives]),
            np.concatenate([np.ones(is_labelled.sum()), weight - error_counts, error_counts]),
        )


def compute_alternative_probabilities(logits: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    """Return each class's probability of being the true one, given that `predictions` is wrong."""
    scaled = np.maximum(logits, -1e30) / np.float32(ALTERNATIVE_TEMPERATURE)
    scaled[np.arange(len(scaled)), predictions] = -np.inf
    probabilities = np.exp(scaled - scaled.max(1, keepdims=True))
    return probabilities / probabilities.sum(1, keepdims=True)
