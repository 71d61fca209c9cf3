"""Cheap properties of each image, measured on the model's input, for describing slices."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor

MAX_MEASURED_LINES = 32
MIN_INTENSITY_RANGE = 1e-3


@dataclass(frozen=True)
class PropertyMeter:
    """Undoes a preprocessor's normalisation, which is given for each channel."""

    black_levels: list[float]
    intensity_ranges: list[float]

    @classmethod
    def try_calibrate(
        cls, preprocess: Callable[[Image.Image], Tensor], size: tuple[int, int]
    ) -> PropertyMeter | None:
        """Return None unless `preprocess` yields channels-first images that keep brightness."""
        try:
            black, white = (preprocess(Image.new("RGB", size, name)) for name in ("black", "white"))
        except Exception:  # a user's preprocessing may refuse a blank image
            return None
        if black.ndim != 3 or len(black) not in (1, 3) or black.shape[2] < 3:
            return None
        middle = (slice(None), black.shape[1] // 2, black.shape[2] // 2)
        black_level, intensity_range = black[middle].float(), (white - black)[middle].float()
        is_usable = bool((intensity_range.abs() > MIN_INTENSITY_RANGE).all())
        return cls(black_level.tolist(), intensity_range.tolist()) if is_usable else None

    def measure(self, images: Tensor, original_sizes: Tensor) -> Tensor:
        """Return brightness, contrast, sharpness, saturation, width and height: (rows, 6).

        The first four are for intensities from 0 to 1: their mean, their standard deviation,
        their mean absolute second difference along a line, and the mean range over channels.
        """
        lines = images[:, :, :: max(images.shape[2] // MAX_MEASURED_LINES, 1)]
        channels = zip(lines.unbind(1), self.black_levels, self.intensity_ranges, strict=True)
        lines = torch.stack([(values - black) / scale for values, black, scale in channels], 1)
        intensity = lines.mean(1)
        properties = (
            intensity.mean((1, 2)),
            intensity.std((1, 2)),
            intensity.diff(n=2).abs().mean((1, 2)),
            (lines.amax(1) - lines.amin(1)).mean((1, 2)),
        )
        return torch.column_stack([*properties, original_sizes])
