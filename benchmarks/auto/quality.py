"""Compare `auto` with Gini on saved outputs, optionally with components disabled.

The directory has one subdirectory per model, with validation.npz, optionally train.npz, and
pools named clean*.npz or shift*.npz. Each pool is also resampled to a long tail of classes, and
a clean one to 40% of its classes.
"""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import tipray
from benchmarks.support.directories import get_data_path
from tipray.ranking.auto import correction
from tipray.ranking.metrics import compute_atpf

GROUPS = ("clean", "inputs", "class mix", "both")
ROUND_COUNT = 10
ABLATIONS: dict[str, dict[str, Any]] = {
    "nothing": {},
    "features": {},
    "covariate-shift": {"MIN_DRIFT": np.inf},
    "priors-under-drift": {"HALF_WEIGHT_PRIOR_EVIDENCE": np.inf},
    "discriminant": {"DISCRIMINANT_WEIGHT": 0},
    "gini-blend": {"MIN_IDENTIFIABLE_CLASS_COUNT": 0},
}


def iter_pools(model: Path, seed: int) -> Iterator[tuple[str, dict[str, np.ndarray]]]:
    rng = np.random.default_rng(seed)
    for path in sorted([*model.glob("clean*.npz"), *model.glob("shift*.npz")]):
        data = dict(np.load(path))
        class_count = data["logits"].shape[1]
        uniform, long_tail = np.ones(class_count), np.geomspace(1, 0.05, class_count)
        resamplings = [("inputs", uniform), ("both", long_tail)]
        if path.stem.startswith("clean"):
            few_classes = np.arange(class_count) < 0.4 * class_count
            resamplings = [("clean", uniform), ("class mix", long_tail), ("class mix", few_classes)]
        for group, keep_probabilities in resamplings:
            draws = rng.random(len(data["labels"]))
            row_indices = rng.permutation(
                np.flatnonzero(draws < rng.permutation(keep_probabilities)[data["labels"]])
            )
            yield group, {name: array[row_indices] for name, array in data.items()}


def label_in_rounds(run: tipray.Run, labels: np.ndarray, error_count: int) -> np.ndarray:
    batches = []
    for _ in range(ROUND_COUNT):
        batches.append(run.select(-(-error_count // ROUND_COUNT)))
        run.add_labels(batches[-1], labels[batches[-1]])
    selected = np.concatenate(batches)
    return np.append(selected, np.setdiff1d(np.arange(len(labels)), selected))


def evaluate_monitors(
    monitors: dict[Path, tipray.Monitor], seeds: list[int], component: str, rounds: bool
) -> str:
    gains, misses, wasted = defaultdict(list), defaultdict(list), []
    for model, monitor in monitors.items():
        for group, pool in (case for seed in seeds for case in iter_pools(model, seed)):
            is_error = pool["logits"].argmax(1) != pool["labels"]
            features = None if component == "features" else pool.get("features")
            outputs = tipray.Outputs(pool["logits"], features=features)
            run, gini_run = tipray.score(outputs, monitor), tipray.score(outputs, method="gini")
            auto_atpf, gini = (
                compute_atpf(is_error[ranked_run.ranking()["id"].to_numpy()])
                for ranked_run in (run, gini_run)
            )
            gains[group].append(auto_atpf - gini)
            misses[group].append(100 * abs(1 - run.estimate().accuracy - is_error.mean()))
            if rounds and group in ("inputs", "both"):
                order = label_in_rounds(run, pool["labels"], int(is_error.sum()))
                wasted.append((100 - compute_atpf(is_error[order]), 100 - gini))
    groups = [group for group in GROUPS if group in gains]
    line = ", ".join(f"{group} {np.mean(gains[group]):+.1f}" for group in groups)
    line += f"; worst {min(map(min, gains.values())):+.1f}; accuracy missed by "
    line += ", ".join(f"{np.mean(misses[group]):.1f}" for group in groups)
    if wasted:
        line += f"; wasted labels {np.divide(*np.mean(wasted, 0)):.2f} of Gini's"
    return line


def measure_quality(
    directory: str = "outputs",
    /,
    *,
    seeds: tuple[int, ...] = (0,),
    rounds: bool = False,
    without: tuple[str, ...] = ("nothing",),
) -> None:
    """Print the gain in ATPF over Gini, and the error of the label-free accuracy estimate.

    Parameters
    ----------
    directory
        A directory of saved outputs: absolute, or relative to the data directory.
    seeds
        Seeds for resampling the classes.
    rounds
        Also label each shifted pool in ten rounds.
    without
        Keys of `ABLATIONS`: the components to disable, one at a time.
    """
    monitors = {}
    for model in sorted(path for path in get_data_path(directory).iterdir() if path.is_dir()):
        train = model / "train.npz" if (model / "train.npz").exists() else None
        monitors[model] = tipray.fit(
            train, model / "validation.npz", correct_clusters=1, error_clusters=1
        )
    for component in without:
        with mock.patch.dict(vars(correction), ABLATIONS[component]):
            print(
                f"without {component}: {evaluate_monitors(monitors, seeds, component, rounds)}",
                flush=True,
            )
