"""Synthetic outputs, images and a model, small enough for any test."""

import shutil
from pathlib import Path

import numpy as np
from PIL import Image

import tipray

COLOURS = ("red", "green", "blue")


def make_labelled_logits(row_count, class_count=4, seed=0, margin=3.0):
    rng = np.random.default_rng(seed)
    labels = rng.integers(class_count, size=row_count)
    logits = rng.normal(0, 1.5, (row_count, class_count)) + margin * np.eye(class_count)[labels]
    return logits.astype(np.float32), labels


def make_labelled_outputs(row_count, class_count=4, seed=0):
    logits, labels = make_labelled_logits(row_count, class_count, seed)
    return tipray.Outputs(logits, labels=labels)


def make_colour_image(label, seed):
    """Return noise tinted with the color of `label`, sometimes too faintly to classify."""
    rng = np.random.default_rng(seed)
    tint = rng.normal(110, 12, 3) + 25 * np.eye(3)[label]
    return Image.fromarray(rng.normal(tint, 20, (20, 24, 3)).clip(0, 255).astype(np.uint8))


def write_colour_images(directory, image_count, seed=0):
    """Write the images to one subdirectory for each class, and return the label of each id."""
    labels = {}
    for index in range(image_count):
        name = f"{COLOURS[index % 3]}/{index:04}.png"
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        make_colour_image(index % 3, [seed, index]).save(directory / name)
        labels[name] = index % 3
    return labels


def write_colour_model(directory, function="load"):
    """Copy ``colour_model.py`` to `directory`, and return the model spec for `function`."""
    return f"{shutil.copy(Path(__file__).with_name('colour_model.py'), directory)}:{function}"
