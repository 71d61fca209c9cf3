"""A small residual network, and JPEG files for it, large enough for the fast modes."""

import io

import numpy as np
import torch
from PIL import Image
from torch import nn
from torchvision import transforms
from torchvision.models.resnet import BasicBlock

import tipray

PREPROCESS = transforms.Compose(
    [
        transforms.Resize(24, transforms.InterpolationMode.BICUBIC),
        transforms.CenterCrop(22),
        transforms.ToTensor(),
        transforms.Normalize(0.5, 0.25),
    ]
)


def build_model(class_count=10):
    """Return a seeded model whose logits differ by a few units between images."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        module = nn.Sequential(
            nn.Conv2d(3, 64, 3, stride=2),
            nn.ReLU(),
            BasicBlock(64, 64),
            BasicBlock(64, 64),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(64, class_count),
        ).eval()
        images = [Image.open(io.BytesIO(encode_jpeg(seed))) for seed in range(32)]
        features = module[:-1](torch.stack(list(map(PREPROCESS, images))))
        module[-1].weight *= 2 / module[-1](features).std(0).mean()
        module[-1].bias -= module[-1](features).mean(0)
    return tipray.Model(module, PREPROCESS)


def encode_jpeg(seed, mode="RGB", size=None, **save_options):
    """Return a smooth random image of a random size."""
    random = np.random.default_rng(seed)
    pixels = random.normal(random.uniform(40, 215, 3), 30, (4, 4, 3)).clip(0, 255)
    size = size or tuple(random.integers(48, 90, 2).tolist())
    image = Image.fromarray(pixels.astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)
    image.convert(mode).save(file := io.BytesIO(), "JPEG", **save_options)
    return file.getvalue()


def write_jpegs(directory, image_count, first_seed=0):
    directory.mkdir(parents=True)
    for seed in range(first_seed, first_seed + image_count):
        (directory / f"{seed:05}.jpg").write_bytes(encode_jpeg(seed, subsampling=seed % 3))
    return directory
