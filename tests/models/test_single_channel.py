import io

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision import transforms

from tests.support.onnx_model import build_module
from tipray import Evidence, Model, ModelSpec
from tipray.models.predictor import Predictor, PredictorConfig

IMAGE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8))


def predict(model):
    IMAGE.save(file := io.BytesIO(), "PNG")
    predictor = Predictor(PredictorConfig(model, Evidence(), "float32", file.getvalue()))
    return predictor.predict([predictor.example])["logits"]


@pytest.mark.parametrize(
    "module", [build_module(1), nn.Sequential(nn.Flatten(), nn.Linear(1024, 3))]
)
def test_transform_for_grayscale_files_is_given_grayscale(module):
    transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize([0.13], [0.3])])
    expected = module(transform(IMAGE.convert("L"))[None])
    torch.testing.assert_close(predict(Model(module, transform)), expected)


def test_checkpoint_with_one_input_channel(tmp_path):
    import timm

    module = timm.create_model("test_resnet", in_chans=1, num_classes=4).eval()
    torch.save(module.state_dict(), tmp_path / "weights.pt")
    spec = ModelSpec("timm:test_resnet", str(tmp_path / "weights.pt"), mean="0.3", std="0.2")
    config = timm.data.resolve_data_config(
        {"mean": [0.3], "std": [0.2], "in_chans": 1}, model=module
    )
    expected = module(timm.data.create_transform(**config)(IMAGE.convert("L"))[None])
    torch.testing.assert_close(predict(spec), expected, atol=1e-4, rtol=1e-4)


def test_hugging_face_model_with_one_channel(tmp_path):
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.ViTConfig(num_channels=1, image_size=32, intermediate_size=8, **sizes)
    module = transformers.ViTForImageClassification(config).eval()
    module.save_pretrained(tmp_path)
    size = {"height": 32, "width": 32}
    processor = transformers.ViTImageProcessor(size=size, image_mean=[0.5], image_std=[0.5])
    processor.save_pretrained(tmp_path)
    expected = module(**processor(IMAGE.convert("L"), return_tensors="pt")).logits
    torch.testing.assert_close(predict(f"hf:{tmp_path}"), expected)
