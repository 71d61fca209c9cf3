"""Train small classifiers and save their outputs on clean and shifted pools, to judge `auto` on.

OUT/tuning gets five models that helped to set the method's constants, and OUT/held-out three, with
other shifts, that did not.

Needs Debian's dataset-fashion-mnist (Zalando Research) and wordnet-base (Princeton University),
and CIFAR-10 (Krizhevsky, 2009) as Parquet. Each model takes under a minute on one core.
"""

import gzip
import io
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import torch
from PIL import Image
from sklearn.feature_extraction.text import HashingVectorizer
from torch import nn
from torch.nn import functional
from torchvision.transforms import v2

from benchmarks.support.directories import get_data_path

POOL_ROWS = 3000
Shifts = dict[str, Callable[[Any], Any]]


def resize_and_restore(images: torch.Tensor, height: int, width: int) -> torch.Tensor:
    small = functional.interpolate(images, (height, width), mode="area")
    return functional.interpolate(small, images.shape[2:], mode="bilinear")


def map_over_images(
    transform: Callable[[torch.Tensor], torch.Tensor],
) -> Callable[[Any], torch.Tensor]:
    return lambda images: torch.stack([transform(image) for image in images])


IMAGE_SHIFTS: Shifts = {
    "speckle": lambda images: (images * (1 + 0.5 * torch.randn_like(images))).clamp(0, 1),
    "threshold": lambda images: (images > 0.45).float(),
    "solarize": lambda images: torch.where(images > 0.7, 1 - images, images),
    "smear": lambda images: resize_and_restore(images, 7, images.shape[3]),
    "scanlines": lambda images: images * (torch.arange(images.shape[2]) % 4 > 0)[:, None],
    "perspective": map_over_images(v2.RandomPerspective(0.4, p=1)),
}

UNSEEN_IMAGE_SHIFTS: Shifts = {
    "posterize": lambda images: (images * 2).round() / 2,
    "erase": map_over_images(v2.RandomErasing(1, (0.15, 0.3), value=0.5)),
    "ghost": lambda images: (images + images.roll((3, 3), (2, 3))) / 2,
    "vignette": lambda images: images * torch.linspace(0.1, 1, images.shape[3]),
    "sharpen": lambda images: (4 * images - 3 * resize_and_restore(images, 10, 10)).clamp(0, 1),
}


def add_typos(text: str, rng: np.random.Generator) -> str:
    letters = np.array(list(text))
    is_replaced = rng.random(len(letters)) < 0.12
    letters[is_replaced] = rng.choice(list("etaoinshr"), is_replaced.sum())
    return "".join(letters)


def make_text_shifts(**edits: Callable[[str], str]) -> Shifts:
    return {name: np.vectorize(edit, otypes=[object]) for name, edit in edits.items()}


def load_fashion_mnist() -> tuple[torch.Tensor, np.ndarray]:
    def read(name: str, header: int) -> np.ndarray:
        with gzip.open(f"/usr/share/datasets/fashion-mnist/train-{name}-ubyte.gz") as file:
            return np.frombuffer(file.read(), np.uint8, offset=header)

    images = read("images-idx3", 16).reshape(-1, 1, 28, 28)
    return torch.tensor(images / np.float32(255)), read("labels-idx1", 8).astype(np.int64)


def load_cifar10(data: Path) -> tuple[torch.Tensor, np.ndarray]:
    table = pq.read_table(data / "cifar10" / "train.parquet")
    encoded = (image["bytes"] for image in table["image"].to_pylist())
    images = np.stack([Image.open(io.BytesIO(image)).convert("RGB") for image in encoded])
    return torch.tensor(images / np.float32(255)).permute(0, 3, 1, 2), table["label"].to_numpy()


def load_wordnet_glosses(parts: list[str], column: int) -> tuple[np.ndarray, np.ndarray]:
    """WordNet's definitions, labelled by topic (column 1) or part of speech (column 2)."""
    lines = [
        line
        for part in parts
        for line in Path(f"/usr/share/wordnet/data.{part}").read_text().splitlines()
        if not line.startswith(" ")
    ]
    names = np.array([line.split()[column].replace("s", "a") for line in lines])
    _, labels, counts = np.unique(names, return_inverse=True, return_counts=True)
    is_common = counts[labels] > 900
    texts = np.array([line.split("| ")[1].split(";")[0] for line in lines], dtype=object)
    return texts[is_common], np.unique(labels[is_common], return_inverse=True)[1]


class BagOfGrams(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.hasher = HashingVectorizer(analyzer="char_wb", ngram_range=(4, 5), n_features=2**15)
        self.bag = nn.EmbeddingBag(2**15, width, mode="sum")
        nn.init.normal_(self.bag.weight, std=0.05)

    def forward(self, texts: np.ndarray) -> torch.Tensor:
        grams = self.hasher.transform(texts)
        offsets, weights = torch.tensor(grams.indptr[:-1]), torch.tensor(grams.data).float()
        return self.bag(torch.tensor(grams.indices), offsets, weights).tanh()


def build_perceptron() -> nn.Module:
    return nn.Sequential(
        nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 96), nn.ReLU()
    )


