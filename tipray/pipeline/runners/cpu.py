"""Inference on a CPU: a single-threaded worker process per core decodes and predicts."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from tipray.models import torch_settings
from tipray.models.predictor import Predictor, PredictorConfig
from tipray.pipeline.runners.base import (
    BisectingPredictor,
    Mode,
    NamedArrays,
    Pass,
    Runner,
    RunnerOptions,
    group_by_shape,
    prepare_row,
)
from tipray.pipeline.runners.predictions import Predictions
from tipray.readers.fetch import InputFetcher


class CpuRunner(Runner):
    """Whole batches run side by side, which is faster than threads within one batch."""

    def __init__(
        self,
        predictor: Predictor,
        options: RunnerOptions,
        handler: BatchHandler | None = None,
        may_fork: bool = True,
    ) -> None:
        handler = handler or BatchHandler(predictor, options.precision)
        self.batch_sizes = {kind.mode: options.batch_size for kind in handler.predictors}
        super().__init__(predictor, options, handler, may_fork=may_fork)

    def infer_batch(self, fetchers: Sequence[InputFetcher], kind: Pass) -> Predictions:
        with self._workers.acquire_worker() as worker:
            return worker.call((fetchers, kind))


class BatchHandler:
    """What a worker process runs. Forked workers share its weights."""

    def __init__(self, predictor: Predictor, precision: str) -> None:
        self.predictor, self.precision = predictor, precision
        variants = {Mode.REFERENCE: predictor}
        dtype = (
            torch_settings.get_fast_dtype("cpu")
            if precision == "auto"
            else getattr(torch, precision)
        )
        with torch_settings.use_thread_count(1):
            if precision != "float32" and (accelerated := predictor.accelerate(dtype)):
                variants[Mode.FAST_ARITHMETIC] = accelerated
        self.predictors = {
            Pass(mode, index): BisectingPredictor(partial(_predict_arrays, stage))
            for mode, variant in variants.items()
            for index, stage in enumerate(variant.stages)
        }

    def __call__(self, request: tuple[Sequence[InputFetcher], Pass], _: Any) -> Predictions:
        fetchers, kind = request
        predictor = self.predictor.stages[kind.stage]
        torch.set_num_threads(1)
        predictions = Predictions.allocate(len(fetchers), predictor.output_shapes)
        prepared = {
            index: arrays
            for index, fetch in enumerate(fetchers)
            if (arrays := prepare_row(predictor, fetch, predictions, index))
        }
        for indices in group_by_shape(list(prepared.items())):
            batch = predictor.collate([prepared[index] for index in indices])
            self.predictors[kind].predict_into(predictions, indices, batch)
        return predictions

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild_handler, (type(self), self.predictor.config, self.precision)


def _rebuild_handler(
    handler_type: type[BatchHandler], config: PredictorConfig, precision: str
) -> BatchHandler:
    """Load the model again in a worker that was not forked."""
    return handler_type(Predictor(config), precision)


def _predict_arrays(predictor: Predictor, batch: Sequence[torch.Tensor]) -> NamedArrays:
    return {name: values.numpy() for name, values in predictor.predict_batch(batch).items()}
