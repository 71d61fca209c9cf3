"""Load the classifiers of a monitor, and adapt them to a sample of one pool."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from tipray.core.errors import TiprayError
from tipray.data.batch import FEATURES, HAS_COSTLY_EVIDENCE, Batch
from tipray.kernels.linear_algebra import limit_blas_threads
from tipray.ranking.auto import fitting
from tipray.ranking.auto.calibration import ErrorCalibration
from tipray.ranking.auto.correction import (
    MAX_CALIBRATION_ROWS,
    MIN_ADAPTATION_ROWS,
    ShiftCorrection,
    fit_shift_correction,
)
from tipray.ranking.auto.evidence import SOURCES
from tipray.ranking.auto.findings import SampleSummary, build_findings
from tipray.ranking.auto.near_duplicates import find_sample_duplicates
from tipray.ranking.auto.row_transforms import compute_error_log_odds
from tipray.ranking.auto.scorer import AdaptedScorer, UncalibratedScorer, get_costly_evidence_mask
from tipray.ranking.auto.shift_statistics import estimate_class_priors, shrink_class_priors
from tipray.ranking.auto.sketches import Sketcher
from tipray.ranking.auto.stacked_classifier import EMBEDDING, Blocks, StackedClassifier
from tipray.ranking.auto.unknown_inputs import (
    UnknownDetector,
    fit_unknown_detector,
    select_by_probability,
)
from tipray.ranking.method import Scores
from tipray.store.monitor import Arrays, Monitor

CACHE_NAME = "auto-8"
MIN_SAMPLE_ROWS, SAMPLE_ROWS_PER_CLASS, MAX_SAMPLE_SCORES = 8192, 40, 1 << 24
GINI_STRATUM_COUNT = 10
MIN_SEPARATION_UNDER_DRIFT, MAX_NOVEL_FRACTION_UNDER_DRIFT = 0.5, 0.25


def fit(monitor: Monitor | None, seed: int) -> FittedScorer | UncalibratedScorer:
    """Return the scorer, fitting its classifiers unless the monitor has them cached."""
    if monitor is None:
        return UncalibratedScorer()
    classifier, _ = _load_classifiers(monitor, None)
    return FittedScorer(monitor, classifier)


def _load_classifiers(
    monitor: Monitor, evidence_names: Sequence[str] | None
) -> tuple[StackedClassifier, StackedClassifier]:
    """Return the classifier on `evidence_names`, and the one on those that are not costly.

    None stands for all the evidence that the monitor has.
    """

    @cache
    def get_fitter() -> fitting.StackingFitter:
        validation = monitor.validation or monitor.train
        assert validation is not None
        return fitting.StackingFitter(monitor.train if monitor.validation else None, validation)

    def fit_arrays(names: Sequence[str] | None) -> Arrays:
        if names is None:
            names = [name for name in SOURCES if name in get_fitter().validation.evidence]
        with limit_blas_threads():
            return get_fitter().fit(names)

    def load_classifier(names: Sequence[str] | None) -> StackedClassifier:
        cache_name = CACHE_NAME if names is None else "-".join([CACHE_NAME, "logits", *names])
        return StackedClassifier(monitor.cached(cache_name, partial(fit_arrays, names)))

    classifier = load_classifier(evidence_names)
    cheap_names = tuple(name for name in classifier.evidence_names if not SOURCES[name].is_costly)
    is_cheap = cheap_names == classifier.evidence_names
    return classifier, classifier if is_cheap else load_classifier(cheap_names)


@dataclass(frozen=True)
class FittedScorer:
    """The scorer before adaptation. `classifier` uses all the evidence of `monitor`."""

    monitor: Monitor
    classifier: StackedClassifier
    supports_device = reports_duplicates = True

    @property
    def evidence_names(self) -> tuple[str, ...]:
        names = self.classifier.evidence_names
        has_costly_source = any(SOURCES[name].is_costly for name in names)
        return (*names, HAS_COSTLY_EVIDENCE) if has_costly_source else names

    @property
    def sample_size(self) -> int:
        class_count = len(self.classifier.class_priors)
        return min(
            max(MIN_SAMPLE_ROWS, SAMPLE_ROWS_PER_CLASS * class_count),
            MAX_SAMPLE_SCORES // class_count,
        )

    def score(self, batch: Batch) -> Scores:
        """Score `batch` as if the pool had not shifted."""
        return self.adapt(batch.slice_rows(slice(1))).score(batch)

    def adapt(self, sample: Batch) -> AdaptedScorer:
        names = self._get_shared_evidence_names(sample)
        has_all_evidence = names == self.classifier.evidence_names
        classifier, cheap_classifier = _load_classifiers(
            self.monitor, None if has_all_evidence else names
        )
        costly_classifier = None
        if HAS_COSTLY_EVIDENCE in sample.evidence and classifier is not cheap_classifier:
            classifier, costly_classifier = cheap_classifier, classifier
        with limit_blas_threads():
            correction, calibration, detector, summary = _fit_sample(Blocks(classifier, sample))
            if costly_classifier is not None:
                costly_sample = sample.take(_sample_costly_rows(sample))
                correction = correction.add_transforms(Blocks(costly_classifier, costly_sample))
        missing_names = [name for name in self.classifier.evidence_names if name not in names]
        findings = build_findings(
            self.monitor, classifier, correction, summary, names, missing_names
        )
        sketcher = Sketcher.create(classifier, correction.transforms.get(FEATURES))
        return AdaptedScorer(
            classifier, costly_classifier, correction, calibration, detector, sketcher, findings
        )

    def _get_shared_evidence_names(self, sample: Batch) -> tuple[str, ...]:
        names = tuple(name for name in self.classifier.evidence_names if name in sample.evidence)
        for name in names:
            expected_shape = tuple(self.classifier[f"shape.{name}"].tolist())
            if (shape := sample.evidence[name].shape[1:]) != expected_shape:
                raise TiprayError(
                    f"the monitor was fitted on `{name}` of shape {expected_shape} per row, but "
                    f"the pool has {shape}: infer both with the same model and options"
                )
        return names


def _sample_costly_rows(sample: Batch) -> np.ndarray:
    """Return the indices of rows with costly evidence that are representative of `sample`.

    Uncertain rows get the evidence more often, so each stratum of Gini contributes as many rows as
    the confident strata have on average.
    """
    has_evidence = get_costly_evidence_mask(sample)
    strata = np.array_split(np.argsort(sample.scan().uncertainty["gini"]), GINI_STRATUM_COUNT)
    candidates = [np.sort(stratum[has_evidence[stratum]]) for stratum in strata]
    quota = round(np.mean([len(indices) for indices in candidates[: GINI_STRATUM_COUNT // 2]]))
    return np.concatenate([indices[:quota] for indices in candidates])


def _fit_sample(
    blocks: Blocks,
) -> tuple[ShiftCorrection, ErrorCalibration, UnknownDetector, SampleSummary]:
    """Set duplicates and unknown inputs aside, and fit the correction on the other rows."""
    classifier, row_count = blocks.classifier, len(blocks.batch)
    priors, default_detector = classifier.class_priors, UnknownDetector.create_default(classifier)
    identity = ShiftCorrection(priors, np.zeros_like(priors))
    if min(row_count, classifier.validation_row_count) < MIN_ADAPTATION_ROWS:
        return identity, ErrorCalibration(), default_detector, SampleSummary(is_adapted=False)

    scores, embedding = classifier.compute_class_scores(blocks), blocks[EMBEDDING]
    has_features = any(SOURCES[name].is_embedding for name in classifier.parameters)
    dimension = (embedding.shape[1] if has_features else len(priors) - 1) / 2
    is_duplicate = find_sample_duplicates(embedding, classifier["validation_embedding"], dimension)
    is_distinct = ~is_duplicate
    em_priors = estimate_class_priors(_select_rows(scores, is_distinct), priors)
    class_priors = shrink_class_priors(classifier, em_priors, int(is_distinct.sum()))
    summary = SampleSummary(is_adapted=True, duplicate_fraction=float(is_duplicate.mean()))

    detector = fit_unknown_detector(blocks, scores, class_priors, is_duplicate)
    if detector.is_active:
        unknown = detector.predict_probability(blocks, blocks.batch.scan(all_measures=True))
        is_known = is_distinct & ~select_by_probability(unknown / detector.unknown_ratio)
        if is_known.sum() >= MIN_ADAPTATION_ROWS:
            known_scores = _select_rows(scores, is_known)
            known_priors = estimate_class_priors(known_scores, priors)
            correction, calibration = _fit_rows(blocks, is_known, known_scores, known_priors)
            # If the other rows have shifted too, only a well-separated minority is not that shift.
            is_distinct_minority = (
                detector.separation > MIN_SEPARATION_UNDER_DRIFT
                and np.mean(is_distinct & ~is_known) < MAX_NOVEL_FRACTION_UNDER_DRIFT
            )
            if correction.strength < 0.5 or is_distinct_minority:
                summary = replace(summary, unknown_fraction=float(unknown.mean()))
                return correction, calibration, detector, summary
    if is_distinct.sum() < MIN_ADAPTATION_ROWS:
        return identity, ErrorCalibration(), default_detector, replace(summary, is_adapted=False)
    scores = _select_rows(scores, is_distinct)
    return *_fit_rows(blocks, is_distinct, scores, em_priors), default_detector, summary


def _select_rows(array: np.ndarray, mask: np.ndarray) -> np.ndarray:
    return array if mask.all() else array[np.flatnonzero(mask)]


def _fit_rows(
    blocks: Blocks, mask: np.ndarray, scores: np.ndarray, em_priors: np.ndarray
) -> tuple[ShiftCorrection, ErrorCalibration]:
    """Fit on the rows of `blocks` in `mask`, which have these `scores` and `em_priors`."""
    blocks = blocks if mask.all() else blocks.select_rows(np.flatnonzero(mask))
    correction = fit_shift_correction(blocks, scores, em_priors)
    if correction.error_rate is None:
        return correction, ErrorCalibration()
    blocks = blocks.select_rows(np.arange(min(len(blocks.batch), MAX_CALIBRATION_ROWS)))
    scan = blocks.batch.scan()
    log_odds, _ = compute_error_log_odds(correction.compute_class_scores(blocks), scan.prediction)
    return correction, ErrorCalibration.fit(
        blocks.classifier.calibrate_log_odds(log_odds),
        scan.uncertainty["gini"],
        correction.error_rate,
        correction.gini_weight,
    )
