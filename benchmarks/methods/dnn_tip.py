"""Compare scores and speed with dnn-tip, on real features.

Both libraries get the same float32 features, except that dnn-tip's MLSA falls back to float64
where its fit fails.
dnn-tip's DSA is timed on `--dsa-rows` of each class and scaled up to the pool: it works in
batches of ten rows of one class, each of the same cost. Times are CPU seconds, and BLAS has one
thread, so that idle threads' spinning is charged to neither side.
"""

import contextlib
import gc
import io
import itertools
import time
import tracemalloc
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
from dnn_tip import apfd, neuron_coverage, surprise
from scipy.linalg import qr
from scipy.stats import spearmanr
from threadpoolctl import threadpool_limits

import tipray
from benchmarks.replication.outputs import read_outputs
from benchmarks.support.directories import get_data_path
from benchmarks.support.timing import measure_min_seconds, time_call
from tipray.data.batch import Batch
from tipray.ranking import metrics, nbc
from tipray.ranking.activations import group_rows_by_class
from tipray.ranking.registry import fit_method

MLSA_SEED_COUNT = 3
TIMING_SECONDS = 0.5
ScoreFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]


def time_repeatedly[T](function: Callable[[], T]) -> tuple[T, float]:
    """Return the result, and the minimum CPU time of the calls that fit in `TIMING_SECONDS`."""
    result, seconds = time_call(function, time.process_time)
    if repeat_count := int(TIMING_SECONDS / max(seconds, 1e-3)):
        seconds = min(seconds, measure_min_seconds(function, repeat_count, time.process_time))
    return result, seconds


def fit_reference_lsa(class_features: np.ndarray) -> Callable[..., np.ndarray]:
    """Fit on the linearly independent neurons, because dnn-tip refuses a singular covariance."""
    triangle, order = qr(
        class_features - class_features.mean(axis=0, dtype=np.float64), mode="r", pivoting=True
    )
    columns = order[: np.sum(abs(triangle.diagonal()) > 1e-7 * abs(triangle[0, 0]))]
    density = surprise.LSA(class_features[:, columns])
    return lambda features, *_, **__: density(features[:, columns])


def fit_reference_mlsa(class_features: np.ndarray) -> surprise.MLSA:
    try:
        return surprise.MLSA(class_features, 3)
    except ValueError:
        return surprise.MLSA(class_features.astype(np.float64), 3)


def fit_reference(method: str, features: np.ndarray, predictions: np.ndarray) -> ScoreFunction:
    if method == "dsa":
        return surprise.DSA(features, predictions)
    if method == "nbc":
        ranges = ([summary(features, axis=0)] for summary in (np.min, np.max, np.std))
        coverage = neuron_coverage.NBC(*ranges, nbc.DEFAULT_DEVIATIONS)
        return lambda inputs, _: coverage([inputs])[0]
    fit_class = {"lsa": fit_reference_lsa, "mdsa": surprise.MDSA, "mlsa": fit_reference_mlsa}[
        method
    ]
    return surprise.MultiModalSA.build_by_class(
        features, predictions, lambda class_features, _: fit_class(class_features)
    )


def fit_monitor(train: Batch) -> tipray.Monitor:
    outputs = tipray.Outputs(train.logits, labels=train.labels, features=train.features)
    return tipray.fit(train=outputs, correct_clusters=1, error_clusters=1)


def compare_method(method: str, train: Batch, pool: Batch, dsa_rows: int) -> str:
    fit_method(method, fit_monitor(train.take(np.arange(500)))).score(pool)  # compiles and imports
    monitor = fit_monitor(train)
    assert len(monitor.train) == len(train), "the monitor kept only a sample of the training rows"
    scorer, fit_seconds = time_call(lambda: fit_method(method, monitor), time.process_time)
    scores, score_seconds = time_repeatedly(lambda: scorer.score(pool).score)
    tracemalloc.start()
    scorer.score(pool)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    rows, predictions = np.arange(len(pool)), pool.logits.argmax(axis=1)
    if method == "dsa":
        rows = np.concatenate(
            [group[:dsa_rows] for group in group_rows_by_class(predictions).values()]
        )
    inputs = pool.features[rows], predictions[rows]
    gc.freeze()  # dnn-tip collects garbage after each batch: do not charge it for our objects
    score_function, reference_fit_seconds = time_repeatedly(
        lambda: fit_reference(method, train.features, train.logits.argmax(1))
    )
    reference_scores, reference_score_seconds = time_repeatedly(lambda: score_function(*inputs))
    reference_score_seconds *= len(pool) / len(rows)
    is_finite = np.isfinite(reference_scores)
    agreement = spearmanr(scores[rows][is_finite], reference_scores[is_finite]).statistic
    return (
        f"| {method} | {agreement:.5f} on {is_finite.sum():,} rows | {reference_fit_seconds:.3g} "
        f"| {fit_seconds:.3g} | {reference_score_seconds:.3g} | {score_seconds:.3g} "
        f"| {reference_score_seconds / score_seconds:,.1f}x | {peak_bytes / 1e6:.1f} |"
    )


