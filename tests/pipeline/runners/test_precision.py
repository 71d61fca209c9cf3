"""``precision="auto"`` end to end: Winograd or bfloat16 on a CPU, and float16 on a GPU."""

import re
from contextlib import closing

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import tipray
from tests.support.residual_model import build_model, encode_jpeg, write_jpegs
from tipray import Compute, Evidence
from tipray.engine import worker_pool
from tipray.models import torch_settings
from tipray.models.predictor import Predictor, PredictorConfig
from tipray.pipeline import execution, infer
from tipray.pipeline.runners import staging
from tipray.pipeline.runners.base import Mode, RunnerOptions
from tipray.pipeline.runners.cpu import CpuRunner
from tipray.pipeline.runners.cuda import CudaRunner
from tipray.ranking.registry import fit_method
from tipray.readers.fetch import StoredImage

GPU = pytest.param("gpu", marks=pytest.mark.gpu)


@pytest.fixture(scope="module")
def jpeg_pool(tmp_path_factory):
    return write_jpegs(tmp_path_factory.mktemp("jpegs") / "pool", 300)


@pytest.fixture(params=["winograd", "bfloat16", GPU])
def fast_compute(request, monkeypatch):
    monkeypatch.setattr(torch_settings, "has_native_bfloat16", lambda: request.param == "bfloat16")
    monkeypatch.setitem(execution.MIN_ROWS_FOR_FAST_MODE, "cuda", 256)
    return Compute(gpus=int(request.param == "gpu"))


def infer_logits(pool, model, directory, compute):
    outputs = tipray.infer(pool, model, out=directory, compute=compute)
    return np.concatenate([batch.logits for batch in outputs.iter_batches()])


def run_plain_loop(pool, model):
    images = [model.preprocess(Image.open(path)) for path in sorted(pool.iterdir())]
    with torch.no_grad():
        return model.module(torch.stack(images)).numpy()


def test_auto_predicts_as_float32_does(fast_compute, jpeg_pool, tmp_path, caplog):
    model = build_model()
    expected = run_plain_loop(jpeg_pool, model)
    logits = infer_logits(jpeg_pool, model, tmp_path / "outputs", fast_compute)
    np.testing.assert_array_equal(logits.argmax(1), expected.argmax(1))
    np.testing.assert_allclose(logits, expected, atol=0.5)
    assert 0 < float(re.search(r"Recomputed ([\d.]+)% of 300", caplog.text)[1]) < 40


class LargeOffset(nn.Module):
    """The identity in float32. In half precision it rounds the features away, or overflows."""

    def forward(self, features):
        return features + 2000 - 2000


@pytest.mark.parametrize("fast_compute", ["bfloat16", GPU], indirect=True)
def test_model_that_half_precision_harms_runs_in_float32(fast_compute, jpeg_pool, tmp_path, caplog):
    model = build_model()
    model.module.insert(6, LargeOffset())
    logits = infer_logits(jpeg_pool, model, tmp_path / "outputs", fast_compute)
    np.testing.assert_allclose(logits, run_plain_loop(jpeg_pool, model), atol=0.01)
    assert "Recomputed" not in caplog.text


