"""Every GPU figure, from one command."""

import subprocess
import sys

MODELS = ("resnet18.a1_in1k", "resnet50.a1_in1k", "vit_base_patch16_224.augreg2_in21k_ft_in1k")
SIDES = ("tipray", "tipray-gini", "tipray-ray", "dataloader", "nvimgcodec", "ray-recipe", "forward")


def run_gpu_benchmarks(*, models: tuple[str, ...] = MODELS, image_count: int = 200_000) -> None:
    """Run images and agreement for each model, then device-scoring and kernel.

    Each runs in its own process, so that none holds GPU memory during the next. One that fails
    does not stop the others.

    Parameters
    ----------
    models
        timm models.
    image_count
        The size of the pool of JPEGs.
    """
    commands = []
    for model in models:
        options = ["--model", model, "--image-count", str(image_count), "--sides", *SIDES]
        commands += [["images", *options], ["agreement", "--model", model]]
    failed_commands = [
        " ".join(command)
        for command in [*commands, ["device-scoring"], ["kernel"]]
        if subprocess.call([sys.executable, "-m", "benchmarks", "inference", *command])
    ]
    if failed_commands:
        sys.exit("Failed: " + "; ".join(failed_commands))
