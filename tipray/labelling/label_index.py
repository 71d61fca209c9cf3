"""A run's records, joined to its ranking in one pass that keeps only the recorded rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tipray.core.logging import get_logger
from tipray.data.classes import UNLABELLED
from tipray.data.content_hash import find_indices
from tipray.data.ids import as_arrow_array, cast_ids
from tipray.runs.lineage import POOL_VERSION_COLUMN
from tipray.runs.pool_identity import (
    ID_DETECTION_ROWS,
    PoolDigests,
    get_sampled_version,
    is_compatible_record,
    starts_with_positional_ids,
)
from tipray.runs.records import CERTAINTY_STRATUM as CERTAINTY_STRATUM
from tipray.runs.records import decode_draws, get_keys
from tipray.runs.stored_run import StoredRun
from tipray.sampling.confidence_interval import StratifiedSample
from tipray.store.records import LABELS_DIRECTORY, SELECTIONS_DIRECTORY, Record

logger = get_logger(__name__)


@dataclass(frozen=True)
class SelectionRecord:
    """One batch that `select` returned.

    Attributes
    ----------
    row_indices, certainty_indices
        The selected rows, and those excluded from the draw, as indices into a ``LabelIndex``.
        Inputs that have since changed or left the pool are omitted.
    sample
        The design of `row_indices`, if they are a random sample.
    pool_version
        The sample's population is the ranked rows of this pool version and earlier ones.
    removed_count
        The number of drawn rows that were omitted. The others keep their weights.
    """

    header: dict[str, Any]
    row_indices: np.ndarray
    certainty_indices: np.ndarray
    sample: StratifiedSample | None
    pool_version: int = 0
    removed_count: int = 0

    @property
    def goal(self) -> str:
        return self.header["goal"]


@dataclass(frozen=True)
class LabelIndex:
    """The ranked rows that have been selected or labelled.

    Attributes
    ----------
    table
        Their columns of the ranking, in rank order.
    rank_indices
        Their indices in the ranking, from 0.
    labels
        Each row's latest class index, ``NO_CLASS`` or ``UNLABELLED``.
    pool_identity
        The digests that a new record stores, to be matched with this pool later.
    input_keys, pool_versions
        Each row's input key, and the pool version in which it arrived.
    version_row_counts
        The number of ranked rows of each pool version.
    """

    table: pa.Table
    rank_indices: np.ndarray
    labels: np.ndarray
    selections: list[SelectionRecord]
    pool_identity: dict[str, Any]
    input_keys: np.ndarray
    pool_versions: np.ndarray
    version_row_counts: np.ndarray

    @classmethod
    def from_run(
        cls, run: StoredRun, *, extra_ids: Any = None, columns: Sequence[str] = ()
    ) -> LabelIndex:
        """Index the recorded rows and `extra_ids`, keeping the ranking's `columns` for them."""
        label_records = run.records.read(LABELS_DIRECTORY)
        selection_records = run.records.read(SELECTIONS_DIRECTORY)
        keys = [get_keys(record.table) for record in label_records + selection_records]
        index = cls._look_up_rows(
            run, np.concatenate([np.zeros(0, np.uint64), *keys]), extra_ids, columns
        )
        identities = index.pool_identity, run.format_1_identity or index.pool_identity

        compatible = [item for item in label_records if is_compatible_record(item, *identities)]
        if len(compatible) < len(label_records):
            logger.warning(
                f"Left out {len(label_records) - len(compatible):,} earlier label files: they are "
                "for other classes, or name rows by number in other outputs."
            )
        if compatible:
            indices = index._find_keys(
                np.concatenate([get_keys(item.table) for item in compatible])
            )
            labels = np.concatenate([item.table["label"].to_numpy() for item in compatible])
            rows, latest = np.unique(indices[::-1], return_index=True)
            index.labels[rows[rows >= 0]] = labels[::-1][latest[rows >= 0]]
        draw_keys = decode_draws(selection_records)
        index.selections.extend(
            index._parse_selection(
                record, draw_keys.get(record.name), get_sampled_version(record, *identities)
            )
            for record in selection_records
            if is_compatible_record(record, *identities)
        )
        return index

    @classmethod
    def _look_up_rows(
        cls, run: StoredRun, keys: np.ndarray, extra_ids: Any, columns: Sequence[str]
    ) -> LabelIndex:
        run.reload_if_rescored()
        names = list(dict.fromkeys(["id", "row", "prediction", *columns]))
        digests, tables, matches = PoolDigests(), [], []
        version_row_counts = np.zeros(run.pool_version + 1, np.int64)
        batches = iter_ranking_batches(run, [*names, *PoolDigests.COLUMNS, POOL_VERSION_COLUMN])
        for rank_indices, batch in batches:
            digests.add(batch)
            versions = batch[POOL_VERSION_COLUMN].to_numpy()
            version_row_counts += np.bincount(versions, minlength=len(version_row_counts))
            is_indexed = find_indices(get_keys(batch), keys) >= 0
            if extra_ids is not None:
                extra_ids = cast_ids(extra_ids, batch["id"].type)
                is_indexed |= pc.is_in(batch["id"], extra_ids).to_numpy()
            tables.append(batch.filter(is_indexed))
            matches.append(rank_indices[is_indexed])
        table = pa.concat_tables(tables).combine_chunks()
        return cls(
            table.select([name for name in names if name in table.column_names]),
            np.concatenate(matches),
            np.full(len(table), UNLABELLED, np.int32),
            [],
            digests.to_json(run.facts.origin, run.pool_version),
            get_keys(table),
            table[POOL_VERSION_COLUMN].to_numpy(),
            version_row_counts,
        )

    def _find_keys(self, keys: np.ndarray) -> np.ndarray:
        return find_indices(keys, self.input_keys)

    def _parse_selection(
        self, record: Record, draw_keys: np.ndarray | None, pool_version: int | None
    ) -> SelectionRecord:
        """Parse `record`, whose drawn and certainty rows have `draw_keys` if it is a draw."""
        table = record.table
        if draw_keys is not None:
            table = table.filter(table["stratum"].to_numpy() >= 0)
        indices = self._find_keys(get_keys(table))
        if draw_keys is None or pool_version is None:
            return SelectionRecord(record.header, indices[indices >= 0], indices[:0], None)
        # The appended element answers for the index -1, of an input that is not in the pool.
        is_in_population = np.append(self.pool_versions <= pool_version, False)
        is_kept = is_in_population[indices]
        certainty_indices = self._find_keys(draw_keys[find_indices(draw_keys, get_keys(table)) < 0])
        strata, weights = (table[name].to_numpy()[is_kept] for name in ("stratum", "weight"))
        return SelectionRecord(
            record.header,
            indices[is_kept],
            certainty_indices[is_in_population[certainty_indices]],
            StratifiedSample.from_weights(strata, weights) if is_kept.any() else None,
            pool_version,
            int(np.sum(~is_kept)),
        )

    def find_ids(self, ids: Any) -> np.ndarray:
        """Return the index of each of `ids` in `table`, or -1."""
        indexed_ids = self.table["id"]
        return pc.index_in(cast_ids(ids, indexed_ids.type), indexed_ids).fill_null(-1).to_numpy()

    @property
    def is_labelled(self) -> np.ndarray:
        return self.labels != UNLABELLED

    @property
    def predictions(self) -> np.ndarray:
        return self.table["prediction"].to_numpy()

    @property
    def correctness(self) -> np.ndarray:
        """1 for a correct prediction, 0 for an error and NaN for an unlabelled row."""
        return np.where(self.is_labelled, self.labels == self.predictions, np.nan)

    def get_pending_indices(self, *goals: str) -> np.ndarray:
        """Return the unlabelled rows that were selected for `goals`, in order of selection."""
        selected_indices = [
            selection.row_indices for selection in self.selections if selection.goal in goals
        ]
        indices = np.concatenate(selected_indices or [self.rank_indices[:0]])
        indices = indices[np.sort(np.unique(indices, return_index=True)[1])]
        return indices[~self.is_labelled[indices]]

    def get_selected_mask(self, *goals: str) -> np.ndarray:
        """Return a mask of the rows that were selected for any of `goals`."""
        mask = np.zeros(len(self.rank_indices), bool)
        for selection in self.selections:
            mask[selection.row_indices] |= selection.goal in goals
        return mask


