"""A Ray head and worker nodes on loopback, which make no external request and end with the test.

    with Cluster(workers=2) as cluster:
        cluster.run_tipray("score", pool, "--out", run, "--address", cluster.address)
        cluster.kill_node(cluster.workers[0])
        cluster.add_node()

Each node is this file run as a program, in a session of its own. When its standard input closes,
however the test ends, it kills that session and nothing else.
"""

import json
import os
import secrets
import shutil
import site
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from tipray.engine.head import OFFLINE_ENVIRONMENT, exit_with_driver

OBJECT_STORE_BYTES = 100 << 20


class Node:
    def __init__(self, directory, environment, options):
        self.log_path = directory / f"node-{secrets.token_hex(4)}.log"
        with self.log_path.open("w") as log:
            self.process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    __file__,
                    tempfile.mkdtemp(dir=directory),
                    json.dumps(options),
                ],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=environment,
                cwd=directory,
                start_new_session=True,
                text=True,
            )
        if not (response := self.process.stdout.readline()):
            self.kill()
            raise RuntimeError(f"a Ray node did not start:\n{self.log_path.read_text()}")
        self.address, self.dashboard = json.loads(response)

    def find_processes(self, title=""):
        """Return this node's processes whose title starts with `title`, such as ``ray::``."""
        processes = []
        for process in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                is_in_session = os.getsid(process.pid) == self.process.pid
                if is_in_session and " ".join(process.cmdline()).startswith(title):
                    processes.append(process)
        return processes

    def kill(self):
        """Send SIGKILL to every process of the node, as a preemption does."""
        with self.process:
            pass


class Cluster:
    """The head has no CPUs, so all work is on the workers. `jobs` starts the Jobs API.

    `environment` is added to this process's own, for every node and for ``tipray``.
    """

    def __init__(self, workers=2, *, cpus=1, jobs=False, environment=None):
        # Short, because Unix sockets go in it.
        self.directory = Path(tempfile.mkdtemp(prefix="ray", dir="/tmp"))
        (self.directory / "ray_bootstrap_config.yaml").write_text("{}")
        self.token = secrets.token_hex(32)
        inherited = {name: value for name, value in os.environ.items() if name[:4] != "RAY_"}
        self.environment = inherited | OFFLINE_ENVIRONMENT | (environment or {})
        self.environment |= {
            "HOME": str(self.directory),
            "PYTHONUSERBASE": site.getuserbase(),
            "PATH": os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"],
            "AWS_EC2_METADATA_DISABLED": "true",
            "RAY_AUTH_TOKEN": self.token,
            # A lost node is detected in about five seconds.
            "RAY_health_check_initial_delay_ms": "1000",
            "RAY_health_check_period_ms": "1000",
        }
        self.head, self.workers = None, []
        try:
            self.head = self._start_node(
                num_cpus=0, include_dashboard=jobs, temp_dir=str(self.directory)
            )
            with ThreadPoolExecutor() as executor:
                list(executor.map(lambda _: self.add_node(cpus=cpus), range(workers)))
        except BaseException:
            self.close()
            raise

    @property
    def address(self):
        """Return the value for ``--address``."""
        return self.head.address

    @property
    def jobs_address(self):
        """Return the address for ``tipray submit``."""
        return f"http://{self.head.dashboard}"

    def add_node(self, *, cpus=1, gpus=0):
        """Start a worker node. Ray does not verify `gpus`, so no GPU is needed."""
        node = self._start_node(num_cpus=cpus, num_gpus=gpus, gcs_address=self.address)
        self.workers.append(node)
        return node

    def kill_node(self, node):
        self.workers.remove(node)
        node.kill()

    def find_actor_processes(self):
        """Return the processes of tipray's actors on every worker node."""
        processes = [
            process for node in self.workers for process in node.find_processes("ray::MapWorker")
        ]
        # An actor's forked worker processes inherit its title.
        return [process for process in processes if process.parent() not in processes]

    def start_tipray(self, *arguments, environment=None, **options):
        """Start the command with the cluster's token, and return its process."""
        return subprocess.Popen(
            [sys.executable, "-m", "tipray", *map(str, arguments)],
            env=self.environment | (environment or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            **options,
        )

    def run_tipray(self, *arguments, timeout=300, **options):
        """Run the command, and return its exit status and combined output."""
        with self.start_tipray(*arguments, **options) as process:
            try:
                output = process.communicate(timeout=timeout)[0]
            finally:
                process.kill()
        return process.returncode, output

    def close(self):
        for node in filter(None, [*self.workers, self.head]):
            node.kill()
        shutil.rmtree(self.directory, ignore_errors=True)

    def _start_node(self, **options):
        return Node(self.directory, self.environment, {"num_gpus": 0} | options)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def _run_node(node_directory, options):
    with exit_with_driver(node_directory) as response:
        from ray._private.node import Node as RayNode
        from ray._private.parameter import RayParams
        from ray._private.utils import write_ray_address

        port_options = ("dashboard_port", "dashboard_agent_listen_port", "min_worker_port")
        settings = RayParams(
            **dict.fromkeys((*port_options, "max_worker_port"), 0),
            object_store_memory=OBJECT_STORE_BYTES,
            # Nodes that start together would otherwise choose the same names.
            raylet_socket_name=str(node_directory / "raylet"),
            plasma_store_socket_name=str(node_directory / "plasma"),
            include_log_monitor=False,
            no_monitor=True,
            **options,
        )
        # Unlike `ray start`, a cluster of `ray.init` sends no report that statistics are off.
        is_head = "gcs_address" not in options
        node = RayNode(settings, head=is_head, spawn_reaper=False, ray_init_cluster=is_head)
        if is_head:
            # As `ray start` does. Otherwise a job's driver joins any cluster on this machine.
            write_ray_address(node.gcs_address, options["temp_dir"])
        print(json.dumps([node.gcs_address, node.webui_url]), file=response)
    threading.Event().wait()


if __name__ == "__main__":
    _run_node(Path(sys.argv[1]), json.loads(sys.argv[2]))
