"""Labelled images in memory, and the data sets that the papers use."""

import gzip
import io
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
from PIL import Image
from torchvision import datasets

NO_CLASS = -1
FASHION_MNIST_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")


@dataclass(frozen=True)
class Images:
    """`pixels` is uint8 of shape (rows, channels, side, side). A label of -1 means no class."""

    pixels: torch.Tensor
    labels: torch.Tensor

    @classmethod
    def from_pil_images(
        cls, pairs: Iterable[tuple[Image.Image, int]], side: int, channels: int
    ) -> Images:
        arrays, labels = [], []
        for image, label in pairs:
            image = image.convert("L" if channels == 1 else "RGB")
            arrays.append(np.asarray(image.resize((side, side), Image.Resampling.BILINEAR)))
            labels.append(int(label))
        return cls.from_arrays(np.stack(arrays), np.array(labels))

    @classmethod
    def from_arrays(cls, pixels: np.ndarray, labels: np.ndarray) -> Images:
        """Convert `pixels` of shape (rows, side, side) or (rows, side, side, channels)."""
        channels_last = torch.tensor(pixels.reshape(*pixels.shape[:3], -1), dtype=torch.uint8)
        return cls(channels_last.permute(0, 3, 1, 2), torch.tensor(labels, dtype=torch.int64))

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, indices: torch.Tensor | slice) -> tuple[torch.Tensor, torch.Tensor]:
        """Return a training batch, with pixels from 0 to 1."""
        return self.pixels[indices] / 255, self.labels[indices]

    def __add__(self, other: Images) -> Images:
        return Images(
            torch.cat([self.pixels, other.pixels]), torch.cat([self.labels, other.labels])
        )

    def take(self, indices: np.ndarray | slice) -> Images:
        return Images(self.pixels[indices], self.labels[indices])

    def shuffle(self, seed: int) -> Images:
        return self.take(np.random.default_rng(seed).permutation(len(self)))

    def iter_pil_images(self) -> Iterable[tuple[Image.Image, int]]:
        arrays = self.pixels.permute(0, 2, 3, 1).squeeze(3).numpy()
        return zip(map(Image.fromarray, arrays), self.labels.tolist(), strict=True)

    @property
    def side(self) -> int:
        return self.pixels.shape[2]

    @property
    def channels(self) -> int:
        return self.pixels.shape[1]


def load_data_set(name: str, data: Path, side: int) -> tuple[Images, Images]:
    """Return the training and test images. `side` applies where a data set's images vary in size.

    `name` is a data set under `data`, or a directory with ``train/CLASS/`` and ``test/CLASS/``.
    """
    train, test = (_load_split(name, data, side, split) for split in ("train", "test"))
    return train, test


def _load_split(name: str, data: Path, side: int, split: str) -> Images:
    match name:
        case "fashion-mnist":
            return _read_idx(FASHION_MNIST_DIRECTORY, "train" if split == "train" else "t10k")
        case "cifar10":
            return _read_parquet(data / "cifar10" / f"{split}.parquet")
        case "mnist":
            return Images.from_pil_images(datasets.MNIST(data, split == "train"), 28, 1)
        case "cifar10-full":
            return Images.from_pil_images(datasets.CIFAR10(data, split == "train"), 32, 3)
        case "cifar100":
            return Images.from_pil_images(datasets.CIFAR100(data, split == "train"), 32, 3)
        case "gtsrb":
            return Images.from_pil_images(datasets.GTSRB(data, split), side, 3)
    return Images.from_pil_images(datasets.ImageFolder(Path(name) / split), side, 3)


def _read_idx(directory: Path, prefix: str) -> Images:
    def read_array(name: str, header_bytes: int) -> np.ndarray:
        compressed = (directory / f"{prefix}-{name}-ubyte.gz").read_bytes()
        return np.frombuffer(gzip.decompress(compressed), np.uint8, offset=header_bytes)

    return Images.from_arrays(
        read_array("images-idx3", 16).reshape(-1, 28, 28), read_array("labels-idx1", 8)
    )


def _read_parquet(path: Path) -> Images:
    rows = pq.read_table(path).to_pylist()
    pairs = ((Image.open(io.BytesIO(row["image"]["bytes"])), row["label"]) for row in rows)
    return Images.from_pil_images(pairs, 32, 3)


def read_published_corruptions(directory: Path, row_count: int, seed: int) -> Images:
    """Sample `row_count` images evenly from CIFAR-10-C, MNIST-C or Fashion-MNIST-C files."""
    layouts = [
        *(
            (path, directory / "labels.npy")
            for path in sorted(directory.glob("*.npy"))
            if path.name != "labels.npy"
        ),
        *(
            (path, path.with_name("test_labels.npy"))
            for path in sorted(directory.glob("*/test_images.npy"))
            if path.parent.name != "identity"
        ),
        (directory / "fmnist-c-test.npy", directory / "fmnist-c-test-labels.npy"),
    ]
    files = [pair for pair in layouts if all(path.is_file() for path in pair)]
    if not files:
        raise SystemExit(f"expected CIFAR-10-C, MNIST-C or Fashion-MNIST-C files in {directory}")
    rng = np.random.default_rng(seed)
    pixels, labels = [], []
    for image_file, label_file in files:
        stored = np.load(image_file, mmap_mode="r")
        indices = np.sort(rng.permutation(len(stored))[: -(-row_count // len(files))])
        pixels.append(stored[indices])
        labels.append(np.load(label_file)[indices])
    sample = Images.from_arrays(np.concatenate(pixels), np.concatenate(labels))
    return sample.shuffle(seed).take(slice(row_count))


def read_image_directory(directory: Path, like: Images) -> Images:
    """Read ``INDEX/*.png``, where INDEX is a class index or ``none``, in the shape of `like`."""
    data_set = datasets.ImageFolder(directory)
    labels = [NO_CLASS if name == "none" else int(name) for name in data_set.classes]
    return Images.from_pil_images(
        ((image, labels[index]) for image, index in data_set), like.side, like.channels
    )
