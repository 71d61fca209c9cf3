"""Time every method and every command on saved outputs: from the shell, from Python and on Ray."""

import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, get_args

import numpy as np

import tipray
from benchmarks.scale.labelling import fill_label_file
from benchmarks.support.directories import create_scratch_directory
from benchmarks.support.synthetic_data import make_synthetic_logits
from benchmarks.support.timing import time_call, time_tipray
from tipray.engine.executor import Executor
from tipray.ranking.registry import METHODS

Route = Literal["shell", "python", "ray"]

FEATURE_COUNT = 64
BUDGET = 200
PRECISION = 0.9
UPDATE_FRACTION = 0.01
GOALS = ("errors", "transfer", "accuracy", "threshold")
PREREQUISITE_STEPS = "fit|auto|gini|select accuracy|label accuracy"
RAY_COMPUTE = tipray.Compute(address="local")
# The row count, class count, route and steps of --quick.
QUICK_SELECTION = (
    (10_000, 10, "shell", ".*"),
    (20_000, 1000, "python", ".*"),
    (100_000, 10, "ray", "update|sweep"),
)


@dataclass(frozen=True)
class Workload:
    """Synthetic outputs, as files in `directory` and as arrays, and a timer for steps on them."""

    directory: Path
    outputs: dict[str, tipray.Outputs]
    title: str
    step_pattern: str

    def time_step[T](self, name: str, function: Callable[[], T]) -> T | None:
        """Print the time of `function` and return its result, or skip it if it is not selected."""
        if not re.fullmatch(f"{self.step_pattern}|{PREREQUISITE_STEPS}", name):
            return None
        result, seconds = time_call(function)
        print(f"{self.title}\t{name}\t{seconds:.2f}", flush=True)
        return result

    def add_new_rows(self) -> None:
        """Move the file of new rows into the pool's directory."""
        (self.directory / "new.npz").rename(self.directory / "pool" / "new.npz")


def write_outputs(directory: Path, row_count: int, class_count: int) -> dict[str, tipray.Outputs]:
    """Write the labelled splits, the pool and the rows for an update. Return them by name."""
    max_fit_rows = max(row_count, 10 * class_count)
    row_counts = {
        "train": min(50_000, max_fit_rows),
        "validation": min(10_000, max_fit_rows),
        "pool": row_count,
        "new": max(int(UPDATE_FRACTION * row_count), 1),
    }
    (directory / "pool").mkdir()
    centers = np.random.default_rng(0).standard_normal((class_count, FEATURE_COUNT), np.float32)
    outputs = {}
    for seed, (name, count) in enumerate(row_counts.items(), 1):
        logits, labels = make_synthetic_logits(count, class_count, seed)
        noise = np.random.default_rng(seed).standard_normal((count, FEATURE_COUNT), np.float32)
        features = (centers[labels] + noise).astype(np.float16)
        arrays = {"logits": logits, "labels": labels, "features": features}
        ids = np.arange(count) + (row_count if name == "new" else 0)
        np.savez(directory / ("pool/first" if name == "pool" else name), ids=ids, **arrays)
        outputs[name] = tipray.Outputs(**arrays)
    return outputs


def time_shell_steps(workload: Workload) -> None:
    """Run each step as a new process, on files."""

    def run_step(name: str, command_line: str) -> object:
        arguments = command_line.split()
        return workload.time_step(name, partial(time_tipray, *arguments, cwd=workload.directory))

    labelled_data = "--train train.npz --validation validation.npz"
    run_step("fit", f"fit {labelled_data} --out monitor")
    for method in METHODS:
        run_step(method, f"score pool --monitor monitor --method {method} --out {method}")
    for goal in GOALS:
        options = f"--goal {goal} --budget {BUDGET} --out {goal}.csv"
        options += f" --precision {PRECISION}" if goal == "threshold" else ""
        if run_step(f"select {goal}", f"select auto {options}"):
            labels = np.asarray(workload.outputs["pool"].labels)
            fill_label_file(workload.directory / f"{goal}.csv", labels)
            run_step(f"label {goal}", f"label auto {goal}.csv")
    run_step("estimate", "estimate auto")
    run_step("estimate by", "estimate auto --by prediction")
    run_step("estimate all", "estimate auto --method all")
    run_step("class metrics", "estimate auto --class-metrics")
    run_step("threshold", f"threshold auto --precision {PRECISION}")
    run_step("slices", "slices auto")
    run_step("evaluate", "evaluate auto --labels pool/first.npz")
    run_step("compare", "compare auto gini")
    run_step("report", "report auto")
    run_step("report gini", "report gini")
    workload.add_new_rows()
    run_step("update", "score pool --monitor monitor --out auto --update")
    run_step("sweep", f"sweep {labelled_data} --out sweep")


