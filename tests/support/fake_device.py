"""A stand-in for CuPy arrays, which enforces their rules without a GPU.

Like CuPy, it refuses implicit conversion to NumPy, NumPy operands, and functions that CuPy lacks.
"""

import numpy as np
import pytest

from tipray.kernels import cpu, gpu

cupy = pytest.importorskip("cupy")
UNSUPPORTED_KEYWORDS = {"initial", "where"}


class FakeDeviceArray(np.lib.mixins.NDArrayOperatorsMixin):
    __cuda_array_interface__ = None
    downloaded_byte_count = 0

    def __init__(self, array):
        self._array = np.asarray(array)

    def get(self):
        FakeDeviceArray.downloaded_byte_count += self._array.nbytes
        return self._array.copy()

    def __array__(self, *arguments, **options):
        raise TypeError("implicit conversion of a device array to NumPy: use to_host")

    def __array_ufunc__(self, ufunc, method, *arguments, **options):
        assert method == "__call__", f"CuPy has no efficient {ufunc.__name__}.{method}"
        assert hasattr(cupy, ufunc.__name__), f"CuPy has no {ufunc.__name__}"
        return _call(ufunc, arguments, options)

    def __array_function__(self, function, types, arguments, options):
        module = cupy.linalg if function.__module__.endswith("linalg") else cupy
        assert hasattr(module, function.__name__), f"CuPy has no {function.__name__}"
        return _call(function, arguments, options)

    def __getattr__(self, name):
        if name.startswith("_") or not hasattr(cupy.ndarray, name):
            raise AttributeError(name)
        value = getattr(self._array, name)
        if callable(value):
            return lambda *arguments, **options: _call(value, arguments, options)
        return _wrap(value)

    def __getitem__(self, index):
        return _wrap(self._array[_unwrap(index, allow_host=True)])

    def __setitem__(self, index, value):
        self._array[_unwrap(index, allow_host=True)] = _unwrap(value)

    def __len__(self):
        return len(self._array)

    def __bool__(self):
        return bool(self._array)

    def __float__(self):
        return float(self._array)

    def __int__(self):
        return int(self._array)


def _unwrap(value, allow_host=False):
    if isinstance(value, tuple | list):
        return type(value)(_unwrap(item, allow_host) for item in value)
    if isinstance(value, np.ndarray) and not allow_host:
        raise TypeError("a NumPy array is an operand of a device array: use move_like")
    return value._array if isinstance(value, FakeDeviceArray) else value


def _wrap(value):
    if isinstance(value, tuple | list):
        return (tuple if isinstance(value, tuple) else list)(map(_wrap, value))
    return FakeDeviceArray(value) if isinstance(value, np.ndarray | np.generic) else value


def _call(function, arguments, options):
    assert not UNSUPPORTED_KEYWORDS & options.keys(), f"CuPy does not take {set(options)}"
    options = {name: _unwrap(value) for name, value in options.items()}
    return _wrap(function(*_unwrap(arguments), **options))


def install_fake_device(monkeypatch):
    """Make ``to_device`` return a ``FakeDeviceArray``, and run the row kernel on the CPU."""

    def launch_kernel(row_count, width, arguments):
        cpu.launch_kernel(row_count, width, _unwrap(arguments))

    monkeypatch.setattr(cupy, "asarray", lambda array: FakeDeviceArray(_unwrap(array, True)))
    monkeypatch.setattr(gpu, "launch_kernel", launch_kernel)
    monkeypatch.setattr(FakeDeviceArray, "downloaded_byte_count", 0)
