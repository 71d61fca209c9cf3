"""Pillow's resampling on an NVIDIA GPU, bit for bit, for a batch of images of any sizes."""

from typing import Any

from cupyx import jit
from numpy import int32, uint8

from tipray.kernels.gpu import THREADS_PER_BLOCK, rawkernel, rawkernel_device
from tipray.kernels.taps import WEIGHT_BITS

ROUNDING_OFFSET = int32(1 << (WEIGHT_BITS - 1))
SHIFT = int32(WEIGHT_BITS)
BLACK, WHITE = int32(0), int32(255)


@rawkernel_device
def _clip_to_byte(total: Any) -> Any:
    return min(max(total >> SHIFT, BLACK), WHITE)


@rawkernel
def resize_kernel(pixels: Any, table: Any, height: Any, width: Any, resized: Any) -> None:
    # A thread computes one pixel. Like Pillow, it rounds each row's sum before it adds the rows.
    pixel = int32(jit.blockIdx.x * THREADS_PER_BLOCK + jit.threadIdx.x)
    if pixel * 3 < int32(len(resized)):
        line = pixel // width
        image = line // height
        header = 6 * image
        row_tap_count, column_tap_count = table[header + 3], table[header + 5]
        row_taps = table[header + 2] + (line - image * height) * (row_tap_count + 1)
        column_taps = table[header + 4] + (pixel - line * width) * (column_tap_count + 1)
        pitch = 3 * table[header + 1]
        start = table[header] + table[row_taps] * pitch + 3 * table[column_taps]
        red, green, blue = ROUNDING_OFFSET, ROUNDING_OFFSET, ROUNDING_OFFSET
        for row in range(row_tap_count):
            row_red, row_green, row_blue = ROUNDING_OFFSET, ROUNDING_OFFSET, ROUNDING_OFFSET
            for column in range(column_tap_count):
                weight = table[column_taps + 1 + column]
                offset = start + row * pitch + 3 * column
                row_red += weight * pixels[offset]
                row_green += weight * pixels[offset + 1]
                row_blue += weight * pixels[offset + 2]
            weight = table[row_taps + 1 + row]
            red += weight * _clip_to_byte(row_red)
            green += weight * _clip_to_byte(row_green)
            blue += weight * _clip_to_byte(row_blue)
        resized[3 * pixel] = uint8(_clip_to_byte(red))
        resized[3 * pixel + 1] = uint8(_clip_to_byte(green))
        resized[3 * pixel + 2] = uint8(_clip_to_byte(blue))


def launch_resize(pixels: Any, table: Any, resized: Any) -> None:
    """Fill `resized`, bytes of shape (images, height, width, 3), from the RGB bytes in `pixels`.

    The int32 `table` starts with six values per image: its offset in `pixels`, its width, and,
    for its rows and then its columns, the offset in `table` of ``compute_axis_taps``' result and
    the number of taps.
    """
    _, height, width, _ = resized.shape
    block_count = resized.size // 3 // THREADS_PER_BLOCK + 1
    arguments = (pixels, table, int32(height), int32(width), resized.reshape(-1))
    resize_kernel((block_count,), (THREADS_PER_BLOCK,), arguments)
