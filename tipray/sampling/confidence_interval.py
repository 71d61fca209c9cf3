"""A 95% interval for a mean of values between 0 and 1, from a stratified sample.

Only the sampling design enters, so scores that guided it badly make the interval wider. Each
bound is a quantile of a beta distribution with the sample's mean and design variance, after
adding one pseudo-observation of the worst value. For a simple random sample that is the
Clopper-Pearson interval. Fay and Feuer (1997) give the pseudo-observation the largest weight,
and Tiwari, Clegg and Zou (2006) the mean weight.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np


@dataclass(frozen=True)
class IntervalRule:
    """The tail probability of each bound, and the weight of its pseudo-observation.

    Attributes
    ----------
    uses_max_weight
        Give both pseudo-observations the largest weight. Otherwise that of the lower bound has
        the mean weight. That of the upper bound tends from there to the smallest weight as the
        mean tends to 1, since zeros are oversampled.
    min_lower_weight
        The minimum weight of the lower bound's pseudo-observation, as a fraction of the largest.
    """

    lower_tail: float = 0.025
    upper_tail: float = 0.025
    uses_max_weight: bool = False
    min_lower_weight: float = 0.5


SYMMETRIC_RULE = IntervalRule()


@dataclass(frozen=True)
class StratifiedSample:
    """The design of a sample. Each array has one value for each drawn row.

    Attributes
    ----------
    stratum
        Integers from 0. A stratum's rows are a simple random sample of it.
    weight
        The inverse of the row's inclusion probability.
    unsampled_fraction
        The fraction of its stratum that was not drawn.
    """

    stratum: np.ndarray
    weight: np.ndarray
    unsampled_fraction: np.ndarray

    @classmethod
    def from_weights(cls, stratum: np.ndarray, weight: np.ndarray) -> StratifiedSample:
        return cls(stratum, weight, 1 - 1 / weight)

    @classmethod
    def combine(
        cls, samples: Sequence[StratifiedSample], fractions: Sequence[float | np.ndarray]
    ) -> StratifiedSample:
        """Return the weighted average of `samples`.

        `fractions` has a number for each sample, or for each of its rows. They sum to 1 over the
        samples that could have drawn a row, and must not depend on labels.
        """
        starts = np.cumsum([0] + [sample.stratum.max() + 1 for sample in samples[:-1]])
        return cls(
            np.concatenate(
                [sample.stratum + start for sample, start in zip(samples, starts, strict=True)]
            ),
            np.concatenate(
                [
                    sample.weight * fraction
                    for sample, fraction in zip(samples, fractions, strict=True)
                ]
            ),
            np.concatenate([sample.unsampled_fraction for sample in samples]),
        )


@dataclass(frozen=True)
class ConfidenceInterval:
    """`variance` is that of `point_estimate`, and `step` the largest relative weight."""

    point_estimate: float
    low: float
    high: float
    variance: float = 0.0
    step: float = 0.0


def compute_mean_interval(
    sample: StratifiedSample,
    values: np.ndarray,
    within: np.ndarray | None = None,
    rule: IntervalRule = SYMMETRIC_RULE,
    zero_weight: float | None = None,
) -> ConfidenceInterval:
    """Estimate the mean of the population, or of a domain of it.

    Parameters
    ----------
    values : array of shape (sample_size,)
        Between 0 and 1. NaN marks a missing value, for which each bound takes the worst case.
    within : bool array of shape (sample_size,)
        The drawn rows that belong to the domain.
    zero_weight
        The typical weight of a row of the domain whose value is 0, where the caller knows it
        from the design. It replaces the weight of the lower bound's pseudo-observation.

    Examples
    --------
    >>> sample = StratifiedSample.from_weights(np.zeros(100, int), np.full(100, 1e9))
    >>> interval = compute_mean_interval(sample, np.ones(100))
    >>> round(interval.low, 4), interval.high
    (0.9638, 1.0)
    """
    within = np.ones(len(values), bool) if within is None else within
    weight, is_answered = sample.weight * within, ~np.isnan(values)
    if not weight[is_answered].any():
        return ConfidenceInterval(np.nan, 0.0, 1.0)
    relative_weight = weight / weight.sum()
    # Like a standard deviation, a step shrinks with the finite population correction's root.
    steps = sample.weight * np.sqrt(sample.unsampled_fraction) / weight.sum()
    max_step = float(steps.max())
    lower_step = upper_step = max_step
    imputed_values = _impute_missing_values(sample.stratum, relative_weight, values, is_answered)
    mean = float(relative_weight @ imputed_values)
    if not rule.uses_max_weight:
        lower_step = max(steps.mean(), steps[within].mean(), rule.min_lower_weight * max_step)
        lower_step = lower_step if zero_weight is None else zero_weight / weight.sum()
        upper_step = mean * steps[within].min() + (1 - mean) * lower_step

    high_values, low_values = np.where(is_answered, values, 1), np.where(is_answered, values, 0)
    high = _compute_upper_bound(sample, relative_weight, high_values, upper_step, rule.upper_tail)
    low = 1 - _compute_upper_bound(
        sample, relative_weight, 1 - low_values, lower_step, rule.lower_tail
    )
    if not rule.uses_max_weight and zero_weight is None:
        # No sample excludes values that its most thinly sampled stratum is likely to miss.
        high = max(high, 1 - rule.upper_tail**max_step)
        low = min(low, rule.lower_tail**max_step)

    point = min(max(mean, low), high)
    variance = _compute_variance(sample, relative_weight * (imputed_values - point))
    return ConfidenceInterval(point, low, high, variance, max_step)


def _impute_missing_values(
    stratum: np.ndarray, relative_weight: np.ndarray, values: np.ndarray, is_answered: np.ndarray
) -> np.ndarray:
    """Replace each missing value by the mean of its stratum, or else of the whole sample."""
    observed = np.where(is_answered, values, 0)
    totals, fractions = (
        np.bincount(stratum, relative_weight * observed),
        np.bincount(stratum, relative_weight * is_answered),
    )
    overall = np.full(len(totals), totals.sum() / fractions.sum())
    means = np.divide(totals, fractions, out=overall, where=fractions > 0)
    return np.where(is_answered, values, means[stratum])


def _compute_variance(sample: StratifiedSample, terms: np.ndarray) -> float:
    """Return the variance of the sum of `terms`, which have mean zero.

    The only row of a stratum is compared with zero.
    """
    counts = np.bincount(sample.stratum)[sample.stratum]
    centred = terms - np.bincount(sample.stratum, terms)[sample.stratum] / counts * (counts > 1)
    return float((sample.unsampled_fraction * counts / np.maximum(counts - 1, 1)) @ centred**2)


def _compute_upper_bound(
    sample: StratifiedSample,
    relative_weight: np.ndarray,
    values: np.ndarray,
    step: float,
    tail: float,
) -> float:
    """Return the upper `tail` quantile after a pseudo-observation of 1 with weight `step`."""
    from scipy.special import betaincinv

    mean = float(relative_weight @ values)
    augmented_mean = (mean + step) / (1 + step)
    variance = (
        _compute_variance(sample, relative_weight * (values - mean))
        + (augmented_mean - mean) ** 2 * (sample.unsampled_fraction @ relative_weight**2)
        + (step * (1 - augmented_mean)) ** 2
    ) / (1 + step) ** 2
    if variance == 0 or augmented_mean > 1 - 1e-12:
        return min(float(augmented_mean), 1.0)
    size = augmented_mean * (1 - augmented_mean) / variance
    return float(betaincinv(augmented_mean * size, (1 - augmented_mean) * size, 1 - tail))


def compute_required_sample_size(
    width: float,
    *,
    variance: float,
    step: float,
    population_size: int,
    rule: IntervalRule = SYMMETRIC_RULE,
) -> int:
    """Return the approximate sample size at which `high - low` equals `width`.

    `variance` and `step` are those of a `ConfidenceInterval`, multiplied by its sample size.
    """
    sizes = np.unique(np.geomspace(1, population_size, 2000).round())
    inverse_sizes = 1 / sizes - 1 / population_size
    quantile_sum = -sum(map(NormalDist().inv_cdf, (rule.lower_tail, rule.upper_tail)))
    widths = quantile_sum * np.sqrt(variance * inverse_sizes) + inverse_sizes
    zero_error_widths = -np.log(rule.lower_tail) * step * inverse_sizes
    return int(sizes[np.argmax(np.maximum(widths, zero_error_widths) <= width)])


def compute_proportion_bounds(
    first: ConfidenceInterval, second: ConfidenceInterval
) -> tuple[float, float]:
    """Return bounds on first / (first + second), for independent nonnegative estimates.

    This is the MOVER interval for a ratio (Donner and Zou, 2012).
    """

    def compute_lower_bound(part: ConfidenceInterval, rest: ConfidenceInterval) -> float:
        product = part.point_estimate * rest.point_estimate
        part_term = part.low * (2 * part.point_estimate - part.low)
        rest_term = rest.high * (2 * rest.point_estimate - rest.high)
        root = np.sqrt(max(product**2 - part_term * rest_term, 0))
        return float(part_term / (part_term + product + root)) if part_term > 0 else 0.0

    return compute_lower_bound(first, second), 1 - compute_lower_bound(second, first)
