"""Time `fit` and `score` on synthetic logits on disk."""

import shutil
from pathlib import Path
from typing import Literal

import numpy as np

from benchmarks.support.directories import create_scratch_directory
from benchmarks.support.synthetic_data import make_synthetic_logits
from benchmarks.support.timing import time_call, time_tipray


def write_pool(
    directory: Path, row_count: int, class_count: int, file_count: int = 1, seed: int = 0
) -> Path:
    """Write labelled logits to `file_count` files in the new `directory`, and return it."""
    directory.mkdir()
    for index in range(file_count):
        logits, labels = make_synthetic_logits(row_count // file_count, class_count, [seed, index])
        np.savez(directory / f"{index:03}.npz", logits=logits, labels=labels)
    return directory


def print_usage(name: str, pool: Path, *arguments: object) -> None:
    """Run tipray with `arguments`, and compare its time with that of reading `pool` with NumPy."""
    _, read_seconds = time_call(lambda: [len(np.load(path)["logits"]) for path in pool.iterdir()])
    usage = time_tipray(*arguments)
    print(
        f"{name}: {usage.seconds:.1f} s, {usage.seconds / read_seconds:.1f}x reading with NumPy, "
        f"{usage.peak_memory_gb:.2f} GB",
        flush=True,
    )


def time_scoring(
    size: Literal["small", "imagenet", "long"], /, *, methods: tuple[str, ...] = ("deepfpc", "auto")
) -> None:
    """Print the time and peak memory of whole commands, on files that are in the page cache.

    Parameters
    ----------
    size
        `small` is 10,000 rows of 10 classes. `imagenet` is 1.28 million rows of 1,000 classes
        (5 GB). `long` is 10 million and 100 million rows of 10 classes (4 GB).
    methods
        The methods to score with.
    """
    with create_scratch_directory() as directory:
        if size == "imagenet":
            train = write_pool(directory / "1.28 million", 1_280_000, 1000, file_count=10)
            validation, pools = write_pool(directory / "validation", 50_000, 1000, seed=1), [train]
        else:
            train = write_pool(directory / "train", 50_000, 10, seed=1)
            validation = write_pool(directory / "validation", 5000, 10, seed=2)
            pools = [
                write_pool(directory / f"{count:,}", count, 10, max(1, count // 5_000_000))
                for count in ([10_000] if size == "small" else [10**7, 10**8])
            ]
        if size == "small":
            print(f"--help: {min(time_tipray('--help').seconds for _ in range(5)):.2f} s")
        monitor, run = directory / "monitor", directory / "run"
        inputs = ["--train", train, "--validation", validation]
        print_usage("fit", train, "fit", *inputs, "--out", monitor)
        for pool in pools:
            for method in methods:
                options = ["--monitor", monitor, "--method", method, "--out", run]
                print_usage(f"score {pool.name} by {method}", pool, "score", pool, *options)
                shutil.rmtree(run)
