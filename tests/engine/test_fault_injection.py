import random

from tests.support.fault_injection import KILL_TARGETS, FaultInjectionCluster


def test_run_survives_killed_actor_node_and_driver(tmp_path):
    with FaultInjectionCluster(tmp_path, image_count=700) as cluster:
        assert cluster.score_with_faults(KILL_TARGETS, random.Random(0), "run") <= 4 * 32
