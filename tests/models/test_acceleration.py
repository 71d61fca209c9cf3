import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import tipray
from tests.support.residual_model import build_model, encode_jpeg
from tipray import Evidence, ModelSpec
from tipray.models import torch_settings
from tipray.models.convolution_fusion import WinogradConvolution
from tipray.models.loading import load_model
from tipray.models.predictor import Predictor, PredictorConfig

CHANNEL_COUNTS = st.sampled_from([16, 32, 80])


@given(
    st.tuples(st.integers(1, 3), CHANNEL_COUNTS, st.integers(1, 23), st.integers(1, 23)),
    CHANNEL_COUNTS,
    st.booleans(),
    st.booleans(),
)
@torch.no_grad()
def test_winograd_matches_direct_convolution(shape, output_count, has_relu, has_residual):
    torch.manual_seed(0)
    convolution = nn.Conv2d(shape[1], output_count, 3, padding=1, bias=has_relu)
    inputs = torch.randn(shape)
    residual = torch.randn_like(convolution(inputs)) if has_residual else None
    expected = convolution(inputs) + (residual if has_residual else 0)
    outputs = WinogradConvolution(convolution, has_relu)(inputs, residual)
    np.testing.assert_allclose(outputs, expected.relu() if has_relu else expected, atol=1e-4)


def build_predictor(model, **evidence):
    return Predictor(PredictorConfig(model, Evidence(**evidence), "auto", encode_jpeg(0)))


@pytest.mark.parametrize(("layers", "fused_count"), [(None, 4), ("2", 2), ("2.conv1", 3)])
def test_fusion_keeps_hooked_layers_and_outputs(layers, fused_count):
    predictor = build_predictor(build_model(), layers=layers)
    accelerated = predictor.accelerate(torch.float32)
    modules = accelerated.branches[0].network.module.modules()
    assert sum(isinstance(module, WinogradConvolution) for module in modules) == fused_count
    images = [predictor.prepare(encode_jpeg(seed)) for seed in range(3)]
    torch.testing.assert_close(
        accelerated.predict(images), predictor.predict(images), atol=1e-3, rtol=1e-3
    )


class ExplicitFloat(nn.Module):
    def forward(self, inputs):
        return inputs.float()


def test_model_that_fixes_its_types_uses_autocast():
    model = build_model()
    model.module.insert(0, ExplicitFloat())
    network = build_predictor(model).accelerate(torch.bfloat16).branches[0].network
    assert network.autocast_dtype == torch.bfloat16


class BakedDevices(nn.Module):
    """Like a transformer, it has a constant and creates tensors on its input's device."""

    def __init__(self):
        super().__init__()
        self.offsets, self.head = torch.arange(3.0), nn.Linear(3, 4)

    def forward(self, images):
        features = images.mean((2, 3)).to(images.device, torch.float32) + self.offsets
        return self.head(features + torch.ones(3, device=images.device))


def export_model(module, path, side):
    batch = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(module, (torch.randn(2, 3, side, side),), dynamic_shapes=[batch])
    torch.export.save(program, path)
    return ModelSpec(str(path), mean="0.5", std="0.25")


def test_exported_graph_moves_with_its_constants(tmp_path):
    module = load_model(export_model(BakedDevices(), tmp_path / "model.pt2", 8)).module.to("meta")
    assert module(torch.empty(5, 3, 8, 8, device="meta")).shape == (5, 4)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_exported_transformer_runs_on_a_gpu(precision, colour_pool, tmp_path):
    from timm.models import VisionTransformer

    module = VisionTransformer(32, 8, num_classes=5, embed_dim=32, depth=2, num_heads=2).eval()
    spec = export_model(module, tmp_path / "model.pt2", 32)
    runs = (
        tipray.score(colour_pool, model=spec, method="margin", compute=compute)
        for compute in (tipray.Compute(gpus=0), tipray.Compute(precision=precision))
    )
    expected, scores = (run.ranking().sort_by("row")["score"] for run in runs)
    np.testing.assert_allclose(scores, expected, atol=1e-5 if precision == "float32" else 1e-2)


def test_old_driver_means_the_cpu_and_one_line(colour_pool, colour_spec, monkeypatch, caplog):
    def fail_to_initialize():
        warnings.warn("The NVIDIA driver on your system is too old\nUpdate it.", stacklevel=1)
        return False

    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "device_count", lambda: 1)
        patch.setattr(torch.cuda, "is_available", fail_to_initialize)
        torch_settings.count_usable_gpus.cache_clear()
        assert torch_settings.count_usable_gpus() == 0
    try:
        assert tipray.score(colour_pool, model=colour_spec).facts.ranked == 90
    finally:
        torch_settings.count_usable_gpus.cache_clear()
    (warning,) = (record.message for record in caplog.records if record.levelname == "WARNING")
    assert warning.startswith("Running on the CPU")
    assert warning.endswith("driver on your system is too old")
