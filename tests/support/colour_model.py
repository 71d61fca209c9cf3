"""Models that predict an image's strongest colour. Tests copy this file and use it as a spec."""

import os
import time
import zlib

import torch
from torch import nn
from torchvision import transforms

import tipray

CRASH_WIDTH, HANG_WIDTH, RAISE_WIDTH = 13, 14, 15
PREPROCESS = transforms.Compose(
    [
        transforms.Resize(18),
        transforms.CenterCrop(16),
        transforms.ToTensor(),
        transforms.Normalize([0.4, 0.45, 0.5], [0.2, 0.25, 0.3]),
    ]
)


def build_module():
    module = nn.Sequential(
        nn.Conv2d(3, 6, 3),
        nn.BatchNorm2d(6),
        nn.ReLU(inplace=True),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Dropout(),
        nn.Linear(6, 3),
    )
    with torch.no_grad():
        noise = torch.randn(6, 3, 3, 3, generator=torch.Generator().manual_seed(0)) / 500
        undo_scaling = torch.diag(torch.tensor([0.2, 0.25, 0.3])).repeat(2, 1)
        module[0].weight.copy_(undo_scaling[..., None, None] / 9 + noise)
        module[0].bias.copy_(torch.tensor([0.4, 0.45, 0.5]).repeat(2))
        module[1].running_var.fill_(0.25)
        module[6].weight.copy_(5 * torch.eye(3).repeat(1, 2))
        module[6].bias.zero_()
    return module


def load():
    return tipray.Model(build_module(), preprocess=PREPROCESS, classes=["red", "green", "blue"])


def load_with_other_weights():
    model = load()
    model.module[6].bias.data[0] = 1
    return model


def load_with_faults():
    """Return a model whose preprocessing crashes, hangs or raises for certain image widths."""

    def preprocess(image):
        if image.width == CRASH_WIDTH:
            os._exit(70)
        time.sleep(600 * (image.width == HANG_WIDTH))
        if image.width == RAISE_WIDTH:
            raise ValueError("too narrow")
        return PREPROCESS(image)

    return tipray.Model(build_module(), preprocess)


def load_with_delay():
    """Return a slow model, which logs each image's checksum to $COLOUR_MODEL_LOG if it is set."""

    def preprocess(image):
        time.sleep(0.03)
        if log := os.environ.get("COLOUR_MODEL_LOG"):
            with open(log, "a") as file:
                print(zlib.crc32(image.tobytes()), file=file)
        return PREPROCESS(image)

    return tipray.Model(build_module(), preprocess)
