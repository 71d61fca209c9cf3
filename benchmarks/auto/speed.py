"""Time `auto` on synthetic outputs, and compare its hand-written parts with libraries."""

import sys
import time
from functools import partial
from typing import Any, Literal

import numpy as np
import pyarrow as pa

import tipray
from benchmarks.support.directories import create_scratch_directory
from benchmarks.support.timing import measure_min_seconds, time_call, time_command, time_tipray
from tipray.ranking.auto.evidence import probes
from tipray.ranking.order import sort_table

DRIFTS = {"unshifted": 0.0, "shifted": 0.6}


def make_outputs(
    row_count: int, class_count: int, feature_count: int, seed: int, drift: float = 0
) -> dict[str, Any]:
    """Return Gaussian classes under a linear head, with features unless `feature_count` is 0."""
    geometry_rng, rng = np.random.default_rng(0), np.random.default_rng(seed)
    width = feature_count or min(class_count, 64)
    scale = np.float32(2.1 * np.sqrt(np.log(class_count) / width))
    means = scale * geometry_rng.standard_normal((class_count, width), np.float32)
    labels = rng.integers(class_count, size=row_count)
    features = rng.standard_normal((row_count, width), np.float32)
    features += means[labels] * (1 - drift / 2) + drift * means[0]
    arrays = {"logits": features @ means.T - np.square(means).sum(1) / 2, "labels": labels}
    return arrays | {"features": features.astype(np.float16)} if feature_count else arrays


def fit_monitor(class_count: int, feature_count: int, **options: Any) -> tipray.Monitor:
    train = make_outputs(20_000, class_count, feature_count, 1) if class_count < 100 else None
    validation = tipray.Outputs(**make_outputs(5000, class_count, feature_count, 2))
    return tipray.fit(
        train and tipray.Outputs(**train),
        validation,
        correct_clusters=1,
        error_clusters=1,
        **options,
    )


def rank_by_numpy_gini(logits: np.ndarray) -> np.ndarray:
    probabilities = np.exp(logits - logits.max(1, keepdims=True))
    probabilities /= probabilities.sum(1, keepdims=True)
    return np.argsort(np.square(probabilities).sum(1))


def rank_by_auto(arrays: dict[str, Any], monitor: tipray.Monitor) -> object:
    return tipray.score(tipray.Outputs(**arrays), monitor).ranking()


def time_logits() -> None:
    monitor = fit_monitor(10, 0)
    for name, drift in DRIFTS.items():
        pool = make_outputs(10_000_000, 10, 0, 3, drift)
        gini_seconds = measure_min_seconds(partial(rank_by_numpy_gini, pool["logits"]))
        seconds = measure_min_seconds(partial(rank_by_auto, pool, monitor))
        print(f"{name}: auto {seconds:.2f} s, {seconds / gini_seconds:.2f} times NumPy's Gini")


def time_commands(class_count: int, feature_count: int) -> None:
    with create_scratch_directory() as directory:
        fit_monitor(class_count, feature_count, out=directory / "monitor")
        (directory / "pool").mkdir()
        for part in range(20):
            arrays = make_outputs(50_000, class_count, feature_count, 3 + part)
            np.savez(directory / "pool" / f"{part:02}.npz", **arrays)
        for method in ("gini", "auto"):
            options = "--monitor", directory / "monitor", "--method", method
            usage = time_tipray("score", directory / "pool", *options, "--out", directory / method)
            print(f"{method}: {usage.seconds:.1f} s, {usage.cpu_seconds:.1f} CPU s")


def measure_many_classes() -> None:
    with create_scratch_directory() as directory:
        for seed, name in enumerate(("validation", "pool")):
            np.savez(directory / name, **make_outputs(5000, 21_000, 0, seed))
        for call in (
            "fit(validation='validation.npz', out='monitor')",
            "score('pool.npz', 'monitor', out='run')",
        ):
            usage = time_command(
                sys.executable, "-c", f"import tipray; tipray.{call}", cwd=directory
            )
            print(f"{call}: {usage.peak_memory_gb:.2f} GB, {usage.cpu_seconds:.1f} CPU s")
        size = sum(path.stat().st_size for path in (directory / "monitor").rglob("*"))
        print(f"monitor: {size / 1e9:.2f} GB")


def compare_sort() -> None:
    import duckdb

    rng, row_count = np.random.default_rng(0), 4_000_000
    columns = {name: rng.random(row_count) for name in ("score", "gini")}
    table = pa.table(columns | {name: np.arange(row_count) for name in ("id", "row", "prediction")})
    query = duckdb.from_arrow(table).order("score DESC, gini DESC, id")
    for name, function in {
        "tipray": partial(sort_table, table),
        "DuckDB": query.to_arrow_table,
    }.items():
        print(f"{name}: {measure_min_seconds(function, clock=time.process_time):.2f} CPU s")


def fit_torch_probe(block: np.ndarray, labels: np.ndarray, class_count: int) -> None:
    import torch
    from torch import nn

    layers = nn.Linear(block.shape[1], probes.HIDDEN_UNITS), nn.ReLU()
    network = nn.Sequential(*layers, nn.Linear(probes.HIDDEN_UNITS, class_count))
    optimizer = torch.optim.Adam(network.parameters(), probes.LEARNING_RATE, fused=True)
    inputs, targets = torch.from_numpy(block), torch.from_numpy(labels)
    for indices in torch.randint(len(block), (probes.MAX_STEPS, probes.BATCH_SIZE)):
        noisy = inputs[indices] + probes.INPUT_NOISE * torch.randn(len(indices), block.shape[1])
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(noisy), targets[indices]).backward()
        optimizer.step()


def compare_probe_training() -> None:
    arrays = make_outputs(20_000, 10, 64, 1)
    arguments = arrays["features"].astype(np.float32), arrays["labels"], 10
    for name, function in {
        "tipray": probes._fit_network,
        "torch, with its import": fit_torch_probe,
        "torch": fit_torch_probe,
    }.items():
        print(f"{name}: {time_call(partial(function, *arguments), time.process_time)[1]:.2f} CPU s")


def measure_speed(
    *checks: Literal["logits", "features", "wide", "classes", "sort", "probe"],
) -> None:
    """Run timing checks on synthetic outputs.

    Parameters
    ----------
    checks
        logits: 10 million rows of 10 logits, against Gini in NumPy. features and wide: `score` on
        1 million rows against `--method gini`, with 10 classes and 64 features, or 1,000 and 512.
        classes: memory at 21,000 classes. sort and probe: against DuckDB and torch.
    """
    functions = {
        "logits": time_logits,
        "features": partial(time_commands, 10, 64),
        "wide": partial(time_commands, 1000, 512),
        "classes": measure_many_classes,
        "sort": compare_sort,
        "probe": compare_probe_training,
    }
    for check in checks:
        functions[check]()
