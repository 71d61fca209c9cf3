"""Compilation with numba, cached on disk wherever a directory is writable."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numba

from tipray.core.caches import get_private_cache_directory
from tipray.core.overrides import override_attributes


def jit_compile(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Decorate `function` as ``numba.njit(cache=True, nogil=True, **options)`` does.

    numba raises if it can write to neither the package nor the home directory. This decorator
    then caches in a private temporary directory or, without one, compiles in every process.
    """
    if function is None:
        return partial(jit_compile, **options)
    compile_function = partial(numba.njit, function, nogil=True, **options)
    with suppress(RuntimeError):
        return compile_function(cache=True)
    if directory := get_private_cache_directory():
        cache_directory = os.path.join(directory, "numba")
        with override_attributes(numba.config, CACHE_DIR=cache_directory), suppress(RuntimeError):
            return compile_function(cache=True)
    return compile_function()
