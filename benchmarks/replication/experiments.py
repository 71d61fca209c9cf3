"""The experiments. Each yields its results for one subject, as (experiment, pool, row, value)."""

import copy
import time
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import numpy as np

import tipray
from benchmarks.replication import true_label
from benchmarks.replication.images import Images
from benchmarks.replication.subjects import COVERAGE_METHODS, ImageSubject, Subject
from benchmarks.support.timing import measure_min_seconds
from tipray.accuracy.baselines import BASELINES
from tipray.ranking import metrics
from tipray.ranking.registry import METHODS
from tipray.ranking.similarity import class_similarity
from tipray.retraining.loop import evaluate_module, fine_tune

ResultRows = Iterator[tuple[str, str, str, Any]]
ACTIVATION_METHODS = ("dsa", "lsa", "mlsa", "mdsa", *COVERAGE_METHODS)
PAPER_METHODS = ("gini", "dsa", "mlsa", "nbc", "nlc", "fd+", "deepabstraction", "deepfpc")
NO_SELECTION = "nothing added"
SELECTED_FRACTIONS = {"clean": 0.2, "corrupted": 0.1}
CURVE_FRACTIONS = np.linspace(0, 1, 101)
SAMPLE_DRAWS = 20
PREVIEW_IMAGE_COUNT = 16


def _get_rank_order(run: tipray.Run) -> np.ndarray:
    return run.ranking(columns=["row"])["row"].to_numpy()


def _list_methods(subject: Subject) -> list[str]:
    has_features = subject.get_outputs("validation").features is not None
    return [method for method in METHODS if has_features or method not in ACTIVATION_METHODS]


def measure_ranking(subject: Subject) -> ResultRows:
    """Yield DeepFPC's Tables 2 and 3, the errors-found curves, and two diagnostics."""
    key = f"ranking/{subject.settings.clusters}"

    def rank(pool: str, method: str) -> dict[str, Any]:
        order = _get_rank_order(subject.score(pool, method))
        is_error = subject.get_error_mask(pool)[order]
        error_counts = [
            metrics.count_errors_found(is_error, round(fraction * len(is_error)))
            for fraction in CURVE_FRACTIONS
        ]
        ends = np.concatenate([order[:PREVIEW_IMAGE_COUNT], order[-PREVIEW_IMAGE_COUNT:]])
        return {
            "atpf": metrics.compute_atpf(is_error),
            "found": error_counts,
            "ends": ends.tolist(),
        }

    def diagnose(pool: str) -> dict[str, float]:
        batch, is_error = subject.get_outputs(pool), subject.get_error_mask(pool)
        orders = true_label.compute_rank_orders(batch.logits, batch.labels, subject.monitor.boxes)
        values = {
            f"{name}, true label": metrics.compute_atpf(is_error[rows])
            for name, rows in orders.items()
        }
        if batch.features is not None:
            ranked = subject.score(pool, "nbc").ranking(columns=["row", "score"])
            tie_breakers = np.random.default_rng(subject.seed).random(len(ranked))
            rows = ranked["row"].to_numpy()[np.lexsort((tie_breakers, -ranked["score"].to_numpy()))]
            values["nbc, ties at random"] = metrics.compute_atpf(is_error[rows])
        return values | {"model's accuracy": 100 * (1 - is_error.mean())}

    for pool in subject.ranking_pools:
        for method in _list_methods(subject):
            result = subject.load_or_compute(f"{key}/{pool}/{method}", partial(rank, pool, method))
            yield from ((name, pool, method, value) for name, value in result.items())
        diagnostics = subject.load_or_compute(f"{key}/{pool}/diagnostics", partial(diagnose, pool))
        yield from (("atpf", pool, name, value) for name, value in diagnostics.items())


def measure_similarity(subject: Subject) -> ResultRows:
    """Yield D_tr, from the rows on which the boxes are fitted."""
    batch = subject.get_outputs("train") or subject.get_outputs("validation")
    matrix = class_similarity(batch.logits)
    yield "similarity", "train", "matrix", matrix
    yield "similarity", "train", "compactness", np.nanmean(matrix.diagonal())
    yield (
        "similarity",
        "train",
        "separability",
        np.nanmean(matrix[~np.eye(len(matrix), dtype=bool)]),
    )
    yield "similarity", "train", "errors", np.sum(batch.logits.argmax(axis=1) != batch.labels)


def measure_timing(subject: Subject) -> ResultRows:
    """Yield DeepFPC's Table 5: CPU milliseconds from outputs in memory to a ranking."""

    def time_method(method: str) -> float:
        score_pool = partial(subject.score, "clean", method)
        score_pool()  # fits the method
        return 1000 * measure_min_seconds(score_pool, 5, time.process_time)

    if subject.seed == 0:
        for method in METHODS:
            key = f"timing/{subject.settings.clusters}/{method}"
            yield (
                "timing",
                "clean",
                method,
                subject.load_or_compute(key, partial(time_method, method)),
            )


