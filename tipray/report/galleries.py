"""Select the inputs that the report shows."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tipray.analysis.pool_sample import PoolSample
from tipray.analysis.rows import ALTERNATIVE_CLASS
from tipray.labelling.label_index import LabelIndex, compute_membership_mask, iter_ranking_batches
from tipray.runs.lineage import INPUT_KEY_COLUMN
from tipray.runs.stored_run import StoredRun

SUSPECTS, SAMPLE, FOUND, EXAMPLES = "suspects", "sample", "found", "examples"
DUPLICATE_OF = "duplicate_of"
MAX_GALLERY_ROWS = 1_000
MAX_FOUND_ROWS = 25_000
GROUP_EXAMPLE_COUNT = 24
CLASS_EXAMPLE_COUNT, MAX_CLASS_EXAMPLES = 12, 2_000
DUPLICATE_SCAN_ROWS = 1 << 12


@dataclass
class GalleryRows:
    """The ranking rows of each gallery.

    Attributes
    ----------
    label_index
        It has the columns `get_card_columns`.
    total_counts
        The number of rows that each gallery would have without a limit.
    blind_ranks
        The rank indices that wait for a label in a sample. Seeing a prediction biases a label, so
        they are in no other gallery.
    """

    run: StoredRun
    label_index: LabelIndex
    blind_ranks: np.ndarray
    tables: dict[str, pa.Table] = field(default_factory=dict)
    total_counts: dict[str, int] = field(default_factory=dict)

    @classmethod
    def from_run(cls, run: StoredRun, suspect_count: int) -> GalleryRows:
        """Select the sample, the errors found, and the suspects.

        The suspects are the rows selected for ``errors``, then the top of the ranking.
        """
        label_index = LabelIndex.from_run(run, columns=get_card_columns(run))
        table = label_index.table.select(get_card_columns(run))
        blind_goals = {selection.goal for selection in label_index.selections} - {"errors"}
        blind = label_index.get_pending_indices(*blind_goals)
        selected = label_index.get_pending_indices("errors")
        selected = selected[~np.isin(selected, blind)]
        errors = np.flatnonzero(label_index.correctness == 0)
        rows = cls(run, label_index, label_index.rank_indices[blind])
        rows.total_counts = {SUSPECTS: len(selected), SAMPLE: len(blind), FOUND: len(errors)}
        top_count = min(suspect_count, MAX_GALLERY_ROWS) - len(selected)
        errors = errors[:MAX_FOUND_ROWS]
        rows.tables = {
            SUSPECTS: pa.concat_tables(
                [table.take(selected[:MAX_GALLERY_ROWS]), *rows._iter_top_rows(top_count)]
            ),
            SAMPLE: table.take(blind[:MAX_GALLERY_ROWS]),
            FOUND: table.take(errors).append_column("label", [label_index.labels[errors]]),
            EXAMPLES: table[:0],
        }
        return rows

    def _iter_top_rows(self, row_count: int) -> Iterable[pa.Table]:
        """Yield the top rows that are not labelled or selected, one of each set of duplicates."""
        label_index = self.label_index
        goals = {selection.goal for selection in label_index.selections}
        is_excluded = label_index.is_labelled | label_index.get_selected_mask(*goals)
        seen = set(_get_duplicate_groups(label_index.table.filter(is_excluded)))
        columns = get_card_columns(self.run)
        for ranks, batch in iter_ranking_batches(self.run, columns) if row_count > 0 else ():
            batch = batch.select(columns).filter(
                ~compute_membership_mask(ranks, label_index.rank_indices[is_excluded])
            )
            for start in range(0, len(batch), DUPLICATE_SCAN_ROWS):
                part = batch.slice(start, DUPLICATE_SCAN_ROWS)
                indices = _take_unseen(_get_duplicate_groups(part), seen, row_count)
                yield part.take(pa.array(indices, pa.int64()))
                if not (row_count := row_count - len(indices)):
                    return

    def add_examples(
        self,
        sample: PoolSample,
        groups: Sequence[np.ndarray],
        confusions: Sequence[tuple[int, int]],
        classes: Sequence[int],
    ) -> None:
        """Add unlabelled rows, so that each of the page's filters has some to show.

        Parameters
        ----------
        groups
            For each slice and drift group, its indices into `sample`, the best example first.
        confusions
            Pairs of a predicted and an alternative class.
        classes
            Predicted classes, the most important first.
        """
        table = sample.rows.table
        is_eligible = ~sample.is_labelled & ~np.isin(sample.rank_indices, self.blind_ranks)
        alternatives = table[ALTERNATIVE_CLASS].to_numpy()
        class_count = min(CLASS_EXAMPLE_COUNT, max(MAX_CLASS_EXAMPLES // max(len(classes), 1), 1))
        requests = [(indices, GROUP_EXAMPLE_COUNT) for indices in groups]
        requests += [
            (
                np.flatnonzero((sample.predictions == predicted) & (alternatives == other)),
                CLASS_EXAMPLE_COUNT,
            )
            for predicted, other in confusions
        ]
        requests += [
            (np.flatnonzero(sample.predictions == index), class_count) for index in classes
        ]
        duplicate_groups = _get_duplicate_groups(table)
        seen = {
            *_get_duplicate_groups(self.tables[SUSPECTS]),
            *_get_duplicate_groups(table.filter(~is_eligible)),
        }
        chosen: list[int] = []
        for indices, count in requests:
            indices = indices[is_eligible[indices]]
            # Rows that already have a card count towards the request.
            distinct = indices[
                _take_unseen((duplicate_groups[index] for index in indices), set(), count)
            ]
            chosen.extend(
                distinct[_take_unseen((duplicate_groups[index] for index in distinct), seen, count)]
            )
        self.tables[EXAMPLES] = table.take(pa.array(chosen, pa.int64())).select(
            get_card_columns(self.run)
        )

    def count_duplicates(self) -> dict[str, list[int]]:
        """Return, for each suspect and example, how many other rows duplicate it."""
        if DUPLICATE_OF not in self.run.columns:
            return {}
        groups = {name: _get_duplicate_groups(self.tables[name]) for name in (SUSPECTS, EXAMPLES)}
        shown = pa.array([*groups[SUSPECTS], *groups[EXAMPLES]], self.label_index.table["id"].type)
        counts: Counter[object] = Counter()
        for _, batch in iter_ranking_batches(self.run, [DUPLICATE_OF]):
            originals = batch[DUPLICATE_OF].drop_null().cast(shown.type)
            counts.update(originals.filter(pc.is_in(originals, shown)).to_pylist())
        return {name: [counts[group] for group in values] for name, values in groups.items()}


def format_input_key(key: int) -> str:
    """Return `key` as a string, because JavaScript would round the number."""
    return f"{key:x}"


def get_card_columns(run: StoredRun) -> list[str]:
    return list(dict.fromkeys([*run.columns, INPUT_KEY_COLUMN]))


def _get_duplicate_groups(table: pa.Table) -> list[object]:
    """Return, for each row, the id of the row that it duplicates, or its own."""
    if DUPLICATE_OF not in table.column_names:
        return table["id"].to_pylist()
    return pc.coalesce(table[DUPLICATE_OF].cast(table["id"].type), table["id"]).to_pylist()


def _take_unseen(groups: Iterable[object], seen: set[object], count: int) -> list[int]:
    """Return the indices of the first `count` new values of `groups`, and add them to `seen`."""
    indices: list[int] = []
    for index, group in enumerate(groups):
        if len(indices) == count:
            break
        if group not in seen:
            seen.add(group)
            indices.append(index)
    return indices
