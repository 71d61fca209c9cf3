"""Group the exact and near copies in a whole pool, from a hash and a short sketch of each row."""

import numpy as np

from tipray.core.concurrency import map_in_threads
from tipray.core.jit import jit_compile

# A scorer may add this column of `SKETCH_LENGTH` signed bytes. It is not part of the ranking.
SKETCH_COLUMN, SKETCH_LENGTH = "duplicate_sketch", 32
SKETCH_RADIUS = 32  # the Euclidean distance up to which two sketches are near copies
SORT_COUNT, WINDOW_LENGTH = 8, 8


def find_equal_pairs(hashes: np.ndarray) -> np.ndarray:
    """Return index pairs, of shape (2, pairs), that connect all equal `hashes`."""
    ascending = np.sort(hashes)
    if not (is_repeated := ascending[1:] == ascending[:-1]).any():
        return np.zeros((2, 0), np.int64)
    order = np.argsort(hashes, kind="stable")
    return np.stack([order[:-1][is_repeated], order[1:][is_repeated]])


def find_near_pairs(sketches: np.ndarray) -> np.ndarray:
    """Return index pairs, of shape (2, pairs), whose `sketches` are within `SKETCH_RADIUS`.

    Near rows share most signs, so some rotation of the sign bits probably sorts them side by side.
    The search takes O(n log n) time, and misses more pairs as n grows.
    """
    signs = np.packbits(sketches < 0, axis=1).view(np.uint32)[:, 0].astype(np.uint64)
    indices = np.arange(len(signs), dtype=np.uint64)

    def find_pairs(rotation: int) -> np.ndarray:
        keys = np.sort(((signs << 32 | signs) >> rotation) << 32 | indices)
        order = keys.astype(np.uint32).astype(np.int64)
        lags = _find_near_successors(sketches.take(order, 0))
        positions = np.flatnonzero(lags)
        return np.stack([order[positions], order[positions + lags[positions]]])

    rotations = range(0, SKETCH_LENGTH, SKETCH_LENGTH // SORT_COUNT)
    return np.concatenate(list(map_in_threads(find_pairs, rotations)), axis=1)


@jit_compile
def _find_near_successors(sketches: np.ndarray) -> np.ndarray:
    """Return each row's offset to the next near row within `WINDOW_LENGTH`, or 0."""
    lags = np.zeros(len(sketches), np.int8)
    for row in range(len(sketches)):
        for lag in range(1, min(WINDOW_LENGTH + 1, len(sketches) - row)):
            first, second, distance = sketches[row], sketches[row + lag], np.int32(0)
            for column in range(SKETCH_LENGTH):
                difference = np.int32(first[column] - second[column])
                distance = np.int32(distance + difference * difference)
            if distance <= SKETCH_RADIUS**2:
                lags[row] = lag
                break
    return lags


def find_originals(pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the ascending indices of the copies, and the lowest index connected to each."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    indices, endpoints = np.unique(pairs, return_inverse=True)
    graph = coo_array((np.ones(pairs.shape[1], bool), tuple(endpoints)), (len(indices),) * 2)
    _, components = connected_components(graph, directed=False)
    originals = indices[np.unique(components, return_index=True)[1]][components]
    return indices[originals != indices], originals[originals != indices]
