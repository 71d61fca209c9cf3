"""How often a verified threshold misses its precision, and how many rows it accepts."""

import numpy as np

import tipray
from benchmarks.accuracy.intervals import iter_labelled_runs, score_pool
from benchmarks.support.directories import get_data_path
from tipray.accuracy.estimation import Estimator
from tipray.accuracy.threshold import ThresholdFinder

# The model, the pool, the ranking method, the precision, and whether 15% of the pool is junk.
CASES = (
    ("cifar10-resnet20", "clean", "auto", 0.95, False),
    ("cifar10-resnet20", "clean", "auto", 0.99, False),
    ("cifar10-resnet20", "clean", "gini", 0.95, False),
    ("cifar10-resnet20", "shift-mix", "auto", 0.9, False),
    ("fashion-cnn", "shift-mix", "auto", 0.95, False),
    ("cifar10-resnet20", "clean", "auto", 0.9, True),
    ("cifar10-resnet20", "clean", "random", 0.82, False),
)
JUNK_FRACTION = 0.15


def measure_threshold(*, budget: int = 1000, trial_count: int = 500) -> None:
    """Print the failure rate, and the accepted rows relative to the best threshold in hindsight."""
    for model, pool, method, precision, has_junk in CASES:
        run, labels, is_correct = score_pool(model, pool, method)
        answers = labels.astype(str).astype(object)
        if has_junk:
            run, junk_count = _add_junk(run, model, pool)
            answers = np.append(answers, ["none"] * junk_count)
            is_correct = np.append(is_correct, np.zeros(junk_count, bool))
        precisions = np.cumsum(is_correct[run.ranking()["id"].to_numpy()[::-1]])
        precisions = precisions / np.arange(1, len(precisions) + 1)
        best_count = np.flatnonzero(precisions >= precision).max(initial=0) + 1
        plan = ThresholdFinder(Estimator(run)).plan_sample(precision, budget)
        labelled_runs = iter_labelled_runs(
            run, answers, budget, trial_count, goal="threshold", plan=plan
        )
        results = (labelled_run.find_threshold(precision) for labelled_run in labelled_runs)
        counts = np.array([result.accepted_count * result.is_verified for result in results])
        failure_rate = np.mean((counts > 0) & (precisions[counts - 1] < precision))
        name = f"{model} {pool}{' with junk' * has_junk}, {method}, precision {precision}"
        print(
            f"{name:58} verified {np.mean(counts > 0):.0%}, fails {failure_rate:.1%}, accepts "
            f"{counts.mean() / best_count:.0%} of the best {best_count / len(precisions):.0%}"
        )


def _add_junk(run: tipray.Run, model: str, pool: str) -> tuple[tipray.Run, int]:
    """Score the pool with the outputs for heavily corrupted images, which count as no class."""
    junk_count = round(run.facts.ranked * JUNK_FRACTION / (1 - JUNK_FRACTION))
    with (
        np.load(get_data_path("outputs", model, f"{pool}.npz")) as pool_file,
        np.load(get_data_path("outputs", model, "shift-impulse.npz")) as junk_file,
    ):
        arrays = {
            name: np.concatenate([pool_file[name], junk_file[name][:junk_count]])
            for name in ("logits", "features")
        }
    return tipray.score(tipray.Outputs(**arrays), run.monitor), junk_count
