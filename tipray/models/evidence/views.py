"""The model's logits for altered copies of each image."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from tipray.core.errors import TiprayError
from tipray.data.batch import VIEWS
from tipray.data.output_format import LOGITS
from tipray.models.branch import Branch
from tipray.models.evidence.source import SourceContext
from tipray.models.network import NamedTensors

CENTER_CROP_FRACTION = 0.875


@dataclass(frozen=True)
class Views:
    transforms: tuple[Callable[[Tensor], Tensor], ...]

    def compute(self, branch: Branch, inputs: Tensor, original_sizes: Tensor) -> NamedTensors:
        logits = [branch.predict(transform(inputs))[LOGITS] for transform in self.transforms]
        return {VIEWS: torch.stack(logits, 1)}


def create_source(context: SourceContext) -> tuple[Views, Branch] | None:
    """Return both views if requested. A budget with no kind of evidence buys the mirror."""
    evidence = context.evidence
    if not context.branch.takes_image_tensors:
        if evidence.views:
            raise TiprayError("got `views=True`, which needs a torch or ONNX model of images")
        return None
    if evidence.views:
        return Views((mirror_images, zoom_images)), context.branch
    if evidence.budget and not evidence.names_costly_kind:
        return Views((mirror_images,)), context.branch
    return None


def mirror_images(images: Tensor) -> Tensor:
    """Flip `images` horizontally."""
    return images.flip(-1)


def zoom_images(images: Tensor) -> Tensor:
    """Enlarge the centre of `images` to their full size."""
    height, width = images.shape[-2:]
    top, left = (round(side * (1 - CENTER_CROP_FRACTION) / 2) for side in (height, width))
    crops = images[..., top : height - top, left : width - left]
    return functional.interpolate(crops, (height, width), mode="bilinear")
