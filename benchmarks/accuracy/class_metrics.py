"""Coverage and width of the intervals on precision, recall and F1."""

import numpy as np
from scipy.stats import beta
from sklearn.metrics import precision_recall_fscore_support

import tipray
from benchmarks.accuracy.intervals import iter_labelled_runs, score_pool
from benchmarks.support.directories import get_data_path
from tipray.accuracy.class_metrics import ClassMetricEstimator
from tipray.accuracy.estimation import Estimator
from tipray.accuracy.metric import METRIC_KINDS, Metric
from tipray.accuracy.metric_sampling import plan_metric_sample

BALANCED_POOLS = (
    ("cifar10-resnet20", "clean"),
    ("cifar10-resnet20", "shift-mix"),
    ("cifar10-resnet50", "clean"),
    ("cifar100-resnet50", "clean"),
)
# The model, the pool, the rare class, and whether the model and monitor know that it is rare.
RARE_CLASS_POOLS = (
    ("outputs/cifar10-resnet20", "clean", 3, False),
    ("outputs/cifar10-resnet20", "clean", 0, True),
    ("outputs/cifar10-resnet20", "shift-mix", 5, False),
    ("outputs/cifar10-resnet50", "clean", 3, False),
    ("outputs/fashion-cnn", "clean", 6, False),
    ("outputs/fashion-cnn", "clean", 1, False),
    ("harder-outputs/cifar-binary", "clean", 1, True),
)
RARE_FRACTION = 0.02


def measure_class_metrics(*, budget: int = 400, trial_count: int = 500) -> None:
    """Print the coverage and mean width of each metric, by class and macro-averaged."""
    for model, pool in BALANCED_POOLS:
        run, labels, _ = score_pool(model, pool)
        predictions = run.ranking().sort_by("id")["prediction"].to_numpy()
        true_values = precision_recall_fscore_support(
            labels, predictions, average=None, zero_division=0
        )
        class_bounds, macro_bounds = [], []
        for labelled_run in iter_labelled_runs(run, labels, budget, trial_count):
            estimator = ClassMetricEstimator(Estimator(labelled_run))
            table, macro = estimator.estimate_table(), estimator.estimate_macro_metrics()
            class_bounds.append([[table[f"{kind}_low"], table[f"{kind}_high"]] for kind in macro])
            macro_bounds.append([[result.low, result.high] for result in macro.values()])
        for index, kind in enumerate(METRIC_KINDS):
            values = true_values[index]
            by_class = _format_coverage(np.array(class_bounds)[:, index], values)
            macro_text = _format_coverage(np.array(macro_bounds)[:, index], values.mean())
            print(f"{model:17} {pool:9} {kind:9} by class {by_class}; macro {macro_text}")


def measure_rare_class(
    *, budget: int = 200, trial_count: int = 500, untargeted: bool = False
) -> None:
    """Print the intervals from a sample for a rare class's recall, and random sampling's cost.

    With `untargeted`, the sample is an ordinary one for accuracy.
    """
    for directory, pool, class_index, is_known in RARE_CLASS_POOLS:
        validation = _load_outputs(directory, "validation", class_index, is_known, is_known)
        arrays = _load_outputs(directory, pool, class_index, True, is_known)
        labels = arrays.pop("labels")
        run = tipray.score(
            tipray.Outputs(**arrays), tipray.fit(validation=tipray.Outputs(**validation))
        )
        _, recall, f1, support = (
            values[class_index]
            for values in precision_recall_fscore_support(
                labels, arrays["logits"].argmax(1), average=None
            )
        )
        names = [f"{kind}_{bound}" for kind in ("recall", "f1") for bound in ("low", "high")]
        metric = Metric.parse(f"recall:{class_index}", run)
        plan = None if untargeted else plan_metric_sample(run, metric)
        labelled_runs = iter_labelled_runs(run, labels, budget, trial_count, plan=plan)
        rows = [
            labelled_run.estimate_class_metrics().select(names).to_pylist()[class_index]
            for labelled_run in labelled_runs
        ]
        bounds = np.array([list(row.values()) for row in rows])
        width = np.diff(bounds[:, :2]).mean()
        random_count = _compute_random_label_count(width, recall, support / len(labels))
        print(
            f"{directory} {pool}, class {class_index}: recall {recall:.0%} "
            f"{_format_coverage(bounds[:, :2], recall)}; F1 {_format_coverage(bounds[:, 2:], f1)}; "
            f"random sampling needs {random_count / budget:.1f} times the labels"
        )


def _load_outputs(
    directory: str, split: str, class_index: int, is_rare: bool, adjusts_logits: bool
) -> dict[str, np.ndarray]:
    with np.load(get_data_path(*directory.split("/"), f"{split}.npz")) as file:
        arrays = {name: file[name] for name in ("logits", "labels", "features") if name in file}
    is_class = arrays["labels"] == class_index
    keep_fraction = RARE_FRACTION / (1 - RARE_FRACTION) * (~is_class).sum() / is_class.sum()
    if adjusts_logits:
        arrays["logits"] = arrays["logits"].astype(np.float32)
        arrays["logits"][:, class_index] += np.log(keep_fraction)
    is_kept = ~is_class | (np.cumsum(is_class) <= keep_fraction * is_class.sum()) | (not is_rare)
    return {name: array[is_kept] for name, array in arrays.items()}


def _compute_random_label_count(width: float, recall: float, class_fraction: float) -> float:
    """Return the random labels at which the Clopper-Pearson interval on recall is `width` wide."""
    counts = np.geomspace(1, 1e4, 1000)
    hits = recall * counts
    lows = np.nan_to_num(beta.ppf(0.025, hits, counts - hits + 1))
    highs = np.nan_to_num(beta.ppf(0.975, hits + 1, counts - hits), nan=1)
    return counts[np.argmax(highs - lows <= width)] / class_fraction


def _format_coverage(bounds: np.ndarray, true_value: np.ndarray | float) -> str:
    """Format `bounds` of shape (trial_count, 2) or (trial_count, 2, class_count)."""
    lows, highs = bounds[:, 0], bounds[:, 1]
    coverage = ((lows - 1e-9 <= true_value) & (true_value <= highs + 1e-9)).mean(0)
    lowest = f" (lowest {coverage.min():.1%})" if coverage.ndim else ""
    return f"covers {coverage.mean():.1%}{lowest}, {100 * np.mean(highs - lows):.1f} points wide"
