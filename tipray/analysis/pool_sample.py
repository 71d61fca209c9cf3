"""The bounded part of a run that slices, drift and the report are computed from."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from tipray.analysis.embedding import Embedding
from tipray.analysis.rows import RowAttributes
from tipray.data.batch import FEATURES, PROPERTIES, Batch
from tipray.data.classes import UNLABELLED
from tipray.data.columns import find_text_column
from tipray.data.ids import hash_ids
from tipray.labelling.label_index import LabelIndex, compute_membership_mask, iter_ranking_batches
from tipray.ranking.method import AdaptiveScorer
from tipray.ranking.registry import DEFAULT_METHOD, fit_method
from tipray.runs.lineage import INPUT_KEY_COLUMN
from tipray.runs.stored_run import StoredRun

MAX_RANDOM_ROWS = 40_000
MAX_TEXT_ROWS = 15_000
MAX_LOGIT_COUNT = 1 << 24
TOP_ROW_COUNT = 2_000
TEXT_DETECTION_ROWS = 200


@dataclass(frozen=True, eq=False)
class PoolSample:
    """A random sample, the top-ranked rows, and the rows that were selected or labelled.

    Every array has one value a row, in rank order. The ranking and the pool are read once.

    Attributes
    ----------
    random_indices
        The indices of the uniform random sample, in random order. It does not depend on labels.
    top_rank_count
        Every rank index below this is present.
    labels
        Class indices, ``NO_CLASS`` or ``UNLABELLED``.
    reference, reference_split
        The monitor's labelled outputs and the name of their split, or None.
    """

    run: StoredRun
    label_index: LabelIndex
    rows: RowAttributes
    outputs: Batch
    rank_indices: np.ndarray
    random_indices: np.ndarray
    top_rank_count: int
    labels: np.ndarray
    embedding: Embedding
    reference: Batch | None
    reference_split: str | None

    @classmethod
    def from_run(cls, run: StoredRun, label_index: LabelIndex) -> PoolSample:
        text_column = find_text_column(run.ranking(TEXT_DETECTION_ROWS))
        max_count = min(
            MAX_TEXT_ROWS if text_column else MAX_RANDOM_ROWS,
            MAX_LOGIT_COUNT // run.facts.origin.class_count,
        )
        recorded = label_index.rank_indices
        recorded = recorded[:: max(-(-len(recorded) // max_count), 1)]
        top_rank_count = min(TOP_ROW_COUNT + len(recorded), max_count)
        required = np.union1d(recorded, np.arange(top_rank_count))
        max_hash = int(min(max_count / run.facts.ranked * 2**64, 2**64 - 1))
        tables, rank_parts = [], []
        for ranks, batch in iter_ranking_batches(run, [*run.columns, INPUT_KEY_COLUMN]):
            is_kept = hash_ids(batch["id"], "sample") <= max_hash
            is_kept |= compute_membership_mask(ranks, required)
            tables.append(batch.filter(is_kept))
            rank_parts.append(ranks[is_kept])
        table, rank_indices = pa.concat_tables(tables), np.concatenate(rank_parts)

        scorer = fit_method(DEFAULT_METHOD, run.monitor)
        evidence_names = {FEATURES, PROPERTIES, *scorer.evidence_names}
        outputs = run.pool.take(table["row"].to_numpy(), tuple(sorted(evidence_names)))
        if len(outputs) < len(table):  # rows whose evidence is not finite
            is_usable = np.isin(table["row"].to_numpy(), outputs.row_indices)
            table, rank_indices = table.filter(is_usable), rank_indices[is_usable]
        hashes = hash_ids(table["id"], "sample")
        random_indices = np.argsort(hashes)[: np.sum(hashes <= max_hash)]

        monitor, reference, split = run.monitor, None, None
        if monitor is not None:
            split = "validation" if "validation" in monitor.splits else "train"
            reference = getattr(monitor, split)
        fit_batch = reference or outputs.take(random_indices)
        widths = {
            None if batch.features is None else batch.features.shape[1:]
            for batch in (outputs, fit_batch)
        }
        uses_features = len(widths) == 1 and None not in widths
        embedding = Embedding.fit(fit_batch, uses_features=uses_features)
        rows = RowAttributes.from_ranking(table.combine_chunks(), text_column, outputs, embedding)

        labels = np.full(len(table), UNLABELLED)
        _, own, indexed = np.intersect1d(rank_indices, label_index.rank_indices, True, True)
        labels[own] = label_index.labels[indexed]
        return cls(
            run,
            label_index,
            rows,
            outputs,
            rank_indices,
            random_indices,
            top_rank_count,
            labels,
            embedding,
            reference,
            split,
        )

    @cached_property
    def is_random(self) -> np.ndarray:
        return np.bincount(self.random_indices, minlength=len(self.rows)).astype(bool)

    @cached_property
    def predictions(self) -> np.ndarray:
        return self.rows.table["prediction"].to_numpy()

    @property
    def is_labelled(self) -> np.ndarray:
        return self.labels != UNLABELLED

    @cached_property
    def reference_rows(self) -> RowAttributes | None:
        """The monitor's labelled rows, with the same derived columns and embedding."""
        if self.reference is None:
            return None
        table = pa.table({"prediction": self.reference.logits.argmax(1)})
        return RowAttributes.from_ranking(table, None, self.reference, self.embedding)

    @cached_property
    def error_probabilities(self) -> np.ndarray:
        """The default method's scores: the run's own, or those of the method adapted here."""
        if self.run.facts.method == DEFAULT_METHOD:
            return self.rows.table["score"].to_numpy()
        return self.compute_error_probabilities(np.ones(len(self.rows), bool))

    def compute_error_probabilities(self, mask: np.ndarray) -> np.ndarray:
        """Score the rows in `mask` with the default method, adapted to those rows alone."""
        scorer = fit_method(DEFAULT_METHOD, self.run.monitor)
        if isinstance(scorer, AdaptiveScorer):
            indices = self.random_indices[mask[self.random_indices]][: scorer.sample_size]
            scorer = scorer.adapt(self.outputs.take(indices))
        batch = self.outputs if mask.all() else self.outputs.take(np.flatnonzero(mask))
        return np.asarray(scorer.score(batch).score, np.float64)

    def format_class_name(self, index: int) -> str:
        names = self.run.facts.origin.classes
        return names[index] if names else f"class {index}"
