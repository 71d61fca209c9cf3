"""Detect inputs of no known class, by positive-unlabelled learning on the pool.

The pool is modelled as validation-like rows plus a fraction of unknown rows, whose density ratio
to the validation data is log-linear in a few outlier statistics and one direction in feature
space. Which statistic finds the unknown rows depends on their kind, so the pool decides.
"""

from dataclasses import dataclass, replace

import numpy as np

from tipray.data.batch import FEATURES
from tipray.kernels import ScanResult
from tipray.kernels.devices import move_like, to_host
from tipray.kernels.linear_algebra import compute_log_odds, sigmoid
from tipray.kernels.products import as_contiguous_float32
from tipray.ranking.auto.calibration import NoiseComparison
from tipray.ranking.auto.evidence.features import compute_prototype_similarities
from tipray.ranking.auto.evidence.logits import LOGITS
from tipray.ranking.auto.evidence.probes import has_probes
from tipray.ranking.auto.row_transforms import compute_signed_sqrt
from tipray.ranking.auto.shift_statistics import AffineTransform
from tipray.ranking.auto.stacked_classifier import SCORES, Blocks, StackedClassifier
from tipray.store.monitor import Arrays

MAX_SAMPLE_ROWS, MAX_STORED_VALUES, MIN_SAMPLE_ROWS = 4096, 1 << 22, 100
# The weights where the pool shows no unknown inputs, and the mean of their prior where it does.
DEFAULT_WEIGHTS = {
    "uncertainty": 0.3,
    "energy": 0.7,
    "prototype_distance": 0.7,
    "block_norm": 0.0,
    "descriptor_norm": 0.0,
}
DEFAULT_INTERCEPT, PRIOR_INTERCEPT, PRIOR_FRACTION = -9.0, -2.0, 0.05
WEIGHT_L2_PENALTY, INTERCEPT_L2_PENALTY, FRACTION_L2_PENALTY = 3.0, 0.01, 0.5
MIN_DEVIATION, MAX_STANDARD_SCORE = 0.01, 10
FOLD_COUNT, REFINEMENT_COUNT, MAX_ITERATION_COUNT = 4, 2, 60
# Each ramp rises from 0 at its first value to 1 at its second.
SEPARATION_RAMP, MINORITY_RAMP, CLEAR_SEPARATION_RAMP = (0.1, 0.2), (0.45, 0.35), (0.6, 0.75)
NOISE_FRACTION_RAMP = (0.2, 0.8)
MAX_NOVEL_FRACTION, MAX_REFINED_FRACTION, MIN_REFINED_SEPARATION = 0.85, 0.97, 0.05


