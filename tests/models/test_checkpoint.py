"""Checkpoints load as their own library would, and preprocessing options take effect."""

from collections import defaultdict, deque
from pathlib import Path

import pytest
import timm
import torch
from PIL import Image
from torchvision import transforms

from tipray import ModelSpec, TiprayError
from tipray.modalities.image.adjustment import adjust_preprocess
from tipray.modalities.image.preprocessing import HubProcessor
from tipray.models.checkpoint import read_checkpoint
from tipray.models.hubs import _get_inception_options
from tipray.models.loading import load_model

IMAGE = Image.new("RGB", (50, 40), (255, 0, 0))


class Settings(dict):
    pass


class History(list):
    pass


def test_containers_beside_the_weights_are_harmless(tmp_path):
    settings = Settings(rate=0.1, root=Path("/data"))
    settings.name = "baseline"
    checkpoint = Settings(
        state_dict={"weight": torch.ones(2)},
        metrics=defaultdict(list, loss=[0.5], accuracy=[0.7]),
        recent=deque([1, 2], 5),
        history=History([1, 2]),
        settings=settings,
    )
    torch.save(checkpoint, tmp_path / "a.pt")
    assert read_checkpoint(str(tmp_path / "a.pt"))["weight"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("key", "is_timm_model", "expected"),
    [("state_dict_ema", False, 1), ("model_ema", True, 1), ("model_ema", False, 0)],
)
def test_moving_average_is_preferred_as_in_timm(key, is_timm_model, expected, tmp_path):
    torch.save({"model": {"w": torch.zeros(1)}, key: {"w": torch.ones(1)}}, tmp_path / "a.pt")
    assert read_checkpoint(str(tmp_path / "a.pt"), is_timm_model=is_timm_model)["w"] == expected


def test_googlenet_with_auxiliary_heads(tmp_path):
    from torchvision.models import googlenet

    module = googlenet(num_classes=3, init_weights=False).eval()
    torch.save(module.state_dict(), tmp_path / "a.pt")
    loaded = load_model(ModelSpec("torchvision:googlenet", str(tmp_path / "a.pt"))).module.eval()
    images = torch.randn(1, 3, 64, 64)
    assert torch.equal(loaded(images), module(images))


@pytest.mark.parametrize(
    ("name", "key", "expected"),
    [
        ("googlenet", "fc.bias", (False, True)),
        ("inception_v3", "module.AuxLogits.fc.bias", (True, False)),
        ("inception_v3.IMAGENET1K_V1", "AuxLogits.fc.bias", (True, True)),
    ],
)
def test_transform_input_follows_torchvision(name, key, expected):
    options = _get_inception_options(name, {key: torch.zeros(1)})
    assert (options["aux_logits"], options["transform_input"]) == expected


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
def test_image_size_applies_to_every_timm_crop_mode(crop_mode):
    preprocess = timm.data.create_transform(64, crop_mode=crop_mode)
    assert adjust_preprocess(preprocess, ModelSpec(image_size=32))(IMAGE).shape == (3, 32, 32)


def test_option_without_effect_is_refused():
    import transformers

    def resize_to_fixed_size(image):
        return transforms.ToTensor()(image.resize((8, 8)))

    with pytest.raises(TiprayError, match="`image_size=32`"):
        adjust_preprocess(resize_to_fixed_size, ModelSpec(image_size=32))
    with pytest.raises(TiprayError, match=r"`mean='0\.5'`"):
        adjust_preprocess(
            HubProcessor(transformers.MobileViTImageProcessor()), ModelSpec(mean="0.5")
        )
