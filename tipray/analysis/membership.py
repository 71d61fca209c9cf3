"""Evaluate slices on every row of a run, and not only on its sample."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from tipray.analysis.conditions import Condition, WordCondition, compute_conjunction
from tipray.analysis.pool_sample import PoolSample
from tipray.analysis.rows import TEXT_LENGTH, RowAttributes
from tipray.data.batch import FEATURES, PROPERTIES
from tipray.labelling.label_index import iter_ranking_batches

MAX_CHEAP_VALUE_COUNT = 1 << 25
MAX_CHEAP_TEXT_ROWS = 50_000


def is_cheap_to_evaluate(sample: PoolSample, conditions: Sequence[Condition]) -> bool:
    """Return whether `compute_rank_masks` takes no more than about a second for `conditions`."""
    row_count = sample.run.facts.ranked
    if any(condition.needs_outputs for condition in conditions):
        width = sample.outputs.logits.shape[1] + len(sample.embedding.mean)
        return row_count * width <= MAX_CHEAP_VALUE_COUNT
    has_words = any(isinstance(condition, WordCondition) for condition in conditions)
    return not has_words or row_count <= MAX_CHEAP_TEXT_ROWS


def expand_to_ranks(sample: PoolSample, mask: np.ndarray) -> np.ndarray:
    """Return a mask over the run's ranks, which is false outside the sample."""
    rank_mask = np.zeros(sample.run.facts.ranked, bool)
    rank_mask[sample.rank_indices[mask]] = True
    return rank_mask


def compute_rank_masks(
    sample: PoolSample, definitions: Sequence[Sequence[Condition]]
) -> list[np.ndarray]:
    """Return a mask over the run's ranks for each conjunction in `definitions`."""
    run, text_column = sample.run, sample.rows.text_column
    if len(sample.rows) == run.facts.ranked or not definitions:
        return [compute_conjunction(conditions, sample.rows) for conditions in definitions]
    masks = np.ones((len(definitions), run.facts.ranked), bool)
    numbered = [
        (index, condition)
        for index, conditions in enumerate(definitions)
        for condition in conditions
    ]
    on_outputs = [(index, condition) for index, condition in numbered if condition.needs_outputs]
    on_ranking = [
        (index, condition) for index, condition in numbered if not condition.needs_outputs
    ]
    columns = {
        text_column if condition.column == TEXT_LENGTH else condition.column
        for _, condition in on_ranking
    }
    class_columns = ["row", "prediction", "suggested"] * bool(on_outputs)
    class_columns = [column for column in class_columns if column in run.columns]
    class_tables = []
    for ranks, batch in iter_ranking_batches(run, [*filter(None, columns), *class_columns]):
        rows = RowAttributes.from_ranking(batch, text_column)
        for index, condition in on_ranking:
            masks[index, ranks] &= condition.compute_mask(rows)
        class_tables.append(batch.select(class_columns))
    if not on_outputs:
        return list(masks)

    classes = pa.concat_tables(class_tables).combine_chunks()
    rank_by_row = np.full(run.pool.row_count, -1)
    rank_by_row[classes["row"].to_numpy()] = np.arange(len(classes))
    is_evaluated = np.zeros(run.facts.ranked, bool)
    for outputs in run.pool.iter_batches((FEATURES, PROPERTIES)):
        ranks = rank_by_row[outputs.row_indices]
        if ranks.min() < 0:
            outputs, ranks = outputs.take(np.flatnonzero(ranks >= 0)), ranks[ranks >= 0]
        rows = RowAttributes.from_ranking(classes.take(ranks), None, outputs, sample.embedding)
        is_evaluated[ranks] = True
        for index, condition in on_outputs:
            masks[index, ranks] &= condition.compute_mask(rows)
    masks[[index for index, _ in on_outputs]] &= is_evaluated
    return list(masks)
