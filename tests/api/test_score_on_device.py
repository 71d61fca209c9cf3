"""Outputs on a GPU are scored there. Without a GPU, a stand-in enforces CuPy's rules."""

import numpy as np
import pytest
from scipy.special import softmax

import tipray
from tests.support.fake_device import FakeDeviceArray, install_fake_device
from tipray.kernels.devices import to_device

CLASS_COUNT, FEATURE_COUNT = 40, 64


@pytest.fixture(params=["fake", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "fake":
        install_fake_device(monkeypatch)
    return request.param


def make_outputs(row_count, seed, shift=0.0, use_features=True):
    random = np.random.default_rng(seed)
    centers = np.random.default_rng(0).normal(size=(CLASS_COUNT, FEATURE_COUNT))
    labels = random.integers(CLASS_COUNT, size=row_count)
    features = centers[labels] + random.normal(shift, 2.5, (row_count, FEATURE_COUNT))
    arrays = {"logits": (features @ centers.T / 6).astype(np.float32)}
    return arrays | ({"features": features.astype(np.float16)} if use_features else {}), labels


@pytest.fixture(scope="module", params=[True, False], ids=["features", "logits"])
def monitor(request):
    arrays, labels = make_outputs(1200, 1, use_features=request.param)
    return tipray.fit(validation=tipray.Outputs(**arrays, labels=labels))


def get_scores(run):
    return run.ranking().sort_by("row")["score"].to_numpy()


def upload(arrays):
    return tipray.Outputs(**{name: to_device(array) for name, array in arrays.items()})


@pytest.mark.parametrize("shift", [0, 1])
def test_auto_on_device_matches_host(device, monitor, shift):
    arrays, _ = make_outputs(3000, 2, shift)
    arrays["logits"][5, 3], arrays["logits"][7, 0] = np.nan, -np.inf
    expected = tipray.score(tipray.Outputs(**arrays), monitor)
    run = tipray.score(upload(arrays), monitor)
    np.testing.assert_allclose(get_scores(run), get_scores(expected), atol=2e-3)
    assert run.failed().equals(expected.failed())
    assert run.facts.findings["summary"] == expected.facts.findings["summary"]
    assert len(run.select(10)) == 10
    assert run.estimate().accuracy == pytest.approx(expected.estimate().accuracy, abs=1e-3)


def test_auto_does_not_copy_outputs_to_host(monitor, monkeypatch):
    install_fake_device(monkeypatch)
    arrays, _ = make_outputs(60_000, 2, shift=1)
    tipray.score(upload(arrays), monitor)
    # Per-row results take about 150 bytes. A copy of either array would add 128 or more.
    assert FakeDeviceArray.downloaded_byte_count < 200 * len(arrays["logits"])


@pytest.mark.parametrize("method", ["gini", "deepfpc", "mdsa"])
def test_other_methods_accept_device_arrays(device, method, tmp_path):
    arrays, labels = make_outputs(600, 1)
    on_device = {name: to_device(array) for name, array in arrays.items()}
    monitor = tipray.fit(tipray.Outputs(**on_device, labels=labels))
    pool, _ = make_outputs(500, 2)
    expected = tipray.score(tipray.Outputs(**pool), monitor, method=method)
    tipray.score(upload(pool), monitor, method=method, out=tmp_path / "run")
    run = tipray.Run.open(tmp_path / "run")
    np.testing.assert_allclose(get_scores(run), get_scores(expected), rtol=1e-4)


@pytest.mark.parametrize("class_count", [1, 5])
def test_probabilities_on_device_match_host(device, class_count):
    values = softmax(np.random.default_rng(0).normal(size=(200, 5)), 1)[:, :class_count]
    values[3] = np.nan
    expected = tipray.score(tipray.Outputs(probabilities=values), method="gini")
    run = tipray.score(upload({"probabilities": values}), method="gini")
    np.testing.assert_allclose(get_scores(run), get_scores(expected), rtol=1e-4)
    assert run.failed().equals(expected.failed())


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_outputs_keeps_cuda_tensors_on_device(dtype):
    import torch

    logits = torch.randn(100, 7, device="cuda", dtype=getattr(torch, dtype), requires_grad=True)
    outputs = tipray.Outputs(logits, ids=torch.arange(100, device="cuda"))
    assert (outputs.values.data.ptr == logits.data_ptr()) == (dtype != "bfloat16")
    ranking = tipray.score(outputs, method="gini").ranking().sort_by("row")
    assert ranking["prediction"].to_pylist() == logits.argmax(1).tolist()
