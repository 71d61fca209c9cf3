import numpy as np
import pyarrow as pa
import pytest
import torch

import tipray
from tests.support.text_model import MAX_LENGTH, make_texts, predict_one_by_one, write_text_model
from tipray import Compute, Evidence, TiprayError
from tipray.models.loading import load_model
from tipray.models.packed_encoder import PackedEncoder
from tipray.models.predictor import Predictor, PredictorConfig

TEXTS = [*make_texts(70), "w1 " * 5000]
POOL = pa.table({"text": TEXTS})


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    return write_text_model(tmp_path_factory.mktemp("bert"))


def infer(model, out, **options):
    pool = tipray.infer(POOL, model, out=out, **options)
    return pool.take(np.arange(pool.row_count))


def build_predictor(model, **evidence):
    config = PredictorConfig(model, Evidence(**evidence), "float32", TEXTS[0], modality="text")
    return Predictor(config)


@pytest.mark.parametrize("gpus", [0, pytest.param(1, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("model_type", ["bert", "distilbert", "roberta", "gpt2"])
def test_logits_match_a_plain_transformers_loop(model_type, gpus, tmp_path, caplog):
    spec = write_text_model(tmp_path / "model", model_type)
    batch = infer(spec, tmp_path / "outputs", compute=Compute(gpus=gpus))
    np.testing.assert_allclose(batch.logits, predict_one_by_one(spec, TEXTS), atol=2e-4)
    assert batch.evidence["features"].shape[0] == len(TEXTS)
    is_truncated = [len(text.split()) + 2 > MAX_LENGTH for text in TEXTS]
    assert batch.table["is_truncated"].to_pylist() == is_truncated
    assert f"Truncated {sum(is_truncated)} of {len(TEXTS)} texts" in caplog.text


@pytest.mark.gpu
def test_fast_gpu_mode_keeps_the_predictions(spec):
    pool = pa.table({"text": make_texts(3000)})
    runs = [tipray.score(pool, model=spec, compute=Compute(gpus=gpus)) for gpus in (0, 1)]
    on_cpu, on_gpu = (run.ranking().sort_by("row")["prediction"] for run in runs)
    assert on_gpu.equals(on_cpu)


@pytest.mark.parametrize("model_type", ["bert", "distilbert", "roberta"])
def test_last_layer_is_computed_for_the_first_token_only(model_type, tmp_path):
    module = build_predictor(write_text_model(tmp_path, model_type)).branches[0].network.module
    [encoder] = [layer for layer in module.modules() if isinstance(layer, PackedEncoder)]
    assert encoder.is_first_token_only


def test_half_precision_keeps_the_packed_encoder(spec):
    predictor = build_predictor(spec)
    accelerated, inputs = predictor.accelerate(torch.float16), [predictor.example]
    torch.testing.assert_close(
        accelerated.predict(inputs)["logits"], predictor.predict(inputs)["logits"], atol=0.1, rtol=0
    )


def test_layer_activations_exclude_padding(spec):
    predictor = build_predictor(spec, layers="bert.encoder.layer.1")
    short, longer = map(predictor.prepare, ["w1 w2", "w3 " * 20])
    name = "layers/bert.encoder.layer.1"
    alone, beside_longer = predictor.predict([short]), predictor.predict([longer, short])
    torch.testing.assert_close(alone[name][0], beside_longer[name][1])


def test_second_opinion_is_an_encoder_or_a_classifier(spec, tmp_path):
    encoder = write_text_model(tmp_path / "encoder", "distilbert", has_head=False)
    batch = infer(spec, tmp_path / "a", evidence=Evidence(second_opinion=encoder))
    assert "second_logits" not in batch.evidence
    import transformers

    tokens = transformers.AutoTokenizer.from_pretrained(encoder[3:])(
        "w1 " * 46, return_tensors="pt"
    )
    mean = transformers.AutoModel.from_pretrained(encoder[3:])(**tokens)[0].mean(1)[0].detach()
    np.testing.assert_allclose(batch.evidence["second_opinion"][-1], mean / mean.norm(), atol=1e-3)

    classifier = write_text_model(tmp_path / "classifier", seed=1)
    batch = infer(spec, tmp_path / "b", evidence=Evidence(second_opinion=classifier))
    expected = predict_one_by_one(classifier, TEXTS)
    np.testing.assert_allclose(batch.evidence["second_logits"], expected, atol=1e-2)
    with pytest.raises(TiprayError, match="has no trained classifier"):
        load_model(encoder)


def test_module_and_tokenizer_form_a_model_and_update_keeps_truncation(spec, tmp_path):
    loaded = load_model(spec)
    options = {"model": tipray.Model(loaded.module, loaded.preprocess), "out": tmp_path / "run"}
    tipray.score(POOL[:60], **options)
    updated = tipray.score(POOL, update=True, **options).ranking().sort_by("row")
    expected = tipray.score(POOL, model=spec).ranking().sort_by("row")
    columns = ["text", "is_truncated", "prediction"]
    assert updated.select(columns).equals(expected.select(columns))


def test_model_of_another_modality_is_refused(spec, colour_pool):
    with pytest.raises(TiprayError, match="takes texts, but the data was read as images"):
        tipray.score(colour_pool, model=spec)
    with pytest.raises(TiprayError, match=r"columns=\{'text': 'NAME'\}"):
        tipray.score(pa.table({"body": TEXTS, "author": TEXTS}), model=spec)
