"""Correct the class scores for class prior shift and covariate shift, from a sample of the pool."""

from dataclasses import dataclass, field, replace

import numpy as np

from tipray.data.batch import SECOND_LOGITS, SECOND_OPINION
from tipray.kernels.devices import move_like, to_host
from tipray.kernels.linear_algebra import (
    apply_affine,
    compute_covariance,
    compute_matrix_power,
    sigmoid,
    softmax,
)
from tipray.kernels.products import as_contiguous_float32
from tipray.ranking.auto import calibration, shift_statistics
from tipray.ranking.auto.evidence import SOURCES
from tipray.ranking.auto.evidence.logits import LOGITS
from tipray.ranking.auto.row_transforms import compute_error_log_odds
from tipray.ranking.auto.shift_statistics import AffineTransform
from tipray.ranking.auto.stacked_classifier import EMBEDDING, SCORES, Blocks, BlockTransforms

MIN_ADAPTATION_ROWS = 30
MIN_DRIFT, HALF_STRENGTH_DRIFT = 0.02, 0.03
DISCRIMINANT_WEIGHT, DISCRIMINANT_INVERSE_TEMPERATURE = 0.35, 0.7
MIN_DISCRIMINANT_ROWS_PER_CLASS, HALF_DISCRIMINANT_ROWS_PER_CLASS = 20, 60
MAX_CALIBRATION_ROWS = 4096
EM_WEIGHT_SLOPE, NEUTRAL_CLASS_COUNT, HALF_WEIGHT_PRIOR_EVIDENCE = 2.0, 10, 0.1
# With fewer effective classes, strong drift can pass for the opposite class prior shift.
MIN_IDENTIFIABLE_CLASS_COUNT, HALF_WEIGHT_SEVERITY = 5.5, 0.2
HALF_WEIGHT_SECOND_MODEL_FRACTION = 0.15


@dataclass(frozen=True)
class ShiftCorrection:
    """Class scores for a pool: ``weight * stack(transformed blocks) + axes @ embedding + bias``.

    Attributes
    ----------
    strength
        The fraction of the covariate shift that `transforms` remove. It is 0 without drift.
    error_rate
        The estimated error rate under covariate shift, and otherwise None.
    gini_weight
        How much of the order to leave to Gini, from 0 to 1.
    """

    class_priors: np.ndarray
    bias: np.ndarray
    drift: float = 0
    strength: float = 0
    weight: float = 1
    transforms: dict[str, AffineTransform] = field(default_factory=dict)
    discriminant_axes: np.ndarray | None = None
    error_rate: float | None = None
    gini_weight: float = 0

    def compute_class_scores(self, blocks: Blocks) -> np.ndarray:
        scores = blocks.classifier.compute_class_scores(blocks, self.transforms)
        if self.weight != 1:
            scores *= np.float32(self.weight)
        if self.discriminant_axes is None:
            scores += move_like(self.bias, scores)
        else:
            scores += apply_affine(blocks[EMBEDDING], self.discriminant_axes, self.bias)
        return scores

    def add_transforms(self, blocks: Blocks) -> ShiftCorrection:
        """Return a copy that also corrects the other sources of `blocks`, a random sample."""
        if not self.transforms:
            return self
        row_count, transforms = len(blocks.batch), dict(self.transforms)
        strength = self.strength * row_count / (row_count + MIN_ADAPTATION_ROWS)
        for name in blocks.classifier.parameters.keys() - transforms.keys():
            if SOURCES[name].shifts_like_logits:
                transforms[name] = transforms[LOGITS]
            elif row_count >= MIN_ADAPTATION_ROWS:
                transforms[name] = AffineTransform.match_moments(
                    blocks.classifier, name, blocks[name], self.class_priors, strength
                )
        return replace(self, transforms=transforms)


def fit_shift_correction(
    blocks: Blocks, scores: np.ndarray, em_priors: np.ndarray
) -> ShiftCorrection:
    """Fit the correction on a sample, given its uncorrected `scores` and their EM class priors."""
    classifier = blocks.classifier
    class_priors = shift_statistics.shrink_class_priors(classifier, em_priors, len(scores))
    drift = shift_statistics.measure_drift(classifier, blocks[EMBEDDING], em_priors)
    if drift < MIN_DRIFT:
        return ShiftCorrection(class_priors, np.log(class_priors / classifier.class_priors), drift)
    strength = 1 / (1 + (HALF_STRENGTH_DRIFT / drift) ** 2)
    log_ratios = strength * _estimate_log_prior_ratios(blocks, em_priors, drift)
    log_ratios += (1 - strength) * np.log(class_priors / classifier.class_priors)
    class_priors = as_contiguous_float32(softmax(np.log(classifier.class_priors) + log_ratios))
    return _correct_covariate_shift(blocks, scores, class_priors, drift, strength)


def _estimate_log_prior_ratios(blocks: Blocks, em_priors: np.ndarray, drift: float) -> np.ndarray:
    """Estimate class prior shift under covariate shift, which biases `em_priors`."""
    classifier, priors = blocks.classifier, blocks.classifier.class_priors

    def compute_log_ratios(estimate: np.ndarray) -> np.ndarray:
        log_ratios = np.log(estimate / priors + 0.05)
        return log_ratios - priors @ log_ratios

    scores = classifier.compute_class_scores(blocks, _fit_transforms(blocks, priors, 1))
    recentered = compute_log_ratios(shift_statistics.estimate_recentered_priors(classifier, scores))
    # Recentering removes most of a prior shift between few classes, so EM counts for more there.
    # Between many classes it leaves some drift, which EM exaggerates: the weight is then negative.
    concentration = np.sqrt(priors @ priors)
    em_weight = EM_WEIGHT_SLOPE * (concentration - NEUTRAL_CLASS_COUNT**-0.5)
    log_ratios = recentered + em_weight * (compute_log_ratios(em_priors) - recentered)
    # Both estimators must show a change, and it must be large compared with the drift.
    displacement = shift_statistics.measure_prior_displacement(classifier, em_priors)
    evidence = concentration * np.sqrt(priors @ recentered**2) * displacement / drift
    return evidence / (evidence + HALF_WEIGHT_PRIOR_EVIDENCE) * log_ratios


