"""The GPU runner on a CPU, with its CUDA kernel emulated."""

from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.support.cuda import emulate_kernel
from tests.support.residual_model import build_model, encode_jpeg
from tipray import Evidence
from tipray.kernels import resize
from tipray.modalities.image import gpu_resize
from tipray.models.predictor import Predictor, PredictorConfig
from tipray.pipeline.runners import cuda, staging
from tipray.pipeline.runners.base import Mode, RunnerOptions
from tipray.readers.fetch import prefetch_input

WORKER_COUNT = 1  # the emulated kernel is not thread-safe


@pytest.fixture
def predictor(monkeypatch):
    event = SimpleNamespace(record=lambda: None, synchronize=lambda: None)
    monkeypatch.setattr(torch.cuda, "Event", lambda blocking: event)
    monkeypatch.setattr(torch.Tensor, "cuda", torch.Tensor.clone)
    monkeypatch.setattr(Predictor, "move_to_device", lambda self, device: None)
    monkeypatch.setattr(cuda, "get_fast_dtype", lambda device: torch.float32)
    monkeypatch.setattr(cuda, "has_cupy", lambda: True)
    monkeypatch.setattr(gpu_resize, "to_device", torch.Tensor.numpy)
    monkeypatch.setattr(resize, "resize_kernel", emulate_kernel(resize.resize_kernel))
    return Predictor(PredictorConfig(build_model(), Evidence(), "auto", encode_jpeg(0)))


@pytest.mark.parametrize("staged_bytes", [1, 40_000, 1 << 28])
def test_rows_keep_their_order_across_resizers(staged_bytes, predictor, monkeypatch):
    monkeypatch.setattr(staging, "MAX_STAGED_BYTES", staged_bytes)
    # The GPU leaves tall images to Pillow.
    contents = [encode_jpeg(seed, size=(30, 200) if seed % 4 == 1 else None) for seed in range(20)]
    contents[3] = b""
    fetchers = [prefetch_input(lambda content=content: content) for content in contents]
    with closing(
        cuda.CudaRunner(predictor, RunnerOptions("cuda", 8, WORKER_COUNT, 30, "auto"))
    ) as runner:
        fast, expected = (
            runner.infer(fetchers, mode) for mode in (Mode.GPU_RESIZE, Mode.REFERENCE)
        )
    assert fast.failure_reasons.tolist() == [None] * 3 + ["the file is empty"] + [None] * 16
    assert len(set(fast.content_hashes) & set(expected.content_hashes)) == 20
    for name, values in expected.outputs.items():
        np.testing.assert_allclose(fast.outputs[name], values, atol=5e-3)
