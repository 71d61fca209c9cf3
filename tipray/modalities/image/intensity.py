"""Scale high-bit-depth and floating-point pixels to 8 bits."""

import numpy as np

from tipray.data.inputs import InvalidInputError

INTEGER_MAX_VALUES = (255, 4_095, 16_383, 65_535)  # 8, 12, 14 and 16 bits
OVERSHOOT_TOLERANCE = 0.1  # resampling takes floats slightly outside the range from 0 to 1
MIN_LEVEL_COUNT = 8


def scale_to_uint8(pixels: np.ndarray, max_value: float | None = None) -> np.ndarray:
    """Map the range from 0 to `max_value` onto 8 bits. NaN, which marks no data, becomes 0.

    Without `max_value`, use the smallest conventional range that holds the pixels, and raise
    ``InvalidInputError`` if that would clip them or flatten their contrast.
    """
    is_float = pixels.dtype.kind == "f"
    valid = pixels[np.isfinite(pixels)] if is_float else pixels
    if not valid.size:
        raise InvalidInputError("every pixel is NaN or infinite")
    low, high = float(valid.min()), float(valid.max())
    if max_value is None:
        fitting = (value for value in INTEGER_MAX_VALUES if high <= value)
        max_value = 1 if is_float and high <= 1 + OVERSHOOT_TOLERANCE else next(fitting, high)
        if low < -OVERSHOOT_TOLERANCE * min(max(high, 0), max_value):
            raise InvalidInputError("negative pixel values have no 8-bit equivalent: rescale them")
        is_flattened = (high - low) * 255 / max_value < MIN_LEVEL_COUNT
        if is_flattened and len(np.unique(valid)) > 4 * MIN_LEVEL_COUNT:
            raise InvalidInputError("the pixel range is too narrow for 8 bits: rescale it")
    scaled = np.nan_to_num(pixels.astype(np.float32) * np.float32(255 / max_value))
    return np.rint(scaled.clip(0, 255)).astype(np.uint8)