def build_patch_mixer(channels: int) -> nn.Module:
    def build_stage(inputs: int, outputs: int, size: int, stride: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, size, stride, 1), nn.BatchNorm2d(outputs), nn.GELU()]

    layers = build_stage(channels, 32, 4, 4) + build_stage(32, 48, 3, 1) + build_stage(48, 96, 3, 2)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.LayerNorm(96))


def build_lenet(channels: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(channels, 12, 5, 2), nn.BatchNorm2d(12), nn.ReLU(), nn.AdaptiveAvgPool2d(6)),
        *(nn.Flatten(), nn.Linear(432, 84), nn.BatchNorm1d(84), nn.Tanh()),
    )


def save_outputs(
    directory: Path, body: nn.Module, inputs: Any, labels: np.ndarray, shifts: Shifts, epochs: int
) -> None:
    rng = np.random.default_rng(0)
    rows = rng.permutation(len(labels))
    pool, validation, train = rows[:5000], rows[5000:7500], rows[7500:22500]
    head = nn.Linear(body(inputs[:2]).shape[1], int(labels.max()) + 1)
    model = nn.Sequential(body, head)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    batches = len(train) // 128
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=epochs * batches)
    for _ in range(epochs):
        for batch in np.array_split(rng.permutation(train), batches):
            optimizer.zero_grad()
            functional.cross_entropy(model(inputs[batch]), torch.tensor(labels[batch])).backward()
            optimizer.step()
            schedule.step()
    model.eval().requires_grad_(False)

    shifted = pool[:POOL_ROWS]
    split_indices = {"train": train, "validation": validation, "clean": pool}
    splits = {
        name: (body(inputs[row_indices]), labels[row_indices])
        for name, row_indices in split_indices.items()
    }
    shifted_features = {name: body(shift(inputs[shifted])) for name, shift in shifts.items()}
    choices = torch.stack([splits["clean"][0][:POOL_ROWS], *shifted_features.values()])
    shifted_features["mix"] = choices[
        rng.integers(len(choices), size=POOL_ROWS), np.arange(POOL_ROWS)
    ]
    splits |= {
        f"shift-{name}": (features, labels[shifted]) for name, features in shifted_features.items()
    }
    directory.mkdir(parents=True, exist_ok=True)
    for name, (features, split_labels) in splits.items():
        logits = head(features).numpy()
        np.savez(
            directory / name, logits=logits, labels=split_labels, features=features.half().numpy()
        )
        print(f"{directory.name} {name}: accuracy {np.mean(logits.argmax(1) == split_labels):.3f}")


def train_models(out: Path, /, *models: str) -> None:
    """Train `models`, or all of them, and save their outputs under `out`."""

    def merge_classes(groups: list[int]) -> tuple[torch.Tensor, np.ndarray]:
        images, labels = load_fashion_mnist()
        return images, np.array(groups)[labels]

    texts = make_text_shifts(
        add_typos=partial(add_typos, rng=np.random.default_rng(0)),
        beheaded=lambda text: " ".join(text.split()[2:]),
        boilerplate=lambda text: text + " as used by a person of the city",
    )
    unseen_texts = make_text_shifts(
        cut=lambda text: text[:20],
        unspaced=lambda text: text.replace(" ", ""),
        misread=lambda text: text.replace("o", "0").replace("l", "1"),
    )
    all_parts = ["noun", "verb", "adj", "adv"]
    tuning_models: dict[str, Callable[[], tuple[Any, ...]]] = {
        "fashion-perceptron": lambda: (build_perceptron(), *load_fashion_mnist(), IMAGE_SHIFTS, 12),
        "fashion-three": lambda: (
            build_patch_mixer(1),
            *merge_classes([0, 1, 2, 0, 1, 2, 1, 0, 2, 1]),
            IMAGE_SHIFTS,
            4,
        ),
        "cifar-patches": lambda: (
            build_patch_mixer(3),
            *load_cifar10(get_data_path()),
            IMAGE_SHIFTS,
            8,
        ),
        "wordnet-topics": lambda: (BagOfGrams(64), *load_wordnet_glosses(["noun"], 1), texts, 3),
        "wordnet-parts": lambda: (BagOfGrams(32), *load_wordnet_glosses(all_parts, 2), texts, 2),
    }
    held_out_models: dict[str, Callable[[], tuple[Any, ...]]] = {
        "cifar-lenet": lambda: (
            build_lenet(3),
            *load_cifar10(get_data_path()),
            UNSEEN_IMAGE_SHIFTS,
            5,
        ),
        "fashion-six": lambda: (
            build_lenet(1),
            *merge_classes([0, 1, 2, 3, 2, 4, 0, 4, 5, 4]),
            UNSEEN_IMAGE_SHIFTS,
            4,
        ),
        "wordnet-all": lambda: (
            BagOfGrams(48),
            *load_wordnet_glosses(all_parts, 1),
            unseen_texts,
            2,
        ),
    }
    for name in models or tuning_models | held_out_models:
        torch.manual_seed(0)
        directory = out / ("held-out" if name in held_out_models else "tuning") / name
        save_outputs(directory, *(tuning_models | held_out_models)[name]())
