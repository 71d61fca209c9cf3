"""Fit the stacked classifier on a monitor's labelled samples."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tipray.data.batch import Batch
from tipray.kernels.linear_algebra import (
    compute_class_means,
    compute_covariance,
    compute_matrix_power,
    fit_platt_scaling,
    iter_row_slices,
    softmax,
)
from tipray.kernels.products import as_contiguous_float32
from tipray.ranking.auto.calibration import compute_validation_statistics
from tipray.ranking.auto.evidence import SOURCES
from tipray.ranking.auto.evidence.logits import LOGITS
from tipray.ranking.auto.projection import fit_projection
from tipray.ranking.auto.row_transforms import compute_error_log_odds, compute_split_sqrt
from tipray.ranking.auto.sketches import fit_sketch_scale
from tipray.ranking.auto.stacked_classifier import EMBEDDING, SCORES, Blocks, StackedClassifier
from tipray.ranking.auto.unknown_inputs import fit_unknown_reference
from tipray.store.monitor import Arrays

MAX_STACKING_ROWS, MAX_STACKING_SCORES, MIN_STACKING_ROWS = 20_000, 12_000_000, 100
STORED_EMBEDDING_ROWS, MAX_PROJECTION_SCORES = 4096, 1 << 22
BIAS_L2_PENALTY, WEIGHT_L2_PENALTY, PLATT_L2_PENALTY = 50.0, 1.0, 5.0
LABEL_NOISE = 1e-3
MIN_WEIGHT_FRACTION = 0.02  # a base classifier that contributes less is not worth its cost


@dataclass
class StackingFitter:
    """Fits classifiers on subsets of the evidence, and each source only once.

    Both samples are in random order. `validation` has every kind of evidence that is requested.
    """

    train: Batch | None
    validation: Batch
    _fitted_sources: dict[str, tuple[Arrays, list[np.ndarray]]] = field(default_factory=dict)

    def fit(self, evidence_names: Sequence[str]) -> Arrays:
        """Return the arrays of a `StackedClassifier` on the logits and `evidence_names`."""
        class_count = self.validation.logits.shape[1]
        row_count = min(MAX_STACKING_ROWS, MAX_STACKING_SCORES // class_count)
        batch = self.validation.slice_rows(slice(row_count))
        assert batch.labels is not None
        arrays: Arrays = {}
        base_scores = {}
        for name in (LOGITS, *evidence_names):
            if name not in self._fitted_sources:
                self._fitted_sources[name] = SOURCES[name].fit(
                    self.train, self.validation, row_count
                )
            parameters, base_scores[name] = self._fitted_sources[name]
            arrays |= {f"source.{name}.{key}": array for key, array in parameters.items()}
        arrays |= {
            f"shape.{name}": np.array(batch.evidence[name].shape[1:]) for name in evidence_names
        }
        if not any(SOURCES[name].is_embedding for name in evidence_names):
            roots = compute_split_sqrt(
                base_scores[LOGITS][0][
                    : min(STORED_EMBEDDING_ROWS, MAX_PROJECTION_SCORES // class_count)
                ]
            )
            projection = fit_projection(roots, class_count)
            del roots
            arrays |= {f"logit_projection.{key}": array for key, array in projection.items()}

        stacked = np.stack([scores for group in base_scores.values() for scores in group])
        min_weights = [
            SOURCES[name].min_weight * (index == 0)
            for name, group in base_scores.items()
            for index in range(len(group))
        ]
        weights, arrays["bias"] = _fit_stacking_weights(stacked, batch.labels, min_weights)
        ends = np.cumsum([len(group) for group in base_scores.values()])
        for name, source_weights in zip(base_scores, np.split(weights, ends[:-1]), strict=True):
            arrays[f"weights.{name}"] = source_weights.copy()
        scores = np.tensordot(weights, stacked, 1) + arrays["bias"]
        del stacked
        return arrays | _summarize_validation(Blocks(StackedClassifier(arrays), batch), scores)


def _summarize_validation(blocks: Blocks, scores: np.ndarray) -> Arrays:
    """Return the statistics to which pools are compared, given held-out class `scores`."""
    labels, predictions, class_count = (
        blocks.batch.labels,
        blocks.batch.predictions,
        scores.shape[1],
    )
    assert labels is not None
    class_counts = np.bincount(labels, minlength=class_count)
    log_odds, _ = compute_error_log_odds(scores, predictions)
    arrays = {
        "platt": fit_platt_scaling(log_odds, predictions != labels, PLATT_L2_PENALTY),
        "class_counts": class_counts,
        "class_priors": as_contiguous_float32(
            (class_counts + 0.5) / (len(labels) + class_count / 2)
        ),
        "validation_embedding": blocks[EMBEDDING][:STORED_EMBEDDING_ROWS].copy(),
    }
    quantities, arrays["atc_threshold"] = compute_validation_statistics(scores, predictions, labels)
    quantities[EMBEDDING] = blocks[EMBEDDING]
    for name in (*blocks.classifier.parameters, SCORES):
        values = quantities[name] = scores if name == SCORES else blocks[name]
        quantities[f"{name}.squared_norm"] = np.einsum("ij,ij->i", values, values)
    # Only classes with rows get a mean, so that the size stays linear in the class count.
    observed_classes, groups = np.unique(labels, return_inverse=True)
    for name, values in quantities.items():
        arrays[f"means.{name}"] = compute_class_means(values, groups, len(observed_classes) + 1)
    residuals = blocks[EMBEDDING] - arrays[f"means.{EMBEDDING}"][groups]
    arrays["whitening"] = compute_matrix_power(compute_covariance(residuals), -0.5, 0.05)
    return arrays | fit_unknown_reference(blocks) | fit_sketch_scale(blocks)


def _fit_stacking_weights(
    base_scores: np.ndarray, labels: np.ndarray, min_weights: Sequence[float]
) -> tuple[np.ndarray, np.ndarray]:
    """Return a weight for each of `base_scores` (classifiers, rows, classes) and a class bias.

    They maximize the likelihood, regularized towards the first classifier: the model's logits.
    """
    from scipy.optimize import minimize

    classifier_count, row_count, class_count = base_scores.shape
    flat_scores, label_entries = (
        base_scores.reshape(classifier_count, -1),
        (np.arange(row_count), labels),
    )
    scales = np.array([scores.std(dtype=np.float64) for scores in flat_scores]) + 1e-6
    initial = np.zeros(classifier_count + class_count)
    initial[0] = min(scales[0], 10)
    penalties = np.repeat([WEIGHT_L2_PENALTY, BIAS_L2_PENALTY], [classifier_count, class_count])
    penalties[:classifier_count] /= max(initial[0], 1) ** 2 / 4

    def unpack_parameters(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        weights, bias = np.split(values, [classifier_count])
        return as_contiguous_float32(weights / scales), as_contiguous_float32(bias)

    def compute_loss_and_gradient(values: np.ndarray) -> tuple[float, np.ndarray]:
        weights, bias = unpack_parameters(values)
        residuals = (weights @ flat_scores).reshape(row_count, class_count)
        for rows in iter_row_slices(residuals):
            residuals[rows] = softmax(residuals[rows] + bias)
        label_probabilities = residuals[label_entries].astype(np.float64)
        likelihoods = label_probabilities + LABEL_NOISE / class_count
        residuals[label_entries] -= 1
        residuals *= as_contiguous_float32(label_probabilities / likelihoods)[:, None]
        penalty_gradient = penalties * (values - initial)
        gradient = np.concatenate([flat_scores @ residuals.ravel() / scales, residuals.sum(0)])
        loss = penalty_gradient @ (values - initial) / 2 - np.log(likelihoods).sum()
        return loss / row_count, (gradient + penalty_gradient) / row_count

    lower_bounds = initial[0] * np.array(min_weights)
    upper_bounds = np.full(classifier_count, np.inf)
    if row_count < MIN_STACKING_ROWS:
        upper_bounds[1:] = lower_bounds[1:]
    bounds = [*zip(lower_bounds, upper_bounds, strict=True)] + [(-np.inf, np.inf)] * class_count
    options = {"maxiter": 100, "ftol": 1e-8}
    values = minimize(
        compute_loss_and_gradient, initial, jac=True, bounds=bounds, options=options
    ).x
    weights = values[:classifier_count]
    weights[1:] *= weights[1:] >= MIN_WEIGHT_FRACTION * weights.sum()
    return unpack_parameters(values)
