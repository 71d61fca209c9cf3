"""Map a task over shards, in this process or on Ray."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

from tipray.core.concurrency import map_in_threads
from tipray.core.options import Compute
from tipray.engine.connection import connect_to_ray, is_single_machine
from tipray.engine.resources import ActorResources
from tipray.filesystem.location import Location


class Executor(ExitStack):
    """Connect to Ray on first use, and disconnect on exit.

    Ray's logs are written to `log_location`.
    """

    def __init__(self, compute: Compute, log_location: Location | None = None) -> None:
        super().__init__()
        self.compute, self.log_location = compute, log_location
        self._is_connected = False

    @property
    def has_cluster(self) -> bool:
        """Return whether an address is set, or this process is a job on one."""
        return bool(self.compute.address or "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ)

    @property
    def is_fixed_size(self) -> bool:
        """Return whether Ray is embedded, and so cannot autoscale."""
        return self.compute.address == "local" or not (
            self.has_cluster or "RAY_ADDRESS" in os.environ
        )

    @property
    def is_single_machine(self) -> bool:
        """Return whether every worker is known to share this machine's files."""
        if self.is_fixed_size:
            return True
        self.connect()
        return is_single_machine()

    def connect(self) -> dict[str, float]:
        """Connect, and return the current ``CPU``, ``GPU`` and ``cores_per_gpu`` of the cluster.

        If the cluster has no worker node, or no GPU although `compute` requests one, this waits
        until its autoscaler has started one.
        """
        if not self._is_connected:
            self.enter_context(connect_to_ray(self.compute, self.log_location))
            self._is_connected = True
        from tipray.engine.autoscaling import get_cluster_resources, wait_for_worker_node

        if not self.is_fixed_size:
            wait_for_worker_node(needs_gpu=bool(self.compute.gpus))
        return get_cluster_resources()

    def check_paths_visible(self, locations: Sequence[Location]) -> None:
        """Raise `TiprayError` if some node cannot access one of `locations`."""
        if self.compute.address != "local":
            self.connect()
            from tipray.engine.visibility import check_paths_visible

            check_paths_visible(locations)

    def map(self, task: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
        """Map `task` over `items` in any order, on CPU actors or, without a cluster, in threads."""
        if not self.has_cluster or not items:
            return map_in_threads(task, items)
        core_count = max(int(self.connect().get("CPU", 1)), 1)
        return self.map_on_actors(task, items, ActorResources(min(core_count, len(items))))

    def map_on_actors(
        self, task: Callable[[Any], Any], items: Sequence[Any], actors: ActorResources
    ) -> Iterator[Any]:
        """Map `task` over `items`. Each actor keeps one copy of `task`, which may hold state."""
        self.connect()
        from tipray.engine.actors import map_on_actors

        results = map_on_actors(task, items, actors)
        self.callback(results.close)
        return results
