"""The plan of a sample that targets one class metric."""

import numpy as np

from tipray.accuracy.forecast import Forecaster, compute_alternative_probabilities
from tipray.accuracy.metric import ClassCounts, Metric
from tipray.labelling.label_index import LabelIndex
from tipray.labelling.sampling import SamplePlan
from tipray.ranking.registry import DEFAULT_METHOD
from tipray.runs.stored_run import StoredRun

# The lowest sampling rates, as fractions of the average. Every row must be reachable.
MIN_PRECISION_RATE, MIN_CLASS_RATE, MIN_MACRO_RATE = 0.1, 0.15, 0.4
# The prior that scores are wrong: these fractions of errors are spread evenly over the rows.
MIN_ERROR_PROBABILITY, UNFORESEEN_MISS_FRACTION = 0.02, 0.04
# Recall's lower bound also needs enough true positives, however high recall seems.
MIN_POSITIVE_LOSS_RATIO = 0.65


def plan_metric_sample(run: StoredRun, metric: Metric) -> SamplePlan:
    """Return Neyman's allocation for `metric`, from each row's expected influence on it."""
    class_count, forecaster = run.facts.origin.class_count, Forecaster(run)
    confusions = forecaster.forecast_confusions(LabelIndex.from_run(run))
    counts = ClassCounts.from_confusions(*confusions, class_count)
    is_target = counts.is_present
    if metric.class_index is not None:
        is_target = np.arange(class_count) == metric.class_index
    positive_loss, negative_loss = (
        loss * is_target for loss in counts.compute_sensitivities(metric.kind)
    )
    positive_loss = np.maximum(positive_loss, MIN_POSITIVE_LOSS_RATIO * negative_loss)
    predictions = run.ranking(columns=["prediction"])["prediction"].to_numpy()
    error_probability = _read_error_probabilities(run, forecaster)
    first_moment, second_moment = _compute_loss_moments(run, predictions, negative_loss)

    # The expected loss from a false negative, with a part of it spread evenly over the rows.
    is_other_class = predictions != metric.class_index
    miss_loss, miss_square = (
        is_other_class * (moment + UNFORESEEN_MISS_FRACTION * moment.mean())
        for moment in (error_probability * first_moment, error_probability * second_moment)
    )
    error_probability = error_probability.clip(MIN_ERROR_PROBABILITY, 1 - MIN_ERROR_PROBABILITY)
    loss = positive_loss[predictions]
    mean_square = error_probability * loss**2 + 2 * loss * miss_loss + miss_square
    variance = mean_square - (error_probability * loss + miss_loss) ** 2
    variance = np.maximum(variance, 0.1 * mean_square)

    min_rate, miss_probability = MIN_MACRO_RATE, None
    if metric.class_index is not None and metric.kind == "precision":
        min_rate = MIN_PRECISION_RATE
    elif metric.class_index is not None:
        min_rate = MIN_CLASS_RATE
        miss_probability = miss_loss / negative_loss[metric.class_index]
    return SamplePlan(
        variance=variance / (variance.max() or 1),
        min_relative_rate=min_rate,
        miss_probability=miss_probability,
        header={"metric": {"kind": metric.kind, "class": metric.class_index}},
    )


def _read_error_probabilities(run: StoredRun, forecaster: Forecaster) -> np.ndarray:
    """Return an error probability for each rank, interpolated if the scores are not one."""
    if run.facts.method == DEFAULT_METHOD:
        return run.ranking(columns=["score"])["score"].to_numpy().clip(0, 1)
    rank_indices, probability, _ = forecaster.rows
    return np.interp(np.arange(run.facts.ranked), rank_indices, probability)


def _compute_loss_moments(
    run: StoredRun, predictions: np.ndarray, negative_loss: np.ndarray
) -> np.ndarray:
    """Return the mean and mean square of `negative_loss` over each rank's alternative classes."""
    moments = np.zeros((2, run.facts.ranked))
    if not negative_loss.any():
        return moments
    row_to_rank = np.full(run.pool.row_count, -1)
    row_to_rank[run.ranking(columns=["row"])["row"].to_numpy()] = np.arange(run.facts.ranked)
    powers = np.stack([negative_loss, negative_loss**2], axis=1).astype(np.float32)
    for batch in run.pool.iter_batches():
        rank_indices = row_to_rank[batch.row_indices]
        probabilities = compute_alternative_probabilities(batch.logits, predictions[rank_indices])
        is_ranked = rank_indices >= 0
        moments[:, rank_indices[is_ranked]] = (probabilities @ powers)[is_ranked].T
    return moments
