"""Shifted pools: 15 corruptions at 5 severities, and Shao et al.'s three kinds of user data.

The operations are torchvision's and Pillow's. The severities are set for images of about 32 pixels.
"""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms.v2 import functional as ops

from benchmarks.replication.images import NO_CLASS, Images

SEVERITIES = (1, 2, 3, 4, 5)
GROUP_ROWS = 8  # images with the same direction or a displacement field
FGSM_STEP = 8 / 255


def _randomize_sign(amount: float) -> float:
    return amount if torch.rand(()) < 0.5 else -amount


def _apply_affine(
    images: Tensor, angle: float = 0, shift: float = 0, scale: float = 1, shear: float = 0
) -> Tensor:
    translation = [_randomize_sign(shift * side) for side in images.shape[2:]]
    shears = [_randomize_sign(shear), 0.0]
    return ops.affine(
        images, _randomize_sign(angle), translation, scale, shears, InterpolationMode.BILINEAR
    )


def _add_impulse_noise(images: Tensor, fraction: float) -> Tensor:
    return torch.where(torch.rand_like(images) < fraction, torch.rand_like(images).round(), images)


def _apply_motion_blur(images: Tensor, length: int) -> Tensor:
    kernel_size = [length, 1] if torch.rand(()) < 0.5 else [1, length]
    return ops.gaussian_blur(images, kernel_size, [length / 2])


def _add_fog(images: Tensor, density: float) -> Tensor:
    fog = ops.resize(torch.rand(len(images), 1, 4, 4), images.shape[2:])
    return torch.lerp(images, 0.4 + 0.6 * fog, density)


def _pixelate(images: Tensor, fraction: float) -> Tensor:
    small = ops.resize(images, [round(side * fraction) for side in images.shape[2:]])
    return ops.resize(small, images.shape[2:], InterpolationMode.NEAREST_EXACT)


def _compress_jpeg(images: Tensor, quality: int) -> Tensor:
    def reencode(image: Tensor) -> Tensor:
        stream = io.BytesIO()
        ops.to_pil_image(image).save(stream, "JPEG", quality=quality)
        return ops.pil_to_tensor(Image.open(stream))

    return torch.stack([reencode(image) for image in _to_bytes(images)]) / 255


def _to_bytes(images: Tensor) -> Tensor:
    return (images.clamp(0, 1) * 255).round().to(torch.uint8)


# Each takes images from 0 to 1 and one of its five strengths.
CORRUPTIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "gaussian noise": (
        lambda images, sigma: ops.gaussian_noise(images, sigma=sigma),
        (0.04, 0.08, 0.12, 0.18, 0.26),
    ),
    "shot noise": (lambda images, rate: torch.poisson(images * rate) / rate, (250, 60, 25, 12, 5)),
    "impulse noise": (_add_impulse_noise, (0.01, 0.03, 0.06, 0.1, 0.17)),
    "gaussian blur": (
        lambda images, sigma: ops.gaussian_blur(images, [9, 9], [sigma]),
        (0.5, 0.75, 1, 1.4, 2),
    ),
    "motion blur": (_apply_motion_blur, (3, 5, 7, 9, 11)),
    "fog": (_add_fog, (0.15, 0.3, 0.45, 0.6, 0.75)),
    "brightness": (torch.add, (0.1, 0.2, 0.3, 0.4, 0.5)),
    "contrast": (ops.adjust_contrast, (0.75, 0.5, 0.4, 0.3, 0.15)),
    "elastic": (lambda images, alpha: v2.ElasticTransform(alpha, 2.0)(images), (8, 16, 24, 32, 44)),
    "pixelate": (_pixelate, (0.7, 0.55, 0.4, 0.3, 0.2)),
    "jpeg": (_compress_jpeg, (60, 30, 18, 10, 5)),
    "rotation": (lambda images, angle: _apply_affine(images, angle=angle), (6, 12, 20, 30, 45)),
    "shear": (lambda images, shear: _apply_affine(images, shear=shear), (8, 16, 24, 32, 40)),
    "translation": (
        lambda images, shift: _apply_affine(images, shift=shift),
        (0.03, 0.06, 0.09, 0.13, 0.18),
    ),
    "scale": (
        lambda images, scale: _apply_affine(images, scale=scale),
        (0.92, 0.84, 0.76, 0.68, 0.6),
    ),
}


@contextmanager
def _seed_torch(seed: int) -> Iterator[None]:
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        yield


def corrupt(pixels: Tensor, name: str, severity: int, seed: int) -> Tensor:
    """Apply one corruption to uint8 images of shape (rows, channels, side, side)."""
    operation, strengths = CORRUPTIONS[name]
    strength = strengths[SEVERITIES.index(severity)]
    with _seed_torch(seed):
        groups = (pixels / 255).split(GROUP_ROWS)
        return _to_bytes(torch.cat([operation(group, strength) for group in groups]))


def make_corrupted_pool(clean: Images, seed: int) -> Images:
    """Apply one of the 75 pairs of corruption and severity to each image, in equal numbers."""
    cases = [(name, severity) for name in CORRUPTIONS for severity in SEVERITIES]
    rng = np.random.default_rng(seed)
    pixels = clean.pixels.clone()
    index_groups = np.array_split(rng.permutation(len(clean)), len(cases))
    for (name, severity), rows in zip(cases, index_groups, strict=True):
        if len(rows):
            pixels[rows] = corrupt(pixels[rows], name, severity, int(rng.integers(2**31)))
    return Images(pixels, clean.labels)


def make_spatial_pool(clean: Images, seed: int) -> Images:
    """Apply a small random rotation, translation, scale and shear to every image."""
    transform = v2.RandomAffine(15, (0.07, 0.07), (0.85, 1.15), 8, InterpolationMode.BILINEAR)
    with _seed_torch(seed):
        pixels = torch.cat([transform(group) for group in clean.pixels.split(GROUP_ROWS)])
    return Images(pixels, clean.labels)


def make_half_foreign_pool(clean: Images, foreign: Images, seed: int) -> Images:
    """Replace half of the images with `foreign` ones, on which every prediction is an error."""
    count = min(len(clean) // 2, len(foreign))
    pil_images = foreign.shuffle(seed).take(slice(count)).iter_pil_images()
    unknown = Images.from_pil_images(
        ((image, NO_CLASS) for image, _ in pil_images), clean.side, clean.channels
    )
    return (clean.shuffle(seed).take(slice(count, None)) + unknown).shuffle(seed)


def make_half_adversarial_pool(clean: Images, network: nn.Module, seed: int) -> Images:
    """Perturb half of the images with one step of FGSM (Goodfellow et al., 2015)."""
    device = next(network.parameters()).device
    pixels = clean.pixels.clone()
    attacked_indices = np.random.default_rng(seed).permutation(len(clean))[: len(clean) // 2]
    for rows in torch.from_numpy(attacked_indices).split(64):
        images, labels = (tensor.to(device) for tensor in clean[rows])
        loss = nn.functional.cross_entropy(network(images.requires_grad_()), labels)
        (gradient,) = torch.autograd.grad(loss, images)
        pixels[rows] = _to_bytes(images.detach() + FGSM_STEP * gradient.sign()).cpu()
    return Images(pixels, clean.labels)
