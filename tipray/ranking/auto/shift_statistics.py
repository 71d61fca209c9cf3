"""Measure class prior shift and covariate shift between a pool and the validation data."""

from dataclasses import dataclass

import numpy as np

from tipray.kernels.devices import move_like, to_host
from tipray.kernels.linear_algebra import EPSILON, iter_row_slices, softmax
from tipray.kernels.products import as_contiguous_float32
from tipray.ranking.auto.stacked_classifier import EMBEDDING, SCORES, StackedClassifier

EM_ITERATION_COUNT = 50


@dataclass(frozen=True)
class AffineTransform:
    """The map ``block * scale + offset``."""

    scale: np.float32
    offset: np.ndarray

    @classmethod
    def match_moments(
        cls,
        classifier: StackedClassifier,
        name: str,
        block: np.ndarray,
        class_priors: np.ndarray,
        strength: float = 1,
    ) -> AffineTransform:
        """Give `block` the mean and total variance of the validation data under `class_priors`.

        A `strength` below 1 interpolates towards the identity.
        """
        mean = classifier.compute_expected_value(name, class_priors)
        squared_norm = classifier.compute_expected_value(f"{name}.squared_norm", class_priors)
        variance = max(squared_norm - mean @ mean, EPSILON)
        scale = np.clip(np.sqrt(variance / (to_host(block.var(0)).sum() + EPSILON)), 0.1, 10)
        offset = mean - scale * to_host(block.mean(0))
        return cls(np.float32(1 + strength * (scale - 1)), as_contiguous_float32(strength * offset))

    def __call__(self, block: np.ndarray) -> np.ndarray:
        result = block * self.scale
        result += move_like(self.offset, block)
        return result


def estimate_class_priors(scores: np.ndarray, priors: np.ndarray) -> np.ndarray:
    """Run the EM of Saerens et al. (2002), which assumes class prior shift only."""
    log_priors, estimate = move_like(np.log(priors), scores), move_like(priors, scores)
    # In slices, so that the second product finds its rows in the cache.
    likelihoods = [softmax(scores[rows] - log_priors) for rows in iter_row_slices(scores)]
    for _ in range(EM_ITERATION_COUNT):
        ratios = sum(1 / (likelihood @ estimate) @ likelihood for likelihood in likelihoods)
        estimate = np.maximum(estimate * ratios / len(scores), 1e-9)
    return to_host(estimate)


def shrink_class_priors(
    classifier: StackedClassifier, estimate: np.ndarray, row_count: int
) -> np.ndarray:
    """Shrink `estimate` to the validation priors, as far as sampling error explains the change."""
    priors, validation_row_count = classifier.class_priors, classifier.validation_row_count
    chi_squared = priors @ (estimate / priors - 1) ** 2
    sampling_error = 2 * len(priors) * (1 / row_count + 1 / validation_row_count)
    sampling_error *= 1 + 2 * len(priors) / validation_row_count  # for few rows per class
    weight = min(1 - (sampling_error / max(chi_squared, sampling_error)) ** 2, 0.9999)
    return as_contiguous_float32(priors + weight * (estimate - priors))


def estimate_recentered_priors(classifier: StackedClassifier, scores: np.ndarray) -> np.ndarray:
    """Return the class fractions after moment matching, which ignore drift but understate shift."""
    estimate = classifier.class_priors
    for _ in range(2):
        midpoint = (classifier.class_priors + estimate) / 2
        transform = AffineTransform.match_moments(classifier, SCORES, scores, midpoint)
        estimate = to_host(softmax(2 * transform(scores)).mean(0))
    return estimate


def measure_drift(
    classifier: StackedClassifier, embedding: np.ndarray, class_priors: np.ndarray
) -> float:
    """Return the displacement of the pool's mean that `class_priors` and sampling do not explain.

    It is a root mean square over directions, in within-class standard deviations.
    """
    expected_mean = classifier.compute_expected_value(EMBEDDING, class_priors)
    residual = (to_host(embedding.mean(0)) - expected_mean) @ classifier["whitening"]
    counts = classifier["class_counts"]
    sampling_variance = 1 / len(embedding) + np.square(class_priors) @ (1 / np.maximum(counts, 0.1))
    degrees_of_freedom = max(counts.sum() - np.count_nonzero(counts) - len(residual), 1)
    sampling_variance *= counts.sum() / degrees_of_freedom
    upper_bound = sampling_variance * (1 + 3 * (2 / len(residual)) ** 0.5)
    return float(np.sqrt(max(np.mean(np.square(residual)) - upper_bound, 0)))


def measure_prior_displacement(classifier: StackedClassifier, class_priors: np.ndarray) -> float:
    """Return how far a change to `class_priors` moves the mean, in the unit of `measure_drift`."""
    shifted_mean, mean = (
        classifier.compute_expected_value(EMBEDDING, priors)
        for priors in (class_priors, classifier.class_priors)
    )
    displacement = (shifted_mean - mean) @ classifier["whitening"]
    dimension = min(len(class_priors) - 1, len(displacement))
    return float(np.linalg.norm(displacement) / np.sqrt(dimension))
