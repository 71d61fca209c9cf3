"""How many workers to run, on which devices, and whether the work repays starting Ray."""

import math
from collections.abc import Callable

from tipray.core.concurrency import get_core_count
from tipray.core.errors import TiprayError
from tipray.core.options import Compute
from tipray.engine.resources import ActorResources

# Starting Ray and loading the model again takes up to half a minute: a tenth of this.
MIN_SECONDS_FOR_RAY = 300
CORES_EQUAL_TO_A_GPU = 200
MAX_CORES_PER_GPU, DEFAULT_CORES_PER_GPU = 16, 4
# Shards in flight on a GPU, which hide each other's recomputation, writing and scoring.
GPU_SHARD_CONCURRENCY = 8
PIXELS_PER_BATCH = {"cpu": 8 * 224**2, "cuda": 256 * 224**2}  # a CPU is fastest within its cache
MAX_BATCH_SIZE = {"cpu": 128, "cuda": 1024}


def choose_batch_size(pixel_count: int, device: str) -> int:
    """Return the default batch size for inputs of `pixel_count` pixels."""
    return max(min(PIXELS_PER_BATCH[device] // pixel_count, MAX_BATCH_SIZE[device]), 1)


def check_gpu_count(requested_count: float, available_count: float) -> None:
    """Raise if this machine has fewer GPUs than `requested_count`."""
    if requested_count > available_count:
        raise TiprayError(
            f"got `gpus={requested_count:g}`, but this machine has {available_count:g} usable GPUs"
        )


def should_use_ray(
    compute: Compute, estimate_core_seconds: Callable[[], float], local_gpu_count: int
) -> bool:
    """Return whether to start Ray for work that takes one core ``estimate_core_seconds()``."""
    gpu_count = local_gpu_count if compute.gpus is None else compute.gpus
    check_gpu_count(gpu_count, local_gpu_count)
    if not gpu_count:
        return estimate_core_seconds() / get_core_count() > MIN_SECONDS_FOR_RAY
    if (compute.gpus or 0) > 1 or (compute.actors or 1) > 1:
        return True
    # This process feeds one GPU as fast as an actor would.
    return (
        gpu_count > 1 and estimate_core_seconds() / CORES_EQUAL_TO_A_GPU > MIN_SECONDS_FOR_RAY / 4
    )


def plan_local_workers(compute: Compute, local_gpu_count: int, is_remote: bool) -> ActorResources:
    """Return this process as a single actor, with one worker process for each of its CPUs."""
    if local_gpu_count:
        core_count = min(get_core_count(), MAX_CORES_PER_GPU)
        return ActorResources(1, core_count, 1, GPU_SHARD_CONCURRENCY)
    core_count = compute.actors or get_core_count()
    return ActorResources(1, core_count, max_concurrency=core_count * (1 + is_remote))


def plan_ray_actors(
    compute: Compute,
    resources: dict[str, float],
    shard_count: int,
    is_remote: bool,
    is_fixed_size: bool,
) -> ActorResources:
    """Return one actor per GPU, with cores that read for it, or else one per core.

    A cluster that can grow may be asked for more than its current `resources`.
    """
    core_count, available_gpu_count = resources.get("CPU", 0), resources.get("GPU", 0)
    gpu_count = available_gpu_count if compute.gpus is None else compute.gpus
    if is_fixed_size:
        check_gpu_count(gpu_count, available_gpu_count)
    actor_count = compute.actors or math.ceil(gpu_count) or max(int(core_count), 1)
    if not gpu_count:
        cpus = _round_down(min(core_count / actor_count, 1), 2) if is_fixed_size else 1
        return ActorResources(min(actor_count, shard_count), cpus, max_concurrency=1 + is_remote)
    # An actor cannot span two GPUs, so a whole number of actors share each.
    gpus = min(gpu_count / actor_count, 1 / math.ceil(actor_count / math.ceil(gpu_count)))
    cpus = min(resources.get("cores_per_gpu", DEFAULT_CORES_PER_GPU) * gpus, MAX_CORES_PER_GPU)
    return ActorResources(
        min(actor_count, shard_count),
        int(cpus) or _round_down(cpus, 2),
        _round_down(gpus, 4),
        math.ceil(GPU_SHARD_CONCURRENCY * gpus) + (gpus < 1),
    )


def _round_down(value: float, digit_count: int) -> float:
    return math.floor(value * 10**digit_count) / 10**digit_count
