"""Moving arrays between the host (NumPy) and a GPU (CuPy).

NumPy's functions dispatch to CuPy for its arrays, so array code is written once. Only arrays with
a row per input and many columns belong on the GPU. Parameters and per-row results stay on the
host, because CuPy compiles a kernel for each operation on its first use.
"""

import importlib.util
from functools import cache
from typing import Any

import numpy as np


@cache
def has_cupy() -> bool:
    """Return whether CuPy is installed."""
    return importlib.util.find_spec("cupy") is not None


def is_on_device(array: Any) -> bool:
    """Return whether `array` is in the memory of a GPU."""
    return hasattr(array, "__cuda_array_interface__")


def to_host(array: Any) -> np.ndarray:
    """Return a NumPy or CuPy `array` as a NumPy array."""
    return array.get() if is_on_device(array) else array


def to_device(array: Any) -> Any:
    """Return `array` on the current GPU. A CUDA tensor or a CuPy array there is not copied."""
    import cupy

    return cupy.asarray(cupy.from_dlpack(array) if hasattr(array, "detach") else array)


def move_like(array: Any, reference: Any) -> Any:
    """Return `array` on the GPU if `reference` is there, and otherwise on the host."""
    return to_device(array) if is_on_device(reference) else to_host(array)


def count_devices() -> int:
    """Return the number of GPUs that CuPy can use."""
    import cupy

    try:
        return cupy.cuda.runtime.getDeviceCount()
    except RuntimeError:  # no driver, or one that is too old
        return 0
