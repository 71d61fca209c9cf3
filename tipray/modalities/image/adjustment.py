"""Apply the options `image_size`, `mean` and `std` to a model's own preprocessing."""

import copy
from typing import Any

import numpy as np
from PIL import Image
from torchvision import transforms

from tipray.core.errors import TiprayError, summarize_error
from tipray.core.options import ModelSpec
from tipray.modalities.image.preprocessing import (
    PER_PIXEL_STEPS,
    HubProcessor,
    Transform,
    flatten_transform,
)

type ChannelValues = list[float] | None
_SIZED_STEPS = ("Resize", "CenterCrop", "ResizeKeepRatio", "CenterCropOrPad")
_PROBE_SIZE = (96, 64)


def adjust_preprocess(preprocess: Transform, spec: ModelSpec) -> Transform:
    """Return `preprocess` with the options of `spec`, keeping the ratio of resize to crop.

    Each option is verified on a probe image, and is refused if it has no effect.
    """
    size, mean, std = (
        spec.image_size,
        parse_channel_values(spec.mean, "mean"),
        parse_channel_values(spec.std, "std"),
    )
    if not (size or mean or std):
        return preprocess
    adjust = _adjust_processor if isinstance(preprocess, HubProcessor) else _adjust_steps
    try:
        adjusted = adjust(preprocess, size, mean, std)
        pixels = _apply_to_probe(adjusted)
        if size and min(pixels.shape[-2:]) != size:
            raise _create_unsupported_error("image_size", size)
        if mean or std:
            perturbed = [values and [value + 0.25 for value in values] for values in (mean, std)]
            if np.array_equal(pixels, _apply_to_probe(adjust(preprocess, size, *perturbed))):
                raise _create_unsupported_error(
                    *(("mean", spec.mean) if mean else ("std", spec.std))
                )
    except TiprayError:
        raise
    except Exception as error:
        raise TiprayError(
            "cannot apply `image_size=`, `mean=` or `std=` to this model's preprocessing: "
            + summarize_error(error)
        ) from error
    return adjusted


def _apply_to_probe(transform: Transform) -> np.ndarray:
    return np.asarray(transform(Image.new("RGB", _PROBE_SIZE, (200, 120, 40))))


def _create_unsupported_error(name: str, value: object) -> TiprayError:
    return TiprayError(
        f"this model's preprocessing cannot apply `{name}={value!r}`: leave it out, or set it in "
        "a function that returns tipray.Model"
    )


def parse_channel_values(value: Any, name: str) -> ChannelValues:
    if value is None:
        return None
    try:
        parts = value.replace(",", " ").split() if isinstance(value, str) else np.atleast_1d(value)
        numbers = [float(part) for part in parts]
    except ValueError:
        numbers = []
    is_valid = len(numbers) in (1, 3) and all(abs(number) <= 2 for number in numbers)
    if not is_valid or (name == "std" and min(numbers) <= 0):
        raise TiprayError(
            f"expected `{name}=` to be one or three numbers for pixels from 0 to 1, got {value}"
        )
    return numbers


def _adjust_steps(
    preprocess: Any, size: int | None, mean: ChannelValues, std: ChannelValues
) -> Transform:
    steps = [copy.copy(step) for step in flatten_transform(preprocess)]
    if size:
        sized_steps = [step for step in steps if type(step).__name__ in _SIZED_STEPS]
        scale = size / np.min(sized_steps[-1].size) if sized_steps else 1
        for step in sized_steps:
            step.size = (np.array(step.size) * scale + 1e-6).astype(int).tolist()
        if not sized_steps:
            steps = [transforms.Resize(size), transforms.CenterCrop(size), *steps]
    if mean or std:
        normalize = next((step for step in steps[::-1] if type(step).__name__ == "Normalize"), None)
        if normalize is None:
            if type(steps[-1]).__name__ not in PER_PIXEL_STEPS:
                raise _create_unsupported_error("mean" if mean else "std", mean or std)
            steps.append(normalize := transforms.Normalize([0.0], [1.0]))
        normalize.mean, normalize.std = mean or normalize.mean, std or normalize.std
    return transforms.Compose(steps)


def _adjust_processor(
    preprocess: Any, size: int | None, mean: ChannelValues, std: ChannelValues
) -> Transform:
    settings = preprocess.processor.to_dict()
    if (mean or std) and not settings.get("do_normalize"):
        settings |= {"do_normalize": True, "image_mean": [0.0] * 3, "image_std": [1.0] * 3}
    for name, values in (("image_mean", mean), ("image_std", std)):
        if values:
            settings[name] = values * (3 // len(values))
    if size:
        final_size = settings["crop_size" if settings.get("do_center_crop") else "size"]
        scale = size / min(filter(None, final_size.values()))
        for name in filter(settings.get, ("size", "crop_size")):
            settings[name] = {
                key: round(side * scale) for key, side in settings[name].items() if side
            }
    return HubProcessor(type(preprocess.processor).from_dict(settings))
