"""Estimates of accuracy and of class metrics, and their text."""

from dataclasses import asdict, dataclass
from typing import Any


class _BoundedEstimate:
    """An estimate whose `low` and `high` are None for a guess."""

    low: float | None
    high: float | None
    gate_low: float | None

    @property
    def is_guess(self) -> bool:
        return self.low is None

    @property
    def range_text(self) -> str:
        return "a guess" if self.low is None else f"{self.low:.1%} to {self.high:.1%}"

    def meets(self, required: float) -> bool:
        """Return whether the labels show a value of at least `required`.

        Parameters
        ----------
        required
            From 0 to 1.

        Returns
        -------
        bool
            Whether `gate_low` reaches `required`. False for a guess.
        """
        return self.gate_low is not None and self.gate_low >= required

    def to_json(self: Any) -> dict[str, Any]:
        """Return the fields and `is_guess` as a dictionary of JSON values."""
        return asdict(self) | {"is_guess": self.is_guess}


@dataclass(frozen=True)
class Estimate(_BoundedEstimate):
    """The fraction of the ranked inputs that the model predicted correctly.

    Attributes
    ----------
    low, high
        A 95% interval. None for a guess: only a labelled random sample gives one.
    method
        ``sample``, ``census`` if every input is labelled, or the name of the label-free method.
    spread
        The standard deviation over the members of ``mlp-ensemble``. It is not an interval.
    ranked, failed
        The number of inputs that the estimate covers, and of those that could not be ranked.
    labelled, drawn, missing
        The number of labels, the size of the random sample, and its rows without a label.
    gate_low
        The lower bound that `meets` tests. It counts failed inputs as errors, and is no higher
        than the bound for the inputs that the model was not trained on.
    equivalent_random_labels
        The size of a simple random sample whose interval would be as narrow.
    unknown_fraction
        The estimated fraction of inputs that belong to no class.
    """

    accuracy: float
    low: float | None = None
    high: float | None = None
    method: str = "guess"
    spread: float | None = None
    ranked: int = 0
    failed: int = 0
    labelled: int = 0
    drawn: int = 0
    missing: int = 0
    notes: tuple[str, ...] = ()
    gate_low: float | None = None
    equivalent_random_labels: int | None = None
    unknown_fraction: MetricEstimate | None = None

    @property
    def range_text(self) -> str:
        return super().range_text + ("" if self.spread is None else f", spread {self.spread:.1%}")

    def __str__(self) -> str:
        if self.is_guess:
            basis = f"{self.range_text}, with no interval"
        elif self.method == "census":
            basis = "every one is labelled"
        else:
            basis = f"95% interval {self.range_text}, from a sample of {self.drawn:,}"
        failed = f" {self.failed:,} more failed, and are not covered." if self.failed else ""
        lines = [f"Accuracy {self.accuracy:.1%} on {self.ranked:,} inputs ({basis}).{failed}"]
        if (self.equivalent_random_labels or 0) > 1.2 * self.drawn:
            lines.append(
                f"A simple random sample would need about {self.equivalent_random_labels:,} "
                "labels for an interval this narrow."
            )
        if self.unknown_fraction and (self.unknown_fraction.value or 0) >= 0.005:
            lines.append(str(self.unknown_fraction))
        return "\n".join([*lines, *self.notes])

    def __repr__(self) -> str:
        return f"Estimate({self.accuracy:.1%}, {self.range_text}; {self.method})"


@dataclass(frozen=True)
class MetricEstimate(_BoundedEstimate):
    """An estimate of the quantity `name`, such as one class's recall.

    Attributes
    ----------
    value
        From 0 to 1, or None where it is undefined, as precision is without any prediction.
    low, high
        A 95% interval, or None for a guess.
    gate_low
        The lower bound that `meets` tests. It counts failed inputs as false negatives.
    """

    name: str
    value: float | None
    low: float | None = None
    high: float | None = None
    gate_low: float | None = None

    def __str__(self) -> str:
        value = "undefined" if self.value is None else f"{self.value:.1%}"
        basis = self.range_text if self.is_guess else f"95% interval {self.range_text}"
        return f"{self.name[:1].upper()}{self.name[1:]}: {value} ({basis})."
