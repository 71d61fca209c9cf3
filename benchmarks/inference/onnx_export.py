"""ONNX models: agreement with the PyTorch model that they were exported from."""

import json
from functools import partial

import numpy as np

import tipray
from benchmarks.support.directories import create_scratch_directory, get_data_path
from benchmarks.support.timing import time_call
from tipray.core.overrides import override_environment

MODEL = "resnet18.a1_in1k"


def measure_onnx_agreement(*, image_count: int = 200) -> None:
    """Export ResNet-18, and compare the file's outputs with timm's on ImageNet images."""
    import timm
    import torch

    module = timm.create_model(MODEL, pretrained=True).eval()
    config = timm.data.resolve_data_config(model=module)
    settings = {name: config[name] for name in ("mean", "std", "interpolation")}
    settings["resize"] = int(config["input_size"][1] / config["crop_pct"])
    with (
        override_environment({"ORT_DISABLE_TELEMETRY": "1"}),
        create_scratch_directory() as directory,
    ):
        shapes = ({0: torch.export.Dim("batch")},)
        example = (torch.zeros(2, *config["input_size"]),)
        program = torch.onnx.export(module, example, dynamic_shapes=shapes, verbose=False)
        program.model.metadata_props["tipray.json"] = json.dumps(settings)
        program.save(directory / "model.onnx", external_data=True)
        batches = {}
        for name, model in {"PyTorch": f"timm:{MODEL}", "ONNX": directory / "model.onnx"}.items():
            options = {"out": directory / name, "limit": image_count}
            compute = tipray.Compute(gpus=0, precision="float32")
            infer = partial(
                tipray.infer, get_data_path("imagenet"), model, compute=compute, **options
            )
            pool, seconds = time_call(infer)
            batches[name] = pool.take(np.arange(pool.row_count))
            print(f"{name}: {seconds:.1f} s")
    expected, actual = batches.values()
    equal_count = np.sum(actual.predictions == expected.predictions)
    feature_error = np.abs(actual.evidence["features"] - expected.evidence["features"]).max()
    print(
        f"{equal_count:,} of {len(expected):,} predictions equal; logits differ by at most "
        f"{np.abs(actual.logits - expected.logits).max():.1e}, and features by {feature_error:.1e}"
    )
