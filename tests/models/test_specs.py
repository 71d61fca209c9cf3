import argparse
import json
import os

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from safetensors.torch import save_file
from torch import nn
from torchvision import transforms

import tipray
from tests.support import colour_model
from tests.support.synthetic_data import make_colour_image
from tipray import Evidence, Model, ModelSpec, TiprayError
from tipray.models.loading import load_model
from tipray.models.predictor import Predictor, PredictorConfig
from tipray.models.weights import hash_weights

IMAGES = [make_colour_image(index % 3, index) for index in range(5)]


def predictor_for(model, **evidence):
    return Predictor(PredictorConfig(model, Evidence(**evidence), "float32", np.asarray(IMAGES[0])))


def predict(predictor):
    return predictor.predict([predictor.prepare(np.asarray(image)) for image in IMAGES])


def assert_same_logits(predictor, module, preprocess):
    with torch.no_grad():
        expected = module.eval()(torch.stack([preprocess(image) for image in IMAGES]))
    expected = getattr(expected, "logits", expected)
    np.testing.assert_allclose(predict(predictor)["logits"], expected, atol=1e-4, rtol=1e-4)


def standard_transform(resize, crop, mean, std, mode=Image.Resampling.BILINEAR):
    steps = [transforms.Resize(resize, mode), transforms.CenterCrop(crop), transforms.ToTensor()]
    return transforms.Compose([*steps, transforms.Normalize(mean, std)])


@pytest.fixture(scope="module")
def fine_tuned():
    torch.manual_seed(0)
    return timm.create_model("test_resnet", num_classes=7).eval()


def with_prefix(prefix, module):
    return {prefix + key: value for key, value in module.state_dict().items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda module: module.state_dict(),
        lambda module: {"epoch": 3, "model_state_dict": with_prefix("module.", module)},
        lambda module: with_prefix("_orig_mod.", module),
        lambda module: {
            "state_dict": with_prefix("backbone.", module) | {"loss.weight": torch.ones(7)},
            "hyper_parameters": argparse.Namespace(rate=np.float64(0.1)),
        },
        None,
    ],
    ids=["state dict", "training loop", "compiled", "lightning", "safetensors"],
)
def test_a_fine_tuned_checkpoint_sizes_the_head(wrap, fine_tuned, tmp_path):
    path = tmp_path / ("weights.ckpt" if wrap else "weights.safetensors")
    torch.save(wrap(fine_tuned), path) if wrap else save_file(fine_tuned.state_dict(), path)
    predictor = predictor_for(ModelSpec("timm:test_resnet", weights=str(path)))
    preprocess = timm.data.create_transform(**timm.data.resolve_data_config(model=fine_tuned))
    assert_same_logits(predictor, fine_tuned, preprocess)
    assert (predictor.origin.class_count, predictor.origin.classes) == (7, None)
    assert predictor.origin.weights == hash_weights(fine_tuned)


def test_loading_is_strict(fine_tuned, tmp_path):
    state = dict(fine_tuned.state_dict())
    state["extra.weight"] = state.pop("bn1.weight")
    torch.save(state, tmp_path / "weights.pt")
    with pytest.raises(TiprayError, match=r"1 missing, such as bn1.weight; 1 unexpected"):
        load_model(ModelSpec("timm:test_resnet", weights=str(tmp_path / "weights.pt")))


def test_a_checkpoint_cannot_run_code(colour_spec, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.makedirs, (str(tmp_path / "made"),)

    torch.save({"callback": MakesAFolder()}, tmp_path / "weights.pt")
    with pytest.raises(TiprayError, match=r"weights\.pt"):
        load_model(ModelSpec(colour_spec, weights=str(tmp_path / "weights.pt")))
    assert not (tmp_path / "made").exists()


def test_torchvision_with_a_convolutional_head_and_changed_preprocessing(tmp_path):
    module = torchvision.models.squeezenet1_1(num_classes=2)
    torch.save(module.state_dict(), tmp_path / "weights.pt")
    options = {"classes": "no, yes", "image_size": 56, "mean": "0.5", "std": "0.1,0.2,0.3"}
    predictor = predictor_for(
        ModelSpec("torchvision:squeezenet1_1", str(tmp_path / "weights.pt"), **options)
    )
    assert_same_logits(predictor, module, standard_transform(64, 56, 0.5, [0.1, 0.2, 0.3]))
    assert (predictor.origin.classes, predictor.output_shapes["features"]) == (
        ("no", "yes"),
        (512,),
    )


def test_a_hugging_face_model_brings_its_processor_and_names(tmp_path):
    import transformers

    sizes = {"embedding_size": 4, "hidden_sizes": [4, 8], "depths": [1, 1], "layer_type": "basic"}
    config = transformers.ResNetConfig(**sizes, id2label={0: "cat", 1: "dog"})
    module = transformers.ResNetForImageClassification(config)
    processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 32})
    for part in (module, processor):
        part.save_pretrained(tmp_path)
    predictor = predictor_for(f"hf:{tmp_path}")
    assert_same_logits(
        predictor, module, lambda image: processor(image, return_tensors="pt").pixel_values[0]
    )
    assert (predictor.origin.classes, predictor.output_shapes["features"]) == (("cat", "dog"), (8,))
    assert (
        predictor_for(ModelSpec(f"hf:{tmp_path}", image_size=48, mean="0.5")).pixel_count == 48**2
    )
    transformers.ResNetModel(config).save_pretrained(tmp_path)
    with pytest.raises(TiprayError, match="no trained classifier"):
        load_model(f"hf:{tmp_path}")


