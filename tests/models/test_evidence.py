from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from tests.support import colour_model
from tests.support.residual_model import build_model, encode_jpeg
from tipray import Evidence, Model, TiprayError
from tipray.models.evidence import second_opinion
from tipray.models.predictor import Predictor, PredictorConfig
from tipray.pipeline.runners.base import RunnerOptions
from tipray.pipeline.runners.cpu import CpuRunner
from tipray.pipeline.runners.cuda import CudaRunner
from tipray.pipeline.runners.evidence_budget import add_costly_evidence
from tipray.pipeline.runners.verification import calibrate
from tipray.readers.fetch import prefetch_input

FETCHERS = [prefetch_input(lambda seed=seed: encode_jpeg(seed)) for seed in range(100)]


def build_predictor(model, sample=(), **evidence):
    config = PredictorConfig(model, Evidence(**evidence), "auto", encode_jpeg(0))
    return Predictor(config, sample)


def predict(predictor):
    outputs = predictor.predict(predictor.prepare_all(FETCHERS))
    return {name: values.float().numpy() for name, values in outputs.items()}


@pytest.mark.parametrize(
    ("classes", "is_classifier"),
    [(["Red", "green, lime", "blue"], True), (None, True), (["green", "red", "blue"], False)],
)
def test_second_classifier_with_the_same_classes_gives_logits(classes, is_classifier, monkeypatch):
    second = replace(colour_model.load_with_other_weights(), classes=classes)
    expected = predict(build_predictor(second))["logits"]
    monkeypatch.setattr(second_opinion, "load_model", lambda spec, needs_head: second)
    outputs = predict(build_predictor(colour_model.load(), second_opinion="second.py:load"))
    assert "second_opinion" in outputs
    assert ("second_logits" in outputs) == is_classifier
    if is_classifier:
        np.testing.assert_allclose(outputs["second_logits"], expected, atol=1e-2)


def test_adapted_batch_norm_uses_the_statistics_of_the_sample():
    model = colour_model.load()
    predictor = build_predictor(model, FETCHERS[:60], adapt_batch_norm=True)
    images = predictor.branches[0].preprocessor.collate_batch(
        [image[0] for image in predictor.prepare_all(FETCHERS[:60])]
    )
    outputs = predict(predictor)
    with torch.no_grad():
        np.testing.assert_allclose(outputs["logits"][:60], model.module.eval()(images), atol=1e-4)
        model.module[1].train()
        np.testing.assert_allclose(outputs["adapted_logits"][:60], model.module(images), atol=0.03)
    rebuilt = predict(Predictor(predictor.config))
    np.testing.assert_array_equal(rebuilt["adapted_logits"], outputs["adapted_logits"])


def test_adapting_a_model_without_batch_norm_is_refused():
    model = Model(nn.Sequential(nn.Flatten(), nn.Linear(768, 3)), colour_model.PREPROCESS)
    with pytest.raises(TiprayError, match="no batch-norm layer"):
        build_predictor(model, FETCHERS[:4], adapt_batch_norm=True)


def test_model_that_ends_in_sigmoids_gives_its_logits():
    model = colour_model.load()
    expected = predict(build_predictor(model))["logits"]
    model.module.append(nn.Sigmoid())
    is_unsaturated = expected < 8
    logits = predict(build_predictor(model))["logits"]
    np.testing.assert_allclose(logits[is_unsaturated], expected[is_unsaturated], atol=1e-2)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_budget_gives_a_mirrored_view_to_the_least_certain_rows(device):
    expected = predict(build_predictor(build_model(), views=True))["views"][:, :1]
    predictor = build_predictor(build_model(), budget=0.2)
    runner_type = CpuRunner if device == "cpu" else CudaRunner
    with closing(runner_type(predictor, RunnerOptions(device, 16, 2, 30, "auto"))) as runner:
        mode = calibrate(runner, FETCHERS[:32]).mode
        outputs = add_costly_evidence(runner, FETCHERS, runner.infer(FETCHERS, mode), mode).outputs
    assert {name: array.shape[1:] for name, array in outputs.items()} == predictor.stored_shapes
    has_evidence = outputs["has_costly_evidence"]
    purity = torch.from_numpy(outputs["logits"]).softmax(1).square().sum(1).numpy()
    assert has_evidence.sum() == 20
    assert has_evidence[np.argsort(purity)[:10]].all()
    np.testing.assert_allclose(outputs["views"][has_evidence], expected[has_evidence], atol=0.4)
    assert not outputs["views"][~has_evidence].any()
