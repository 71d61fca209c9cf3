"""The CPU time of content hashes, checksums and manifest validation."""

import subprocess
import sys
import time
from functools import partial
from unittest import mock

import numpy as np

import tipray
from benchmarks.support.directories import create_scratch_directory
from benchmarks.support.synthetic_data import make_synthetic_logits
from benchmarks.support.timing import measure_min_seconds
from tipray.data import pool
from tipray.data.content_hash import hash_input

IMAGE_BYTES = 110_000  # the mean size of an ImageNet JPEG
SCHEMA_PROGRAM = """
import sys, time, tipray.api.score
start = time.process_time()
tipray.Monitor.open(sys.argv[1])
print(time.process_time() - start)
"""
measure_cpu_seconds = partial(measure_min_seconds, clock=time.process_time)


def time_hashing(*, values: int = 20_000_000) -> None:
    """Print the share of `score` that hashing takes, and the cost of opening a first manifest.

    Parameters
    ----------
    values
        Rows times classes of each pool.
    """
    hash_rows, hash_seconds = pool.hash_rows, []

    def hash_and_time(matrix: np.ndarray) -> np.ndarray:
        start = time.thread_time()
        hashes = hash_rows(matrix)
        hash_seconds.append(time.thread_time() - start)
        return hashes

    with (
        create_scratch_directory() as directory,
        mock.patch.object(pool, "hash_rows", hash_and_time),
    ):
        for class_count in (10, 1000):
            logits, labels = make_synthetic_logits(5000, class_count)
            monitor = tipray.fit(
                validation=tipray.Outputs(logits, labels=labels),
                correct_clusters=2,
                error_clusters=1,
                out=directory / f"monitor-{class_count}",
            )
            file = directory / "pool.npy"
            np.save(file, make_synthetic_logits(values // class_count, class_count, 1)[0])
            for method in ("auto", "deepfpc", "gini"):
                for attempt in range(2):  # the first loads the kernels
                    hash_seconds.clear()
                    start = time.process_time()
                    out = directory / f"{class_count}-{method}-{attempt}"
                    tipray.score(file, monitor, method=method, out=out)
                    seconds = time.process_time() - start
                share = sum(hash_seconds) / seconds
                print(f"{class_count:5} classes, {method:8} {seconds:6.2f} s, hashing {share:.1%}")
        command = [sys.executable, "-c", SCHEMA_PROGRAM, directory / "monitor-10"]
        seconds = min(float(subprocess.check_output(command)) for _ in range(3))
        print(f"Opening the first manifest of a process: {seconds * 1e3:.0f} ms")
    contents = [np.random.default_rng(seed).bytes(IMAGE_BYTES) for seed in range(1000)]
    seconds = measure_cpu_seconds(lambda: list(map(hash_input, contents))) / len(contents)
    print(f"Hashing an image of {IMAGE_BYTES:,} bytes: {seconds * 1e6:.1f} microseconds")