def fit_unknown_reference(blocks: Blocks) -> Arrays:
    """Return the statistics and descriptors of the validation rows in `blocks`."""
    descriptors = _compute_descriptors(blocks)
    row_count = min(MAX_SAMPLE_ROWS, MAX_STORED_VALUES // descriptors.shape[1])
    scan = blocks.batch.scan(all_measures=True)
    statistics = _compute_statistics(blocks, scan, descriptors)
    assert blocks.batch.labels is not None
    return {
        "unknown.means": statistics.mean(0),
        "unknown.deviations": statistics.std(0) + MIN_DEVIATION,
        "unknown.statistics": statistics[:row_count].copy(),
        "unknown.descriptors": descriptors[:row_count].clip(-6e4, 6e4).astype(np.float16),
        "unknown.labels": blocks.batch.labels[:row_count].copy(),
    }


def _compute_descriptors(blocks: Blocks) -> np.ndarray:
    # Not the embedding: it is fitted on validation rows, which would set them apart from any pool.
    has_features = FEATURES in blocks.classifier.parameters
    return compute_signed_sqrt(blocks.batch.evidence[FEATURES] if has_features else blocks[LOGITS])


def _get_statistic_names(classifier: StackedClassifier) -> list[str]:
    has_prototypes = has_probes(classifier.parameters.get(FEATURES, {}))
    feature_names = ["prototype_distance", "block_norm"] if has_prototypes else []
    return ["uncertainty", "energy", *feature_names, "descriptor_norm"]


def _compute_statistics(
    blocks: Blocks, scan: ScanResult, descriptors: np.ndarray | None
) -> np.ndarray:
    """Return the outlier statistics, of shape (rows, statistics). Without `descriptors`, skip those
    that have no default weight.
    """
    predicted_logits = to_host(blocks.batch.logits[np.arange(len(blocks.batch)), scan.prediction])
    columns = {
        "uncertainty": compute_log_odds(scan.uncertainty["gini"]).clip(-40, 40),
        "energy": np.log(np.maximum(1 - scan.uncertainty["msp"], 1e-16)) - predicted_logits,
    }
    names = _get_statistic_names(blocks.classifier)
    if "prototype_distance" in names:
        parameters = blocks.classifier.parameters[FEATURES]
        similarities = compute_prototype_similarities(parameters, blocks[FEATURES])
        columns["prototype_distance"] = -to_host(similarities.max(1))
    if descriptors is not None:
        columns["descriptor_norm"] = _compute_log_norms(descriptors)
        if "block_norm" in names:
            columns["block_norm"] = _compute_log_norms(blocks[FEATURES])
    return np.stack([columns.get(name, np.zeros(len(predicted_logits))) for name in names]).T


def _compute_log_norms(vectors: np.ndarray) -> np.ndarray:
    return np.log(to_host(np.square(vectors).sum(1)).astype(np.float64).clip(1e-6, 1e38)) / 2


def _standardize(classifier: StackedClassifier, statistics: np.ndarray) -> np.ndarray:
    scores = (statistics - classifier["unknown.means"]) / classifier["unknown.deviations"]
    return scores.clip(-MAX_STANDARD_SCORE, MAX_STANDARD_SCORE)


@dataclass(frozen=True)
class UnknownDetector:
    """Gives the probability ``scale * sigmoid(weights @ statistics + direction @ x + intercept)``.

    `direction` is None if the pool shows no unknown inputs. The probability then only orders the
    rows, and is not part of the error probability. `separation` is the fraction of the variance
    of being unknown that the detector explains. `unknown_ratio`, a factor of `scale`, is the
    fraction of the novel rows that are unknown; the others are known classes from a new domain.
    """

    weights: np.ndarray
    intercept: float = DEFAULT_INTERCEPT
    direction: np.ndarray | None = None
    scale: float = 1
    unknown_ratio: float = 1
    separation: float = 0

    @classmethod
    def create_default(cls, classifier: StackedClassifier) -> UnknownDetector:
        return cls(np.array([DEFAULT_WEIGHTS[name] for name in _get_statistic_names(classifier)]))

    @property
    def is_active(self) -> bool:
        return self.direction is not None

    def predict_probability(self, blocks: Blocks, scan: ScanResult) -> np.ndarray:
        """Return each row's probability of being unknown. `scan` has all uncertainty measures."""
        descriptors = _compute_descriptors(blocks) if self.is_active else None
        statistics = _standardize(blocks.classifier, _compute_statistics(blocks, scan, descriptors))
        log_odds = np.full(len(statistics), self.intercept)
        for weight, column in zip(self.weights, statistics.T, strict=True):
            log_odds += weight * column  # a matrix product would round by the row's position
        if descriptors is not None:
            descriptors *= move_like(self.direction, descriptors)
            log_odds += to_host(descriptors.sum(1))
        return self.scale * sigmoid(log_odds)


def fit_unknown_detector(
    blocks: Blocks, scores: np.ndarray, class_priors: np.ndarray, is_duplicate: np.ndarray
) -> UnknownDetector:
    """Fit the detector on a sample of the pool, given its class `scores` and `class_priors`."""
    classifier = blocks.classifier
    default, reference = (
        UnknownDetector.create_default(classifier),
        classifier.get_array_group("unknown"),
    )
    descriptors = _compute_descriptors(blocks)
    scan = blocks.batch.scan(all_measures=True)
    statistics = _standardize(classifier, _compute_statistics(blocks, scan, descriptors))
    # Copies of an ordinary input form a novel cluster, but are not unknown. Copies such as blank
    # frames count only if they are outside the validation range, and no more confident than usual.
    reference_statistics = _standardize(classifier, reference["statistics"])
    lower, upper = reference_statistics.min(0), reference_statistics.max(0)
    is_outlier = ((statistics < lower) | (statistics > upper)).any(1) & (statistics[:, 0] > 0)
    row_indices = np.flatnonzero(~is_duplicate | is_outlier)[:MAX_SAMPLE_ROWS]
    if min(len(row_indices), len(reference["labels"])) < MIN_SAMPLE_ROWS:
        return default

    importance = (class_priors / classifier.class_priors)[reference["labels"]].astype(np.float64)
    importance *= importance.sum() / (importance @ importance)  # sums to the effective sample size
    reference_descriptors = move_like(reference["descriptors"], descriptors).astype(np.float32)
    mixture = _Mixture(
        np.concatenate([reference_statistics, statistics[row_indices]]),
        np.concatenate([reference_descriptors, descriptors[row_indices]]),
        np.append(importance, np.ones(len(row_indices))),
        np.arange(len(importance) + len(row_indices)) >= len(importance),
    )
    posteriors = np.ones(len(mixture.is_pool))
    for _ in range(REFINEMENT_COUNT):
        detector, posteriors = mixture.fit_detector(default.weights, posteriors)
        pool_posteriors = posteriors[mixture.is_pool]
        fraction = pool_posteriors.mean()
        separation = pool_posteriors.var() / (fraction * (1 - fraction) + 1e-12)
        if fraction > MAX_REFINED_FRACTION or separation < MIN_REFINED_SEPARATION:
            return default
        if fraction > MAX_NOVEL_FRACTION:  # the direction may have missed a large novel cluster
            posteriors = posteriors > np.median(pool_posteriors)
    if fraction > MAX_NOVEL_FRACTION:
        return default
    # An inseparable fraction is not identified, and a large, poorly separated one is drift.
    scale = _ramp(separation, SEPARATION_RAMP)
    scale *= max(_ramp(fraction, MINORITY_RAMP), _ramp(separation, CLEAR_SEPARATION_RAMP))
    novel_indices = row_indices[select_by_probability(pool_posteriors)]
    if not scale or len(novel_indices) < 2:
        return default
    # Novel rows that still cluster by class are known classes from a new domain.
    novel_scores, priors = scores[novel_indices], classifier.class_priors
    matching = AffineTransform.match_moments(classifier, SCORES, novel_scores, priors)
    noise = NoiseComparison.measure(classifier, matching(novel_scores), priors)
    unknown_ratio = _ramp(noise.confidence_drop / noise.confidence_gap, NOISE_FRACTION_RAMP)
    if not unknown_ratio:
        return default
    return replace(
        detector, scale=scale * unknown_ratio, unknown_ratio=unknown_ratio, separation=separation
    )


def select_by_probability(probabilities: np.ndarray) -> np.ndarray:
    """Return a reproducible mask that includes each row with its probability."""
    return np.random.default_rng(0).random(len(probabilities)) < probabilities


def _ramp(value: float, ends: tuple[float, float]) -> float:
    return float(np.clip((value - ends[0]) / (ends[1] - ends[0]), 0, 1))


@dataclass(frozen=True)
class _Mixture:
    """Validation rows followed by pool rows, each with a weight."""

    statistics: np.ndarray
    descriptors: np.ndarray
    row_weights: np.ndarray
    is_pool: np.ndarray

    def fit_detector(
        self, prior_weights: np.ndarray, posteriors: np.ndarray
    ) -> tuple[UnknownDetector, np.ndarray]:
        """Return a detector and its out-of-fold posteriors, given the previous `posteriors`."""
        projections, direction, offset = self._fit_direction(posteriors)
        inputs = np.column_stack([self.statistics, projections, np.ones(len(projections))])
        coefficients, fraction_log_odds = self._maximize_likelihood(inputs, prior_weights)
        *weights, gain, intercept = coefficients
        detector = UnknownDetector(
            np.array(weights),
            float(intercept + gain * offset + fraction_log_odds),
            as_contiguous_float32(gain * direction),
        )
        return detector, sigmoid(inputs @ coefficients + fraction_log_odds)

    def _fit_direction(self, posteriors: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        """Return out-of-fold projections on the pool's excess mean, its direction and offset."""
        folds = np.arange(len(posteriors)) % FOLD_COUNT
        weights = self.row_weights * (folds != np.arange(FOLD_COUNT)[:, None])
        pool_weights, reference_weights = (
            weights * mask / (weights @ mask)[:, None] for mask in (self.is_pool, ~self.is_pool)
        )
        contrasts = (pool_weights - reference_weights) * posteriors
        contrasts -= contrasts.sum(1, keepdims=True) * reference_weights
        variances = to_host(self.descriptors.var(0))
        directions = (
            move_like(as_contiguous_float32(contrasts), self.descriptors) @ self.descriptors
        )
        directions /= move_like(variances + 0.05 * variances.mean() + 1e-12, directions)
        projections = to_host(self.descriptors @ directions.T).T.astype(np.float64)
        means = np.sum(reference_weights * projections, 1)
        projections = (projections - means[:, None])[folds, np.arange(len(folds))]
        deviation = projections[~self.is_pool].std() + 1e-6
        direction = to_host(directions).mean(0) / deviation
        return projections / deviation, direction, float(-means.mean() / deviation)

    def _maximize_likelihood(
        self, inputs: np.ndarray, prior_weights: np.ndarray
    ) -> tuple[np.ndarray, float]:
        """Classify pool against validation by the ratio ``1 - f + f * exp(inputs @ coefficients)``.

        Returns the coefficients and the log-odds of f, found by Fisher scoring.
        """
        prior = np.append(prior_weights, [0, PRIOR_INTERCEPT, np.log(PRIOR_FRACTION)])
        penalties = np.full(len(prior), WEIGHT_L2_PENALTY)
        penalties[-2:] = INTERCEPT_L2_PENALTY, FRACTION_L2_PENALTY
        size_log_ratio = np.log(self.is_pool.sum() / self.row_weights[~self.is_pool].sum())
        # From the prior itself, a cluster of overconfident rows would have no gradient.
        values = np.append(np.zeros_like(prior_weights), [1, *prior[-2:]])
        for _ in range(MAX_ITERATION_COUNT):
            unknown_log_odds = inputs @ values[:-1] + values[-1]
            log_ratios = np.logaddexp(0, unknown_log_odds) - np.logaddexp(0, values[-1])
            posteriors, fitted = sigmoid(unknown_log_odds), sigmoid(log_ratios + size_log_ratio)
            jacobian = np.vstack([inputs.T * posteriors, posteriors - sigmoid(values[-1])])
            gradient = jacobian @ (self.row_weights * (fitted - self.is_pool))
            information = jacobian * (self.row_weights * fitted * (1 - fitted)) @ jacobian.T
            step = np.linalg.solve(
                information + np.diag(penalties), gradient + penalties * (values - prior)
            )
            values -= step / max(1, np.abs(step).max())
            if np.abs(step).max() < 1e-2:
                break
        return values[:-1], float(values[-1])
