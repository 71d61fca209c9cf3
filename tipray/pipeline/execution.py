"""Where and how inference jobs run: the device, the workers, the batch size and the precision."""

import pickle
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

from tipray.core.concurrency import map_with_prefetch
from tipray.core.errors import TiprayError, summarize_error
from tipray.core.logging import get_logger
from tipray.data.modality_names import IMAGE
from tipray.engine import placement
from tipray.engine.executor import Executor
from tipray.engine.resources import ActorResources
from tipray.kernels.devices import has_cupy
from tipray.models.function import can_fork_function
from tipray.models.predictor import Predictor
from tipray.models.torch_settings import count_usable_gpus
from tipray.pipeline.failures import PROBE_SHARD_COUNT, order_probe_shards_first
from tipray.pipeline.infer_shard import InferenceJob, InferenceResult, InferenceTask
from tipray.pipeline.inline_scoring import InlineScoring
from tipray.pipeline.runners.base import RunnerOptions
from tipray.readers.input_pool import InputPool

logger = get_logger(__name__)

# Below these, `auto` runs in float32. They count rows and not seconds, so that runs repeat exactly.
MIN_ROWS_FOR_FAST_MODE = {"cpu": 256, "cuda": 1024}
MIN_PARAMETERS_FOR_FAST_MODE = 100_000
MIN_TIMEOUT_SECONDS, TIMEOUT_MULTIPLE = 30, 30
GPU_TIMEOUT_SECONDS_PER_INPUT = 1  # a GPU's worker processes only read and decode
MAX_LENGTH_RATIO = 16  # of the time for the longest input to that for one short example
FUNCTION_BATCH_SIZE, FUNCTION_TIMEOUT_SECONDS = 32, 600


@dataclass(frozen=True)
class ExecutionPlan:
    """`workers` are Ray actors if `uses_ray`. Otherwise they describe this process."""

    predictor: Predictor
    executor: Executor
    pool: InputPool
    options: RunnerOptions
    workers: ActorResources
    uses_ray: bool

    def run(
        self, jobs: Sequence[InferenceJob], scoring: InlineScoring | None
    ) -> Generator[InferenceResult]:
        """Yield the result of each job, in any order."""
        predictor = self.predictor
        shards = order_probe_shards_first(self.pool.shards)[:PROBE_SHARD_COUNT]
        task = InferenceTask(predictor.config, predictor.fingerprint, self.options, shards, scoring)
        if self.uses_ray:
            yield from self.executor.map_on_actors(task, jobs, self.workers)
            return
        with closing(task):
            task.start(predictor)
            yield from map_with_prefetch(task, jobs, self.workers.max_concurrency, task.close)


def plan_execution(
    predictor: Predictor, executor: Executor, pool: InputPool, jobs: Sequence[InferenceJob]
) -> ExecutionPlan:
    """Plan `jobs`, the unfinished shards of `pool`, for the options in ``executor.compute``."""
    compute, row_count = executor.compute, sum(job.shard.row_count for job in jobs)
    if predictor.is_cpu_only:
        if compute.gpus:
            raise TiprayError(f"got `gpus={compute.gpus:g}`, but ONNX and function models use none")
        compute = replace(compute, gpus=0)
    is_remote = jobs[0].shard.is_remote or not jobs[0].part.directory.is_local
    local_gpu_count = 0 if compute.gpus == 0 or executor.has_cluster else count_usable_gpus()
    uses_ray = executor.has_cluster or placement.should_use_ray(
        compute, lambda: _estimate_core_seconds(predictor, row_count), local_gpu_count
    )
    if predictor.max_attempts and (uses_ray or not can_fork_function()):
        _check_picklable(predictor.config.model)
    if uses_ray:
        resources = executor.connect()
        if executor.is_fixed_size and resources.get("GPU") and compute.gpus != 0:
            resources |= {"GPU": min(resources["GPU"], count_usable_gpus())}  # Ray asks NVML
        workers = placement.plan_ray_actors(
            compute, resources, len(jobs), is_remote, executor.is_fixed_size
        )
    else:
        workers = placement.plan_local_workers(compute, local_gpu_count, is_remote)
    device = "cuda" if workers.gpus else "cpu"
    if workers.gpus and pool.modality == IMAGE and not has_cupy():
        logger.warning("To resize and score on the GPU too, install tipray[cuda13].")
    batch_size = compute.batch_size or _choose_batch_size(predictor, device)
    options = RunnerOptions(
        device,
        batch_size,
        worker_count=max(int(workers.cpus), 1),
        timeout=compute.input_timeout or _choose_timeout(predictor, device, batch_size),
        precision=_choose_precision(compute.precision, predictor, device, pool.row_count),
    )
    return ExecutionPlan(predictor, executor, pool, options, workers, uses_ray)


def _estimate_core_seconds(predictor: Predictor, row_count: int) -> float:
    """Return 0 where one example says nothing: texts differ in length, and a service only waits."""
    if predictor.max_attempts or predictor.modality.has_variable_length:
        return 0
    return predictor.seconds_per_input * row_count


def _check_picklable(model: object) -> None:
    import cloudpickle

    try:
        cloudpickle.dumps(model)
    except (TypeError, pickle.PicklingError) as error:
        raise TiprayError(
            f"the model function cannot be sent to its workers ({summarize_error(error)}): let "
            "each build its own, with tipray.Model.from_factory or a file.py:function spec"
        ) from error


def _choose_batch_size(predictor: Predictor, device: str) -> int:
    if batch_sizes := predictor.modality.batch_sizes:
        return batch_sizes[device]
    if predictor.max_attempts:
        return FUNCTION_BATCH_SIZE
    # A file with a fixed batch size pads a smaller batch.
    fixed_size = getattr(predictor.branches[0].network.module, "fixed_batch_size", None) or 1
    size = placement.choose_batch_size(predictor.pixel_count, device)
    return max(size // fixed_size, 1) * fixed_size


def _choose_timeout(predictor: Predictor, device: str, batch_size: int) -> float:
    if predictor.max_attempts:
        return FUNCTION_TIMEOUT_SECONDS
    if device == "cuda":
        return max(MIN_TIMEOUT_SECONDS, GPU_TIMEOUT_SECONDS_PER_INPUT * batch_size)
    seconds = batch_size * predictor.seconds_per_input
    if predictor.modality.has_variable_length:
        seconds *= MAX_LENGTH_RATIO
    return max(MIN_TIMEOUT_SECONDS, TIMEOUT_MULTIPLE * seconds)


def _choose_precision(precision: str, predictor: Predictor, device: str, row_count: int) -> str:
    modules = (branch.network.module for branch in predictor.branches)
    parameter_count = sum(weight.numel() for module in modules for weight in module.parameters())
    is_small_model = device == "cpu" and parameter_count < MIN_PARAMETERS_FOR_FAST_MODE
    is_small = is_small_model or row_count < MIN_ROWS_FOR_FAST_MODE[device]
    return "float32" if precision == "auto" and is_small else precision
