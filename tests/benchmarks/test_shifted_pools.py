import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from benchmarks.replication import images, shifts
from benchmarks.replication.images import Images


def make_smooth_images(count, channels=3, side=32):
    coarse = torch.rand(count, channels, 8, 8, generator=torch.Generator().manual_seed(0))
    pixels = nn.functional.interpolate(coarse * 255, side, mode="bilinear").to(torch.uint8)
    return Images(pixels, torch.arange(count) % 2)


def test_there_are_fifteen_corruptions_with_rotation():
    assert len(shifts.CORRUPTIONS) == 15
    assert "rotation" in shifts.CORRUPTIONS


@pytest.mark.parametrize("name", shifts.CORRUPTIONS)
@pytest.mark.parametrize(("channels", "side"), [(1, 28), (3, 32)])
def test_corruption_is_seeded_and_increases_with_severity(name, channels, side):
    clean = make_smooth_images(32, channels, side).pixels
    versions = [shifts.corrupt(clean, name, severity, 0) for severity in shifts.SEVERITIES]
    changes = [(version.float() - clean).abs().mean().item() for version in versions]
    assert changes[0] > 0
    assert changes == sorted(set(changes))
    assert torch.equal(versions[2], shifts.corrupt(clean, name, 3, 0))
    assert torch.equal(clean, make_smooth_images(32, channels, side).pixels)


@pytest.mark.parametrize("shift", [shifts.make_corrupted_pool, shifts.make_spatial_pool])
def test_shifted_pool_changes_every_image_and_no_label(shift):
    clean = make_smooth_images(150)
    shifted = shift(clean, 0)
    assert (shifted.pixels != clean.pixels).flatten(1).any(1).all()
    assert torch.equal(shifted.labels, clean.labels)
    assert not torch.equal(shifted.pixels, shift(clean, 1).pixels)


def test_foreign_images_fill_half_and_have_no_class():
    black = Images(torch.zeros(20, 1, 28, 28, dtype=torch.uint8), torch.zeros(20, dtype=int))
    mixed = shifts.make_half_foreign_pool(make_smooth_images(10), black, 0)
    assert torch.equal(mixed.labels == -1, ~mixed.pixels.flatten(1).any(1).bool())
    assert (len(mixed), (mixed.labels == -1).sum()) == (10, 5)


def test_fgsm_matches_hand_computed_pixels():
    # Brightness increases the logit of class 0, so the attack darkens class 0 by 8 levels.
    network = nn.Sequential(nn.Flatten(), nn.Linear(4, 2, bias=False))
    network[1].weight.data = torch.tensor([[1.0] * 4, [0.0] * 4])
    grey = Images(torch.full((6, 1, 2, 2), 100, dtype=torch.uint8), torch.zeros(6, dtype=int))
    attacked = shifts.make_half_adversarial_pool(grey, network, 0)
    assert sorted(attacked.pixels.float().mean((1, 2, 3)).tolist()) == [92] * 3 + [100] * 3


@pytest.mark.parametrize(
    ("image_files", "label_files", "shape"),
    [
        (["fog.npy", "snow.npy"], ["labels.npy"], (32, 32, 3)),
        (["fog/test_images.npy"], ["fog/test_labels.npy"], (28, 28, 1)),
        (["fmnist-c-test.npy"], ["fmnist-c-test-labels.npy"], (28, 28)),
    ],
)
def test_published_layouts_keep_each_image_with_its_label(
    tmp_path, image_files, label_files, shape
):
    labels = np.arange(30, dtype=np.uint8) % 10
    (tmp_path / "fog").mkdir()
    for name in image_files:
        np.save(tmp_path / name, np.multiply.outer(labels, np.ones(shape, np.uint8)))
    for name in label_files:
        np.save(tmp_path / name, labels)
    sample = images.read_published_corruptions(tmp_path, 21, 0)
    assert len(sample) == 21
    assert sample.pixels[:, 0, 0, 0].tolist() == sample.labels.tolist()


def test_image_directory_is_labelled_by_class_index(tmp_path):
    for name in ("10", "2", "none"):
        (tmp_path / name).mkdir()
        Image.new("RGB", (50, 40)).save(tmp_path / name / "one.png")
    pool = images.read_image_directory(tmp_path, make_smooth_images(1, 1, 28))
    assert (pool.labels.tolist(), pool.pixels.shape) == ([10, 2, -1], (3, 1, 28, 28))
