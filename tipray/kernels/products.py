"""Matrix products with a fused reduction, for the methods that multiply each row by a table.

BLAS orders a row's additions by its position in the batch, so the rounding depends on how a
pool is split. Here each row has its own vector lane and a fixed order of additions. Only the
products of 32 rows exist at a time.

The functions take C-ordered float32 `rows` (rows, width), the int64 `row_indices` to use, a
`center` (width,), a `table` (entries, width) and `offsets` (entries,). They reduce ``table @
(row - center) + offsets`` for each row index.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic
from numpy import float32

from tipray.core.jit import jit_compile
from tipray.kernels import cpu_lanes as lanes

LANE_COUNT = lanes.LANE_COUNT
TILE_SIZE = 2 * LANE_COUNT
compile_kernel = jit_compile(error_model="numpy")


def as_contiguous_float32(values: np.ndarray) -> np.ndarray:
    """Return `values` as C-ordered float32, on the same device, without a needless copy."""
    return np.atleast_1d(values).astype(float32, order="C", copy=False)


@intrinsic
def _store(_: Any, array: Any, start: Any, values: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        flat, start, values = arguments
        data = context.make_array(signature.args[0])(context, builder, flat).data
        pointer = builder.bitcast(builder.gep(data, [start]), values.type.as_pointer())
        builder.store(values, pointer, align=4)

    return types.void(array, types.int64, values), generate


@lanes.inline
def _load(array: Any, start: int) -> Any:
    return lanes.load(array, start, 0, LANE_COUNT, float32(0))


@compile_kernel
def _allocate_aligned(count: int) -> np.ndarray:
    """Return zeros whose vectors never straddle two cache lines."""
    buffer = np.zeros(count + LANE_COUNT, float32)
    padding = -(np.int64(buffer.ctypes.data) // 4) % LANE_COUNT
    return buffer[padding : padding + count]


@compile_kernel
def _transpose_tile(rows: Any, row_indices: Any, center: Any, tile: Any) -> None:
    """Fill `tile`, flat (width, TILE_SIZE), with the rows at the first `row_indices`."""
    for lane in range(min(len(row_indices), TILE_SIZE)):
        row = rows[row_indices[lane]]
        for column in range(len(center)):
            tile[column * TILE_SIZE + lane] = row[column] - center[column]


@compile_kernel
def _multiply_tile(tile: Any, table: Any, offsets: Any, depths: Any, out: Any) -> None:
    """Fill `out`, flat (entries + 3, TILE). An entry is zero beyond its depth, if there are any."""
    entries, width = table.shape
    for first in range(0, entries, 4):
        second, third = min(first + 1, entries - 1), min(first + 2, entries - 1)
        fourth = min(first + 3, entries - 1)
        depth = width
        if len(depths):
            depth = max(depths[first], depths[second], depths[third], depths[fourth])
        # Eight independent sums keep both multiply-add units busy.
        low1 = high1 = lanes.fill(offsets[first])
        low2 = high2 = lanes.fill(offsets[second])
        low3 = high3 = lanes.fill(offsets[third])
        low4 = high4 = lanes.fill(offsets[fourth])
        for column in range(depth):
            low, high = (
                _load(tile, column * TILE_SIZE),
                _load(tile, column * TILE_SIZE + LANE_COUNT),
            )
            weight = table[first, column]
            low1, high1 = low * weight + low1, high * weight + high1
            weight = table[second, column]
            low2, high2 = low * weight + low2, high * weight + high2
            weight = table[third, column]
            low3, high3 = low * weight + low3, high * weight + high3
            weight = table[fourth, column]
            low4, high4 = low * weight + low4, high * weight + high4
        for position, values in enumerate((low1, high1, low2, high2, low3, high3, low4, high4)):
            _store(out, first * TILE_SIZE + position * LANE_COUNT, values)


@compile_kernel
def compute_squared_norms(
    rows: Any, row_indices: Any, center: Any, table: Any, offsets: Any, depths: Any, starts: Any
) -> np.ndarray:
    """Return the sums of squares over each run of entries between `starts`.

    The shape is (runs, row indices). `depths` gives each entry's length without its trailing
    zeros, which are skipped.
    """
    tile, out = (
        _allocate_aligned(table.shape[1] * TILE_SIZE),
        _allocate_aligned((len(table) + 3) * TILE_SIZE),
    )
    result = np.empty((len(starts) - 1, len(row_indices) + TILE_SIZE), float32)
    for start in range(0, len(row_indices), TILE_SIZE):
        _transpose_tile(rows, row_indices[start:], center, tile)
        _multiply_tile(tile, table, offsets, depths, out)
        for run in range(len(starts) - 1):
            for half in range(0, TILE_SIZE, LANE_COUNT):
                total = lanes.fill(float32(0))
                for entry in range(starts[run], starts[run + 1]):
                    values = _load(out, entry * TILE_SIZE + half)
                    total = values * values + total
                _store(result[run], start + half, total)
    return result[:, : len(row_indices)].astype(np.float64)


@lanes.inline
def _find_maximum(out: Any, entries: int, half: int) -> tuple[Any, Any]:
    maxima, position = _load(out, half), lanes.fill(float32(0))
    for entry in range(1, entries):
        values = _load(out, entry * TILE_SIZE + half)
        position = lanes.where(values > maxima, float32(entry), position)
        maxima = lanes.maximum(values, maxima)
    return maxima, position


@compile_kernel
def compute_argmax(
    rows: Any, row_indices: Any, center: Any, table: Any, offsets: Any
) -> np.ndarray:
    """Return the index of the first largest entry for each of `row_indices`."""
    tile, out = (
        _allocate_aligned(table.shape[1] * TILE_SIZE),
        _allocate_aligned((len(table) + 3) * TILE_SIZE),
    )
    no_depths, positions = np.zeros(0, np.int64), np.empty(len(row_indices) + TILE_SIZE, float32)
    for start in range(0, len(row_indices), TILE_SIZE):
        _transpose_tile(rows, row_indices[start:], center, tile)
        _multiply_tile(tile, table, offsets, no_depths, out)
        for half in range(0, TILE_SIZE, LANE_COUNT):
            _store(positions, start + half, _find_maximum(out, len(table), half)[1])
    return positions[: len(row_indices)].astype(np.int64)


@compile_kernel
def compute_exp_sums(
    rows: Any, row_indices: Any, center: Any, table: Any, offsets: Any, starts: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Return the maximum and the sum of exp(entry - maximum) of each run between `starts`.

    Both have shape (runs, row indices). No run may be empty.
    """
    tile, out = (
        _allocate_aligned(table.shape[1] * TILE_SIZE),
        _allocate_aligned((np.diff(starts).max() + 3) * TILE_SIZE),
    )
    no_depths, results = (
        starts[:0],
        np.empty((2, len(starts) - 1, len(row_indices) + TILE_SIZE), float32),
    )
    for start in range(0, len(row_indices), TILE_SIZE):
        _transpose_tile(rows, row_indices[start:], center, tile)
        for run in range(len(starts) - 1):
            first, last = starts[run], starts[run + 1]
            _multiply_tile(tile, table[first:last], offsets[first:last], no_depths, out)
            for half in range(0, TILE_SIZE, LANE_COUNT):
                maxima, total = _find_maximum(out, last - first, half)[0], lanes.fill(float32(0))
                for entry in range(last - first):
                    power = lanes.maximum(
                        _load(out, entry * TILE_SIZE + half) - maxima, float32(-80)
                    )
                    total = total + lanes.exp_nonpositive(power)
                _store(results[0, run], start + half, maxima)
                _store(results[1, run], start + half, total)
    return results[0, :, : len(row_indices)], results[1, :, : len(row_indices)]


