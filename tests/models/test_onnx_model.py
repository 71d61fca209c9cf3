import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

import tipray
from tests.support.onnx_model import SIDE, build_module, write_onnx_model
from tipray import Compute, Evidence, ModelSpec, TiprayError
from tipray.models.loading import load_model

NORMALIZATION = {"mean": "0.4", "std": "0.2"}


def compute_expected(pool, channel_count=3, mean=0.4, std=0.2):
    """Return the torch module's features and logits for the images in `pool`."""
    steps = transforms.Resize(SIDE), transforms.CenterCrop(SIDE), transforms.ToTensor()
    mode = "RGB" if channel_count == 3 else "L"
    images = [Image.open(path).convert(mode) for path in sorted(pool.rglob("*.png"))]
    pixels = torch.stack(list(map(transforms.Compose(steps), images)))
    module = build_module(channel_count)
    features = module[:-1]((pixels - mean) / std)
    return features.numpy(), module[-1](features)


def infer(pool, model, out, **options):
    outputs = tipray.infer(pool, model, out=out, compute=Compute(actors=1), **options)
    return outputs.take(np.arange(outputs.row_count))


@pytest.mark.parametrize(
    "variant",
    [
        {},
        {"batch_size": 1},
        {"batch_size": 7, "is_channels_last": True},
        {"channel_count": 1, "is_channels_last": True},
        {"has_softmax": True, "has_external_data": True},
        {"takes_bytes": True, "is_channels_last": True},
    ],
    ids=str,
)
def test_outputs_match_the_torch_module(variant, colour_pool, tmp_path):
    path = write_onnx_model(tmp_path / "model.onnx", **variant)
    takes_bytes = variant.get("takes_bytes")
    batch = infer(
        colour_pool, ModelSpec(path, **{} if takes_bytes else NORMALIZATION), tmp_path / "out"
    )
    normalization = (0, 1) if takes_bytes else (0.4, 0.2)
    features, logits = compute_expected(
        colour_pool, variant.get("channel_count", 3), *normalization
    )
    expected = logits.log_softmax(1) if variant.get("has_softmax") else logits
    np.testing.assert_allclose(batch.logits, expected, atol=1e-5)
    np.testing.assert_allclose(batch.evidence["features"], features, atol=2e-3)


def test_settings_inside_the_file_views_and_a_named_feature_tensor(colour_pool, tmp_path):
    settings = {"mean": 0.4, "std": 0.2, "classes": ["a", "b", "c"]}
    spec = ModelSpec(
        write_onnx_model(tmp_path / "model.onnx", settings=settings), feature_layer="relu"
    )
    assert list(load_model(spec).classes) == ["a", "b", "c"]
    batch = infer(colour_pool, spec, tmp_path / "out", evidence=Evidence(views=True))
    features, logits = compute_expected(colour_pool)
    np.testing.assert_allclose(batch.logits, logits, atol=1e-5)
    np.testing.assert_allclose(batch.evidence["features"], features, atol=2e-3)
    assert batch.evidence["views"].shape == (90, 2, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "does not state its normalisation"),
        (NORMALIZATION | {"image_size": 32}, "takes only 16 x 16"),
        (NORMALIZATION | {"feature_layer": "pool"}, "computes no tensor of that name"),
    ],
)
def test_invalid_options_are_refused(options, message, tmp_path):
    with pytest.raises(TiprayError, match=message):
        load_model(ModelSpec(write_onnx_model(tmp_path / "model.onnx"), **options))


def test_damaged_file_is_refused(tmp_path):
    (tmp_path / "model.onnx").write_bytes(b"not a model")
    with pytest.raises(TiprayError, match=r"model\.onnx"):
        load_model(tmp_path / "model.onnx")


def test_external_weights_identify_the_model(tmp_path):
    path = write_onnx_model(tmp_path / "model.onnx", has_external_data=True)
    version, weights = (
        load_model(ModelSpec(path, **NORMALIZATION)).version,
        tmp_path / "model.onnx.data",
    )
    weights.write_bytes(bytes(4) + weights.read_bytes()[4:])
    assert load_model(ModelSpec(path, **NORMALIZATION)).version != version
