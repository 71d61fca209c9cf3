"""Time the labelling commands on a large run of synthetic logits."""

from pathlib import Path

import numpy as np

from benchmarks.support.directories import create_scratch_directory
from benchmarks.support.synthetic_data import make_synthetic_logits
from benchmarks.support.timing import time_tipray

CLASS_COUNT = 10
ROWS_PER_FILE = 5_000_000


def run_command(directory: Path, command_line: str) -> float:
    """Run a tipray command in `directory`, print its usage, and return its seconds."""
    usage = time_tipray(*command_line.split(), cwd=directory)
    print(f"{usage.seconds:6.1f} s, {usage.peak_memory_gb:.2f} GB  {command_line}", flush=True)
    return usage.seconds


def create_run(directory: Path, row_count: int) -> np.ndarray:
    """Score a pool of `row_count` rows into `directory`/run, and return its labels."""
    (directory / "pool").mkdir()
    logits, labels = make_synthetic_logits(10_000, CLASS_COUNT)
    np.savez(directory / "validation.npz", logits=logits, labels=labels)
    label_chunks = []
    for seed, start in enumerate(range(0, row_count, ROWS_PER_FILE), 1):
        file_row_count = min(ROWS_PER_FILE, row_count - start)
        logits, labels = make_synthetic_logits(file_row_count, CLASS_COUNT, seed)
        np.savez(directory / "pool" / f"{seed:03}.npz", logits=logits)
        label_chunks.append(labels)
    run_command(directory, "fit --validation validation.npz --out monitor")
    run_command(directory, "score pool --monitor monitor --out run")
    return np.concatenate(label_chunks)


def fill_label_file(path: Path, labels: np.ndarray) -> None:
    """Replace the file that `select` wrote at `path` with its ids and their `labels`."""
    ids = np.loadtxt(path, np.int64, delimiter=",", skiprows=1, usecols=0, ndmin=1)
    np.savetxt(path, np.c_[ids, labels[ids]], "%d", ",", header="id,label", comments="")


def time_labelling(*, rows: int = 10_000_000) -> None:
    """Time three rounds of `select` and `label`, each command in a new process.

    Parameters
    ----------
    rows
        The size of the pool.
    """
    with create_scratch_directory() as directory:
        labels = create_run(directory, rows)
        for goal in ("errors", "errors", "accuracy"):
            select = f"select run --goal {goal} --budget 1000 --out batch.csv --overwrite"
            seconds = run_command(directory, select)
            fill_label_file(directory / "batch.csv", labels)
            seconds += run_command(directory, "label run batch.csv")
            print(f"{seconds:6.1f} s for the round")
        run_command(directory, "estimate run --by prediction")