def measure_estimation(subject: Subject) -> ResultRows:
    """Yield Shao et al.'s tables: each estimator's absolute error in points, with 1% labelled."""

    def compute_error(pool: str, estimate: Any) -> float:
        return float(100 * np.mean(np.abs(estimate - (1 - subject.get_error_mask(pool).mean()))))

    def estimate_after_labelling(
        run: tipray.Run, pool: str, goal: str, method: str, seed: int
    ) -> float:
        run, labels = copy.deepcopy(run), subject.get_outputs(pool).labels
        ids = np.asarray(run.select(max(2, round(len(labels) / 100)), goal=goal, seed=seed))
        run.add_labels(ids, ["none" if label < 0 else str(label) for label in labels[ids]])
        return run.estimate(method=method).accuracy

    def evaluate_ensemble(pool: str) -> dict[str, float]:
        run = subject.score(pool, "mlp-ensemble")
        estimate = estimate_after_labelling(run, pool, "transfer", "mlp-ensemble", subject.seed)
        untransferred = run.estimate(method="mlp-ensemble").accuracy
        return {
            "mlp-ensemble": compute_error(pool, estimate),
            "mlp-ensemble, no labels": compute_error(pool, untransferred),
        }

    def evaluate_baselines(pool: str) -> dict[str, float]:
        run, is_error = subject.score(pool, "gini"), subject.get_error_mask(pool)
        values = {
            name: compute_error(pool, run.estimate(method=name).accuracy) for name in BASELINES
        }
        rng = np.random.default_rng(subject.seed)
        for percent in (1, 10):
            sample_size = max(2, round(len(is_error) * percent / 100))
            correct_counts = rng.hypergeometric(
                np.sum(~is_error), np.sum(is_error), sample_size, 10_000
            )
            values[f"random, {percent}%"] = compute_error(pool, correct_counts / sample_size)
        return values | {"model's accuracy": 100 * (1 - is_error.mean())}

    def evaluate_auto(pool: str) -> dict[str, float]:
        run, first_seed = subject.score(pool, "auto"), subject.seed * SAMPLE_DRAWS
        seeds = range(first_seed, first_seed + SAMPLE_DRAWS)
        sampled = np.array(
            [estimate_after_labelling(run, pool, "accuracy", "auto", seed) for seed in seeds]
        )
        return {
            "auto": compute_error(pool, sampled),
            "auto, no labels": compute_error(pool, run.estimate().accuracy),
        }

    for pool in subject.accuracy_pools:
        for name, compute in {
            "mlp-ensemble": evaluate_ensemble,
            "baselines": evaluate_baselines,
            "auto": evaluate_auto,
        }.items():
            if name != "auto" or name in METHODS:
                key = f"accuracy/{subject.settings.clusters}/{pool}/{name}"
                errors = subject.load_or_compute(key, partial(compute, pool))
                yield from (
                    (subject.estimation_table, pool, row, value) for row, value in errors.items()
                )


def measure_active_learning(subject: ImageSubject) -> ResultRows:
    """Yield DeepFPC's Table 4: select from half of a pool, retrain, and evaluate on the rest."""
    settings = subject.settings
    if subject.data_set not in settings.retrain_subjects:
        return
    images = cache(subject.build_images)
    # One split for both pools, so that no image is added in one form and evaluated in the other.
    is_active = (
        np.random.default_rng(subject.seed).permutation(len(subject.get_outputs("clean"))) % 2 == 0
    )

    def evaluate(network: Any) -> dict[str, float]:
        test_sets = {
            pool: images(pool).take(np.flatnonzero(~is_active)) for pool in SELECTED_FRACTIONS
        }
        return {
            pool: 100 * evaluate_module(network, test_set, 256)[1].float().mean().item()
            for pool, test_set in test_sets.items()
        }

    def retrain(added: Images | None) -> dict[str, float]:
        retained = images("train").shuffle(subject.seed).take(slice(settings.retrain_rows))
        network = copy.deepcopy(subject.network)
        training = tipray.Training(epochs=settings.retrain_epochs, seed=subject.seed)
        fine_tune(network, retained + added if added else retained, None, training)
        return evaluate(network)

    def select_and_retrain(pool: str, method: str) -> dict[str, float]:
        active = np.flatnonzero(is_active)
        order = _get_rank_order(subject.score(pool, method, active))
        return retrain(
            images(pool).take(active[order[: round(SELECTED_FRACTIONS[pool] * len(active))]])
        )

    key = f"active/{settings.clusters}-{settings.retrain_rows}-{settings.retrain_epochs}"
    controls = {
        "original model": subject.load_or_compute(
            f"{key}/original", lambda: evaluate(subject.network)
        ),
        NO_SELECTION: subject.load_or_compute(f"{key}/none", lambda: retrain(None)),
    }
    for pool in SELECTED_FRACTIONS:
        results = dict(controls)
        for method in filter(METHODS.__contains__, ("random", *PAPER_METHODS, "auto")):
            compute = partial(select_and_retrain, pool, method)
            results[method] = subject.load_or_compute(f"{key}/{pool}/{method}", compute)
        for row, accuracies in results.items():
            for evaluated, value in accuracies.items():
                yield "active", f"{pool} → {evaluated}", row, value


EXPERIMENTS = {
    "ranking": (measure_ranking, measure_similarity),
    "estimation": (measure_estimation,),
    "active-learning": (measure_active_learning,),
    "timing": (measure_timing,),
}


def run_experiments(subject: Subject) -> ResultRows:
    """Yield the results of each selected experiment that applies to `subject`."""
    for name in subject.settings.experiments:
        if name in subject.experiments:
            for measure in EXPERIMENTS[name]:
                yield from measure(subject)
