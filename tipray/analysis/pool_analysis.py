"""Run the search for drift and for slices on one sample of a run."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tipray.accuracy.estimation import Estimator
from tipray.analysis import candidates, descriptions, drift, search
from tipray.analysis.conditions import ClusterCondition
from tipray.analysis.embedding import find_cluster_directions
from tipray.analysis.pool_sample import PoolSample
from tipray.analysis.sample_forecast import SampleForecaster
from tipray.analysis.search import Candidate, ErrorEvidence
from tipray.kernels.linear_algebra import compute_log_odds, sigmoid

MAX_REREAD_LOGITS = 1 << 25
MAX_LOG_ODDS = 20
MAX_READAPTED_FRACTION = 0.5
MIN_READAPTED_ROWS = 50
MAX_ALIAS_COUNT = 2
METADATA_KINDS = (candidates.DIRECTORY, candidates.COLUMN, candidates.PAIR, candidates.CLASS_PAIR)


@dataclass(eq=False)
class PoolAnalysis:
    """The intermediate results that slices, drift and the report share."""

    estimator: Estimator

    @cached_property
    def sample(self) -> PoolSample:
        run = self.estimator.run
        sample = PoolSample.from_run(run, self.estimator.label_index)
        if run.facts.ranked * run.facts.origin.class_count > MAX_REREAD_LOGITS:
            self.estimator.forecaster = SampleForecaster(sample)
        return sample

    @cached_property
    def _factors(self) -> list[candidates.Factor]:
        return candidates.list_metadata_factors(self.sample)

    @cached_property
    def _clusters(self) -> tuple[np.ndarray, np.ndarray]:
        """The cluster directions, and the mask of the random rows that they were not fitted on."""
        sample = self.sample
        assert sample.rows.points is not None
        fit_indices = sample.random_indices[::2]
        is_held_out = sample.is_random.copy()
        is_held_out[fit_indices] = False
        # Two classes' logits have one dimension, in which a cluster is only a confidence band.
        has_structure = sample.embedding.uses_features or sample.outputs.logits.shape[1] > 2
        points = sample.rows.points[fit_indices[: None if has_structure else 0]]
        return find_cluster_directions(points), is_held_out

    @cached_property
    def _shifted_groups(self) -> list[drift.DriftGroup]:
        return drift.find_drift_groups(self.sample, self._factors, *self._clusters)

    @property
    def drift_groups(self) -> list[drift.DriftGroup]:
        """The ways in which the pool differs from the monitor's labelled data."""
        groups = [
            group
            for group in self._shifted_groups
            if descriptions.compute_duplicate_fraction(self.sample.rows, group.mask) < 0.5
        ]
        return groups + drift.find_duplicate_group(self.sample, self._factors)

    @cached_property
    def error_probabilities(self) -> np.ndarray:
        """Each sampled row's probability of an error, consistent with the run's estimate."""
        return self._calibrate_probabilities(self.sample.error_probabilities)

    def _readapt_to_drift(self) -> np.ndarray:
        """Return error probabilities for which each drifted minority is a pool of its own.

        One correction for the whole pool misjudges the error rate of such a group.
        """
        sample, probabilities = self.sample, self.sample.error_probabilities.copy()
        for group in self._shifted_groups:
            row_count = np.sum(group.mask & sample.is_random)
            if group.fraction <= MAX_READAPTED_FRACTION and row_count >= MIN_READAPTED_ROWS:
                probabilities[group.mask] = sample.compute_error_probabilities(group.mask)
        return probabilities

    def _calibrate_probabilities(self, probabilities: np.ndarray) -> np.ndarray:
        """Shift `probabilities` to agree with the measured accuracy, if there is one."""
        sample, label_index = self.sample, self.estimator.label_index
        is_unlabelled = sample.is_random & ~sample.is_labelled
        if not label_index.is_labelled.any() or not is_unlabelled.any():
            return probabilities
        estimate = self.estimator.estimate()
        if estimate.is_guess:
            return probabilities
        error_count = (1 - estimate.accuracy) * estimate.ranked - np.sum(
            label_index.correctness == 0
        )
        error_rate = error_count / (estimate.ranked - label_index.is_labelled.sum())
        return shift_log_odds(probabilities, is_unlabelled / is_unlabelled.sum(), error_rate)

    @cached_property
    def evidence(self) -> ErrorEvidence:
        probabilities = self._calibrate_probabilities(self._readapt_to_drift())
        return ErrorEvidence.from_sample(self.sample, probabilities)

    def find_candidates(self, pinned: list[Candidate]) -> list[Candidate]:
        """Return `pinned` and the significant or drifted slices, with overlapping ones merged."""
        drifted = [condition for group in self._shifted_groups for condition in group.conditions]
        families = candidates.iter_candidate_families(
            self.sample, self._factors, self._clusters[0], drifted
        )
        significant = list(search.iter_significant_candidates(families, self.sample, self.evidence))
        # Error probabilities are least reliable on new kinds of input, so these skip the test.
        for group in self._shifted_groups:
            if group.fraction <= MAX_READAPTED_FRACTION:
                is_cluster = isinstance(group.conditions[0], ClusterCondition)
                kind = candidates.DRIFT if is_cluster else candidates.PROPERTY
                significant.append(
                    search.create_candidate(kind, group.conditions[:1], self.sample, self.evidence)
                )
        return search.merge_candidates(pinned, significant, self.evidence)

    def describe_candidate(self, candidate: Candidate) -> str:
        """Return the slice's definition, then what else sets its rows apart."""
        sample, mask = self.sample, candidate.mask
        rows, text, details = sample.rows, candidate.text, []
        if any(isinstance(condition, ClusterCondition) for condition in candidate.conditions):
            text = (
                "a cluster unlike the labelled data" if candidate.kind == candidates.DRIFT else text
            )
            details += [descriptions.describe_predictions(sample, mask, allows_minority=True)]
        if candidate.kind not in METADATA_KINDS:
            details += [descriptions.describe_location(sample, self._factors, mask)]
        if traits := descriptions.list_traits(rows, mask, rows, ~mask):
            details += [f"{descriptions.join_words(traits)} than the rest"]
        details += [descriptions.describe_words(rows, mask)]
        if descriptions.compute_duplicate_fraction(rows, mask) > 0.5:
            details += ["mostly near-duplicates"]
        # A column that says the same, such as camera = 2 for cam2/.
        aliases = [
            other.text
            for other in candidate.merged
            if other.kind in (candidates.DIRECTORY, candidates.COLUMN)
            and other.conditions[0].column != candidate.conditions[0].column
            and other.text not in "".join(details)
        ]
        details += [f"also {alias}" for alias in aliases[:MAX_ALIAS_COUNT]]
        detail = "; ".join(filter(None, details))
        return f"{text} ({detail})" if detail else text


def shift_log_odds(probabilities: np.ndarray, weights: np.ndarray, total: float) -> np.ndarray:
    """Add one constant to the log-odds, so that the weighted sum of the result is `total`."""
    from scipy.optimize import brentq

    log_odds = compute_log_odds(probabilities).clip(-MAX_LOG_ODDS, MAX_LOG_ODDS)
    total = np.clip(total / weights.sum(), 1e-9, 1 - 1e-9) * weights.sum()
    bound = 3 * MAX_LOG_ODDS
    shift = brentq(lambda shift: sigmoid(log_odds + shift) @ weights - total, -bound, bound)
    return sigmoid(log_odds + shift)
