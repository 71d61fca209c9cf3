"""What a GPU's worker processes do: read inputs, and stage them in shared memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tipray.core.shared_memory import ArrayReference, SharedMemoryWriter
from tipray.modalities.image.gpu_resize import PixelBatch, PixelBatchBuilder, ResizePlan
from tipray.models.predictor import Predictor
from tipray.pipeline.runners.base import Mode, Pass, group_by_shape, prepare_row
from tipray.pipeline.runners.predictions import Predictions
from tipray.readers.fetch import InputFetcher

MAX_STAGED_BYTES = 1 << 25
SHARED_BYTE_COUNT = 1 << 32  # the last input may exceed MAX_STAGED_BYTES by its own size


@dataclass(frozen=True)
class StagedBatch:
    """The first inputs of a request: as many as fit ``MAX_STAGED_BYTES``.

    Attributes
    ----------
    predictions
        The hashes and failures of all requested inputs, without outputs.
    prepared_groups
        For each shape that Pillow produced, the inputs' indices and their stacked arrays.
    pixel_indices, pixel_batch
        The images that the GPU is to resize.
    """

    row_count: int
    predictions: Predictions
    prepared_groups: list[tuple[list[int], list[ArrayReference]]]
    pixel_indices: list[int]
    pixel_batch: PixelBatch | None


@dataclass(frozen=True)
class StagingHandler:
    """Runs in a forked worker, which must not use CUDA. `plans` has each stage's resizes."""

    predictor: Predictor
    plans: Sequence[Sequence[ResizePlan]]

    def __call__(self, request: tuple[Sequence[InputFetcher], Pass], memory: Any) -> StagedBatch:
        fetchers, (mode, stage) = request
        predictor, plans = self.predictor.stages[stage], self.plans[stage]
        torch.set_num_threads(1)
        writer = SharedMemoryWriter(memory)
        builder = PixelBatchBuilder(plans, writer)
        try_defer = builder.try_add if mode is Mode.GPU_RESIZE and plans else lambda content: False
        predictions = Predictions.allocate(len(fetchers), {})
        prepared, pixel_indices, prepared_byte_count = {}, [], 0
        for index, fetch in enumerate(fetchers):
            if image := prepare_row(predictor, fetch, predictions, index, try_defer):
                prepared[index] = image
                prepared_byte_count += sum(array.nbytes for array in image)
            elif predictions.failure_reasons[index] is None:
                pixel_indices.append(index)
            if prepared_byte_count + writer.byte_count >= MAX_STAGED_BYTES:
                break
        pixel_batch = builder.build() if pixel_indices else None
        groups = []
        for indices in group_by_shape(list(prepared.items())):
            columns = zip(*(prepared[index] for index in indices), strict=True)
            groups.append((indices, [writer.write(np.stack(arrays)) for arrays in columns]))
        return StagedBatch(index + 1, predictions, groups, pixel_indices, pixel_batch)