@pytest.mark.parametrize(
    "dynamic", [None, ({0: torch.export.Dim("batch")},)], ids=["fixed batch", "any batch"]
)
def test_an_exported_model(dynamic, tmp_path):
    module, path = colour_model.build_module().eval(), str(tmp_path / "model.pt2")
    program = torch.export.export(module, (torch.zeros(2, 3, 16, 16),), dynamic_shapes=dynamic)
    torch.export.save(program, path)
    with pytest.raises(TiprayError, match="`mean=` and `std=`"):
        load_model(path)
    predictor = predictor_for(ModelSpec(path, mean="0.5", std="0.25"))
    assert_same_logits(predictor, module, standard_transform(16, 16, 0.5, 0.25))
    assert (predictor.origin.weights, predictor.output_shapes["features"]) == (
        hash_weights(module),
        (6,),
    )
    settings = {
        "mean": [0.4, 0.45, 0.5],
        "std": [0.2, 0.25, 0.3],
        "resize": 18,
        "classes": list("rgb"),
    }
    torch.export.save(program, path, extra_files={"tipray.json": json.dumps(settings)})
    assert_same_logits(predictor_for(path), module, colour_model.PREPROCESS)


def test_a_module_function_and_its_feature_layer():
    predictor = predictor_for(ModelSpec("tests.support.colour_model:load", feature_layer="6"))
    outputs = predict(predictor)
    np.testing.assert_allclose(outputs["features"], outputs["logits"], atol=1e-2)
    assert not any(
        isinstance(layer, nn.BatchNorm2d)
        for layer in predictor.branches[0].network.module.modules()
    )


def test_a_rewrite_that_would_change_the_result_is_not_made():
    class ReusesItsConvolution(nn.Sequential):
        def forward(self, images):
            convolved = self[0](images)
            return (self[1](convolved) + convolved).view(len(images), -1)[:, ::400]

    module = ReusesItsConvolution(*colour_model.build_module()[:2])
    predictor = predictor_for(Model(module, colour_model.PREPROCESS))
    assert module.training  # the caller's module is left as it was
    assert_same_logits(predictor, module, colour_model.PREPROCESS)


def test_a_final_softmax_is_not_applied_twice():
    module = nn.Sequential(colour_model.build_module(), nn.Softmax(1))
    predictor = predictor_for(Model(module, colour_model.PREPROCESS))
    assert_same_logits(
        predictor,
        nn.Sequential(colour_model.build_module(), nn.LogSoftmax(1)),
        colour_model.PREPROCESS,
    )
    assert predictor.origin.kind == "probabilities"


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (None, "pass `model=`"),
        ("resnet18", "expected timm:NAME"),
        ("timm:no_such_model", "cannot load timm:no_such_model"),
        ("missing.py:load", "missing.py does not exist"),
        ("best.pt", "pass it as `weights=`"),
        ("tests.support.colour_model:build_module", "to return tipray.Model"),
        (
            ModelSpec("tests.support.colour_model:load", feature_layer="head"),
            "no layer named 'head'",
        ),
        (ModelSpec("tests.support.colour_model:load", classes="a,b"), "2 class names for 3"),
        (ModelSpec("tests.support.colour_model:load", mean="124,116,104"), "pixels from 0 to 1"),
        (
            Model(
                colour_model.build_module(),
                transforms.Compose([transforms.RandomCrop(16), transforms.ToTensor()]),
            ),
            "preprocessing is random",
        ),
    ],
)
def test_a_bad_spec_names_the_cause(model, cause, colour_pool):
    with pytest.raises(TiprayError, match=cause):
        tipray.score(colour_pool, model=model)
