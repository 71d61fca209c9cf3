"""The row kernel on the CPU: compiled by numba, cached on disk, run in threads."""

import zlib
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from tipray.core.concurrency import get_core_count, map_with_prefetch
from tipray.core.jit import jit_compile
from tipray.kernels import cpu_lanes, row

VALUES_PER_TASK = 1 << 20
CACHE_BYTES = 1 << 22
MIN_ROWS_PER_CLASS_TO_GROUP = 4


@cache
def compile_kernel(is_narrow: bool) -> Any:
    """Return the kernel for rows that fit in one vector if `is_narrow`, or for any width."""
    function = row.bind_backend(cpu_lanes, cpu_lanes.inline, is_narrow)
    # numba's cache watches only the function's own file, and is keyed by this name.
    function.__qualname__ += (
        f"_{is_narrow:d}_{zlib.crc32(Path(cpu_lanes.__file__).read_bytes()):08x}"
    )
    return jit_compile(function, error_model="numpy")


def compute_cache_friendly_order(logits: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    """Return row indices by predicted class, or none if the tables fit in the CPU's cache."""
    row_count, width = logits.shape
    if centroids.nbytes < CACHE_BYTES or row_count < MIN_ROWS_PER_CLASS_TO_GROUP * width:
        return np.empty(0, np.int64)
    parts = np.array_split(logits, get_core_count())
    return np.argsort(
        np.concatenate(list(map_with_prefetch(_predict_classes, parts, get_core_count())))
    )


def _predict_classes(logits: np.ndarray) -> np.ndarray:
    return logits.argmax(1)


def launch_kernel(row_count: int, width: int, arguments: tuple[Any, ...]) -> None:
    """Run ``row.scan_rows`` over all rows. `arguments` are those after the row range."""
    step = max(1, VALUES_PER_TASK // width)
    scan_rows = compile_kernel(width <= cpu_lanes.LANE_COUNT)

    def scan_block(start: int) -> None:
        scan_rows(start, min(start + step, row_count), *arguments)

    if row_count <= step:
        scan_block(0)
    else:
        list(map_with_prefetch(scan_block, range(0, row_count, step), get_core_count()))
