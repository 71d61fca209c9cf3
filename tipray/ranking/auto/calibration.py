"""Estimate a pool's error rate under covariate shift, and calibrate the scores to it.

How far confidence falls when inputs stop carrying information differs between models. The
estimate measures it for the model at hand, on Gaussian noise with the covariance of its scores.
docs/auto.md describes how the constants were selected.
"""

from dataclasses import dataclass

import numpy as np

from tipray.kernels.devices import move_like
from tipray.kernels.linear_algebra import compute_log_odds, fit_platt_scaling, sigmoid
from tipray.ranking.auto.row_transforms import compute_confidence, compute_error_log_odds
from tipray.ranking.auto.stacked_classifier import StackedClassifier

NOISE_ROWS = 1024
NOISE_WEIGHT, DISAGREEMENT_WEIGHT, CONFIDENCE_GAP_RIDGE = 1.1, 0.5, 0.15
# ATC gets half the weight at this gap between validation and noise, or at this class count.
ATC_CONFIDENCE_GAP, ATC_CLASS_COUNT = 0.05, 300
ATC_SHARPNESS = 2.5
MIN_ERROR_RATE, MAX_ERROR_RATE = 1e-3, 0.99
INVERSE_TEMPERATURES = (1.0, 0.7, 0.5, 0.3)
MAX_INTERCEPT, BISECTION_COUNT = 20.0, 30


def compute_validation_statistics(
    scores: np.ndarray, predictions: np.ndarray, labels: np.ndarray
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return the per-row quantities that `estimate_error_rate` compares, and the ATC threshold."""
    confidence, top_classes = compute_confidence(scores)
    log_odds, _ = compute_error_log_odds(scores, predictions)
    threshold = np.quantile(log_odds, [np.mean(predictions == labels)])
    quantities = {
        "confidence": confidence,
        "stack_accuracy": top_classes == labels,
        "error_rate": predictions != labels,
        "disagreement": top_classes != predictions,
        "atc_error_rate": _apply_atc_threshold(log_odds, threshold),
    }
    return {name: values.astype(np.float64) for name, values in quantities.items()}, threshold


def _apply_atc_threshold(log_odds: np.ndarray, threshold: np.ndarray) -> np.ndarray:
    """Count errors as ATC (Garg et al., 2022) does, but with a soft threshold."""
    return sigmoid(ATC_SHARPNESS * (log_odds - threshold))


@dataclass(frozen=True)
class NoiseComparison:
    """Where a pool's confidence lies between that of validation data and that of noise."""

    confidence_drop: float
    confidence_gap: float
    accuracy_gap: float

    @classmethod
    def measure(
        cls, classifier: StackedClassifier, scores: np.ndarray, class_priors: np.ndarray
    ) -> NoiseComparison:
        """Compare `scores`, whose mean and total variance already match the validation data's."""
        head, mean = scores[:NOISE_ROWS], scores.mean(0)
        # Sums of many rows with random signs are Gaussian, with the covariance of the rows.
        signs = np.random.default_rng(0).choice(
            np.array([-1, 1], np.float32), (NOISE_ROWS, len(head))
        )
        noise = move_like(signs / np.float32(len(head) ** 0.5), head) @ (head - mean) + mean
        noise_confidence, noise_classes = compute_confidence(noise)
        confidence, accuracy = (
            classifier.compute_expected_value(name, class_priors)
            for name in ("confidence", "stack_accuracy")
        )
        return cls(
            float(confidence - compute_confidence(scores)[0].mean()),
            float(max(confidence - noise_confidence.mean(), 1e-3)),
            float(accuracy - class_priors[noise_classes].mean()),
        )


def estimate_error_rate(
    classifier: StackedClassifier,
    raw_scores: np.ndarray,
    matched_scores: np.ndarray,
    predictions: np.ndarray,
    class_priors: np.ndarray,
) -> float:
    """Estimate the error rate of `predictions` on a sample with covariate shift.

    It is the validation error rate, plus the errors of the fraction of rows that is as good as
    noise, plus the increase in disagreement with `matched_scores`. That estimate is shrunk towards
    ATC on `raw_scores` where noise cannot be told from data, and where there are so many classes
    that the model's own confidence already falls with its accuracy.
    """

    def compute_increase(name: str, values: np.ndarray) -> float:
        return float(values.mean() - classifier.compute_expected_value(name, class_priors))

    noise = NoiseComparison.measure(classifier, matched_scores, class_priors)
    noise_fraction = max(noise.confidence_drop, 0) / (noise.confidence_gap + CONFIDENCE_GAP_RIDGE)
    is_disagreement = compute_confidence(matched_scores)[1] != predictions
    increase = NOISE_WEIGHT * noise_fraction * noise.accuracy_gap
    increase += DISAGREEMENT_WEIGHT * compute_increase("disagreement", is_disagreement)

    raw_log_odds, _ = compute_error_log_odds(raw_scores, predictions)
    atc_errors = _apply_atc_threshold(raw_log_odds, classifier["atc_threshold"])
    weight = 1 / (1 + (ATC_CONFIDENCE_GAP / noise.confidence_gap) ** 2)
    weight /= 1 + (len(class_priors) / ATC_CLASS_COUNT) ** 2
    increase = weight * increase + (1 - weight) * compute_increase("atc_error_rate", atc_errors)
    error_rate = classifier.compute_expected_value("error_rate", class_priors) + increase
    return float(np.clip(error_rate, MIN_ERROR_RATE, MAX_ERROR_RATE))


def select_inverse_temperature(
    scores: np.ndarray, bias: np.ndarray, predictions: np.ndarray, error_rate: float
) -> float:
    """Return the factor on `scores` whose mean error probability is closest to `error_rate`."""
    bias = move_like(bias, scores)
    error_rates = [
        sigmoid(compute_error_log_odds(np.float32(factor) * scores + bias, predictions)[0]).mean()
        for factor in INVERSE_TEMPERATURES
    ]
    return float(np.interp(error_rate, np.maximum.accumulate(error_rates), INVERSE_TEMPERATURES))


@dataclass(frozen=True)
class ErrorCalibration:
    """The final error log-odds: ``slope * log_odds + gini_slope * logit(gini) + intercept``."""

    slope: float = 1
    gini_slope: float = 0
    intercept: float = 0

    @classmethod
    def fit(
        cls, log_odds: np.ndarray, gini: np.ndarray, error_rate: float, gini_weight: float
    ) -> ErrorCalibration:
        """Move the mean probability to `error_rate`, and the order towards Gini's."""
        low, high = -MAX_INTERCEPT, MAX_INTERCEPT
        for _ in range(BISECTION_COUNT):  # scipy.optimize would double the time of a small command
            intercept = (low + high) / 2
            is_too_high = sigmoid(log_odds + intercept).mean() > error_rate
            low, high = (low, intercept) if is_too_high else (intercept, high)
        if not gini_weight:
            return cls(intercept=intercept)
        inputs = np.stack([log_odds, compute_log_odds(gini)])
        weights = np.array([1 - gini_weight, gini_weight]) / (inputs.clip(-10, 10).std(1) + 1e-3)
        slope, intercept = fit_platt_scaling(weights @ inputs, sigmoid(log_odds + intercept), 1e-3)
        return cls(slope * weights[0], slope * weights[1], intercept)

    def __call__(self, log_odds: np.ndarray, gini: np.ndarray) -> np.ndarray:
        log_odds = self.slope * log_odds + self.intercept
        return log_odds + self.gini_slope * compute_log_odds(gini) if self.gini_slope else log_odds
