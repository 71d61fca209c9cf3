"""Content hashes, which identify a row by its encoded input or by its saved outputs."""

import math
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

CONTENT_HASH_COLUMN = "content_hash"
# The values of ``ModelMetadata.hash_source``.
HASH_OF_INPUTS, HASH_OF_OUTPUTS = "inputs", "outputs"
OVERLAP_SIGNIFICANCE = 0.01


def hash_input(content: Any) -> int:
    """Return the content hash of one input: encoded bytes, a string or an array of pixels."""
    if isinstance(content, np.ndarray):
        content = np.ascontiguousarray(content)
    return xxhash.xxh3_64_intdigest(content.encode() if isinstance(content, str) else content)


def find_indices(values: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return the index in `reference` of the first occurrence of each of `values`, or -1."""
    indices = pc.index_in(pa.array(values), pa.array(reference))
    return indices.fill_null(-1).to_numpy().astype(np.int64)


def count_occurrences(hashes: np.ndarray) -> np.ndarray:
    """Return, for each of `hashes`, the number of times that it occurs in them."""
    _, inverse, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    return counts[inverse]


def find_overlap(hashes: np.ndarray, reference_hashes: np.ndarray, hash_source: str) -> np.ndarray:
    """Return a mask of the rows in `hashes` that are also rows of `reference_hashes`.

    Equal hashes of inputs prove it. Rounded or saturated outputs also match by chance, so their
    matches count only if there are clearly more than the repetitions within each set predict.
    """
    indices = find_indices(hashes, reference_hashes)
    is_match = indices >= 0
    if hash_source == HASH_OF_INPUTS or not is_match.any():
        return is_match
    if np.array_equal(np.sort(hashes), np.sort(reference_hashes)):
        return is_match
    counts, reference_counts = count_occurrences(hashes), count_occurrences(reference_hashes)
    is_pair = is_match & (counts == 1) & (reference_counts[indices] == 1)
    is_reference_match = find_indices(reference_hashes, hashes[is_match]) >= 0
    within_count = np.sum((counts == 2) & ~is_match)
    within_count += np.sum((reference_counts == 2) & ~is_reference_match)
    fraction = len(hashes) / (len(hashes) + len(reference_hashes))
    if not _exceeds_chance(int(is_pair.sum()), within_count // 2, 2 * fraction * (1 - fraction)):
        return np.zeros(len(hashes), bool)
    # Where most unique rows match, so do the repeated rows, and the remainder would be biased.
    return is_match if 2 * is_pair.sum() > np.sum(counts == 1) else is_pair


def _exceeds_chance(across_count: int, within_count: int, probability: float) -> bool:
    """Return whether too many pairs of equal rows lie across two sets rather than within one.

    If the sets are independent samples, each pair lies across them with `probability`. The test
    is Chernoff's bound on the binomial tail, and also requires twice the expected odds.
    """
    if across_count * (1 - probability) <= 2 * within_count * probability:
        return False
    total = across_count + within_count
    divergence = across_count * math.log(across_count / total / probability)
    divergence += within_count * math.log(max(within_count, 1) / total / (1 - probability))
    return divergence > -math.log(OVERLAP_SIGNIFICANCE)
