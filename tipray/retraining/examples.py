"""Labelled images, decoded once and kept in a temporary file for every epoch to read."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import IO

import numpy as np
import pyarrow as pa
import torch

from tipray.core.concurrency import get_core_count, map_with_prefetch
from tipray.core.errors import TiprayError
from tipray.core.logging import get_logger
from tipray.core.progress import track_progress
from tipray.data.classes import ClassVocabulary
from tipray.data.content_hash import hash_input
from tipray.data.inputs import InvalidInputError
from tipray.data.output_format import LOGITS
from tipray.labelling.label_index import LabelIndex
from tipray.models.predictor import Predictor, PreparedInput
from tipray.models.torch_settings import use_exact_float32
from tipray.readers.fetch import InputFetcher, StoredImage
from tipray.readers.ground_truth import resolve_true_classes
from tipray.readers.input_pool import InputPool

logger = get_logger(__name__)

IMAGES_PER_TASK = 32


@dataclass(frozen=True)
class LabelledImages:
    """Indices into an `ImageStore`, with their labels and the original model's predictions."""

    store: ImageStore
    store_indices: np.ndarray
    labels: np.ndarray
    predictions: np.ndarray

    def __len__(self) -> int:
        return len(self.store_indices)

    def __getitem__(self, indices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        row_indices = indices.numpy()
        return self.store.read(self.store_indices[row_indices]), torch.tensor(
            self.labels[row_indices], dtype=torch.int64
        )

    def __add__(self, other: LabelledImages) -> LabelledImages:
        pairs = zip(self._arrays, other._arrays, strict=True)
        return LabelledImages(self.store, *map(np.concatenate, pairs))

    @property
    def _arrays(self) -> tuple[np.ndarray, ...]:
        return self.store_indices, self.labels, self.predictions

    def filter(self, keep_mask: np.ndarray) -> LabelledImages:
        return LabelledImages(self.store, *(array[keep_mask] for array in self._arrays))

    def exclude(self, excluded: LabelledImages) -> LabelledImages:
        """Return the images that are not in `excluded`, comparing preprocessed pixels."""
        return self.filter(~np.isin(self.store_indices, excluded.store_indices))


class ImageStore:
    """Preprocessed images of one shape in `file`. Identical images share an index."""

    def __init__(self, predictor: Predictor, file: IO[bytes]) -> None:
        self.predictor, self.file = predictor, file
        self.template_image = predictor.prepare(predictor.config.example_input)[0]
        self._index_by_digest: dict[bytes, int] = {}
        self.selection_hashes: set[int] = set()

    def read(self, store_indices: np.ndarray) -> torch.Tensor:
        images = []
        for store_index in store_indices.tolist():
            self.file.seek(store_index * self.template_image.nbytes)
            stored = np.frombuffer(
                self.file.read(self.template_image.nbytes), self.template_image.dtype
            )
            images.append(stored.reshape(self.template_image.shape))
        return self.predictor.branches[0].preprocessor.collate_batch(images, self.predictor.device)

    def add_pool(
        self, pool: InputPool, classes: ClassVocabulary, fraction: float = 1, seed: int = 0
    ) -> LabelledImages:
        """Add the labelled images of `pool`, or a random `fraction` of them."""
        tables, keep_mask, rng = [], [], np.random.default_rng(seed)

        def iter_fetchers() -> Iterator[InputFetcher]:
            for shard in pool.shards:
                images, read_metadata = shard.open()
                for fetcher in images:
                    keep_mask.append(rng.random() < fraction)
                    if keep_mask[-1]:
                        yield fetcher
                tables.append(read_metadata())

        store_indices, predictions = self._add_images(
            iter_fetchers(), round(pool.row_count * fraction)
        )
        table = pa.concat_tables(tables, promote_options="permissive").filter(np.array(keep_mask))
        if not len(table):
            raise TiprayError(f"no image of {pool.name} is left to use")
        label_values = table["label"] if "label" in table.column_names else None
        labels, _ = resolve_true_classes(
            label_values, table["id"], classes, predictions, pool.name, pool.label_names
        )
        return _filter_usable_images(
            LabelledImages(self, store_indices, labels, predictions), pool.name
        )

    def add_selection(self, label_index: LabelIndex, name: str) -> LabelledImages:
        """Add a run's labelled inputs, in pool order so that reads are sequential."""
        indices = np.flatnonzero(label_index.is_labelled)
        indices = indices[np.argsort(label_index.table["row"].to_numpy()[indices])]
        fetchers = (
            partial(self._fetch_labelled_input, row["uri"], row.get("content_hash"))
            for row in label_index.table.take(indices).to_pylist()
        )
        store_indices, predictions = self._add_images(fetchers, len(indices))
        images = LabelledImages(self, store_indices, label_index.labels[indices], predictions)
        return _filter_usable_images(images, f"the labelled inputs of {name}")

    def _fetch_labelled_input(self, uri: str, expected_hash: int | None) -> bytes:
        content = StoredImage(uri)()
        content_hash = hash_input(content)
        if expected_hash not in (None, content_hash):
            raise InvalidInputError(f"{uri} has changed since it was labelled")
        self.selection_hashes.add(content_hash)
        return content

    def _add_images(
        self, fetchers: Iterable[InputFetcher], image_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each image's store index and prediction, both -1 if it cannot be read."""
        groups = itertools.batched(fetchers, IMAGES_PER_TASK, strict=False)
        store_indices: list[int] = []
        predictions: list[int] = []
        with track_progress("Reading", image_count, "images") as advance, use_exact_float32():
            for group in map_with_prefetch(self._prepare, groups, get_core_count()):
                valid_images = [image for image in group if image]
                logits = (
                    self.predictor.predict(valid_images)[LOGITS]
                    if valid_images
                    else torch.empty(0, 1)
                )
                predicted = iter(logits.argmax(1).tolist())
                store_indices += (self._store_image(image[0]) if image else -1 for image in group)
                predictions += (next(predicted) if image else -1 for image in group)
                advance(len(group))
        return np.array(store_indices, np.int64), np.array(predictions, np.int64)

    def _prepare(self, fetchers: Sequence[InputFetcher]) -> list[PreparedInput]:
        prepared = self.predictor.prepare_all(fetchers)
        images = [() if isinstance(image, str) else image for image in prepared]
        if any(image and image[0].shape != self.template_image.shape for image in images):
            raise TiprayError("retraining needs images of one size: pass `image_size=`")
        return images

    def _store_image(self, image: np.ndarray) -> int:
        content, next_index = image.tobytes(), len(self._index_by_digest)
        store_index = self._index_by_digest.setdefault(hashlib.sha256(content).digest(), next_index)
        if store_index == next_index:
            self.file.seek(next_index * len(content))
            self.file.write(content)
        return store_index


def _filter_usable_images(images: LabelledImages, name: str) -> LabelledImages:
    is_unreadable = images.store_indices < 0
    is_usable = ~is_unreadable & (images.labels >= 0)
    classless_count = np.sum(~is_usable & ~is_unreadable)
    counts_text = (
        f"{is_unreadable.sum():,} changed or cannot be read, and {classless_count:,} have no class"
    )
    if not is_usable.any() or is_unreadable.mean() > 0.5:
        raise TiprayError(f"too few of {name} are usable: {counts_text}")
    if not is_usable.all():
        logger.warning(f"Excluded from {name}: {counts_text}.")
    return images.filter(is_usable)
