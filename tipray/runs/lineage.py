"""The identity of a run's inputs across rescorings.

Each ranked row has an *input key*, by which labels and draws refer to it, and a *pool version*,
the rescoring in which it arrived. A new input's key is a hash of its id and content. A row that
continues an earlier row inherits its key and version, even under another id or with other outputs.
"""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from tipray.data.content_hash import count_occurrences, find_indices
from tipray.data.ids import as_ids, hash_ids
from tipray.kernels.row_hash import mix_bits
from tipray.store.ranking_files import RowContents

INPUT_KEY_COLUMN = "input_key"
POOL_VERSION_COLUMN = "pool_version"
MIN_UNIQUE_OUTPUT_FRACTION = 0.9


def compute_input_keys(ids: pa.Array | pa.ChunkedArray, hashes: np.ndarray | None) -> np.ndarray:
    """Return the key of each new input. `hashes` is None in format 1."""
    chunks = ids.chunks if isinstance(ids, pa.ChunkedArray) else [ids]
    id_hashes = np.concatenate(
        [hash_ids(as_ids(chunk)) for chunk in chunks or [pa.array([], pa.int64())]]
    )
    return id_hashes if hashes is None else mix_bits(id_hashes) + hashes


@dataclass(frozen=True, eq=False)
class Lineage:
    """The input key and pool version of each row of a ranking, in rank order."""

    keys: np.ndarray
    versions: np.ndarray


@dataclass(frozen=True, eq=False)
class RowMatch:
    """For each row of a new ranking, the index of a row of the previous ranking, or -1.

    Attributes
    ----------
    by_content
        The row with the same content, under the same id or another.
    by_id
        The row with the same id.
    is_same_model
        Whether so many contents are unchanged that the changed rows must be new inputs.
    """

    by_content: np.ndarray
    by_id: np.ndarray
    is_same_model: bool

    @property
    def is_changed(self) -> np.ndarray:
        return (self.by_id >= 0) & (self.by_content < 0)

    def combine_with_ids(self) -> np.ndarray:
        """Return `by_content`, with `by_id` for changed rows whose previous row is unmatched."""
        is_free = find_indices(self.by_id, self.by_content[self.by_content >= 0]) < 0
        return np.where(self.is_changed & is_free, self.by_id, self.by_content)


def match_rows(new: RowContents, old: RowContents, *, are_input_hashes: bool) -> RowMatch:
    """Match the rows of two rankings. Content hashes are used where both rankings have them."""
    by_id = find_id_indices(new.ids, old.ids)
    common = np.flatnonzero(by_id >= 0)
    by_content = np.full(len(new), -1)
    unchanged = common[new.compare_rows(common, old, by_id[common])]
    by_content[unchanged] = by_id[unchanged]
    # Equal outputs under other ids may be a corrected join, in which a label belongs to its id.
    can_rename = are_input_hashes or (new.has_positional_ids and old.has_positional_ids)
    if can_rename and new.content_hashes is not None and old.content_hashes is not None:
        _match_renamed_rows(by_content, new.content_hashes, old.content_hashes, are_input_hashes)
    if (by_content[common] >= 0).all():
        return RowMatch(by_content, by_id, True)
    # Cohen's kappa, because saturated or rounded outputs are also equal for unrelated inputs.
    shuffled = np.random.default_rng(0).permutation(common)
    chance = new.compare_rows(shuffled, old, np.roll(by_id[shuffled], 1)).mean()
    agreement = np.mean(by_content[common] >= 0)
    return RowMatch(by_content, by_id, bool(agreement - chance > (1 - chance) / 2))


def find_id_indices(ids: pa.ChunkedArray, reference_ids: pa.ChunkedArray) -> np.ndarray:
    """Return the index of each of `ids` in `reference_ids`, or -1. The id 7 matches "7"."""
    if ids.type != reference_ids.type:
        ids, reference_ids = ids.cast(pa.string()), reference_ids.cast(pa.string())
    return find_indices(compute_input_keys(ids, None), compute_input_keys(reference_ids, None))


def _match_renamed_rows(
    matches: np.ndarray, hashes: np.ndarray, old_hashes: np.ndarray, are_input_hashes: bool
) -> None:
    """Complete `matches` in place with the rows whose content is unique in both rankings."""
    is_old_unmatched = np.ones(len(old_hashes), bool)
    is_old_unmatched[matches[matches >= 0]] = False
    if not is_old_unmatched.any() or matches.min() >= 0:
        return
    is_unique, is_old_unique = count_occurrences(hashes) == 1, count_occurrences(old_hashes) == 1
    candidates = np.flatnonzero((matches < 0) & is_unique)
    old_candidates = np.flatnonzero(is_old_unmatched & is_old_unique)
    indices = find_indices(hashes[candidates], old_hashes[old_candidates])
    is_found = indices >= 0
    # A few equal outputs can be a coincidence. A reordering of the pool matches most rows.
    if are_input_hashes or (
        is_unique.mean() >= MIN_UNIQUE_OUTPUT_FRACTION
        and 2 * is_found.sum() > min(len(candidates), len(old_candidates))
    ):
        matches[candidates[is_found]] = old_candidates[indices[is_found]]


def extend_lineage(
    previous: Lineage, matches: np.ndarray, new_keys: np.ndarray, new_version: int
) -> Lineage:
    """Return the lineage of a ranking whose rows continue the `previous` rows at `matches`."""
    is_continued = matches >= 0
    lineage = Lineage(new_keys.copy(), np.full(len(matches), new_version, np.int32))
    lineage.keys[is_continued] = previous.keys[matches[is_continued]]
    lineage.versions[is_continued] = previous.versions[matches[is_continued]]
    # A copy of a renamed file, put back under the old name, would get the renamed row's key.
    arrivals = np.flatnonzero(~is_continued)
    inherited_keys = lineage.keys[lineage.keys != new_keys]
    clashes = arrivals[find_indices(new_keys[arrivals], inherited_keys) >= 0]
    lineage.keys[clashes] = mix_bits(new_keys[clashes] + np.uint64(new_version))
    return lineage


def restore_labelled_keys(lineage: Lineage, ids: pa.ChunkedArray, labels: pa.Table) -> Lineage:
    """Give each unlabelled row the key of the first detached row of `labels` with its id."""
    label_keys = labels[INPUT_KEY_COLUMN].to_numpy()
    detached = np.flatnonzero(find_indices(label_keys, lineage.keys) < 0)
    indices = find_id_indices(ids, labels["id"].take(detached))
    is_restored = (indices >= 0) & (find_indices(lineage.keys, label_keys) < 0)
    keys = lineage.keys.copy()
    keys[is_restored] = label_keys[detached[indices[is_restored]]]
    return replace(lineage, keys=keys)
