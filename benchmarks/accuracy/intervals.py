"""Coverage and width of the 95% confidence intervals, on saved outputs."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy.stats import binomtest

import tipray
from benchmarks.support.directories import get_data_path
from tipray.labelling.sampling import SamplePlan
from tipray.labelling.selection import select_batch

MODEL_PAIR = ("cifar10-resnet50", "cifar10-wide-resnet")
POOLS = (("cifar10-resnet20", "shift-mix"), ("fashion-cnn", "clean"))
LOOK_POOLS = (
    ("cifar10-resnet20", "shift-mix", False),
    ("cifar10-resnet50", "clean", False),
    ("fashion-cnn", "clean", True),
)


def score_pool(
    model: str, pool: str = "clean", method: str = "auto"
) -> tuple[tipray.Run, np.ndarray, np.ndarray]:
    """Score a pool of DATA/outputs/`model`. Return the run, the labels and `is_correct`."""
    directory = get_data_path("outputs", model)
    train = directory / "train.npz"
    monitor = tipray.fit(train if train.exists() else None, directory / "validation.npz")
    with np.load(directory / f"{pool}.npz") as file:
        logits, labels = file["logits"], file["labels"]
        outputs = tipray.Outputs(logits, features=file.get("features"))
    return tipray.score(outputs, monitor, method=method), labels, logits.argmax(1) == labels


def iter_labelled_runs(
    run: tipray.Run,
    labels: np.ndarray,
    budget: int,
    trial_count: int,
    *,
    goal: str = "accuracy",
    plan: SamplePlan | None = None,
) -> Iterator[tipray.Run]:
    """Yield `trial_count` copies of `run`, each with its own labelled sample of `budget` rows.

    A targeted sample's `plan` does not depend on the seed, so the caller computes it once.
    """
    for seed in range(trial_count):
        labelled_run = copy.deepcopy(run)
        create_plan = plan and (lambda _: plan)
        ids = select_batch(labelled_run, budget, goal=goal, seed=seed, create_plan=create_plan)[
            "id"
        ]
        labelled_run.add_labels(ids, labels[ids.to_numpy()].tolist())
        yield labelled_run


def print_coverage(name: str, intervals: Sequence[Any], true_value: float, note: str = "") -> None:
    """Print the fraction of `intervals` that contain `true_value`, and their mean width."""
    low, high = np.array([(interval.low, interval.high) for interval in intervals]).T
    coverage = np.mean((low <= true_value) & (true_value <= high))
    print(f"{name:58} covers {coverage:.1%}, {100 * np.mean(high - low):.2f} points wide {note}")


def measure_difference_coverage(*, trial_count: int = 500) -> None:
    """Measure the interval for the difference between two models on one pool."""
    first_run, labels, is_first_correct = score_pool(MODEL_PAIR[0])
    second_run, second_labels, is_second_correct = score_pool(MODEL_PAIR[1])
    if not np.array_equal(labels, second_labels):
        raise ValueError(f"expected the same labels in the clean.npz of each of {MODEL_PAIR}")
    true_difference = is_second_correct.mean() - is_first_correct.mean()
    for budget in (20, 50, 100, 200):
        intervals = []
        for seed in range(trial_count):
            comparison = tipray.compare(run := copy.deepcopy(first_run), second_run)
            ids = comparison.select(budget, seed=seed)
            run.add_labels(ids, labels[ids])
            intervals.append(comparison.difference())
        note = f"(true {100 * true_difference:+.2f}; {intervals[0].disagreements:,} disagreements)"
        name = f"{' and '.join(MODEL_PAIR)}, {budget} labels"
        print_coverage(name, intervals, true_difference, note)


def measure_group_coverage(*, budget: int = 400, trial_count: int = 500) -> None:
    """Measure the interval for the accuracy of each predicted class."""
    for model, pool in POOLS:
        run, labels, is_correct = score_pool(model, pool)
        predictions = run.ranking().sort_by("id")["prediction"].to_numpy()
        trials = [
            labelled_run.estimate_by("prediction")
            for labelled_run in iter_labelled_runs(run, labels, budget, trial_count)
        ]
        for prediction in trials[0]:
            print_coverage(
                f"{model} {pool}, class {prediction}",
                [estimates[prediction] for estimates in trials],
                is_correct[predictions == prediction].mean(),
            )


def measure_method_coverage(*, budget: int = 200, trial_count: int = 500) -> None:
    """Measure the interval on runs whose score is not a calibrated probability."""
    for model, pool in POOLS:
        for method in ("auto", "gini", "deepfpc", "random"):
            run, labels, is_correct = score_pool(model, pool, method)
            estimates = [
                labelled_run.estimate()
                for labelled_run in iter_labelled_runs(run, labels, budget, trial_count)
            ]
            binomial = binomtest(round(is_correct.mean() * budget), budget).proportion_ci()
            note = f"(a random sample: {100 * (binomial.high - binomial.low):.2f})"
            print_coverage(f"{model} {pool}, {method}", estimates, is_correct.mean(), note)


def measure_repeated_looks(
    *, budget: int = 100, look_count: int = 10, trial_count: int = 500
) -> None:
    """Measure how often any of `look_count` draws passes a gate just above the true accuracy."""
    for model, pool, has_hidden_errors in LOOK_POOLS:
        run, labels, is_correct = score_pool(model, pool)
        if has_hidden_errors:  # 4% of the more confident half, which no score foresees
            ranking = run.ranking()[len(labels) // 2 :].to_pandas()[::25]
            labels[ranking["id"]], is_correct[ranking["id"]] = (
                (ranking["prediction"] + 1) % 10,
                False,
            )
        passes = np.zeros((trial_count, look_count), bool)
        for seed, look in np.ndindex(passes.shape):
            if not look:
                labelled_run = copy.deepcopy(run)
            ids = labelled_run.select(budget, goal="accuracy", seed=seed)
            labelled_run.add_labels(ids, labels[ids])
            passes[seed, look] = labelled_run.estimate().meets(is_correct.mean() + 1e-9)
        name = f"{model} {pool}" + ", hidden errors" * has_hidden_errors
        print(f"{name:42} first look {passes[:, 0].mean():.1%}, any {passes.any(1).mean():.1%}")
