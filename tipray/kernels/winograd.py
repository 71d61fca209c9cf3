"""3 x 3 convolutions on a CPU by Winograd's F(4 x 4, 3 x 3) (Lavin and Gray, 2016).

A 6 x 6 input tile yields 4 x 4 outputs from 36 multiplications per channel pair, against 144 for
direct convolution. oneDNN runs direct convolution near the peak rate of the CPU, so only fewer
multiplications are faster. Activations are channels-last float32, with stride 1 and padding 1.
"""

from typing import Any

import numpy as np
from numpy import float32

from tipray.kernels import cpu_lanes as lanes
from tipray.kernels.products import _allocate_aligned as allocate_aligned
from tipray.kernels.products import _load as load_vector
from tipray.kernels.products import _store as store_vector
from tipray.kernels.products import compile_kernel

LANE_COUNT = lanes.LANE_COUNT
TILE_SIDE, OUTPUT_SIDE = 6, 4
POSITION_COUNT = TILE_SIDE**2
TILES_PER_PRODUCT = 6  # 12 AVX2 accumulators, of 16 registers
_FILTER_TRANSFORM = (
    np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
)


def transform_filters(weight: np.ndarray) -> np.ndarray:
    """Convert `weight` (outputs, inputs, 3, 3) to shape (36, outputs / 16, inputs, 16)."""
    output_count, input_count = weight.shape[:2]
    taps = weight.reshape(-1, LANE_COUNT, input_count, 9).transpose(3, 0, 2, 1).reshape(9, -1)
    filters = allocate_aligned(POSITION_COUNT * taps.shape[1]).reshape(POSITION_COUNT, -1)
    np.matmul(np.kron(_FILTER_TRANSFORM, _FILTER_TRANSFORM).astype(float32), taps, out=filters)
    return filters.reshape(POSITION_COUNT, output_count // LANE_COUNT, input_count, LANE_COUNT)


@lanes.inline
def _load_six(array: Any, start: int, step: int) -> Any:
    return (
        load_vector(array, start),
        load_vector(array, start + step),
        load_vector(array, start + 2 * step),
        load_vector(array, start + 3 * step),
        load_vector(array, start + 4 * step),
        load_vector(array, start + 5 * step),
    )


@lanes.inline
def _transform_input_axis(values: Any, target: Any, start: int, step: int) -> None:
    x0, x1, x2, x3, x4, x5 = values
    even, odd = x4 - float32(4) * x2, x3 - float32(4) * x1
    outer_even, outer_odd = x4 - x2, float32(2) * (x3 - x1)
    store_vector(target, start, float32(4) * x0 + (x4 - float32(5) * x2))
    store_vector(target, start + step, even + odd)
    store_vector(target, start + 2 * step, even - odd)
    store_vector(target, start + 3 * step, outer_even + outer_odd)
    store_vector(target, start + 4 * step, outer_even - outer_odd)
    store_vector(target, start + 5 * step, float32(4) * x1 + (x5 - float32(5) * x3))


@lanes.inline
def _transform_output_axis(values: Any, target: Any, start: int, step: int) -> None:
    x0, x1, x2, x3, x4, x5 = values
    even, odd, outer_even, outer_odd = x1 + x2, x1 - x2, x3 + x4, x3 - x4
    store_vector(target, start, x0 + even + outer_even)
    store_vector(target, start + step, odd + float32(2) * outer_odd)
    store_vector(target, start + 2 * step, even + float32(4) * outer_even)
    store_vector(target, start + 3 * step, odd + float32(8) * outer_odd + x5)


@lanes.inline
def _transform_input(
    inputs: Any, shape: Any, corner: Any, scratch: Any, tiles: Any, start: int, step: int
) -> None:
    """Write the tile at `corner` (image, top, left) to `tiles`, a position every `step` values."""
    _, height, width, channel_count = shape
    image, top, left = corner
    line = TILE_SIDE * LANE_COUNT
    for channel in range(0, channel_count, LANE_COUNT):
        for row in range(TILE_SIDE):
            y = top + row - 1
            source = ((image * height + y) * width + left - 1) * channel_count + channel
            if 0 <= y < height and 0 < left < width - OUTPUT_SIDE:
                values = _load_six(inputs, source, channel_count)
            else:
                for column in range(TILE_SIDE):
                    pixel = lanes.fill(float32(0))
                    if 0 <= y < height and 0 <= left + column - 1 < width:
                        pixel = load_vector(inputs, source + column * channel_count)
                    store_vector(scratch, row * line + column * LANE_COUNT, pixel)
                values = _load_six(scratch, row * line, LANE_COUNT)
            _transform_input_axis(values, scratch, row * line, LANE_COUNT)
        for column in range(TILE_SIDE):
            values = _load_six(scratch, column * LANE_COUNT, line)
            _transform_input_axis(values, tiles, start + column * step + channel, TILE_SIDE * step)


@lanes.inline
def _multiply(
    tiles: Any, start: int, depth: int, filters: Any, products: Any, target: int, step: int
) -> None:
    """Multiply six tiles of `depth` channels by the `filters` of 16 output channels."""
    sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = lanes.fill(float32(0))
    stride = np.uint64(depth)  # unsigned indices skip numba's test for negative ones
    for channel in range(depth):
        weights, index = load_vector(filters, channel * LANE_COUNT), np.uint64(start + channel)
        sum0 = weights * tiles[index] + sum0
        sum1 = weights * tiles[index + stride] + sum1
        sum2 = weights * tiles[index + np.uint64(2) * stride] + sum2
        sum3 = weights * tiles[index + np.uint64(3) * stride] + sum3
        sum4 = weights * tiles[index + np.uint64(4) * stride] + sum4
        sum5 = weights * tiles[index + np.uint64(5) * stride] + sum5
    store_vector(products, target, sum0)
    store_vector(products, target + step, sum1)
    store_vector(products, target + 2 * step, sum2)
    store_vector(products, target + 3 * step, sum3)
    store_vector(products, target + 4 * step, sum4)
    store_vector(products, target + 5 * step, sum5)


@lanes.inline
def _transform_output(products: Any, start: int, scratch: Any) -> None:
    """Leave the 4 x 4 outputs of 16 channels in the upper left of the 6 x 6 `scratch`."""
    line = TILE_SIDE * LANE_COUNT
    for column in range(TILE_SIDE):
        values = _load_six(products, start + column * LANE_COUNT, line)
        _transform_output_axis(values, scratch, column * LANE_COUNT, line)
    for row in range(OUTPUT_SIDE):
        values = _load_six(scratch, row * line, LANE_COUNT)
        _transform_output_axis(values, scratch, row * line, LANE_COUNT)


@lanes.inline
def _locate_tile(tile: int, tile_rows: int, tile_columns: int) -> tuple[int, int, int]:
    image, index = divmod(tile, tile_rows * tile_columns)
    return image, index // tile_columns * OUTPUT_SIDE, index % tile_columns * OUTPUT_SIDE


@compile_kernel
def convolve(
    inputs: Any, filters: Any, bias: Any, residual: Any, minimum: Any, outputs: Any
) -> None:
    """Fill `outputs` with ``maximum(convolution + bias + residual, minimum)``.

    `inputs` and `outputs` have shape (images, height, width, channels), with a multiple of 16
    channels. `filters` comes from ``transform_filters``. `residual` is flat, and may be empty.
    """
    image_count, height, width, depth = inputs.shape
    output_count = outputs.shape[3]
    tile_rows, tile_columns = -(-height // OUTPUT_SIDE), -(-width // OUTPUT_SIDE)
    tile_count = image_count * tile_rows * tile_columns
    # A block's tiles stay in the cache, and repay reading the filters once per block.
    group_count = min(max(depth * output_count // 2048, 4), 24, -(-tile_count // TILES_PER_PRODUCT))
    block_size = group_count * TILES_PER_PRODUCT
    step = block_size * depth + LANE_COUNT  # padded, so that positions use different cache sets
    tile_size = POSITION_COUNT * LANE_COUNT
    tiles = allocate_aligned(POSITION_COUNT * step)
    products, scratch = allocate_aligned(block_size * tile_size), allocate_aligned(tile_size)
    flat_inputs, flat_outputs = inputs.reshape(-1), outputs.reshape(-1)
    panels = filters.reshape(POSITION_COUNT, -1, depth * LANE_COUNT)
    for first_tile in range(0, tile_count, block_size):
        count = min(block_size, tile_count - first_tile)
        for tile in range(count):
            corner = _locate_tile(first_tile + tile, tile_rows, tile_columns)
            _transform_input(flat_inputs, inputs.shape, corner, scratch, tiles, tile * depth, step)
        for channel in range(0, output_count, LANE_COUNT):
            for position in range(POSITION_COUNT):
                panel = panels[position, channel // LANE_COUNT]
                for tile in range(0, count, TILES_PER_PRODUCT):
                    start, target = position * step + tile * depth, tile * tile_size
                    target += position * LANE_COUNT
                    _multiply(tiles, start, depth, panel, products, target, tile_size)
            offset = load_vector(bias, channel)
            for tile in range(count):
                _transform_output(products, tile * tile_size, scratch)
                image, top, left = _locate_tile(first_tile + tile, tile_rows, tile_columns)
                for row in range(min(OUTPUT_SIDE, height - top)):
                    for column in range(min(OUTPUT_SIDE, width - left)):
                        pixel = (image * height + top + row) * width + left + column
                        index = pixel * output_count + channel
                        value = load_vector(scratch, (row * TILE_SIDE + column) * LANE_COUNT)
                        value = value + offset
                        if len(residual):
                            value = value + load_vector(residual, index)
                        # In this argument order a NaN propagates.
                        store_vector(flat_outputs, index, lanes.maximum(minimum, value))
