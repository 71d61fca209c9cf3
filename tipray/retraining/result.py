"""The result of `retrain`, with a paired interval on the change in accuracy."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from tipray.sampling.confidence_interval import StratifiedSample, compute_mean_interval

# A test set stands for an unlimited population, so no finite population correction applies.
TEST_IMAGE_WEIGHT = 1e12
VERDICT_TEXTS = {
    "better": "The new model is better.",
    "worse": "The new model is worse: keep the old one.",
    "inconclusive": "The test images do not show which model is better.",
}


@dataclass(frozen=True)
class RetrainResult:
    """The outcome of `retrain`.

    Attributes
    ----------
    before, after
        The accuracy on the `tested` images. The new model `fixed` some, and has `broken` others.
    change, low, high
        `after` minus `before`, with a paired 95% interval.
    verdict
        ``better`` or ``worse`` if the interval excludes 0, and otherwise ``inconclusive``.
    overlapping
        The number of test images that were excluded because training used them.
    added, trained_on
        The number of the runs' labelled inputs, and of those and the training images together.
    losses, kept_epoch
        The monitored loss after each epoch, and the epoch (from 1) whose weights were written.
    """

    before: float
    after: float
    change: float
    low: float
    high: float
    verdict: Literal["better", "worse", "inconclusive"]
    tested: int
    fixed: int
    broken: int
    overlapping: int
    added: int
    trained_on: int
    losses: list[float]
    kept_epoch: int

    def __str__(self) -> str:
        overlap = f" Excluded {self.overlapping:,} that training used." if self.overlapping else ""
        return (
            f"Trained on {self.trained_on:,} images, {self.added:,} of them from runs, and kept "
            f"epoch {self.kept_epoch} of {len(self.losses)}.\nAccuracy on {self.tested:,} test "
            f"images: {self.before:.2%} before, {self.after:.2%} after ({self.fixed:,} fixed, "
            f"{self.broken:,} broken).{overlap}\nChange {100 * self.change:+.2f} points (95% "
            f"interval {100 * self.low:+.2f} to {100 * self.high:+.2f}). "
            f"{VERDICT_TEXTS[self.verdict]}"
        )


def compare_correctness(was_correct: np.ndarray, is_correct: np.ndarray) -> dict[str, Any]:
    """Return the fields of `RetrainResult` that compare two models on the same test images."""
    changes, count = is_correct.astype(int) - was_correct, len(is_correct)
    sample = StratifiedSample.from_weights(np.zeros(count, int), np.full(count, TEST_IMAGE_WEIGHT))
    interval = compute_mean_interval(sample, (1 + changes) / 2)
    low, high = 2 * interval.low - 1, 2 * interval.high - 1
    return {
        "before": float(was_correct.mean()),
        "after": float(is_correct.mean()),
        "change": float(changes.mean()),
        "low": low,
        "high": high,
        "verdict": "better" if low > 0 else "worse" if high < 0 else "inconclusive",
        "tested": count,
        "fixed": int(np.sum(changes > 0)),
        "broken": int(np.sum(changes < 0)),
    }