@pytest.mark.parametrize("gpus", [0, pytest.param(1, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("style", ["fp32_precision", "matmul_precision"])
def test_float32_ignores_and_restores_callers_settings(gpus, style, jpeg_pool, tmp_path):
    model, compute = build_model(), Compute(gpus=gpus, precision="float32")
    expected = run_plain_loop(jpeg_pool, model)
    with torch_settings.use_exact_float32():  # restores the settings that this test changes
        if style == "fp32_precision":
            torch.backends.cudnn.conv.fp32_precision = "tf32"
            torch.backends.cuda.matmul.fp32_precision = "tf32"
        else:
            torch.set_float32_matmul_precision("medium")
        try:
            with torch.autocast("cpu"):
                logits = infer_logits(jpeg_pool, model, tmp_path / "outputs", compute)
            assert torch.backends.cuda.matmul.fp32_precision == "tf32"
        finally:
            torch.set_float32_matmul_precision("highest")
    np.testing.assert_allclose(logits, expected, atol=1e-4)


def test_worker_that_is_not_forked_loads_the_model(colour_spec, colour_pool, monkeypatch):
    from joblib.externals.loky.backend import get_context

    monkeypatch.setattr(worker_pool, "_get_process_context", lambda _: get_context("loky"))
    fetch = StoredImage(str(next(colour_pool.rglob("*.png"))))
    predictor = Predictor(PredictorConfig(colour_spec, Evidence(), "float32", fetch()))
    with closing(CpuRunner(predictor, RunnerOptions("cpu", 8, 1, 30, "float32"))) as runner:
        logits = runner.infer([fetch], Mode.REFERENCE).logits
    np.testing.assert_allclose(logits, predictor.predict([predictor.example])["logits"], atol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("staged_bytes", [1, 1 << 28])
def test_gpu_resize_matches_pillow_for_any_file(staged_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "MAX_STAGED_BYTES", staged_bytes)
    exif = Image.Exif()
    exif[0x0112] = 6
    contents = [encode_jpeg(seed, subsampling=seed % 3) for seed in range(9)]
    contents += [encode_jpeg(9, "L"), encode_jpeg(10, size=(3000, 2000))]
    contents += [encode_jpeg(11, progressive=True), encode_jpeg(12, "CMYK")]
    contents += [encode_jpeg(13, exif=exif), encode_jpeg(14, keep_rgb=True)]
    contents += [b"", encode_jpeg(15)[:-40]]
    for index, content in enumerate(contents):
        (tmp_path / f"{index}.jpg").write_bytes(content)
    fetchers = [StoredImage(str(tmp_path / f"{index}.jpg")) for index in range(len(contents))]
    evidence = Evidence(views=True, layers="2")
    predictor = Predictor(PredictorConfig(build_model(), evidence, "auto", contents[0]))
    with closing(CudaRunner(predictor, RunnerOptions("cuda", 32, 2, 30, "auto"))) as runner:
        resized, prepared, exact = (runner.infer(fetchers, mode) for mode in reversed(Mode))
    assert resized.failure_reasons.tolist() == exact.failure_reasons.tolist()
    assert np.flatnonzero(~resized.is_valid).tolist() == [15, 16]
    np.testing.assert_array_equal(resized.content_hashes, exact.content_hashes)
    for name, expected in exact.outputs.items():
        np.testing.assert_allclose(resized.outputs[name], expected, atol=0.2)
    np.testing.assert_allclose(resized.logits, prepared.logits, atol=0.02)


@pytest.mark.parametrize("gpus", [0, pytest.param(1, marks=pytest.mark.gpu)])
def test_adapting_on_a_sample_first_gives_the_same_ranking(gpus, jpeg_pool, tmp_path, monkeypatch):
    model, compute = build_model(), Compute(gpus=gpus, precision="float32")
    logits = run_plain_loop(jpeg_pool, model)
    noisy_labels = (logits + np.random.default_rng(0).gumbel(size=logits.shape)).argmax(1)
    monitor = tipray.fit(validation=tipray.Outputs(logits, labels=noisy_labels))
    scorer_type = type(fit_method("auto", monitor))
    monkeypatch.setattr(scorer_type, "sample_size", 100)
    monkeypatch.setattr(infer, "MIN_POOL_TO_SAMPLE_RATIO", {"cpu": 2, "cuda": 2})
    adapt, sample_sizes = scorer_type.adapt, []

    def record_adaptation(self, sample):
        sample_sizes.append((len(sample), int(sample.row_indices.max())))
        return adapt(self, sample)

    monkeypatch.setattr(scorer_type, "adapt", record_adaptation)
    run = tipray.score(jpeg_pool, monitor, model=model, out=tmp_path / "run", compute=compute)
    assert sample_sizes == [(100, 99)]
    rescored = tipray.score(tmp_path / "run", monitor)
    scores, expected = (one.ranking().sort_by("row")["score"] for one in (run, rescored))
    np.testing.assert_allclose(scores, expected, atol=1e-3)
