"""What the runners share: batching, and isolating the input that makes a batch fail."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from enum import Enum
from functools import partial
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
import torch

from tipray.core.errors import TiprayError, summarize_error
from tipray.data.content_hash import hash_input
from tipray.data.inputs import InvalidInputError
from tipray.engine.worker_pool import Handler, WorkerLostError, WorkerPool
from tipray.models.predictor import Predictor, PreparedInput
from tipray.models.retrying import ModelCallError
from tipray.pipeline.runners.predictions import Predictions
from tipray.readers.fetch import InputFetcher

MAX_CONSECUTIVE_LOST_WORKERS = 10
MODEL_FAILURE = "the model failed on it"
type NamedArrays = dict[str, np.ndarray]


class Mode(Enum):
    """How an input is resized and computed."""

    REFERENCE = "float32"
    FAST_ARITHMETIC = "fast arithmetic"
    GPU_RESIZE = "fast arithmetic, and resizing on the GPU"


class Pass(NamedTuple):
    """A mode, and an index in ``Predictor.stages``."""

    mode: Mode
    stage: int = 0


@dataclass(frozen=True)
class RunnerOptions:
    """How to run a predictor.

    Attributes
    ----------
    timeout
        The seconds that a worker process may spend on one batch.
    precision
        As in ``Compute``. ``auto`` is for a pool large enough to repay its calibration.
    """

    device: str
    batch_size: int
    worker_count: int
    timeout: float
    precision: str


class Runner(ABC):
    """Runs batches on worker processes. Any thread may call `infer`.

    Attributes
    ----------
    batch_sizes
        The batch size of each mode that is available.
    """

    batch_sizes: dict[Mode, int]

    def __init__(
        self,
        predictor: Predictor,
        options: RunnerOptions,
        handler: Handler,
        shared_byte_count: int = 0,
        may_fork: bool = True,
    ) -> None:
        self.predictor, self.options = predictor, options
        self._threads = ThreadPoolExecutor(options.worker_count)
        self._workers = WorkerPool(
            handler, options.worker_count, options.timeout, shared_byte_count, may_fork
        )
        self._lost_worker_count = 0

    def close(self) -> None:
        """Kill the worker processes. Calls in progress raise."""
        self._workers.close()
        self._threads.shutdown(cancel_futures=True)

    def infer(self, fetchers: Sequence[InputFetcher], mode: Mode, stage: int = 0) -> Predictions:
        """Return the predictions of a stage for `fetchers`, which are not empty and picklable."""
        if not self.predictor.modality.has_variable_length:
            return self._infer_in_batches(fetchers, Pass(mode, stage))
        # Inputs of similar length share a batch. The longest go first, so workers finish together.
        order = np.argsort([-_get_content_length(fetch) for fetch in fetchers], kind="stable")
        inferred = self._infer_in_batches([fetchers[index] for index in order], Pass(mode, stage))
        shapes = self.predictor.stages[stage].output_shapes
        predictions = Predictions.allocate(len(fetchers), shapes)
        predictions.set_rows(order, inferred)
        return predictions

    def _infer_in_batches(self, fetchers: Sequence[InputFetcher], kind: Pass) -> Predictions:
        batches = batched(fetchers, self.batch_sizes[kind.mode], strict=False)
        parts = self._threads.map(partial(self._infer_with_isolation, kind=kind), batches)
        return Predictions.concatenate(list(parts))

    @abstractmethod
    def infer_batch(self, fetchers: Sequence[InputFetcher], kind: Pass) -> Predictions:
        """Return the predictions for one batch. Raises ``WorkerLostError``."""

    def _infer_with_isolation(self, fetchers: Sequence[InputFetcher], kind: Pass) -> Predictions:
        try:
            predictions = self.infer_batch(fetchers, kind)
        except WorkerLostError as error:
            if len(fetchers) == 1:
                return self._record_lost_worker(error, kind)
            parts: Sequence[Sequence[InputFetcher]] = [[fetch] for fetch in fetchers]
        except torch.OutOfMemoryError as error:  # outside the forward pass
            parts = [fetchers[part] for part in _split_after_memory_error(len(fetchers), error)]
        else:
            self._lost_worker_count = 0
            return predictions
        return Predictions.concatenate([self._infer_with_isolation(part, kind) for part in parts])

    def _record_lost_worker(self, error: WorkerLostError, kind: Pass) -> Predictions:
        self._lost_worker_count += 1
        if self._lost_worker_count > MAX_CONSECUTIVE_LOST_WORKERS:
            raise TiprayError(
                f"stopped, because each of {self._lost_worker_count} consecutive inputs {error}"
            ) from None
        predictions = Predictions.allocate(1, self.predictor.stages[kind.stage].output_shapes)
        predictions.failure_reasons[0] = f"it {error}"
        return predictions


def _get_content_length(fetch: InputFetcher) -> int:
    try:
        return len(fetch())
    except InvalidInputError:
        return 0


def prepare_row(
    predictor: Predictor,
    fetch: InputFetcher,
    predictions: Predictions,
    index: int,
    try_defer: Callable[[Any], bool] = lambda content: False,
) -> PreparedInput | None:
    """Read and prepare one input, and record its hash and any failure at `index` of `predictions`.

    Returns None if the input failed, or if `try_defer` took its content.
    """
    try:
        content = fetch()
        predictions.content_hashes[index] = hash_input(content)
        return None if try_defer(content) else predictor.prepare(content)
    except InvalidInputError as error:
        predictions.failure_reasons[index] = str(error)
        return None


def group_by_shape[Item](items: Sequence[tuple[Item, Sequence[Any]]]) -> list[list[Item]]:
    """Group the first elements of `items` by the shapes of the arrays in the second."""
    groups: dict[tuple[Any, ...], list[Item]] = {}
    for item, arrays in items:
        groups.setdefault(tuple(tuple(array.shape) for array in arrays), []).append(item)
    return list(groups.values())


class BisectingPredictor:
    """Calls `predict`, and halves a batch that fails, to fit in memory or to isolate an input."""

    def __init__(self, predict: Callable[[Sequence[torch.Tensor]], NamedArrays]) -> None:
        self._predict, self._max_row_count = predict, np.inf

    def predict_into(
        self, predictions: Predictions, indices: Sequence[int], batch: Sequence[torch.Tensor]
    ) -> None:
        """Store the outputs or the failures of `batch` at `indices` of `predictions`."""
        if len(indices) <= self._max_row_count:
            try:
                return predictions.set_outputs(indices, self._predict(batch))
            except torch.OutOfMemoryError as error:
                first_half, _ = _split_after_memory_error(len(indices), error)
                self._max_row_count = min(self._max_row_count, first_half.stop)
            except MemoryError, ModelCallError, torch.AcceleratorError:
                raise
            except Exception as error:
                if len(indices) == 1:
                    reason = f"{MODEL_FAILURE}: {summarize_error(error)}"
                    predictions.failure_reasons[indices[0]] = reason
                    return None
        for half in _split_in_half(len(indices)):
            self.predict_into(predictions, indices[half], [values[half] for values in batch])
        return None


def _split_in_half(row_count: int) -> tuple[slice, slice]:
    middle = -(-row_count // 2)
    return slice(0, middle), slice(middle, row_count)


def _split_after_memory_error(row_count: int, error: Exception) -> tuple[slice, slice]:
    if row_count == 1:
        raise TiprayError("the GPU has too little free memory for a batch of one") from error
    return _split_in_half(row_count)
