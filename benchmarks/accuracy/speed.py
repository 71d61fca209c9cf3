"""The time that the commands for class metrics and thresholds take on a large pool."""

import numpy as np

import tipray
from benchmarks.support.directories import create_scratch_directory
from benchmarks.support.synthetic_data import make_synthetic_logits
from benchmarks.support.timing import time_tipray

VALIDATION_ROW_COUNT = 5000
COMMANDS = (
    "estimate run --class-metrics",
    "threshold run --precision 0.95",
    "select run --metric recall:1 --budget 1000 --out recall.csv",
    "select run --goal threshold --precision 0.95 --budget 1000 --out threshold.csv",
    "estimate run --class-metrics",
    "threshold run --precision 0.95",
)


def measure_speed(*, row_count: int = 1_000_000, class_count: int = 10) -> None:
    """Time each command in its own process, before and after the samples are labelled."""
    logits, labels = make_synthetic_logits(row_count + VALIDATION_ROW_COUNT, class_count, 0)
    with create_scratch_directory() as directory:
        np.savez(directory / "pool.npz", logits=logits[:row_count])
        validation = tipray.Outputs(logits[row_count:], labels=labels[row_count:])
        monitor = tipray.fit(validation=validation)
        run = tipray.score(directory / "pool.npz", monitor, out=directory / "run")
        for command in COMMANDS:
            timing = time_tipray(*command.split(), cwd=directory)
            print(f"{command:80} {timing.seconds:.1f} s, {timing.cpu_seconds:.1f} CPU s")
            if command.startswith("select"):
                ids = run.select(
                    goal="threshold" if "threshold" in command else "accuracy", again=True
                )
                run.add_labels(ids, labels[ids])
