"""The preprocessing of a model file, from the options or from the settings saved inside it."""

from collections.abc import Mapping
from typing import Any

from torchvision import transforms

from tipray.core.errors import TiprayError
from tipray.core.options import ModelSpec

SETTINGS_FILE = "tipray.json"


def create_file_preprocess(
    path: str,
    spec: ModelSpec,
    settings: Mapping[str, Any],
    channel_count: int | None,
    height: int | None,
    width: int | None,
) -> transforms.Compose:
    """Return the transform for a file whose input has these dimensions, or None where dynamic.

    The `mean` and `std` of `spec` are only required here. The caller applies them.
    """
    side = spec.image_size or settings.get("image_size")
    size = (height or side, width or side)
    if not all(size):
        raise TiprayError(f"{path} takes images of any size: pass `image_size=`")
    if spec.image_size and spec.image_size != min(size):  # type: ignore[type-var]
        raise TiprayError(
            f"got `image_size={spec.image_size}`, but {path} takes only {size[0]} x {size[1]}"
        )
    if not all(getattr(spec, name) is not None or name in settings for name in ("mean", "std")):
        raise TiprayError(
            f"{path} does not state its normalisation: pass `mean=` and `std=`, as in training "
            "(0 and 1 for none)"
        )
    resize = settings.get("resize") or (size[0] if size[0] == size[1] else size)
    interpolation = transforms.InterpolationMode(settings.get("interpolation", "bilinear"))
    steps = [
        *[transforms.Grayscale()] * (channel_count == 1),
        transforms.Resize(resize, interpolation),
        transforms.CenterCrop(size),
        transforms.ToTensor(),
        transforms.Normalize(settings.get("mean", 0), settings.get("std", 1)),
    ]
    return transforms.Compose(steps)
