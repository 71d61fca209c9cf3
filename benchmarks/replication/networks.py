"""The classifiers under test. Each takes pixels from 0 to 1 and normalizes them itself."""

from collections import OrderedDict

import torch
import torchvision
from torch import nn
from torchvision.transforms import v2

IMAGENET_NORMALIZATION = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


def build_network(
    architecture: str, class_count: int, channel_count: int, side: int, input_side: int
) -> nn.Module:
    """Build ``small-cnn``, ``resnet20``, or a torchvision model that resizes to `input_side`."""
    if architecture == "small-cnn":
        network = _build_small_cnn(class_count, channel_count, side)
    elif architecture == "resnet20":
        network = _build_resnet20(class_count)
    else:
        network = nn.Sequential(
            OrderedDict(
                prepare=nn.Sequential(v2.RGB(), v2.Resize(input_side), _Normalize()),
                body=torchvision.models.get_model(architecture, num_classes=class_count),
            )
        )
    return network.to(memory_format=torch.channels_last)


def get_monitored_layers(network: nn.Module) -> list[str]:
    """Return the names of the blocks whose activations the coverage methods read."""
    prefix = "body." if hasattr(network, "body") else ""
    blocks = getattr(network, "body", network).named_children()
    return [prefix + name for name, block in blocks if isinstance(block, nn.Sequential)]


def _build_small_cnn(class_count: int, channel_count: int, side: int) -> nn.Module:
    def build_stage(in_channels: int, out_channels: int, kernel_size: int) -> nn.Module:
        convolution = nn.Conv2d(
            in_channels, out_channels, kernel_size, stride=2, padding=kernel_size // 2, bias=False
        )
        return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))

    flattened_size = 32 * (-(-side // 4)) ** 2
    return nn.Sequential(
        OrderedDict(
            stage1=build_stage(channel_count, 16, 5),
            stage2=build_stage(16, 32, 3),
            hidden=nn.Sequential(nn.Flatten(), nn.Linear(flattened_size, 128), nn.ReLU()),
            linear=nn.Linear(128, class_count),
        )
    )


class _Normalize(nn.Module):
    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return v2.functional.normalize(pixels, **IMAGENET_NORMALIZATION)


class _ResidualBlock(nn.Module):
    """A block of He et al.'s CIFAR ResNet, whose shortcuts subsample and pad with zeros."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.stride, self.padding = out_channels // in_channels, (out_channels - in_channels) // 2
        self.conv1 = nn.Conv2d(in_channels, out_channels, 3, self.stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(out_channels)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(out_channels)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        residual = self.bn2(self.conv2(self.bn1(self.conv1(features)).relu()))
        if self.padding:
            features = features[:, :, :: self.stride, :: self.stride]
            features = nn.functional.pad(features, (0, 0, 0, 0, self.padding, self.padding))
        return (features + residual).relu()


def _build_resnet20(class_count: int) -> nn.Module:
    def build_stage(in_channels: int, out_channels: int) -> nn.Module:
        return nn.Sequential(
            *(
                _ResidualBlock(width, out_channels)
                for width in (in_channels, out_channels, out_channels)
            )
        )

    return nn.Sequential(
        OrderedDict(
            normalize=_Normalize(),
            conv1=nn.Conv2d(3, 16, 3, padding=1, bias=False),
            bn1=nn.BatchNorm2d(16),
            relu=nn.ReLU(),
            layer1=build_stage(16, 16),
            layer2=build_stage(16, 32),
            layer3=build_stage(32, 64),
            pool=nn.AdaptiveAvgPool2d(1),
            flatten=nn.Flatten(),
            linear=nn.Linear(64, class_count),
        )
    )
