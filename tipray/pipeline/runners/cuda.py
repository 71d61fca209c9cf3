"""Inference on a GPU: worker processes decode and stage inputs, and this process predicts.

Each batch passes through the stages in a thread of its own, so the decoding and the forward
pass of different batches overlap.
"""

import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tipray.kernels.devices import has_cupy
from tipray.modalities.image.gpu_resize import ResizePlan, resize_on_gpu
from tipray.models.predictor import Predictor
from tipray.models.torch_settings import get_fast_dtype
from tipray.pipeline.runners.base import (
    BisectingPredictor,
    Mode,
    NamedArrays,
    Pass,
    Runner,
    RunnerOptions,
    group_by_shape,
)
from tipray.pipeline.runners.predictions import Predictions
from tipray.pipeline.runners.staging import SHARED_BYTE_COUNT, StagedBatch, StagingHandler
from tipray.readers.fetch import InputFetcher

# Few rows are recomputed at once, so their batches are small, to spread over the workers.
REFERENCE_BATCH_DIVISOR = 8
type Group = tuple[list[int], list[Tensor]]  # indices in a batch, and their stacked inputs


class CudaRunner(Runner):
    """Moves `predictor` to the GPU."""

    def __init__(self, predictor: Predictor, options: RunnerOptions) -> None:
        plans = list(map(_plan_gpu_resize, predictor.stages))
        super().__init__(predictor, options, StagingHandler(predictor, plans), SHARED_BYTE_COUNT)
        self._forward_lock = threading.Lock()
        try:
            variants = self._load_variants(can_resize=bool(plans[0]))
        except BaseException:
            self.close()
            raise
        self.batch_sizes = dict.fromkeys(variants, options.batch_size)
        if len(variants) > 1:
            self.batch_sizes[Mode.REFERENCE] = -(-options.batch_size // REFERENCE_BATCH_DIVISOR)
        self._predictors = {
            Pass(mode, index): BisectingPredictor(partial(self._predict_arrays, stage))
            for mode, variant in variants.items()
            for index, stage in enumerate(variant.stages)
        }

    def _load_variants(self, can_resize: bool) -> dict[Mode, Predictor]:
        precision, variants = self.options.precision, {Mode.REFERENCE: self.predictor}
        self.predictor.move_to_device("cuda")
        dtype = get_fast_dtype("cuda") if precision == "auto" else getattr(torch, precision)
        if precision != "float32" and (accelerated := self.predictor.accelerate(dtype)):
            variants[Mode.FAST_ARITHMETIC] = accelerated
            if can_resize and precision == "auto":
                variants[Mode.GPU_RESIZE] = accelerated
        return variants

    def infer_batch(self, fetchers: Sequence[InputFetcher], kind: Pass) -> Predictions:
        shapes = self.predictor.stages[kind.stage].output_shapes
        predictions = Predictions.allocate(len(fetchers), shapes)
        groups = self._load_inputs(fetchers, kind, predictions)
        shaped_groups = [(group, [values[0] for values in group[1]]) for group in groups]
        for same_shape in group_by_shape(shaped_groups):
            indices = [index for group_indices, _ in same_shape for index in group_indices]
            columns = zip(*(tensors for _, tensors in same_shape), strict=True)
            batch = [torch.cat(parts) if len(parts) > 1 else parts[0] for parts in columns]
            self._predictors[kind].predict_into(predictions, indices, batch)
        return predictions

    def _load_inputs(
        self, fetchers: Sequence[InputFetcher], kind: Pass, predictions: Predictions
    ) -> list[Group]:
        """Return the valid inputs on the GPU, and record hashes and failures in `predictions`."""
        groups: list[Group] = []
        start = 0
        with self._workers.acquire_worker() as worker:
            while start < len(fetchers):
                staged: StagedBatch = worker.call((fetchers[start:], kind))
                predictions.set_rows(slice(start, None), staged.predictions)
                for indices, tensors in self._upload(staged, worker.shared_memory):
                    groups.append(([start + index for index in indices], tensors))
                start += staged.row_count
        return groups

    def _upload(self, staged: StagedBatch, memory: Any) -> list[Group]:
        groups = [
            (indices, [torch.from_numpy(array.read(memory)).cuda() for array in arrays])
            for indices, arrays in staged.prepared_groups
        ]
        if staged.pixel_batch:
            groups.append((staged.pixel_indices, resize_on_gpu(staged.pixel_batch, memory)))
        return groups

    def _predict_arrays(self, predictor: Predictor, batch: Sequence[Tensor]) -> NamedArrays:
        is_done = torch.cuda.Event(blocking=True)  # the default spins, and occupies a core
        with self._forward_lock:
            outputs = predictor.predict_batch(batch)
            outputs = {name: item.to("cpu", non_blocking=True) for name, item in outputs.items()}
            is_done.record()
        is_done.synchronize()
        return {name: values.numpy() for name, values in outputs.items()}


def _plan_gpu_resize(predictor: Predictor) -> list[ResizePlan]:
    """Return a plan for every branch, or nothing if the GPU cannot resize for one of them."""
    plans = [ResizePlan.try_from_preprocessor(branch.preprocessor) for branch in predictor.branches]
    return list(filter(None, plans)) if all(plans) and has_cupy() else []
