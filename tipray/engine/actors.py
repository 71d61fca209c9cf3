"""Ray Data as a task scheduler. Only shard descriptors and result summaries pass through it."""

import json
import os
import pickle
import threading
import uuid
from collections.abc import Callable, Generator, Sequence
from typing import Any

import pyarrow as pa
import ray
import ray.data
from ray import cloudpickle
from ray.experimental import internal_kv

from tipray.core.errors import TiprayError
from tipray.engine.head import REAL_HOME_VARIABLE
from tipray.engine.resources import ActorResources

MAX_CRASHES_PER_ITEM = 3


def prepare_worker(working_directory: str, core_count: float) -> None:
    """Set this worker's home directory, working directory and thread count."""
    if home_directory := os.environ.get(REAL_HOME_VARIABLE):
        os.environ["HOME"] = home_directory
    if os.path.isdir(working_directory):
        os.chdir(working_directory)
    os.environ["TIPRAY_CORES"] = str(max(int(core_count), 1))


class _Worker:
    def __init__(self, task_reference: Any, working_directory: str, core_count: float) -> None:
        prepare_worker(working_directory, core_count)
        self.task_reference = task_reference
        self.task: Any = None
        self.task_lock = threading.Lock()

    def __call__(self, batch: pa.Table) -> pa.Table:
        return pa.table({"result": [self._run_task(**row) for row in batch.to_pylist()]})

    def _run_task(self, item: bytes, attempts_key: str) -> bytes:
        try:
            _record_attempt(attempts_key)
            with self.task_lock:  # not in __init__, where a crash would not count as an attempt
                if self.task is None:
                    self.task = pickle.loads(ray.get(self.task_reference))
            return cloudpickle.dumps(self.task(pickle.loads(item)))
        except TiprayError as error:  # returned, because Ray would wrap it in a traceback
            return cloudpickle.dumps(error)


def _record_attempt(key: str) -> None:
    """Record this attempt at an item, or raise if earlier ones crashed too many actors.

    Ray's ``max_task_retries`` also counts lost nodes, so it would end a run on spot instances.
    Here an attempt counts as a crash only while its node is alive.
    """
    node_ids = json.loads(internal_kv._internal_kv_get(key) or "[]")
    if len(node_ids) >= MAX_CRASHES_PER_ITEM:
        hosts = {
            node["NodeID"]: node["NodeManagerHostname"] for node in ray.nodes() if node["Alive"]
        }
        crashed_hosts = [hosts[node_id] for node_id in node_ids if node_id in hosts]
        if len(crashed_hosts) >= MAX_CRASHES_PER_ITEM:
            raise TiprayError(
                f"one shard crashed its actor {len(crashed_hosts)} times, last on node "
                f"{crashed_hosts[-1]}: the model may crash on this device or exhaust the node's "
                "memory. See Ray's worker logs, or lower `batch_size=` or `actors=`. Finished "
                "shards are kept"
            )
    node_ids.append(ray.get_runtime_context().get_node_id())
    internal_kv._internal_kv_put(key, json.dumps(node_ids))


def map_on_actors(
    task: Callable[[Any], Any], items: Sequence[Any], actors: ActorResources
) -> Generator[Any]:
    """Yield ``task(item)`` in completion order.

    Ray restarts a lost actor and retries its items, so `task` must be idempotent. An item that
    crashes `MAX_CRASHES_PER_ITEM` actors raises `TiprayError`.
    """
    key_prefix = f"tipray-attempts-{uuid.uuid4().hex}-"
    dataset = ray.data.from_blocks(
        [
            pa.table({"item": [cloudpickle.dumps(item)], "attempts_key": [f"{key_prefix}{index}"]})
            for index, item in enumerate(items)
        ]
    )
    dataset.context.enable_progress_bars = False
    dataset.context.print_on_execution_start = False
    # One tar file, or a wait for spot instances, can exceed the default of 30 minutes.
    dataset.context.execution_no_progress_timeout_s = -1
    strategy = ray.data.ActorPoolStrategy(
        size=actors.count,
        max_tasks_in_flight_per_actor=actors.max_concurrency + (len(items) > 4 * actors.count),
        max_concurrent_calls_per_actor=actors.max_concurrency,
        enable_true_multi_threading=True,
    )
    results = dataset.map_batches(
        _Worker,
        fn_constructor_args=(ray.put(cloudpickle.dumps(task)), os.getcwd(), actors.cpus),
        batch_size=1,  # Ray rejects None for actors with a GPU
        batch_format="pyarrow",
        compute=strategy,
        num_cpus=actors.cpus,
        num_gpus=actors.gpus,
    )
    batches = results.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0)
    try:
        for batch in batches:
            for result in map(pickle.loads, batch["result"].to_pylist()):
                if isinstance(result, TiprayError):
                    raise result
                yield result
    finally:
        internal_kv._internal_kv_del(key_prefix, del_by_prefix=True)
