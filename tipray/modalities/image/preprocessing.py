"""Run a model's own preprocessing quickly, without changing its result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import transforms

from tipray.core.errors import TiprayError

type Transform = Callable[[Any], Any]
DETERMINISM_CHECK_REPEATS = 12
PER_PIXEL_STEPS = (
    *("ToTensor", "MaybeToTensor", "PILToTensor", "ToImage", "ToPureTensor"),
    *("ConvertImageDtype", "ToDtype", "Normalize"),
)


@dataclass(frozen=True)
class HubProcessor:
    """A Hugging Face image processor as a transform."""

    processor: Any

    def __call__(self, image: Any) -> torch.Tensor:
        return self.processor(image, return_tensors="pt")["pixel_values"][0]


def flatten_transform(transform: Transform) -> list[Any]:
    """Return the steps of `transform`, expanding nested ``Compose`` objects."""
    if type(transform).__name__ == "Compose":
        return [step for part in vars(transform)["transforms"] for step in flatten_transform(part)]
    return [transform]


@dataclass(frozen=True)
class Preprocessor:
    """A transform in two stages: `steps` for each image, then normalisation for a whole batch.

    Where a transform ends by scaling and normalising pixels, images stay as bytes until they are
    on the device. Otherwise `steps` is the whole transform, and `shift` is None.
    """

    steps: Sequence[Transform]
    shift: torch.Tensor | None = None
    divisor: torch.Tensor | None = None

    @classmethod
    def from_transform(cls, transform: Transform, probe_image: Image.Image) -> Preprocessor:
        """Split `transform` if that keeps its result on `probe_image`. Raises if it is random."""
        unsplit = cls([transform])
        with torch.random.fork_rng(devices=[]):
            results = [unsplit.prepare(probe_image) for _ in range(DETERMINISM_CHECK_REPEATS)]
        if not all(np.array_equal(results[0], result) for result in results):
            raise TiprayError("the model's preprocessing is random: use its validation transform")
        steps, pixel_steps = flatten_transform(transform), []
        while steps and type(steps[-1]).__name__ in PER_PIXEL_STEPS:
            pixel_steps.append(steps.pop())
        if not pixel_steps or not isinstance(transforms.Compose(steps)(probe_image), Image.Image):
            return unsplit
        normalize = next(
            (step for step in pixel_steps if hasattr(step, "std")), transforms.Normalize(0, 1)
        )
        shift, divisor = (
            torch.as_tensor(values, dtype=torch.float32).reshape(-1, 1, 1)
            for values in (normalize.mean, normalize.std)
        )
        split = cls(steps, shift, divisor)
        actual = split.collate_batch([split.prepare(probe_image)])
        expected = unsplit.collate_batch(results[:1]).float()
        is_equal = actual.shape == expected.shape and torch.allclose(actual, expected, atol=1e-5)
        return split if is_equal else unsplit

    def prepare(self, image: Image.Image) -> np.ndarray:
        """Apply `steps` to one image."""
        result: Any = image
        for step in self.steps:
            result = step(result)
        if self.shift is not None:
            return np.atleast_3d(result)
        if not isinstance(result, torch.Tensor | np.ndarray):
            raise TiprayError(
                f"expected `preprocess` to return a tensor, got {type(result).__name__}"
            )
        return np.asarray(result)

    def to(self, device: str) -> Preprocessor:
        """Return a copy that normalises on `device`."""
        if self.shift is None or self.divisor is None:
            return self
        return Preprocessor(self.steps, self.shift.to(device), self.divisor.to(device))

    def collate_batch(self, prepared: Sequence[np.ndarray], device: str = "cpu") -> torch.Tensor:
        """Return the model's input on `device` for arrays from ``prepare``."""
        return self.normalize_batch(torch.from_numpy(np.stack(prepared)).to(device))

    def normalize_batch(self, batch: torch.Tensor) -> torch.Tensor:
        """Return the model's input for stacked arrays from ``prepare``."""
        if self.shift is None or self.divisor is None:
            return batch
        # One pass, which also converts the bytes to float32.
        scale = 1 / (255 * self.divisor)
        return torch.addcmul(-self.shift / self.divisor, batch.permute(0, 3, 1, 2), scale)
