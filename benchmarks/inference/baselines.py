"""The loops that a user would write. Each is a process that ends with a ranking by Gini on disk.

python -m benchmarks.inference.baselines BASELINE MODEL IMAGE_DIRECTORY OUTPUT_FILE
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from pathlib import Path

import numpy as np
import timm
import torch
from torch.nn import functional

MAX_WORKER_COUNT = 16
BATCH_SIZES = {"cpu": 64, "cuda": 256}


class Classifier:
    """A timm model: float16 and channels-last on a GPU, and float32 on a CPU."""

    def __init__(self, model_name):
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.module = timm.create_model(model_name, pretrained=True).eval()
        self.config = timm.data.resolve_data_config(model=self.module)
        self.transform = timm.data.create_transform(**self.config)
        if self.device == "cuda":
            self.module.to("cuda", torch.half, memory_format=torch.channels_last)

    @torch.inference_mode()
    def compute_gini(self, images):
        if self.device == "cuda":
            images = images.cuda(non_blocking=True)
            images = images.to(torch.half, memory_format=torch.channels_last)
        return 1 - self.module(images).float().softmax(1).square().sum(1)


def run_dataloader(model_name, directory):
    """Run a DataLoader, with pinned memory and no synchronisation per batch on a GPU."""
    from torchvision.datasets import ImageFolder

    classifier = Classifier(model_name)
    loader = torch.utils.data.DataLoader(
        ImageFolder(directory, classifier.transform),
        BATCH_SIZES[classifier.device],
        num_workers=min(os.process_cpu_count(), MAX_WORKER_COUNT),
        pin_memory=classifier.device == "cuda",
        multiprocessing_context="fork",
    )
    return torch.cat([classifier.compute_gini(images) for images, _ in loader]).cpu().numpy()


def run_nvimgcodec(model_name, directory):
    """Decode batches on the GPU with nvImageCodec, one ahead, and resize each image with torch."""
    from nvidia import nvimgcodec

    classifier = Classifier(model_name)
    config, decoder = classifier.config, nvimgcodec.Decoder(options=":fancy_upsampling=1")
    side = config["input_size"][-1]
    mean, std = (255 * torch.tensor(config[key]).cuda()[:, None, None] for key in ("mean", "std"))

    def resize(image):
        pixels = torch.from_dlpack(image.to_dlpack())
        crop = round(min(pixels.shape[:2]) * config["crop_pct"])
        top, left = ((length - crop) // 2 for length in pixels.shape[:2])
        pixels = pixels[None, top : top + crop, left : left + crop].permute(0, 3, 1, 2).float()
        return functional.interpolate(pixels, side, mode=config["interpolation"], antialias=True)

    def decode(paths):
        return decoder.decode([path.read_bytes() for path in paths])

    scores, batches = [], batched(Path(directory).glob("*/*"), BATCH_SIZES["cuda"], strict=False)
    with ThreadPoolExecutor(1) as thread:
        for images in thread.map(decode, batches, buffersize=2):
            pixels = torch.cat(list(map(resize, images)))
            scores.append(classifier.compute_gini((pixels - mean) / std))
    return torch.cat(scores).cpu().numpy()


def run_ray_recipe(model_name, directory):
    """Run Ray's batch-inference recipe: ``read_images``, ``map`` to preprocess, then actors."""
    from PIL import Image

    from tipray import Compute
    from tipray.engine.executor import Executor

    class Predict:
        def __init__(self):
            self.classifier = Classifier(model_name)

        def __call__(self, batch):
            gini = self.classifier.compute_gini(torch.as_tensor(batch["pixels"]))
            return {"gini": gini.cpu().numpy()}

    with Executor(Compute(address="local")) as executor:  # only for its start on loopback
        resources = executor.connect()
        import ray

        config = timm.data.resolve_data_config(model=timm.create_model(model_name))
        transform, gpu_count = timm.data.create_transform(**config), int(resources.get("GPU", 0))
        # Actors on every core would starve the read tasks.
        actors = ray.data.ActorPoolStrategy(size=gpu_count or max(int(resources["CPU"]) - 1, 1))
        rows = ray.data.read_images(directory, mode="RGB")
        rows = rows.map(lambda row: {"pixels": transform(Image.fromarray(row["image"])).numpy()})
        batch_size = BATCH_SIZES["cuda" if gpu_count else "cpu"]
        rows = rows.map_batches(
            Predict, batch_size=batch_size, compute=actors, num_gpus=min(gpu_count, 1)
        )
        return np.concatenate([batch["gini"] for batch in rows.iter_batches()])


BASELINES = {
    "dataloader": run_dataloader,
    "nvimgcodec": run_nvimgcodec,
    "ray-recipe": run_ray_recipe,
}

if __name__ == "__main__":
    baseline, model_name, directory, output_file = sys.argv[1:]
    np.save(output_file, np.argsort(-BASELINES[baseline](model_name, directory)))
