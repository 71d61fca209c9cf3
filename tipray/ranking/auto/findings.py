"""Report what `auto` found in a pool."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tipray.ranking.auto.correction import ShiftCorrection
from tipray.ranking.auto.stacked_classifier import StackedClassifier
from tipray.store.monitor import Monitor

UNCALIBRATED_SUMMARY = (
    "With no labelled data the scores are uncalibrated: they are the model's own uncertainty. "
    "Fit a monitor on labelled data for error probabilities."
)
PRIOR_SHIFT_THRESHOLD = 0.1  # the total variation distance between the class priors
LARGE_DRIFT_THRESHOLD, GINI_WEIGHT_THRESHOLD = 0.3, 0.8
MIN_REPORTED_UNKNOWN_FRACTION, MIN_REPORTED_DUPLICATE_FRACTION = 0.01, 0.05


@dataclass(frozen=True)
class SampleSummary:
    """Whether the sample had enough rows to adapt on, and the fractions that were set aside."""

    is_adapted: bool
    unknown_fraction: float = 0
    duplicate_fraction: float = 0


def build_findings(
    monitor: Monitor,
    classifier: StackedClassifier,
    correction: ShiftCorrection,
    sample: SampleSummary,
    evidence_names: Sequence[str],
    missing_names: Sequence[str],
) -> dict[str, Any]:
    """Return JSON values. `missing_names` is the evidence that only the monitor has."""
    prior_change = float(np.abs(correction.class_priors - classifier.class_priors).sum() / 2)
    has_prior_shift = prior_change > PRIOR_SHIFT_THRESHOLD
    clauses = [
        _describe_shift(monitor, classifier, correction, has_prior_shift)
        if sample.is_adapted
        else "There are too few distinct rows to compare the pool with the labelled data"
    ]
    if sample.unknown_fraction >= MIN_REPORTED_UNKNOWN_FRACTION:
        clauses.append(f"about {sample.unknown_fraction:.0%} of the pool fits no known class")
    if sample.duplicate_fraction >= MIN_REPORTED_DUPLICATE_FRACTION:
        clauses.append(f"at least {sample.duplicate_fraction:.0%} of the pool is near-duplicates")
    if not (is_calibrated := "validation" in monitor.splits):
        clauses.append("the scores were calibrated on training data, so they may be too low")
    if missing_names:
        names = " or ".join(missing_names).replace("_", " ")
        clauses.append(f"the pool has no {names}, which would help")
    return {
        "summary": f"{'; '.join(clauses)}.",
        "calibrated": is_calibrated,
        "evidence": ["logits", *evidence_names],
        "inputs_changed": bool(correction.transforms),
        "class_mix_changed": has_prior_shift,
        "drift": round(correction.drift, 4),
        "class_mix_change": round(prior_change, 4),
        "caution": round(correction.gini_weight, 4),
        "unknown_fraction": round(sample.unknown_fraction, 4),
    }


def _describe_shift(
    monitor: Monitor,
    classifier: StackedClassifier,
    correction: ShiftCorrection,
    has_prior_shift: bool,
) -> str:
    index = int(np.argmax(correction.class_priors - classifier.class_priors))
    class_name = monitor.origin.classes[index] if monitor.origin.classes else f"class {index}"
    growth = (
        f"{class_name} is about {correction.class_priors[index]:.1%} of the pool, "
        f"up from {classifier.class_priors[index]:.1%}"
    )
    if not correction.transforms:
        if has_prior_shift:
            return (
                f"The inputs look like the labelled data, but the class mix has changed: {growth}"
            )
        return "The pool looks like the labelled data, in its inputs and its class mix"
    change = f"The inputs have changed{' a lot' * (correction.drift > LARGE_DRIFT_THRESHOLD)}"
    if correction.gini_weight > GINI_WEIGHT_THRESHOLD:
        return (
            f"{change}, and the class mix cannot be told from that change, so the order stays "
            "close to Gini's"
        )
    if has_prior_shift:
        return f"{change}, and probably the class mix too: {growth}"
    return f"{change}, with no clear change in the class mix"
