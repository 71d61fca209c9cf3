"""Choosing GPUs for scoring saved outputs."""

from functools import partial

from tipray.core.concurrency import Mapper, map_in_threads
from tipray.core.logging import get_logger
from tipray.data.pool import Pool
from tipray.engine import placement
from tipray.engine.executor import Executor
from tipray.kernels.devices import count_devices, has_cupy
from tipray.ranking.method import Scorer, supports_device

logger = get_logger(__name__)


def choose_device_mapper(pool: Pool, scorer: Scorer, executor: Executor) -> Mapper | None:
    """Return a mapper whose workers have a GPU, or None if `pool` is to be scored on CPUs.

    That takes arrays that are already on a GPU, or an explicit ``Compute.gpus``. The result is
    ``map_in_threads`` where the GPU is this process's.
    """
    compute = executor.compute
    if compute.gpus == 0 or not supports_device(scorer):
        return None
    if pool.is_on_device:
        return map_in_threads
    if compute.gpus is None:
        return None
    if not has_cupy():
        logger.warning("Scoring on the CPU. To use a GPU, install tipray[cuda13].")
        return None
    if not executor.has_cluster and not placement.should_use_ray(compute, float, count_devices()):
        return map_in_threads
    actors = placement.plan_ray_actors(
        compute, executor.connect(), len(pool.shards), False, executor.is_fixed_size
    )
    return partial(executor.map_on_actors, actors=actors)
