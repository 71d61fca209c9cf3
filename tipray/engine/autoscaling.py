"""A cluster's current resources, read after it has scaled up from zero nodes."""

import time

import ray

from tipray.core.logging import get_logger

logger = get_logger(__name__)

POLL_INTERVAL_SECONDS = 0.5


def get_cluster_resources() -> dict[str, float]:
    """Return the total ``CPU`` and ``GPU`` of live nodes, and the minimum ``cores_per_gpu``."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    totals = {name: sum(node.get(name, 0) for node in nodes) for name in ("CPU", "GPU")}
    ratios = [node.get("CPU", 0) / node["GPU"] for node in nodes if node.get("GPU")]
    return totals | ({"cores_per_gpu": min(ratios)} if ratios else {})


def wait_for_worker_node(*, needs_gpu: bool) -> None:
    """Block, with no timeout, until a live node has CPUs or, with `needs_gpu`, a GPU."""
    resource = "GPU" if needs_gpu else "CPU"
    if get_cluster_resources()[resource]:
        return
    logger.info("The cluster has no node with a %s. Waiting for one to start.", resource)
    # A pending task is the demand that makes an autoscaler start a node.
    demand = ray.remote(num_cpus=1, num_gpus=int(needs_gpu))(lambda: None).remote()
    try:
        while not get_cluster_resources()[resource]:
            time.sleep(POLL_INTERVAL_SECONDS)
    finally:
        ray.cancel(demand)
