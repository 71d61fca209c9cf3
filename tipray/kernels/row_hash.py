"""A 64-bit hash of each row of a float32 matrix, equal bit for bit on a CPU and on a GPU.

The hash is the sum, modulo 2**64, of the row's 32-bit words times fixed odd multipliers, followed
by SplitMix64's finalizer. Stored runs depend on this definition.
"""

from functools import cache
from typing import Any

import numpy as np

from tipray.core.jit import jit_compile
from tipray.kernels.arrays import as_read_only
from tipray.kernels.devices import is_on_device, move_like, to_host

GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
MIN_VALUES_FOR_KERNEL = 1 << 19  # below this, loading the compiled loop costs more than it saves


def mix_bits(values: np.ndarray) -> np.ndarray:
    """Apply SplitMix64's step and finalizer, a bijection, to a uint64 array."""
    values = values + GOLDEN_GAMMA
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values ^= values >> np.uint64(shift)
        values *= np.uint64(multiplier)
    values ^= values >> np.uint64(31)
    return values


def hash_rows(matrix: Any) -> np.ndarray:
    """Return the uint64 hash of each row of a NumPy or CuPy `matrix`, converted to float32.

    >>> hash_rows(np.array([[0.25, 0.75]])).tolist()
    [12911217994617299029]
    """
    multipliers = _get_multipliers(matrix.shape[1])
    with np.errstate(over="ignore"):
        words = matrix.astype(np.float32, order="C", copy=False).view(np.uint32)
    if is_on_device(words) or words.size < MIN_VALUES_FOR_KERNEL:
        return mix_bits(to_host((words * move_like(multipliers, words)).sum(1)))
    return mix_bits(_sum_products(as_read_only(words, np.uint32), multipliers))


@cache
def _get_multipliers(width: int) -> np.ndarray:
    return mix_bits(np.arange(width, dtype=np.uint64) * GOLDEN_GAMMA) | np.uint64(1)


@jit_compile
def _sum_products(words: np.ndarray, multipliers: np.ndarray) -> np.ndarray:
    sums = np.empty(len(words), np.uint64)
    for row in range(len(words)):
        total = np.uint64(0)
        for column in range(words.shape[1]):
            total += np.uint64(words[row, column]) * multipliers[column]
        sums[row] = total
    return sums
