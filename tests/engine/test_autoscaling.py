"""A cluster that starts with no worker node. The test adds nodes, as an autoscaler would."""

import json
import subprocess
import sys

from tests.support.cluster import Cluster

DRIVER = """
import json, sys
from tipray import Compute
from tipray.cli.messages import log_to_standard_error
from tipray.engine.executor import Executor
from tipray.engine.placement import plan_ray_actors

sys.stderr = sys.stdout
with log_to_standard_error(), Executor(Compute(address=sys.argv[1])) as executor:
    for compute in (Compute(), Compute(gpus=2)):
        executor.compute = Compute(address=sys.argv[1], gpus=compute.gpus)
        actors = plan_ray_actors(compute, executor.connect(), 100, False, False)
        print(json.dumps([actors.count, actors.cpus, actors.gpus]), flush=True)
"""


def test_actors_are_planned_for_nodes_that_start_after_connecting():
    with Cluster(workers=0) as cluster:
        command = [sys.executable, "-c", DRIVER, cluster.address]
        driver = subprocess.Popen(
            command, env=cluster.environment, stdout=subprocess.PIPE, text=True
        )
        with driver:
            try:
                assert "no node with a CPU" in driver.stdout.readline()
                cluster.add_node(cpus=2)
                assert json.loads(driver.stdout.readline()) == [2, 1, 0]
                assert "no node with a GPU" in driver.stdout.readline()
                cluster.add_node(cpus=3, gpus=1)
                assert json.loads(driver.stdout.readline()) == [2, 3, 1]
            finally:
                driver.kill()
