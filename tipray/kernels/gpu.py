"""The row kernel on an NVIDIA GPU, compiled by CuPy.

A narrow row gets one thread and a wide row a whole warp. No width between is used: CuPy's
shuffles take a constant mask, so all 32 threads must follow the same branches.
"""

import warnings
from functools import cache
from types import SimpleNamespace
from typing import Any

import cupy
from cupyx import jit
from numpy import float32, int64

from tipray.kernels import row

WARP_SIZE = 32
THREADS_PER_BLOCK = 256
MAX_BLOCKS = 1 << 16
MAX_SINGLE_THREAD_WIDTH = 48

with warnings.catch_warnings(action="ignore", category=FutureWarning):  # "experimental"
    rawkernel = jit.rawkernel()
    rawkernel_device = jit.rawkernel(device=True)  # CuPy requires "rawkernel" in a decorator's name


def _create_lanes(lane_count: int) -> SimpleNamespace:
    """Return the ``lanes`` of ``row``, with `lane_count` threads per row."""

    @rawkernel_device
    def get_lane() -> Any:
        return int64(jit.threadIdx.x % lane_count)

    @rawkernel_device
    def is_first_lane() -> Any:
        return get_lane() == 0

    @rawkernel_device
    def get_row_offset() -> Any:
        return int64(
            jit.blockIdx.x * (THREADS_PER_BLOCK // lane_count) + jit.threadIdx.x // lane_count
        )

    @rawkernel_device
    def get_row_step() -> Any:
        return int64(jit.gridDim.x * (THREADS_PER_BLOCK // lane_count))

    @rawkernel_device
    def get_column_indices(start: Any) -> Any:
        return float32(start + get_lane())

    @rawkernel_device
    def load(array: Any, offset: Any, start: Any, width: Any, padding: Any) -> Any:
        column = start + get_lane()
        return array[offset + column] if column < width else padding

    @rawkernel_device
    def where(mask: Any, chosen: Any, other: Any) -> Any:
        return chosen if mask else other

    def create_reduction(combine: Any) -> Any:
        @rawkernel_device
        def reduce_lanes(value: Any) -> Any:
            if lane_count > 1:
                for power in jit.range(5, unroll=True):
                    partner = jit.shfl_xor_sync(0xFFFFFFFF, value, 1 << power, width=WARP_SIZE)
                    value = combine(value, partner)
            return value

        return reduce_lanes

    reduce_max = create_reduction(cupy.fmax)

    @rawkernel_device
    def reduce_any(mask: Any) -> Any:
        return reduce_max(float32(mask)) > 0

    return SimpleNamespace(
        LANE_COUNT=lane_count,
        is_first_lane=is_first_lane,
        get_row_offset=get_row_offset,
        get_row_step=get_row_step,
        get_column_indices=get_column_indices,
        load=load,
        fill=float32,
        where=where,
        maximum=cupy.fmax,
        reduce_sum=create_reduction(cupy.add),
        reduce_max=reduce_max,
        reduce_any=reduce_any,
        exp_nonpositive=cupy.exp,
        exp=cupy.exp,
        log1p=cupy.log1p,
        sqrt=cupy.sqrt,
        vector_sqrt=cupy.sqrt,
        vector_arctan2=cupy.arctan2,
        arctan2=cupy.arctan2,
    )


@cache
def compile_kernel(threads_per_row: int) -> Any:
    """Return the kernel for `threads_per_row`, which CuPy compiles on its first launch."""
    return rawkernel(row.bind_backend(_create_lanes(threads_per_row), rawkernel_device))


def launch_kernel(row_count: int, width: int, arguments: tuple[Any, ...]) -> None:
    """Run ``row.scan_rows`` over all rows. `arguments` are those after the row range."""
    threads_per_row = 1 if width <= MAX_SINGLE_THREAD_WIDTH else WARP_SIZE
    block_count = min(row_count * threads_per_row // THREADS_PER_BLOCK + 1, MAX_BLOCKS)
    compile_kernel(threads_per_row)(
        (block_count,), (THREADS_PER_BLOCK,), (int64(0), int64(row_count), *arguments)
    )
