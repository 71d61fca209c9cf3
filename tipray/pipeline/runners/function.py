"""Inference through a model function, whose failures are retried and never blamed on an input."""

import os
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from tipray.engine.worker_pool import Worker, WorkerLostError
from tipray.models.function import can_fork_function, isolate_forked_worker
from tipray.models.predictor import Predictor
from tipray.models.retrying import ModelCallError, call_with_backoff
from tipray.pipeline.runners.base import Pass, RunnerOptions
from tipray.pipeline.runners.cpu import BatchHandler, CpuRunner
from tipray.pipeline.runners.predictions import Predictions
from tipray.readers.fetch import InputFetcher


class FunctionRunner(CpuRunner):
    """Waits between attempts in this process, where the wait does not count towards the timeout."""

    def __init__(self, predictor: Predictor, options: RunnerOptions) -> None:
        self._is_closed = threading.Event()
        handler = FunctionHandler(predictor, options.precision)
        super().__init__(predictor, options, handler, can_fork_function())

    def close(self) -> None:
        self._is_closed.set()
        super().close()

    def infer_batch(self, fetchers: Sequence[InputFetcher], kind: Pass) -> Predictions:
        # The worker stays reserved, so that another batch does not call the service meanwhile.
        with self._workers.acquire_worker() as worker:
            call = partial(_call_worker, worker, fetchers, kind)
            max_attempts = self.predictor.max_attempts or 1
            return call_with_backoff(call, max_attempts, sleep=self._is_closed.wait)


class FunctionHandler(BatchHandler):
    """A request without a pass only prepares its inputs."""

    def __init__(self, predictor: Predictor, precision: str) -> None:
        super().__init__(predictor, precision)
        self._pid = os.getpid()

    def __call__(self, request: tuple[Sequence[InputFetcher], Any], memory: Any) -> Any:
        if self._pid != os.getpid():
            self._pid = os.getpid()
            isolate_forked_worker()
            torch.set_num_threads(1)
        fetchers, kind = request
        if kind is not None:
            return super().__call__(request, memory)
        for stage in self.predictor.stages:
            stage.prepare_all(fetchers)
        return None


def _call_worker(worker: Worker, fetchers: Sequence[InputFetcher], kind: Pass) -> Predictions:
    try:
        return worker.call((fetchers, kind))
    except WorkerLostError as error:
        worker.call((fetchers, None))  # raises again if the cause is decoding an input
        raise ModelCallError(str(error)) from error
