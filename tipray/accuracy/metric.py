"""The name of a class metric, such as ``recall:fraud``, and its sensitivity to errors."""

from dataclasses import dataclass

import numpy as np

from tipray.core.errors import TiprayError
from tipray.data.classes import ClassVocabulary, UnknownClassError
from tipray.runs.stored_run import StoredRun

METRIC_KINDS = ("precision", "recall", "f1")


@dataclass(frozen=True)
class Metric:
    """One of `METRIC_KINDS`, for one class or, if `class_index` is None, macro-averaged."""

    kind: str
    class_index: int | None
    name: str

    @classmethod
    def parse(cls, text: str, run: StoredRun) -> Metric:
        """Parse ``KIND`` or ``KIND:CLASS``, where CLASS is a name or an index."""
        kind, separator, label = str(text).partition(":")
        if (kind := kind.lower()) not in METRIC_KINDS:
            raise TiprayError(
                f"metric must be one of {', '.join(METRIC_KINDS)}, alone for the macro average or "
                f"with a class as in recall:CLASS, got {text!r}"
            )
        kind_name = "F1" if kind == "f1" else kind
        if not separator:
            return cls(kind, None, f"macro {kind_name}")
        origin = run.facts.origin
        try:
            index = ClassVocabulary(origin.class_count, origin.classes).encode_label(label)
        except UnknownClassError as error:
            raise TiprayError(f"metric {text!r}: {error}") from None
        if index < 0:
            raise TiprayError(f"metric {text!r} names no class after the colon")
        class_name = origin.classes[index] if origin.classes else f"class {index}"
        return cls(kind, index, f"{kind_name} of {class_name}")


@dataclass(frozen=True)
class ClassCounts:
    """Each class's number of predictions, true positives and false negatives."""

    predicted: np.ndarray
    true_positive: np.ndarray
    false_negative: np.ndarray

    @classmethod
    def from_confusions(
        cls, predictions: np.ndarray, labels: np.ndarray, counts: np.ndarray, class_count: int
    ) -> ClassCounts:
        """Add up `counts`. A label of -1 is a false positive, and no class's false negative."""
        is_correct = predictions == labels
        is_miss = ~is_correct & (labels >= 0)
        return cls(
            np.bincount(predictions, counts, class_count),
            np.bincount(predictions, counts * is_correct, class_count),
            np.bincount(labels[is_miss], counts[is_miss], class_count),
        )

    @property
    def is_present(self) -> np.ndarray:
        """Return which classes enter a macro average: those predicted or among the labels."""
        return self.predicted + self.false_negative > 0

    def compute_metric(self, kind: str) -> np.ndarray:
        """Return the metric of each class, with NaN where it is undefined."""
        support = self.true_positive + self.false_negative
        denominators = {
            "precision": self.predicted,
            "recall": support,
            "f1": (self.predicted + support) / 2,
        }
        with np.errstate(invalid="ignore"):
            return np.minimum(self.true_positive / denominators[kind], 1)

    def compute_sensitivities(self, kind: str) -> tuple[np.ndarray, np.ndarray]:
        """Return each class's loss of `kind` from one more false positive, and false negative."""
        predicted = np.maximum(self.predicted, 1)
        if kind == "precision":
            return 1 / predicted, np.zeros(len(predicted))
        support = np.maximum(self.true_positive + self.false_negative, predicted / 2)
        # An estimate of 0 or 1 is uncertain enough that both kinds of error matter.
        value = np.nan_to_num(self.compute_metric(kind), nan=0.5).clip(0.1, 0.9)
        if kind == "recall":
            return (1 - value) / support, value / support
        return (2 - value) / (predicted + support), value / (predicted + support)
