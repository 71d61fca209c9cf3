"""The page for `compare`: accuracy plotted over the runs, and what changed in each."""

import os
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import numpy as np

from tipray.accuracy.comparison import Comparison
from tipray.accuracy.estimation import Estimator
from tipray.accuracy.result import Estimate
from tipray.analysis.pool_analysis import PoolAnalysis
from tipray.analysis.slices import compute_slices
from tipray.core.errors import TiprayError
from tipray.filesystem.location import Location, PathLike
from tipray.report.rendering import Report, check_report_file, format_run_argument, write_page
from tipray.runs.stored_run import REPORT_FILE, StoredRun

SLICES_PER_RUN = 3
MAX_ANALYZED_RUNS = 12  # the latest, because each takes a pass over its pool


@dataclass(frozen=True)
class AccuracyAxis:
    """The vertical axis of the plot: round `ticks` that span every estimate and interval."""

    ticks: list[float]

    @classmethod
    def from_estimates(cls, estimates: list[Estimate]) -> AccuracyAxis:
        values = [
            value
            for estimate in estimates
            for value in (estimate.accuracy, estimate.low, estimate.high)
            if value is not None
        ]
        step = next(step for step in (0.01, 0.02, 0.05, 0.1, 0.2) if np.ptp(values) <= 5 * step)
        first = min(np.floor(min(values) / step), 1 / step - 1)
        last = max(np.ceil(max(values) / step), first + 1)
        return cls((np.arange(first, last + 1) * step).tolist())

    def locate(self, value: float) -> float:
        """Return the height of `value`, from 0 at the lowest tick to 1 at the highest."""
        return (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])


def create_comparison_report(comparison: Comparison, out: PathLike | None = None) -> Report:
    """Build the page, and write it to `out` unless that is None."""
    target = None if out is None else check_report_file(out)
    estimates, changes = comparison.summarise()
    first_analyzed = len(comparison.runs) - MAX_ANALYZED_RUNS
    entries = [
        {
            "name": name,
            "link": _link_report(run, target),
            "estimate": estimate,
            "change": change,
            "summary": run.facts.findings.get("summary"),
            **(_analyze_run(run) if index >= first_analyzed else {}),
        }
        for index, (run, name, estimate, change) in enumerate(
            zip(
                comparison.runs,
                _shorten_names(comparison.names),
                estimates,
                [None, *changes],
                strict=True,
            )
        )
    ]
    return write_page(
        "comparison.html",
        (),
        target,
        {"runs": len(entries)},
        title=f"{entries[0]['name']} to {entries[-1]['name']}",
        entries=entries,
        axis=AccuracyAxis.from_estimates(estimates),
        run_argument=format_run_argument(comparison.runs[-1].location),
    )


def _shorten_names(names: list[str]) -> list[str]:
    """Drop the leading and trailing path segments that all of `names` share."""
    columns = [name.split("/") for name in names]
    for end in (0, -1):
        while all(len(parts) > 1 and parts[end] == columns[0][end] for parts in columns):
            for parts in columns:
                del parts[end]
    return ["/".join(parts) for parts in columns]


def _link_report(run: StoredRun, target: Location | None) -> str | None:
    """Return a relative URL of the run's own report, if both pages are local files."""
    if not (target and target.is_local and run.location and run.location.is_local):
        return None
    report = run.location / REPORT_FILE
    if not report.is_file():
        return None
    return "./" + quote(os.fsencode(os.path.relpath(report.path, target.parent.path)))


def _analyze_run(run: StoredRun) -> dict[str, Any]:
    analysis = PoolAnalysis(Estimator(run))
    try:
        return {
            "slices": compute_slices(analysis)[:SLICES_PER_RUN],
            "drift_groups": analysis.drift_groups,
        }
    except TiprayError as error:  # an old week's outputs may be gone
        return {"problem": str(error)}
