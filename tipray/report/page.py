"""Build a run's report and write it."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from tipray.accuracy.class_metrics import ClassMetricEstimator
from tipray.accuracy.estimation import Estimator, count_values
from tipray.accuracy.threshold import ThresholdFinder, ThresholdResult
from tipray.analysis.descriptions import order_examples
from tipray.analysis.pool_analysis import PoolAnalysis
from tipray.analysis.rows import ALTERNATIVE_CLASS, compute_alternative_classes
from tipray.analysis.slices import DEFAULT_LIMIT, compute_slices
from tipray.core.errors import TiprayError
from tipray.core.logging import get_logger
from tipray.core.options import check_at_least
from tipray.data.classes import ClassVocabulary
from tipray.data.columns import find_text_column
from tipray.filesystem.location import Location, PathLike
from tipray.report import cards, figures
from tipray.report.class_names import list_display_names
from tipray.report.galleries import EXAMPLES, FOUND, SAMPLE, SUSPECTS, GalleryRows
from tipray.report.label_state import build_label_state
from tipray.report.rendering import (
    Report,
    check_report_file,
    format_run_argument,
    measure_json_bytes,
    write_page,
)
from tipray.runs.stored_run import REPORT_FILE, StoredRun

logger = get_logger(__name__)

SCRIPT_NAMES = ("labels.js", "classes.js", "views.js", "gallery.js", "events.js")
MAX_DATA_BYTES = 8_400_000  # with the overview, the page stays under 10 MB
CARD_BYTE_FRACTION = 0.45  # of the data, where images need the rest
MAX_CLASS_ROWS = 1_000
DEFAULT_PRECISIONS = (0.9, 0.95, 0.99)


def create_report(run: StoredRun, out: PathLike | None, suspects: int, images: bool) -> Report:
    """Build the report, and write it to `out` or into the run. See `Run.report`."""
    check_at_least(0, suspects=suspects)
    target = run.location and run.location / REPORT_FILE if out is None else check_report_file(out)
    builder = _PageBuilder(run)
    overview = builder.build_overview()
    rows = GalleryRows.from_run(run, suspects)
    data = builder.build_data(rows, overview, images, target and target.parent)
    counts = {name: len(data["galleries"][name]) for name in (SUSPECTS, SAMPLE, FOUND)}
    omitted_counts = {name: max(rows.total_counts[name] - counts[name], 0) for name in counts}
    return write_page(
        "report.html",
        SCRIPT_NAMES,
        target,
        counts,
        **overview,
        data=data,
        omitted_counts=omitted_counts,
        problems=builder.problems,
    )


@dataclass
class _PageBuilder:
    """`problems` says why a part is missing, as when the pool's files have been deleted."""

    run: StoredRun
    problems: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        origin = self.run.facts.origin
        self.vocabulary = ClassVocabulary(origin.class_count, origin.classes)
        self.class_names = list_display_names(self.vocabulary)
        self.estimator = Estimator(self.run)
        analysis = PoolAnalysis(self.estimator)
        is_readable = self.try_compute(lambda: analysis.evidence) is not None
        self.analysis = analysis if is_readable else None

    def try_compute[Result](self, compute: Callable[..., Result], *arguments: Any) -> Result | None:
        """Return ``compute(*arguments)``, or None after recording its `TiprayError`."""
        try:
            return compute(*arguments)
        except TiprayError as error:
            if str(error) not in self.problems:
                self.problems.append(str(error))
                logger.warning(f"The report lacks some parts: {error}")
            return None

    def build_overview(self) -> dict[str, Any]:
        """Return the variables of the overview's template."""
        run, label_index, analysis = self.run, self.estimator.label_index, self.analysis
        forecast = figures.ErrorForecast.from_analysis(analysis) if analysis else None
        row_counts = count_values(run, "prediction")
        return {
            "title": run.location.name if run.location else "Run in memory",
            "run_argument": format_run_argument(run.location),
            "facts": run.facts,
            "estimate": self.try_compute(self.estimator.estimate),
            "labelled_count": int(label_index.is_labelled.sum()),
            "error_count": int(np.sum(label_index.correctness == 0)),
            "forecast": forecast,
            "shift": analysis
            and figures.DistributionShift.from_sample(analysis.sample, row_counts),
            "drift_groups": analysis.drift_groups if analysis else [],
            "slices": compute_slices(analysis)[:DEFAULT_LIMIT] if analysis else [],
            "class_rows": self.try_compute(self._tabulate_classes) or [],
            "thresholds": self.try_compute(self._find_thresholds) or [],
            "confusions": figures.find_top_confusions(forecast, label_index),
            "failures": Counter(run.failed()["reason"].to_pylist()).most_common(5),
            "class_names": self.class_names,
        }

    def _tabulate_classes(self) -> list[dict[str, Any]]:
        """Return the metrics of the classes that occur, from the lowest F1 up."""
        table = ClassMetricEstimator(self.estimator).estimate_table()
        rows = [row for row in table.to_pylist() if row["predicted_count"] or row["support"] >= 0.5]
        return sorted(rows, key=lambda row: row["f1"] or 0)[:MAX_CLASS_ROWS]

    def _find_thresholds(self) -> list[ThresholdResult]:
        """Return the thresholds at the default precisions, and at those that were sampled for."""
        headers = (selection.header for selection in self.estimator.label_index.selections)
        requested = {header["precision"] for header in headers if "precision" in header}
        finder = ThresholdFinder(self.estimator)
        return list(map(finder.find_threshold, sorted({*DEFAULT_PRECISIONS, *requested})))

    def build_data(
        self,
        rows: GalleryRows,
        overview: dict[str, Any],
        images: bool,
        output_directory: Location | None,
    ) -> dict[str, Any]:
        """Return the JSON that the page's script reads."""
        data: dict[str, Any] = build_label_state(rows, self.vocabulary) | {
            "names": self.class_names,
            "modelNames": self.vocabulary.names,
            "isProbability": self.run.facts.findings.get("calibrated", False),
            "groups": self._add_examples(rows, overview),
        }
        largest = max(rows.tables.values(), key=len)
        text_column = find_text_column(largest)
        has_images = images and self.try_compute(cards.has_images, largest, text_column)
        free_bytes = MAX_DATA_BYTES - measure_json_bytes(data)
        galleries = cards.build_cards(
            rows.tables,
            text_column,
            output_directory if has_images else None,
            int(free_bytes * (CARD_BYTE_FRACTION if has_images else 1)),
        )
        for name in (SUSPECTS, EXAMPLES):
            alternatives = self.try_compute(self._get_alternative_classes, rows.tables[name])
            for card, alternative in zip(galleries[name], alternatives or (), strict=False):
                card["other"] = alternative
        for name, counts in rows.count_duplicates().items():
            for card, count in zip(galleries[name], counts, strict=True):
                card |= {"duplicates": count} if count else {}
        if has_images:
            free_bytes -= measure_json_bytes(galleries)
            self.try_compute(cards.add_thumbnails, galleries, rows.tables, free_bytes)
        shown_ranks = {
            card["rank"] for name in (SUSPECTS, EXAMPLES, FOUND) for card in galleries[name]
        }
        for group in data["groups"].values():
            group["ranks"] = [rank for rank in group["ranks"] if rank in shown_ranks]
        return data | {"galleries": galleries}

    def _add_examples(self, rows: GalleryRows, overview: dict[str, Any]) -> dict[str, Any]:
        """Add each filter's examples to `rows`, and return the filters of slices and drift."""
        if self.analysis is None:
            return {}
        sample, errors = self.analysis.sample, self.analysis.evidence.errors
        groups = {
            f"slice-{number}": (f"Slice {number}: {group.description}", group.example_indices)
            for number, group in enumerate(overview["slices"], 1)
        }
        for number, group in enumerate(overview["drift_groups"], 1):
            indices = order_examples(sample, group.conditions[:1], group.mask, errors)
            groups[f"drift-{number}"] = (group.description, indices)
        rows.add_examples(
            sample,
            [indices for _, indices in groups.values()],
            [confusion["pair"] for confusion in overview["confusions"]],
            [row["class_index"] for row in overview["class_rows"]],
        )
        ranks = sample.rows.table["rank"].to_numpy()
        shown = np.concatenate([table["rank"].to_numpy() for table in rows.tables.values()])
        return {
            route: {
                "title": title,
                "ranks": ranks[indices][np.isin(ranks[indices], shown)].tolist(),
            }
            for route, (title, indices) in groups.items()
        }

    def _get_alternative_classes(self, table: pa.Table) -> list[int]:
        """Return each row's alternative class, reading the pool for rows outside the sample."""
        alternatives: dict[int, int] = {}
        if self.analysis:
            sampled = self.analysis.sample.rows.table.select(["row", ALTERNATIVE_CLASS])
            alternatives = dict(zip(*sampled.to_pydict().values(), strict=True))
        row_indices = table["row"].to_pylist()
        if len(
            missing := table.filter(
                pa.array([row not in alternatives for row in row_indices], pa.bool_())
            )
        ):
            outputs = self.run.pool.take(missing["row"].to_numpy(), ())
            alternatives.update(
                zip(
                    outputs.row_indices.tolist(),
                    compute_alternative_classes(missing, outputs).tolist(),
                    strict=True,
                )
            )
        return [alternatives[row] for row in row_indices]
