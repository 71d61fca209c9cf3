"""Conversion to one array type, so that numba compiles each kernel once."""

from typing import Any

import numpy as np


def as_read_only(array: Any, dtype: Any = np.float32) -> np.ndarray:
    """Return a C-ordered, aligned, read-only view or copy of `array`."""
    view = np.require(array, dtype, ["C", "A"]).view()
    view.flags.writeable = False
    return view
