"""The task that inference workers run: one shard through the model, and into its part."""

import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import batched, islice

import numpy as np
import pyarrow as pa

from tipray.core.concurrency import map_with_prefetch
from tipray.core.errors import TiprayError
from tipray.data.content_hash import CONTENT_HASH_COLUMN
from tipray.data.modality_names import TRUNCATED_COLUMN
from tipray.data.output_format import LOGITS
from tipray.data.pool import FAILURE_COLUMN, Chunk
from tipray.kernels.devices import has_cupy
from tipray.models.predictor import Predictor, PredictorConfig
from tipray.models.torch_settings import use_exact_float32
from tipray.pipeline.inline_scoring import InlineScoring
from tipray.pipeline.runners.base import Runner, RunnerOptions
from tipray.pipeline.runners.cpu import CpuRunner
from tipray.pipeline.runners.cuda import CudaRunner
from tipray.pipeline.runners.evidence_budget import add_costly_evidence
from tipray.pipeline.runners.function import FunctionRunner
from tipray.pipeline.runners.predictions import Predictions
from tipray.pipeline.runners.verification import Calibration, calibrate, infer_verified
from tipray.readers.fetch import InputFetcher, StoredImage, prefetch_input
from tipray.readers.input_pool import InputShard
from tipray.store.manifest import read_table
from tipray.store.outputs import OutputPart

FETCH_THREAD_COUNT = 32
CALIBRATION_ROW_COUNTS = {"cpu": 32, "cuda": 256}
# Encoded inputs are held until their window is verified.
MAX_WINDOW_ROWS, MAX_WINDOW_BATCHES = 2048, 32
_start_lock = threading.Lock()


@dataclass(frozen=True)
class InferenceJob:
    """`start` is the shard's first row in the pool, or None if the shard is not to be scored."""

    shard: InputShard
    part: OutputPart
    start: int | None


@dataclass(frozen=True)
class InferenceResult:
    """`recomputed_count` is None unless the shard was inferred in a fast, verified mode."""

    part: OutputPart
    reasons: Counter[str]
    truncated_count: int = 0
    recomputed_count: int | None = None


def read_inference_result(part: OutputPart) -> InferenceResult:
    """Return the result for a part that is already stored."""
    table = read_table(part.table_file, [FAILURE_COLUMN, TRUNCATED_COLUMN])
    reasons = Counter(table[FAILURE_COLUMN].drop_null().to_pylist())
    has_flags = TRUNCATED_COLUMN in table.column_names
    truncated_count = int(table[TRUNCATED_COLUMN].to_numpy().sum()) if has_flags else 0
    return InferenceResult(replace(part, row_count=len(table)), reasons, truncated_count)