def compare_nbc_without_dead_neurons(train: Batch, pool: Batch) -> str:
    """Leave out constant neurons, which dnn-tip counts twice because they lie on both bounds."""
    is_active = np.ptp(train.features, axis=0) > 0
    train, pool = (
        Batch.from_arrays(batch.logits, batch.labels, features=batch.features[:, is_active])
        for batch in (train, pool)
    )
    scores = fit_method("nbc", fit_monitor(train)).score(pool).score
    reference_scores = fit_reference("nbc", train.features, train.labels)(
        pool.features, pool.labels
    )
    return (
        f"NBC without the {np.sum(~is_active)} dead neurons: "
        f"equal on {np.sum(scores == reference_scores):,} rows, "
        f"{np.count_nonzero(scores):,} of them above 0"
    )


def compare_mlsa_seeds(train: Batch, pool: Batch) -> str:
    monitor, scores, reference_scores = fit_monitor(train), [], []
    for seed in range(MLSA_SEED_COUNT):
        scores.append(fit_method("mlsa", monitor, seed).score(pool).score)
        np.random.seed(seed)  # dnn-tip takes no seed
        score_function = fit_reference("mlsa", train.features, train.logits.argmax(axis=1))
        reference_scores.append(score_function(pool.features, pool.logits.argmax(axis=1)))
    pairs = {
        "dnn-tip with itself": itertools.combinations(reference_scores, 2),
        "tipray with itself": itertools.combinations(scores, 2),
        "tipray with dnn-tip": itertools.product(scores, reference_scores),
    }
    correlations = {
        name: [spearmanr(*pair).statistic for pair in score_pairs]
        for name, score_pairs in pairs.items()
    }
    spans = (
        f"{name} {min(values):.4f} to {max(values):.4f}" for name, values in correlations.items()
    )
    return f"MLSA's rank correlation across {MLSA_SEED_COUNT} seeds: {'; '.join(spans)}"


def compare_apfd(pool: Batch) -> str:
    is_error = pool.logits.argmax(axis=1) != pool.labels
    order = np.argsort(pool.logits.max(axis=1))
    return (
        f"APFD: dnn-tip {apfd.apfd_from_order(is_error, order):.12f}, "
        f"tipray {metrics.compute_apfd(is_error[order]):.12f}"
    )


def read_float32_outputs(path: Path) -> Batch:
    batch = read_outputs(path)
    return Batch.from_arrays(batch.logits, batch.labels, features=batch.features.astype(np.float32))


def compare_methods(
    train_path: str = "outputs/fashion-cnn/train.npz",
    pool_path: str = "outputs/fashion-cnn/clean.npz",
    *,
    dsa_rows: int = 10,
    only: tuple[str, ...] = ("dsa", "lsa", "mdsa", "mlsa", "nbc", "seeds"),
) -> None:
    """Print a table of rank correlations and CPU times.

    Parameters
    ----------
    train_path, pool_path
        Labelled outputs with features: absolute, or relative to the data directory.
    dsa_rows
        The rows of each class on which dnn-tip's DSA is time_repeatedly.
    only
        The methods to compare. `seeds` adds MLSA's variation between seeds.
    """
    threadpool_limits(1)
    train, pool = (
        read_float32_outputs(get_data_path(train_path)),
        read_float32_outputs(get_data_path(pool_path)),
    )
    print(f"{len(train):,} training rows and {len(pool):,} scored, {pool.features.shape[1]} wide\n")
    print(
        "| method | rank correlation | fit, dnn-tip (s) | fit, tipray (s) | score, dnn-tip (s) "
        "| score, tipray (s) | scoring speed-up | tipray's peak while scoring (MB) |\n" + "|---" * 8
    )
    warnings.simplefilter("ignore")
    for part in only:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            if part == "seeds":
                line = "\n" + compare_mlsa_seeds(train, pool)
            else:
                line = compare_method(part, train, pool, dsa_rows)
        print(line, flush=True)
    print(compare_nbc_without_dead_neurons(train, pool))
    print(compare_apfd(pool))
