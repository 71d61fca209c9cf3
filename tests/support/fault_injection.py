"""Scoring on a cluster while its actors, nodes and driver are killed."""

import time
from collections import Counter

import psutil

import tipray
from tests.support.cluster import Cluster
from tests.support.commands import get_part_mtimes
from tests.support.synthetic_data import write_colour_images, write_colour_model
from tipray.readers.input_pool import compute_input_shard_size

KILL_TARGETS = ("actor", "node", "driver")
WORKER_COUNT = 2
TIMEOUT_SECONDS = 400


class FaultInjectionCluster(Cluster):
    def __init__(self, directory, image_count):
        self.work_directory, self.image_count = directory, image_count
        self.log_path = directory / "seen.txt"
        write_colour_images(directory / "pool", image_count)
        self.spec = write_colour_model(directory, "load_with_delay")
        # The model sleeps, so many workers are fast. An undelayed one would round differently.
        options = {"model": self.spec, "method": "gini", "compute": tipray.Compute(actors=12)}
        self.expected = tipray.score(directory / "pool", **options).ranking()
        super().__init__(WORKER_COUNT, environment={"COLOUR_MODEL_LOG": str(self.log_path)})

    def score_with_faults(self, targets, random, name):
        """Kill each of `targets` during one run, and return the number of repeated images."""
        output_directory = self.work_directory / name
        self.log_path.write_text("")
        arguments = [
            "score",
            self.work_directory / "pool",
            "--model",
            self.spec,
            "--method",
            "gini",
        ]
        arguments += [
            "--address",
            self.address,
            "--actors",
            WORKER_COUNT,
            "--out",
            output_directory,
        ]
        driver = self.start_tipray(*arguments)
        try:
            for target in targets:
                part_count, deadline = (
                    len(get_part_mtimes(output_directory)),
                    time.monotonic() + TIMEOUT_SECONDS,
                )
                while len(get_part_mtimes(output_directory)) == part_count:
                    assert driver.poll() is None, driver.stdout.read()
                    assert time.monotonic() < deadline, "no shard was finished"
                    time.sleep(0.02)
                time.sleep(random.uniform(0, 1))
                driver = self._kill_target(target, driver, arguments, random)
            output = driver.communicate(timeout=TIMEOUT_SECONDS)[0]
        finally:
            driver.kill()
        assert driver.returncode == 0, output
        ranking = tipray.Run.open(output_directory).ranking()
        columns = ["id", "rank", "prediction", "score"]
        assert ranking.select(columns).equals(self.expected.select(columns))
        # The two most frequent are the probe inputs, which every new worker runs.
        repeated_count = sum(
            count - 1 for _, count in Counter(self.log_path.read_text().split()).most_common()[2:]
        )
        shards_in_flight = {"actor": 1, "node": 1, "driver": WORKER_COUNT}
        assert repeated_count <= sum(map(shards_in_flight.get, targets)) * compute_input_shard_size(
            self.image_count
        )
        return repeated_count

    def _kill_target(self, target, driver, arguments, random):
        assert driver.poll() is None, "the run ended before the kill"
        if target == "actor":
            random.choice(self.find_actor_processes()).kill()
        elif target == "node":
            self.kill_node(random.choice(self.workers))
            self.add_node()
        else:
            with driver:
                driver.kill()
            psutil.wait_procs(self.find_actor_processes(), TIMEOUT_SECONDS)
            driver = self.start_tipray(*arguments)
        return driver
