"""Comparison of consecutive runs: accuracy, predicted class distribution and drift."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import pairwise
from math import hypot
from typing import Any

import numpy as np
import pyarrow as pa

from tipray.accuracy.estimation import Estimator
from tipray.accuracy.overlap import find_training_rows
from tipray.accuracy.paired_comparison import (
    PairedDifference,
    RunPair,
    compute_class_distribution,
    have_same_classes,
)
from tipray.accuracy.result import Estimate
from tipray.core.errors import TiprayError
from tipray.filesystem.location import PathLike
from tipray.labelling.label_index import iter_ranking_batches
from tipray.runs.stored_run import StoredRun

MAX_CHANGED_CLASSES = 3
DRIFT_SAMPLE_ROWS = 500_000


@dataclass(frozen=True)
class RunChange:
    """The differences between two consecutive runs.

    Attributes
    ----------
    accuracy, low, high
        The later accuracy minus the earlier, with a 95% interval where labels allow one.
    class_mix
        The total variation distance between the distributions of predicted classes.
    movers
        The classes whose fraction changed most, with their earlier and later fractions.
    drift
        The mean Kolmogorov-Smirnov distance between Gini values within each predicted class,
        minus its expectation for equal distributions. From 0 to 1.
    paired
        The paired difference of two models on one pool, or None for different pools.
    excluded
        The number of inputs that a model was trained on, which `accuracy` leaves out.
    """

    accuracy: float
    low: float | None
    high: float | None
    class_mix: float
    movers: dict[str, tuple[float, float]]
    drift: float
    paired: PairedDifference | None
    excluded: int = 0

    def format_lines(self) -> Iterator[str]:
        interval_text = "a guess"
        if self.low is not None and self.high is not None:
            interval_text = f"95% interval {100 * self.low:+.1f} to {100 * self.high:+.1f}"
        yield f"accuracy {100 * self.accuracy:+.1f} points ({interval_text})"
        if self.excluded:
            yield f"that leaves out {self.excluded:,} inputs that a model was trained on"
        movers = ", ".join(
            f"{name} {before:.1%} to {after:.1%}" for name, (before, after) in self.movers.items()
        )
        yield f"class mix moved by {self.class_mix:.1%}" + (movers and f": {movers}")
        yield f"drift in confidence {self.drift:.2f}"
        if paired := self.paired:
            line = (
                f"one pool: they disagree on {paired.disagreements:,} of {paired.shared:,} inputs"
            )
            if paired.low is None:
                yield f"{line}; `compare --budget N --out FILE.csv` draws some to label"
            else:
                missing = f", {paired.missing:,} of them without a label" if paired.missing else ""
                yield f"{line}; {paired.drawn:,} drawn{missing}"


class Comparison:
    """A sequence of runs, such as one a week, or two models on one pool.

    Each method reads the labels that the runs have when it is called.
    """

    def __init__(self, runs: list[StoredRun]) -> None:
        self.runs = runs
        self.names = [str(run.location or f"run {number}") for number, run in enumerate(runs, 1)]
        for (earlier, later), name in zip(pairwise(runs), self.names[1:], strict=True):
            if not have_same_classes(earlier.facts.origin, later.facts.origin):
                raise TiprayError(f"{name} has other classes than the run before it")

    @cached_property
    def _pairs(self) -> list[RunPair | None]:
        return [RunPair.from_runs(earlier, later) for earlier, later in pairwise(self.runs)]

    def _require_single_pair(self) -> RunPair:
        if len(self.runs) != 2 or self._pairs[0] is None:
            raise TiprayError("disagreements need exactly two runs of one pool, with the same ids")
        return self._pairs[0]

    def select(
        self, budget: int, *, seed: int = 0, out: PathLike | None = None, overwrite: bool = False
    ) -> np.ndarray:
        """Draw a random sample of the inputs on which two models disagree.

        Parameters
        ----------
        budget
            The sample size.
        seed
            The seed of the draw.
        out
            A CSV file to write the sample to.
        overwrite
            Replace an existing file at `out`.

        Returns
        -------
        numpy.ndarray
            The sampled ids. Add their labels to either run.
        """
        batch = self._require_single_pair().select(budget, seed=seed, out=out, overwrite=overwrite)
        return np.array(batch["id"])

    def difference(self) -> PairedDifference:
        """Estimate the second model's accuracy minus the first's from labelled disagreements.

        Returns
        -------
        PairedDifference
        """
        return self._require_single_pair().estimate_difference()

    def summarise(self) -> tuple[list[Estimate], list[RunChange]]:
        """Estimate each run's accuracy, and the change from each run to the next.

        Returns
        -------
        estimates : list of Estimate
        changes : list of RunChange
        """
        estimators = [Estimator(run) for run in self.runs]
        estimates = [estimator.estimate() for estimator in estimators]
        distributions, gini_samples = (
            list(map(compute_class_distribution, self.runs)),
            list(map(_sample_gini_by_class, self.runs)),
        )
        changes = []
        for earlier, pair in enumerate(self._pairs):
            later, paired = earlier + 1, pair.estimate_difference() if pair else None
            fraction_changes = np.abs(distributions[later] - distributions[earlier])
            names = self.runs[later].facts.origin.classes or self.runs[earlier].facts.origin.classes
            movers = {
                names[index] if names else f"class {index}": (
                    float(distributions[earlier][index]),
                    float(distributions[later][index]),
                )
                for index in np.argsort(-fraction_changes, kind="stable")[:MAX_CHANGED_CLASSES]
                if fraction_changes[index]
            }
            runs = self.runs[earlier : later + 1]
            masks = pair.shared_masks if pair else [~find_training_rows(run, runs) for run in runs]
            held_out_estimates = []
            for index, mask in enumerate(masks, start=earlier):
                if not mask.any():
                    raise TiprayError(f"a model was trained on every input of {self.names[index]}")
                estimate = (
                    estimates[index] if mask.all() else estimators[index].estimate_subset(mask)
                )
                held_out_estimates.append(estimate)
            accuracy = _compute_accuracy_change(
                held_out_estimates[0], held_out_estimates[1], paired
            )
            excluded_count = (
                paired.excluded if paired else sum(int((~mask).sum()) for mask in masks)
            )
            drift = _compute_confidence_drift(
                gini_samples[earlier],
                gini_samples[later],
                distributions[earlier] + distributions[later],
            )
            changes.append(
                RunChange(
                    *accuracy,
                    float(fraction_changes.sum() / 2),
                    movers,
                    drift,
                    paired,
                    excluded_count,
                )
            )
        return estimates, changes

    def to_json(self) -> dict[str, Any]:
        estimates, changes = self.summarise()
        runs = [
            {"run": name, **estimate.to_json(), "findings": run.facts.findings}
            for name, run, estimate in zip(self.names, self.runs, estimates, strict=True)
        ]
        return {"runs": runs, "changes": [asdict(change) for change in changes]}

    def format_lines(self) -> Iterator[str]:
        """Yield the comparison as lines of text."""
        estimates, changes = self.summarise()
        for name, run, estimate, change in zip(
            self.names, self.runs, estimates, [None, *changes], strict=True
        ):
            accuracy = f"{estimate.accuracy:.1%} ({estimate.range_text})"
            yield f"{name}: {accuracy} on {estimate.ranked:,} inputs"
            details = [
                *(change.format_lines() if change else ()),
                run.facts.findings.get("summary"),
            ]
            yield from (f"  {detail}" for detail in details if detail)

    def __repr__(self) -> str:
        return "\n".join(self.format_lines())


def _compute_accuracy_change(
    earlier: Estimate, later: Estimate, paired: PairedDifference | None
) -> tuple[float, float | None, float | None]:
    if paired and paired.change is not None:
        return paired.change, paired.low, paired.high
    # Two models' accuracies on one pool differ by at most the fraction on which they disagree.
    limit = paired.disagreements / paired.shared if paired else 1

    def clip(value: float) -> float:
        return min(max(value, -limit), limit)

    change = later.accuracy - earlier.accuracy
    if earlier.low is None or earlier.high is None or later.low is None or later.high is None:
        return clip(change), None, None
    lower_margins = (later.accuracy - later.low, earlier.high - earlier.accuracy)
    upper_margins = (later.high - later.accuracy, earlier.accuracy - earlier.low)
    # Independent errors add in quadrature (Newcombe, 1998); worst cases of missing labels do not.
    combine = (lambda *margins: sum(margins)) if earlier.missing or later.missing else hypot
    return (
        clip(change),
        clip(change - combine(*lower_margins)),
        clip(change + combine(*upper_margins)),
    )


def _sample_gini_by_class(run: StoredRun) -> list[np.ndarray]:
    """Return each predicted class's sorted Gini values, from evenly spaced ranks."""
    step = -(-run.facts.ranked // DRIFT_SAMPLE_ROWS)
    batches = iter_ranking_batches(run, ["prediction", "gini"])
    sample = pa.concat_tables(
        batch.filter(rank_indices % step == 0) for rank_indices, batch in batches
    )
    predictions, gini = sample["prediction"].to_numpy(), sample["gini"].to_numpy()
    order = np.lexsort((gini, predictions))
    starts = np.searchsorted(predictions[order], np.arange(1, run.facts.origin.class_count))
    return np.split(gini[order], starts)


def _compute_confidence_drift(
    earlier: list[np.ndarray], later: list[np.ndarray], weights: np.ndarray
) -> float:
    excess_distance, total_weight = 0.0, 0.0
    for before, after, weight in zip(earlier, later, weights, strict=True):
        if len(before) and len(after):
            # Not scipy.stats.ks_2samp: importing scipy.stats takes 0.6 s.
            pooled_values = np.append(before, after)
            cdfs = [
                np.searchsorted(values, pooled_values, "right") / len(values)
                for values in (before, after)
            ]
            # 0.87 is the mean of the Kolmogorov distribution.
            expected_distance = 0.87 * np.sqrt(1 / len(before) + 1 / len(after))
            excess_distance += weight * (np.abs(cdfs[0] - cdfs[1]).max() - expected_distance)
            total_weight += weight
    return max(float(excess_distance / total_weight), 0.0) if total_weight else 1.0