def time_python_steps(workload: Workload) -> None:
    """Run each step as a call in this process, on arrays. An update would need files."""
    train, validation, pool = (workload.outputs[name] for name in ("train", "validation", "pool"))
    time_step = workload.time_step
    monitor = time_step("fit", partial(tipray.fit, train, validation))
    run = time_step("auto", partial(tipray.score, pool, monitor))
    gini_run = time_step("gini", partial(tipray.score, pool, monitor, method="gini"))
    for method in METHODS:
        if method not in ("auto", "gini"):
            time_step(method, partial(tipray.score, pool, monitor, method=method))
    for goal in GOALS:
        options = {"precision": PRECISION} if goal == "threshold" else {}
        ids = time_step(f"select {goal}", partial(run.select, BUDGET, goal=goal, **options))
        if ids is not None:
            time_step(f"label {goal}", partial(run.add_labels, ids, pool.labels.take(ids)))
    time_step("estimate", run.estimate)
    time_step("estimate by", lambda: run.estimate_by("prediction"))
    time_step("class metrics", lambda: run.estimate_class_metrics())
    time_step("threshold", lambda: run.find_threshold(precision=PRECISION))
    time_step("slices", lambda: run.find_slices())
    time_step("evaluate", lambda: run.evaluate(pool.labels))
    time_step("compare", lambda: str(tipray.compare(run, gini_run)))
    time_step("report", run.report)
    time_step("report gini", gini_run.report)
    time_step("sweep", lambda: tipray.sweep(train, validation, out=workload.directory / "sweep"))


def time_ray_steps(workload: Workload) -> None:
    """Run each step that takes an address as a call on files, with Ray already started."""
    directory = workload.directory
    labelled_data = directory / "train.npz", directory / "validation.npz"

    def run_step(
        name: str, function: Callable[..., object], *data: Path, **options: object
    ) -> None:
        options = {"out": directory / name, "compute": RAY_COMPUTE} | options
        workload.time_step(name, partial(function, *data, **options))

    with Executor(RAY_COMPUTE) as executor:
        executor.connect()
        run_step("fit", tipray.fit, *labelled_data)
        score = partial(tipray.score, directory / "pool", directory / "fit")
        for method in METHODS:
            run_step(method, score, method=method)
        workload.add_new_rows()
        run_step("update", score, out=directory / "auto", update=True)
        run_step("sweep", tipray.sweep, *labelled_data)


ROUTES = {"shell": time_shell_steps, "python": time_python_steps, "ray": time_ray_steps}


def time_every_step(
    *,
    rows: tuple[int, ...] = (1000, 1_000_000),
    classes: tuple[int, ...] = (2, 10, 1000),
    routes: tuple[Route, ...] = get_args(Route),
    only: str = ".*",
    quick: bool = False,
) -> None:
    """Print the pool's shape, the route, the step and its seconds, separated by tabs.

    Parameters
    ----------
    rows, classes
        The shapes of the pools, which have synthetic logits and 64 features.
    routes
        `shell` is a new process on files, `python` a call on arrays, and `ray` a call on files
        with Ray already started.
    only
        A regular expression for the steps to time. The steps that others need always run.
    quick
        Instead, time one small pool on each route, in about three minutes.
    """
    selection = QUICK_SELECTION if quick else itertools.product(rows, classes, routes, [only])
    for row_count, class_count, route, step_pattern in selection:
        with create_scratch_directory() as directory:
            outputs = write_outputs(directory, row_count, class_count)
            title = f"{row_count:,} x {class_count:,}\t{route}"
            ROUTES[route](Workload(directory, outputs, title, step_pattern))