@dataclass
class InferenceTask:
    """Starts its runner on first use and keeps it. Several threads may call it at once.

    Attributes
    ----------
    fingerprint
        The driver's ``Predictor.fingerprint``, which a worker's must equal.
    calibration_shards
        Every worker calibrates on the first rows of these, and so finds the same error bound.
    """

    config: PredictorConfig
    fingerprint: str
    options: RunnerOptions
    calibration_shards: Sequence[InputShard]
    scoring: InlineScoring | None = None
    _state: tuple[Runner, Calibration] | None = field(default=None, init=False)
    _resources: ExitStack = field(default_factory=ExitStack, init=False)

    def __call__(self, job: InferenceJob) -> InferenceResult:
        if job.part.table_file.is_file():
            return read_inference_result(job.part)  # Ray repeats a task whose result was lost
        runner, calibration = self.start()
        fetchers, read_rows = job.shard.open()
        window_size = min(MAX_WINDOW_BATCHES * self.options.batch_size, MAX_WINDOW_ROWS)
        windows = batched(_make_picklable(job.shard, fetchers), window_size, strict=False)
        results = [_infer_window(runner, window, calibration) for window in windows]
        empty = Predictions.allocate(0, runner.predictor.stored_shapes)
        predictions = Predictions.concatenate([result[0] for result in results] or [empty])
        part = self._write_and_score(job, read_rows(), predictions)
        is_verified = calibration.error_bound is not None
        recomputed_count = sum(result[1] for result in results) if is_verified else None
        reasons = Counter(predictions.failure_reasons[~predictions.is_valid].tolist())
        truncated_count = int(np.count_nonzero(predictions.outputs.get(TRUNCATED_COLUMN, 0)))
        return InferenceResult(part, reasons, truncated_count, recomputed_count)

    def start(self, predictor: Predictor | None = None) -> tuple[Runner, Calibration]:
        """Start the runner and calibrate it, once. Without a `predictor`, load the model."""
        with _start_lock:
            if self._state is None:
                self._resources.enter_context(use_exact_float32())
                runner = _create_runner(predictor or self._load_predictor(), self.options)
                self._resources.callback(runner.close)
                self._state = runner, calibrate(runner, self._iter_calibration_sample())
            return self._state

    def close(self) -> None:
        """Stop the runner. Calls in progress raise."""
        self._resources.close()

    def _load_predictor(self) -> Predictor:
        predictor = Predictor(self.config)
        if predictor.fingerprint != self.fingerprint:
            raise TiprayError(
                f"model fingerprint mismatch: expected {self.fingerprint}, but a worker built a "
                f"different model, {predictor.fingerprint}. Check that the weights are "
                "deterministic, and that the files are identical on every node"
            )
        return predictor

    def _iter_calibration_sample(self) -> Iterator[InputFetcher]:
        row_count = -(-CALIBRATION_ROW_COUNTS[self.options.device] // len(self.calibration_shards))
        for shard in self.calibration_shards:
            yield from _make_picklable(shard, islice(shard.open()[0], row_count))

    def _write_and_score(
        self, job: InferenceJob, rows: pa.Table, predictions: Predictions
    ) -> OutputPart:
        columns = {name: rows[name] for name in rows.column_names if name != "label"}
        columns[CONTENT_HASH_COLUMN] = pa.array(predictions.content_hashes)
        columns[FAILURE_COLUMN] = pa.array(predictions.failure_reasons, pa.string())
        evidence = {name: array for name, array in predictions.outputs.items() if name != LOGITS}
        if TRUNCATED_COLUMN in evidence:
            columns[TRUNCATED_COLUMN] = pa.array(evidence.pop(TRUNCATED_COLUMN).ravel() > 0)
        chunk = Chunk(predictions.logits, columns, evidence)
        part = replace(job.part, row_count=len(rows))
        part.write(chunk, rows["label"] if "label" in rows.column_names else None)
        if self.scoring and job.start is not None:
            on_device = self.options.device == "cuda" and has_cupy()
            self.scoring.try_score(part, chunk, job.start, on_device)
        return part


def _create_runner(predictor: Predictor, options: RunnerOptions) -> Runner:
    if options.device == "cuda":
        return CudaRunner(predictor, options)
    return (FunctionRunner if predictor.max_attempts else CpuRunner)(predictor, options)


def _infer_window(
    runner: Runner, fetchers: Sequence[InputFetcher], calibration: Calibration
) -> tuple[Predictions, int]:
    predictions, recomputed_count = infer_verified(runner, fetchers, calibration)
    return add_costly_evidence(runner, fetchers, predictions, calibration.mode), recomputed_count


def _make_picklable(shard: InputShard, fetchers: Iterable[InputFetcher]) -> Iterable[InputFetcher]:
    """Read here every input but local files, which worker processes read themselves."""

    def prefetch_unless_local(fetch: InputFetcher) -> InputFetcher:
        is_local = isinstance(fetch, StoredImage) and fetch.is_local_file
        return fetch if is_local else prefetch_input(fetch)

    if shard.is_remote:
        return map_with_prefetch(prefetch_unless_local, fetchers, FETCH_THREAD_COUNT)
    return map(prefetch_unless_local, fetchers)
