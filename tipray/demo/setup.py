"""Write the demo's images and train its model.

The digits are scikit-learn's copy of the UCI handwritten digits (Alpaydin and Kaynak, 1998).
"""

import csv
import shutil
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file
from sklearn.datasets import load_digits

from tipray.core.errors import TiprayError
from tipray.core.logging import get_logger
from tipray.demo import model
from tipray.filesystem.location import Location
from tipray.store.manifest import lock_output_directory, write_manifest

logger = get_logger(__name__)

MANIFEST_KIND = "demo"
GROUND_TRUTH_FILE = "pool-labels.csv"
TRAIN_ROWS, VALIDATION_ROWS = 500, 400
EPOCHS = 8
MAX_ROTATION_DEGREES = 30


def prepare_demo(out: str) -> Path:
    """Write the images and the model to the directory `out`, and return its path."""
    location, directory = Location.parse(out), Path(out).expanduser()
    if not location.is_local:
        raise TiprayError(f"`out=` must be a local directory for the demo, got {out!r}")
    with lock_output_directory(location, MANIFEST_KIND, overwrite=True):
        logger.info(f"Writing handwritten digits to {out}, and training a CNN on {TRAIN_ROWS}.")
        digits = load_digits()
        rng = np.random.default_rng(0)
        order = rng.permutation(len(digits.target))
        labels = digits.target[order]
        pixels = (digits.images[order] * 255 / 16).astype(np.uint8)
        images = [
            Image.fromarray(array).resize((64, 64), Image.Resampling.BICUBIC) for array in pixels
        ]
        _train_model(images[:TRAIN_ROWS], labels[:TRAIN_ROWS], directory / "weights.safetensors")
        shutil.copy(model.__file__, directory / "model.py")
        label_rows = [("id", "label")]
        for index, (image, label) in enumerate(zip(images, labels, strict=True)):
            name, subdirectory = f"{index:04}.png", "pool"
            if index < TRAIN_ROWS + VALIDATION_ROWS:
                subdirectory = (
                    f"{'train' if index < TRAIN_ROWS else 'validation'}/{model.CLASSES[label]}"
                )
            else:  # simulate covariate shift in the pool
                image = image.rotate(
                    rng.uniform(0, MAX_ROTATION_DEGREES), Image.Resampling.BILINEAR
                )
                label_rows.append((name, model.CLASSES[label]))
            (directory / subdirectory).mkdir(parents=True, exist_ok=True)
            image.save(directory / subdirectory / name)
        with open(directory / GROUND_TRUTH_FILE, "w", newline="") as file:
            csv.writer(file).writerows(label_rows)
        write_manifest(location, MANIFEST_KIND, {})

    return directory


def _train_model(images: list[Image.Image], labels: np.ndarray, weights_path: Path) -> None:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        module = model.build_module()
        inputs = torch.stack([model.PREPROCESS(image) for image in images])
        optimizer = torch.optim.Adam(module.parameters(), 2e-3)
        for _ in range(EPOCHS):
            for indices in torch.randperm(len(inputs)).split(50):
                loss = torch.nn.functional.cross_entropy(
                    module(inputs[indices]), torch.tensor(labels)[indices]
                )
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
    save_file(module.state_dict(), weights_path)
