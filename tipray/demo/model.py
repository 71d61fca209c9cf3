"""The demo's model. Its copy serves as the spec ``model.py:load``, and as a template for yours."""

from pathlib import Path

from safetensors.torch import load_file
from torch import nn
from torchvision import transforms

import tipray

CLASSES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
PREPROCESS = transforms.Compose(
    [transforms.Resize(16), transforms.Grayscale(), transforms.ToTensor()]
)


def build_module() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(32 * 4 * 4, 48), nn.ReLU(), nn.Linear(48, len(CLASSES))),
    )


def load() -> tipray.Model:
    module = build_module()
    module.load_state_dict(load_file(Path(__file__).with_name("weights.safetensors")))
    return tipray.Model(module, preprocess=PREPROCESS, classes=CLASSES)
