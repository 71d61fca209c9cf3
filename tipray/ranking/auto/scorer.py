"""The scorers that give each row its error probability."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tipray.data.batch import HAS_COSTLY_EVIDENCE, Batch
from tipray.kernels import ScanResult
from tipray.kernels.devices import to_host
from tipray.kernels.linear_algebra import compute_log_odds, iter_row_slices, sigmoid
from tipray.ranking.auto import label_feedback
from tipray.ranking.auto.calibration import ErrorCalibration
from tipray.ranking.auto.correction import ShiftCorrection
from tipray.ranking.auto.findings import UNCALIBRATED_SUMMARY
from tipray.ranking.auto.near_duplicates import demote_near_duplicates
from tipray.ranking.auto.row_transforms import compute_error_log_odds
from tipray.ranking.auto.sketches import Sketcher, to_sketch_column
from tipray.ranking.auto.stacked_classifier import EMBEDDING, Blocks, StackedClassifier
from tipray.ranking.auto.unknown_inputs import UnknownDetector
from tipray.ranking.duplicates import SKETCH_COLUMN, SKETCH_LENGTH
from tipray.ranking.method import Scores


def get_costly_evidence_mask(batch: Batch) -> np.ndarray:
    """Return which rows have the costly kinds of evidence: all, unless the batch marks them."""
    if HAS_COSTLY_EVIDENCE not in batch.evidence:
        return np.ones(len(batch), bool)
    return to_host(batch.evidence[HAS_COSTLY_EVIDENCE]).reshape(-1) != 0


class UncalibratedScorer:
    """The scorer without labelled data: 1 minus the probability of the predicted class."""

    evidence_names = ()
    supports_device = reports_duplicates = True

    @property
    def findings(self) -> dict[str, Any]:
        return {"summary": UNCALIBRATED_SUMMARY, "calibrated": False}

    def score(self, batch: Batch) -> Scores:
        scan = batch.scan(all_measures=True)
        suggested = (
            to_host(batch.logits.argmax(1)) if batch.has_deployed_predictions else scan.prediction
        )
        columns = {
            "suggested": suggested.astype(np.int32, copy=False),
            "unknown_score": scan.uncertainty["gini"].astype(np.float32),
        }
        return Scores(scan.uncertainty["msp"], scan, columns)


@dataclass(frozen=True)
class AdaptedScorer:
    """The scorer for one pool.

    If only some rows have the costly evidence, `costly_classifier` scores those and `classifier`
    the others. Both are calibrated on the same validation rows and share the pool's correction.
    """

    classifier: StackedClassifier
    costly_classifier: StackedClassifier | None
    correction: ShiftCorrection
    calibration: ErrorCalibration
    unknown_detector: UnknownDetector
    sketcher: Sketcher | None
    findings: dict[str, Any]
    supports_device = reports_duplicates = True

    @property
    def evidence_names(self) -> tuple[str, ...]:
        if self.costly_classifier is None:
            return self.classifier.evidence_names
        return (*self.costly_classifier.evidence_names, HAS_COSTLY_EVIDENCE)

    def score(self, batch: Batch) -> Scores:
        scan = batch.scan(all_measures=True)
        score, suggested = np.empty(len(batch)), np.empty(len(batch), np.int32)
        unknown_score = np.empty(len(batch), np.float32)
        sketches = np.empty((len(batch) if self.sketcher else 0, SKETCH_LENGTH), np.int8)
        for rows, blocks, rows_scan in self._iter_slices(batch, scan):
            class_scores = self._compute_class_scores(blocks)
            log_odds, suggested[rows] = self._compute_log_odds(
                class_scores, blocks.batch, rows_scan
            )
            unknown = self.unknown_detector.predict_probability(blocks, rows_scan)
            score[rows] = self._compute_probability(log_odds, rows_scan, unknown)
            unknown_score[rows] = unknown
            if self.sketcher:
                sketches[rows] = self.sketcher.compute_sketches(blocks.batch)
        columns = {"suggested": suggested, "unknown_score": unknown_score}
        if self.sketcher:
            columns[SKETCH_COLUMN] = to_sketch_column(sketches)
        return Scores(score, scan, columns)

    def rank_candidates(self, candidates: Batch, labelled: Batch, budget: int) -> np.ndarray:
        class_count = len(self.classifier.class_priors)
        labelled = labelled.take(label_feedback.select_training_indices(len(labelled), class_count))
        parts = [
            (
                self._compute_class_scores(blocks),
                blocks[EMBEDDING],
                self.unknown_detector.predict_probability(blocks, scan),
            )
            for batch in (candidates, labelled)
            for _, blocks, scan in self._iter_slices(batch, batch.scan(all_measures=True))
        ]
        class_scores, embedding, unknown = map(np.concatenate, zip(*parts, strict=True))
        scan = candidates.scan()
        if len(labelled):
            assert labelled.labels is not None
            class_scores = label_feedback.update_scores_from_labels(
                class_scores,
                embedding,
                labelled.labels,
                compute_log_odds(unknown) if self.unknown_detector.is_active else None,
            )
            log_odds, _ = self._compute_log_odds(class_scores, candidates, scan)
            # Labels resolve the ambiguity for which the calibration blends in Gini.
            weight = label_feedback.compute_label_weight(len(labelled))
            calibrated = self.calibration(log_odds, scan.uncertainty["gini"])
            priority = weight * log_odds + (1 - weight) * calibrated
        else:
            log_odds, _ = self._compute_log_odds(class_scores, candidates, scan)
            priority = self._compute_probability(log_odds, scan, unknown)
        order = np.argsort(-priority, kind="stable")
        return demote_near_duplicates(
            order, embedding, self.classifier["validation_embedding"], budget
        )

    def _iter_slices(
        self, batch: Batch, scan: ScanResult
    ) -> Iterator[tuple[slice, Blocks, ScanResult]]:
        for rows in iter_row_slices(batch.logits):
            uncertainty = {name: values[rows] for name, values in scan.uncertainty.items()}
            rows_scan = ScanResult(scan.prediction[rows], uncertainty, None, None)
            yield rows, Blocks(self.classifier, batch.slice_rows(rows)), rows_scan

    def _compute_class_scores(self, blocks: Blocks) -> np.ndarray:
        class_scores = self.correction.compute_class_scores(blocks)
        if self.costly_classifier is not None and len(
            row_indices := np.flatnonzero(get_costly_evidence_mask(blocks.batch))
        ):
            costly_blocks = blocks.select_rows(row_indices)
            costly_blocks.classifier = self.costly_classifier
            class_scores[row_indices] = self.correction.compute_class_scores(costly_blocks)
        return class_scores

    def _compute_log_odds(
        self, class_scores: np.ndarray, batch: Batch, scan: ScanResult
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the Platt-scaled error log-odds, and the most probable class."""
        log_odds, top_classes = compute_error_log_odds(class_scores, scan.prediction)
        scaled = self.classifier.calibrate_log_odds(log_odds)
        if self.costly_classifier is not None:
            costly = self.costly_classifier.calibrate_log_odds(log_odds)
            scaled = np.where(get_costly_evidence_mask(batch), costly, scaled)
        return scaled, top_classes

    def _compute_probability(
        self, log_odds: np.ndarray, scan: ScanResult, unknown: np.ndarray
    ) -> np.ndarray:
        probability = sigmoid(self.calibration(log_odds, scan.uncertainty["gini"]))
        if not self.unknown_detector.is_active:
            return probability
        return probability + (1 - probability) * unknown