def iter_ranking_batches(
    run: StoredRun, columns: Sequence[str]
) -> Iterator[tuple[np.ndarray, pa.Table]]:
    """Yield the ranking in batches, each with the rank indices of its rows."""
    start = 0
    for batch in run.iter_ranking_tables(list(dict.fromkeys(columns))):
        for index, column in enumerate(batch.schema):
            if pa.types.is_dictionary(column.type):  # as pandas saves its categories
                batch = batch.set_column(
                    index, column.name, as_arrow_array(batch[index], column.name)
                )
        if len(batch):
            yield np.arange(start, start + len(batch)), batch
        start += len(batch)


def compute_membership_mask(rank_indices: np.ndarray, selected_indices: np.ndarray) -> np.ndarray:
    """Return a mask of the consecutive `rank_indices` that are in sorted `selected_indices`."""
    mask = np.zeros(len(rank_indices), bool)
    first, last = np.searchsorted(selected_indices, [rank_indices[0], rank_indices[-1] + 1])
    mask[selected_indices[first:last] - rank_indices[0]] = True
    return mask


def has_positional_ids(run: StoredRun) -> bool:
    """Return whether the ids are row numbers, which any other pool would also have."""
    return starts_with_positional_ids(run.ranking(ID_DETECTION_ROWS, columns=["id", "row"]))
