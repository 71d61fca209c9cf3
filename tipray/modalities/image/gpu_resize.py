"""Resizing and cropping on a GPU, which is half of a worker's time for a photograph.

A worker process decodes images into a ``PixelBatchBuilder``. The process that owns the GPU passes
the resulting ``PixelBatch`` to ``resize_on_gpu``, and does no work per image.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tipray.core.shared_memory import ArrayReference, SharedMemoryWriter
from tipray.kernels.devices import to_device
from tipray.kernels.taps import FILTERS, compute_axis_taps
from tipray.modalities.image.decoding import decode_image
from tipray.modalities.image.preprocessing import Preprocessor

type Size = tuple[int, int]  # width and height


@dataclass(frozen=True)
class ResizePlan:
    """A resize to `target` (the shorter side, or height and width), then a centre crop."""

    target: tuple[int, ...]
    crop_shape: tuple[int, ...]
    filter_name: str

    @classmethod
    def try_from_preprocessor(cls, preprocessor: Preprocessor) -> ResizePlan | None:
        """Recognise torchvision's ``Resize``, with a ``CenterCrop`` unless it gives one size."""
        steps: Sequence[Any] = preprocessor.steps
        names = [type(step).__name__ for step in steps]
        if preprocessor.shift is None or names not in (["Resize"], ["Resize", "CenterCrop"]):
            return None
        resize = steps[0]
        filter_name = getattr(resize.interpolation, "value", resize.interpolation)
        is_plain = all(type(step).__module__.startswith("torchvision.") for step in steps)
        if not is_plain or resize.max_size or filter_name not in FILTERS:
            return None
        target, crop = (tuple(np.atleast_1d(step.size).tolist()) for step in (resize, steps[-1]))
        return cls(target, crop, filter_name) if len(crop) == 2 else None

    def matches_pillow(self, size: Size) -> bool:
        """Return whether the kernel gives Pillow's pixels for an image of `size`."""
        height, width = self._compute_resized_shape(size)
        needs_padding = height < self.crop_shape[0] or width < self.crop_shape[1]
        # Recent versions of Pillow then resize the height first, which rounds differently.
        is_mostly_vertical = size[1] - height > max(2 * (size[0] - width), 0)
        return not needs_padding and not is_mostly_vertical

    def build_table(self, sizes: Sequence[Size], pixel_offsets: np.ndarray) -> np.ndarray:
        """Return the table that ``launch_resize`` takes for images of `sizes`."""
        headers = np.empty((len(sizes), 6), np.int32)
        sections, length = [headers.reshape(-1)], headers.size
        tap_fields: dict[Size, list[int]] = {size: [] for size in sizes}
        for size, fields in tap_fields.items():
            axes = zip(size[::-1], self._compute_resized_shape(size), self.crop_shape, strict=True)
            for source_side, resized_side, crop_side in axes:
                start = round((resized_side - crop_side) / 2)
                crop = range(start, start + crop_side)
                taps = compute_axis_taps(source_side, resized_side, crop, self.filter_name)
                fields += [length, taps.shape[1] - 1]
                sections.append(taps.reshape(-1))
                length += taps.size
        headers[:, 0] = pixel_offsets
        headers[:, 1:] = [(size[0], *tap_fields[size]) for size in sizes]
        return np.concatenate(sections)

    def _compute_resized_shape(self, size: Size) -> tuple[int, ...]:
        if len(self.target) == 2:
            return self.target
        return tuple(int(self.target[0] * side / min(size)) for side in size[::-1])


@dataclass(frozen=True)
class PixelBatch:
    """Decoded images in shared memory, and for each resize its table there and its crop shape."""

    pixels: ArrayReference
    sizes: np.ndarray
    tables: list[ArrayReference]
    crop_shapes: list[tuple[int, ...]]


class PixelBatchBuilder:
    """Decodes to the start of `writer` the images that the GPU can resize for all of `plans`."""

    def __init__(self, plans: Sequence[ResizePlan], writer: SharedMemoryWriter) -> None:
        self._plans, self._writer = plans, writer
        self._offsets: list[int] = []
        self._sizes: list[Size] = []

    def try_add(self, content: Any) -> bool:
        """Add one encoded image, and return True, if the GPU can resize it."""
        image = decode_image(content)
        if not all(plan.matches_pillow(image.size) for plan in self._plans):
            return False
        self._offsets.append(self._writer.write(np.asarray(image)).offset)
        self._sizes.append(image.size)
        return True

    def build(self) -> PixelBatch:
        """Return the batch, which must have at least one image."""
        pixels = ArrayReference(0, (self._writer.byte_count,), np.dtype(np.uint8))
        tables = [plan.build_table(self._sizes, np.array(self._offsets)) for plan in self._plans]
        return PixelBatch(
            pixels,
            np.array(self._sizes, np.float32),
            [self._writer.write(table) for table in tables],
            [plan.crop_shape for plan in self._plans],
        )


def resize_on_gpu(batch: PixelBatch, shared_memory: Any) -> list[torch.Tensor]:
    """Return the resized images for each plan, then their original sizes, on the GPU."""
    from tipray.kernels.resize import launch_resize

    pixels = torch.from_numpy(batch.pixels.read(shared_memory)).cuda()
    resized = [pixels.new_empty(len(batch.sizes), *shape, 3) for shape in batch.crop_shapes]
    for reference, images in zip(batch.tables, resized, strict=True):
        table = torch.from_numpy(reference.read(shared_memory)).cuda()
        launch_resize(to_device(pixels), to_device(table), to_device(images))
    return [*resized, torch.from_numpy(batch.sizes).cuda()]
