"""Preprocessing for models that take one channel, although images are decoded to RGB."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
from torchvision import transforms

from tipray.modalities.image.preprocessing import HubProcessor, Transform, flatten_transform


@dataclass(frozen=True)
class GrayscaleHubProcessor(HubProcessor):
    def __call__(self, image: Any) -> Any:
        return super().__call__(image.convert("L"))


def convert_to_single_channel(preprocess: Transform) -> Transform:
    """Return `preprocess` for the grayscale image, with the average of any per-channel values."""
    if isinstance(preprocess, HubProcessor):
        settings = preprocess.processor.to_dict() | {"do_convert_rgb": False}
        for name in filter(settings.get, ("image_mean", "image_std")):
            settings[name] = _average_channels(settings[name])
        return GrayscaleHubProcessor(type(preprocess.processor).from_dict(settings))
    steps = [copy.copy(step) for step in flatten_transform(preprocess)]
    for step in steps:
        if type(step).__name__ == "Normalize":
            step.mean, step.std = _average_channels(step.mean), _average_channels(step.std)
    return transforms.Compose([transforms.Grayscale(), *steps])


def _average_channels(values: Any) -> list[float]:
    return [float(np.mean(np.asarray(values)))]