@compile_kernel
def compute_products(rows: Any, center: Any, table: Any, offsets: Any) -> np.ndarray:
    """Return the unreduced products, of shape (rows, entries)."""
    tile, out = (
        _allocate_aligned(table.shape[1] * TILE_SIZE),
        _allocate_aligned((len(table) + 3) * TILE_SIZE),
    )
    no_depths, row_indices = np.zeros(0, np.int64), np.arange(len(rows))
    result = np.empty((len(rows), len(table)), float32)
    for start in range(0, len(rows), TILE_SIZE):
        _transpose_tile(rows, row_indices[start:], center, tile)
        _multiply_tile(tile, table, offsets, no_depths, out)
        for lane in range(min(TILE_SIZE, len(rows) - start)):
            for entry in range(len(table)):
                result[start + lane, entry] = out[entry * TILE_SIZE + lane]
    return result


@compile_kernel
def evaluate_networks(rows: Any, tables: Any, offsets: Any, masks: Any) -> np.ndarray:
    """Return the single output of several ReLU networks, of shape (networks, rows).

    `tables` and `offsets` have one array per layer, with the networks on its first axis.
    `masks`, unless empty, multiplies the hidden units in the order in which they are computed.
    """
    count, width = tables[0].shape[:2]
    tile, hidden = (
        _allocate_aligned(rows.shape[1] * TILE_SIZE),
        _allocate_aligned(2 * (width + 3) * TILE_SIZE).reshape(2, -1),
    )
    no_depths, row_indices = np.zeros(0, np.int64), np.arange(len(rows))
    center, result = (
        np.zeros(rows.shape[1], float32),
        np.empty((count, len(rows) + TILE_SIZE), float32),
    )
    mask_offset = 0
    for start in range(0, len(rows), TILE_SIZE):
        _transpose_tile(rows, row_indices[start:], center, tile)
        for network in range(count):
            source = tile
            for layer in range(len(tables)):
                out = hidden[layer % 2]
                _multiply_tile(
                    source, tables[layer][network], offsets[layer][network], no_depths, out
                )
                for offset in range(
                    0, width * TILE_SIZE if layer + 1 < len(tables) else 0, LANE_COUNT
                ):
                    values = lanes.maximum(_load(out, offset), float32(0))
                    if len(masks):
                        values, mask_offset = (
                            values * _load(masks, mask_offset),
                            mask_offset + LANE_COUNT,
                        )
                    _store(out, offset, values)
                source = out
            result[network, start : start + TILE_SIZE] = source[:TILE_SIZE]
    return result[:, : len(rows)]