def _correct_covariate_shift(
    blocks: Blocks, raw_scores: np.ndarray, class_priors: np.ndarray, drift: float, strength: float
) -> ShiftCorrection:
    """Match moments, add a discriminant fitted on the pool, and select a temperature."""
    classifier, predictions = blocks.classifier, blocks.batch.predictions
    bias = np.log(class_priors / classifier.class_priors)
    transforms = _fit_transforms(blocks, class_priors, strength)
    scores = classifier.compute_class_scores(blocks, transforms)
    # The probes are nonlinear, so their scores need matching again.
    matching = AffineTransform.match_moments(classifier, SCORES, scores, class_priors, strength)
    scores = matching(scores)
    shifted_error_rate = calibration.estimate_error_rate(
        classifier, raw_scores, scores, predictions, class_priors
    )
    unshifted_log_odds, _ = compute_error_log_odds(
        raw_scores + move_like(bias, scores), predictions
    )
    unshifted_error_rate = sigmoid(classifier.calibrate_log_odds(unshifted_log_odds)).mean()
    error_rate = strength * shifted_error_rate + (1 - strength) * unshifted_error_rate

    weight, offsets, axes = float(matching.scale), matching.offset, None
    if (rows_per_class := len(scores) / len(bias)) >= MIN_DISCRIMINANT_ROWS_PER_CLASS:
        fraction = DISCRIMINANT_WEIGHT * strength
        fraction *= rows_per_class / (rows_per_class + HALF_DISCRIMINANT_ROWS_PER_CLASS)
        posteriors = softmax(DISCRIMINANT_INVERSE_TEMPERATURE * scores + move_like(bias, scores))
        axes = as_contiguous_float32(fraction * _fit_discriminant(blocks[EMBEDDING], posteriors))
        axis_offsets = fraction * to_host(scores.mean(0)) - axes @ to_host(
            blocks[EMBEDDING].mean(0)
        )
        weight, offsets = (1 - fraction) * weight, (1 - fraction) * offsets + axis_offsets
        scores *= np.float32(1 - fraction)
        scores += apply_affine(blocks[EMBEDDING], axes, as_contiguous_float32(axis_offsets))
    inverse_temperature = calibration.select_inverse_temperature(
        scores[:MAX_CALIBRATION_ROWS], bias, predictions[:MAX_CALIBRATION_ROWS], error_rate
    )
    return ShiftCorrection(
        class_priors,
        as_contiguous_float32(bias + inverse_temperature * offsets),
        drift,
        strength,
        inverse_temperature * weight,
        transforms,
        None if axes is None else inverse_temperature * axes,
        float(error_rate),
        _compute_gini_weight(blocks, transforms, drift, error_rate),
    )


def _compute_gini_weight(
    blocks: Blocks, transforms: BlockTransforms, drift: float, error_rate: float
) -> float:
    classifier, priors = blocks.classifier, blocks.classifier.class_priors
    if 1 / (priors @ priors) >= MIN_IDENTIFIABLE_CLASS_COUNT:
        return 0
    severity = drift * error_rate / (classifier.compute_expected_value("error_rate", priors) + 1e-3)
    weight = 1 / (1 + (HALF_WEIGHT_SEVERITY / severity) ** 4)
    # Another model does not share the bias that drift gives this one, and Gini would discard it.
    fraction = _measure_second_model_fraction(blocks, transforms)
    return float(weight / (1 + (fraction / HALF_WEIGHT_SECOND_MODEL_FRACTION) ** 4))


def _measure_second_model_fraction(blocks: Blocks, transforms: BlockTransforms) -> float:
    """Return the fraction of the class scores' spread that a second opinion contributes."""
    classifier = blocks.classifier
    names = {name for name in classifier.parameters if classifier[f"weights.{name}"].any()}
    if not (second_names := names & {SECOND_OPINION, SECOND_LOGITS}):
        return 0
    second, own = (
        float(classifier.compute_class_scores(blocks, transforms, group).std(0).mean())
        if group
        else 0
        for group in (second_names, names - second_names)
    )
    return second / (second + own + 1e-9)


def _fit_transforms(
    blocks: Blocks, class_priors: np.ndarray, strength: float
) -> dict[str, AffineTransform]:
    classifier = blocks.classifier
    return {
        name: AffineTransform.match_moments(classifier, name, blocks[name], class_priors, strength)
        for name in classifier.parameters
    }


def _fit_discriminant(embedding: np.ndarray, posteriors: np.ndarray) -> np.ndarray:
    """Return Fisher's direction for each class, from the pool's own soft labels."""
    class_sizes = to_host(posteriors.sum(0))
    means = to_host(posteriors.T @ (embedding - embedding.mean(0))) / (class_sizes[:, None] + 1)
    within = compute_covariance(embedding) - (means.T * class_sizes / len(embedding)) @ means
    return means @ compute_matrix_power(within, -1, 0.1)
