"""Passing arrays between processes through one shared buffer, without pickling their content."""

from dataclasses import dataclass
from typing import Any

import numpy as np

ALIGNMENT = 16


@dataclass(frozen=True)
class ArrayReference:
    """The position and type of an array in a buffer."""

    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype

    def read(self, buffer: Any) -> np.ndarray:
        """Return the array as a view of `buffer`."""
        return np.ndarray(self.shape, self.dtype, buffer, self.offset)


class SharedMemoryWriter:
    """Appends arrays to `buffer`, from its start."""

    def __init__(self, buffer: Any) -> None:
        self.buffer, self.byte_count = buffer, 0

    def write(self, array: np.ndarray) -> ArrayReference:
        """Copy `array` into the buffer."""
        reference = ArrayReference(self.byte_count, array.shape, array.dtype)
        reference.read(self.buffer)[...] = array
        self.byte_count += array.nbytes + -array.nbytes % ALIGNMENT
        return reference
