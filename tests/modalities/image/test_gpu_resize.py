"""Resizing on a GPU gives Pillow's pixels. Without a GPU, the CUDA source runs on the CPU."""

import numpy as np
import pytest
from PIL import Image
from torchvision import transforms
from torchvision.transforms import v2

from tests.support.cuda import compile_with_nvrtc, emulate_kernel
from tests.support.residual_model import encode_jpeg
from tipray.core.shared_memory import SharedMemoryWriter
from tipray.kernels import resize
from tipray.kernels.devices import to_device, to_host
from tipray.modalities.image.gpu_resize import PixelBatchBuilder, ResizePlan
from tipray.modalities.image.preprocessing import Preprocessor

BICUBIC, NEAREST = transforms.InterpolationMode.BICUBIC, transforms.InterpolationMode.NEAREST
RESIZES = {
    "bilinear": [transforms.Resize(18), transforms.CenterCrop(16)],
    "bicubic": [transforms.Resize(23, BICUBIC), transforms.CenterCrop((20, 17))],
    "squashed": [transforms.Resize((12, 19), BICUBIC)],
    "v2": [v2.Resize(21, BICUBIC), v2.CenterCrop(21)],
}


def make_noise_images(image_count):
    random = np.random.default_rng(0)
    shapes = [(1, 1), (16, 16), (18, 18), (3, 400), *random.integers(2, 120, (image_count, 2))]
    # Black and white only, so that bicubic overshoots and must be clipped.
    return [
        Image.fromarray(255 * random.integers(2, size=(*shape, 3), dtype="u1")) for shape in shapes
    ]


def plan_resize(steps):
    transform = transforms.Compose([*steps, transforms.ToTensor()])
    preprocessor = Preprocessor.from_transform(transform, make_noise_images(0)[1])
    return ResizePlan.try_from_preprocessor(preprocessor)


@pytest.mark.parametrize("name", RESIZES)
@pytest.mark.parametrize("device", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_resize_kernel_gives_pillows_pixels(device, name, monkeypatch):
    move = to_device if device == "cuda" else np.asarray
    if device == "emulated":
        monkeypatch.setattr(resize, "resize_kernel", emulate_kernel(resize.resize_kernel))
    plan, images = plan_resize(RESIZES[name]), make_noise_images(60)
    images = [image for image in images if plan.matches_pillow(image.size)]
    assert len(images) > 40
    if device == "cuda":
        images.append(images[-1].resize((4000, 3000), Image.Resampling.NEAREST))
    sources = [np.asarray(image).ravel() for image in images]
    offsets = np.cumsum([0, *map(len, sources[:-1])])
    table = plan.build_table([image.size for image in images], offsets)
    resized = move(np.empty((len(images), *plan.crop_shape, 3), np.uint8))
    resize.launch_resize(move(np.concatenate(sources)), move(table), resized)
    expected = list(map(transforms.Compose(RESIZES[name]), images))
    np.testing.assert_array_equal(to_host(resized), expected)


def test_nvrtc_compiles_the_resize_kernel(monkeypatch):
    kernel, launches = resize.resize_kernel, []
    monkeypatch.setattr(resize, "resize_kernel", lambda *call: launches.append(call))
    resize.launch_resize(np.zeros(4, "u1"), np.zeros(6, "i4"), np.zeros((1, 2, 2, 3), "u1"))
    assert b"kernel" in compile_with_nvrtc(kernel, launches[0][2], "80")


@pytest.mark.parametrize(
    "steps",
    [
        [transforms.Resize(18)],
        [transforms.Resize(18, NEAREST), transforms.CenterCrop(16)],
        [transforms.Resize(18, max_size=20), transforms.CenterCrop(16)],
        [transforms.Grayscale(), transforms.Resize((16, 16))],
    ],
)
def test_other_preprocessing_stays_with_pillow(steps):
    assert plan_resize(steps) is None


def test_image_that_needs_padding_stays_with_pillow():
    plan = plan_resize([transforms.Resize(14), transforms.CenterCrop(16)])
    assert not PixelBatchBuilder([plan], SharedMemoryWriter(bytearray())).try_add(encode_jpeg(0))
