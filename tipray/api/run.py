"""`Run`: a stored run with the methods that label, estimate, evaluate and report on it.

The methods defer their imports, which load Pillow and Jinja2: `score` needs neither.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from tipray.core.errors import TiprayError
from tipray.filesystem.location import PathLike
from tipray.runs.stored_run import StoredRun

if TYPE_CHECKING:
    from tipray.accuracy.evaluation import Evaluation
    from tipray.accuracy.result import Estimate, MetricEstimate
    from tipray.accuracy.threshold import ThresholdResult
    from tipray.labelling.label_import import LabelSummary
    from tipray.labelling.sampling import SamplePlan
    from tipray.report.rendering import Report


class Run(StoredRun):
    """The result of `score`, which ``Run.open`` reads back. `location` is None in memory."""

    def select(
        self,
        budget: int | None = None,
        *,
        goal: str | None = None,
        metric: str | None = None,
        precision: float | None = None,
        slice: int | str | None = None,
        seed: int = 0,
        per_class: int | None = None,
        again: bool = False,
        out: PathLike | None = None,
        overwrite: bool = False,
        export_images: PathLike | None = None,
    ) -> np.ndarray:
        """Select the next inputs to label, and record the selection.

        Parameters
        ----------
        budget
            The number of inputs.
        goal
            ``errors`` for the likeliest errors, ``accuracy`` for a sample whose labels give
            intervals, ``threshold`` for one that verifies `find_threshold`, ``transfer`` for the
            query of ``mlp-ensemble``, or ``random``. The default is ``errors``, unless another
            parameter implies a goal.
        metric
            For ``accuracy``, the metric whose interval should be narrowest, as in
            `estimate_metric`.
        precision
            For ``threshold``, the precision to verify, such as 0.99.
        slice
            Select from one slice only: its number in `find_slices`, or the start of its
            description. The default goal is then ``accuracy``.
        seed
            The seed of a sample.
        per_class
            For ``errors``, the maximum number of inputs of one predicted class.
        again
            Select nothing new, and repeat the inputs selected for `goal` that have no label.
        out
            Also write a CSV file to fill in or, to a ``.json``, tasks for Label Studio.
        overwrite
            Replace an existing file at `out`.
        export_images
            A new directory for copies of the images, which the file's ``uri`` then names.

        Returns
        -------
        numpy.ndarray
            The selected ids.
        """
        from tipray.accuracy.estimation import Estimator
        from tipray.accuracy.metric import Metric
        from tipray.accuracy.metric_sampling import plan_metric_sample
        from tipray.accuracy.threshold import ThresholdFinder
        from tipray.analysis.slices import resolve_slice
        from tipray.labelling.selection import resolve_goal, select_batch

        goal = resolve_goal(goal, metric=metric, precision=precision, has_subset=slice is not None)
        if metric is not None and goal != "accuracy":
            raise TiprayError(f"`metric=` needs `goal='accuracy'`, got `goal={goal!r}`")
        if precision is not None and goal != "threshold":
            raise TiprayError(f"`precision=` needs `goal='threshold'`, got `goal={goal!r}`")

        def create_plan(sample_size: int) -> SamplePlan:
            if metric is not None:
                return plan_metric_sample(self, Metric.parse(metric, self))
            return ThresholdFinder(Estimator(self)).plan_sample(precision, sample_size)

        batch = select_batch(
            self,
            budget,
            goal=goal,
            seed=seed,
            per_class=per_class,
            again=again,
            out=out,
            overwrite=overwrite,
            export_images=export_images,
            subset=None if slice is None else resolve_slice(self, slice),
            create_plan=create_plan if metric is not None or goal == "threshold" else None,
        )
        return np.array(batch["id"])

    def add_labels(
        self, ids: Any, labels: Any = None, *, columns: Mapping[str, str] | None = None
    ) -> LabelSummary:
        """Add all of these labels or, on an error, none. A later label corrects an earlier one.

        Parameters
        ----------
        ids
            The ids, or a file, data frame or dictionary with both ids and labels.
        labels
            For each id a class index or name, ``"none"`` if no class fits, or None for no answer.
        columns
            The roles of a table's columns, such as ``{"id": "ImageId", "label": "Class"}``.

        Returns
        -------
        LabelSummary
            The numbers of new, changed and skipped labels.
        """
        from tipray.labelling.label_import import add_labels, parse_label_arguments

        return add_labels(
            self, parse_label_arguments(ids, labels, columns, self.facts.origin.classes)
        )

    def labels(self) -> pa.Table:
        """Read the latest label of each labelled input.

        Returns
        -------
        pyarrow.Table
            ``id``, ``row``, ``prediction`` and ``label``, which is -1 if no class fits.
        """
        from tipray.labelling.export import read_run_labels

        return read_run_labels(self)

    def export_labels(self, out: PathLike, *, overwrite: bool = False) -> int:
        """Write the labels to a file.

        Parameters
        ----------
        out
            A CSV or Parquet file for another run, or an ``.npz`` with the outputs, for `fit`.
        overwrite
            Replace an existing file at `out`.

        Returns
        -------
        int
            The number of labels written.
        """
        from tipray.labelling.export import export_labels

        return export_labels(self, out, overwrite=overwrite)

    def estimate(self, method: str = "auto") -> Estimate:
        """Estimate the model's accuracy on the pool.

        Parameters
        ----------
        method
            ``auto`` gives a 95% interval once a sample is labelled, and a guess until then. The
            others are ``guess``, ``mlp-ensemble``, ``mp``, ``mp*``, ``entropy``, ``temperature``,
            ``doc``, ``atc``, ``cott`` and ``random``.

        Returns
        -------
        Estimate
        """
        from tipray.accuracy.estimation import Estimator

        return Estimator(self).estimate(method)

    def estimate_by(self, column: str) -> dict[Any, Estimate]:
        """Estimate the accuracy for each value of a column.

        Parameters
        ----------
        column
            A column of the ranking. For ``prediction`` or ``class_name``, the accuracy of a value
            is that class's precision.

        Returns
        -------
        dict
            An `Estimate` for each value, in sorted order.
        """
        from tipray.accuracy.estimation import Estimator

        return Estimator(self, column).estimate_slices()

    def estimate_class_metrics(self) -> pa.Table:
        """Estimate each class's precision, recall and F1.

        Returns
        -------
        pyarrow.Table
            One row for each class, in index order: ``class_index``, ``class_name`` if known,
            ``predicted_count``, the estimated ``support``, and ``precision``, ``recall`` and
            ``f1``, each with ``_low`` and ``_high``. The bounds are null for a guess, and so is a
            metric that is undefined.
        """
        from tipray.accuracy.class_metrics import ClassMetricEstimator
        from tipray.accuracy.estimation import Estimator

        return ClassMetricEstimator(Estimator(self)).estimate_table()

    def estimate_metric(self, metric: str) -> MetricEstimate:
        """Estimate one class metric.

        Parameters
        ----------
        metric
            ``precision``, ``recall`` or ``f1`` for the macro average, or one of them with a class
            name or index, such as ``recall:fraud``.

        Returns
        -------
        MetricEstimate
        """
        from tipray.accuracy.class_metrics import ClassMetricEstimator
        from tipray.accuracy.estimation import Estimator
        from tipray.accuracy.metric import Metric

        return ClassMetricEstimator(Estimator(self)).estimate_metric(Metric.parse(metric, self))

    def estimate_confusion_matrix(self) -> pa.Table:
        """Estimate the confusion matrix of the pool.

        Returns
        -------
        pyarrow.Table
            One row for each nonzero cell: ``prediction``, ``label`` (-1 if no class fits), the
            estimated ``row_count``, and the ``labelled_count`` behind it.
        """
        from tipray.accuracy.class_metrics import ClassMetricEstimator
        from tipray.accuracy.estimation import Estimator

        return ClassMetricEstimator(Estimator(self)).estimate_confusion_matrix()

    def labels_needed(self, width: float) -> int:
        """Estimate how many more labels for the goal ``accuracy`` narrow the interval to `width`.

        Parameters
        ----------
        width
            The target for ``high - low``, such as 0.05.

        Returns
        -------
        int
        """
        from tipray.accuracy.estimation import Estimator

        return Estimator(self).estimate_required_labels(width)

    def find_threshold(self, precision: float) -> ThresholdResult:
        """Find the score at or below which predictions can be accepted without review.

        Parameters
        ----------
        precision
            The required fraction of correct predictions among the accepted rows, such as 0.99.

        Returns
        -------
        ThresholdResult
            It is verified by the labels of ``select(goal="threshold")``, and a guess until then.
        """
        from tipray.accuracy.estimation import Estimator
        from tipray.accuracy.threshold import ThresholdFinder

        return ThresholdFinder(Estimator(self)).find_threshold(precision)

    def evaluate(self, labels: Any, *, columns: Mapping[str, str] | None = None) -> Evaluation:
        """Measure the ranking against true labels.

        Parameters
        ----------
        labels
            A file or table with ids and labels, a directory with a subdirectory for each class,
            or an array in the pool's order.
        columns
            The roles of a table's columns, as for `add_labels`.

        Returns
        -------
        Evaluation
        """
        from tipray.accuracy.evaluation import evaluate_ranking

        return evaluate_ranking(self, labels, columns)

    def find_slices(self, limit: int = 10) -> pa.Table:
        """Find the groups of inputs with the most excess errors.

        Parameters
        ----------
        limit
            The maximum number of slices, up to 20.

        Returns
        -------
        pyarrow.Table
            One row a slice, worst first: ``slice`` (its number), ``description``, ``row_count``,
            ``error_rate``, ``low`` and ``high`` (a 95% interval, or null until the slice is
            sampled), ``excess_error_count``, ``sampled_count``, ``is_row_count_exact``, ``kind``
            and ``example_ids``.
        """
        from tipray.accuracy.estimation import Estimator
        from tipray.analysis.pool_analysis import PoolAnalysis
        from tipray.analysis.slices import tabulate_slices

        return tabulate_slices(PoolAnalysis(Estimator(self)), limit)

    def report(
        self, out: PathLike | None = None, *, suspects: int = 200, images: bool = True
    ) -> Report:
        """Create a self-contained HTML page about the run, in which a person can also label.

        Parameters
        ----------
        out
            The file to write. By default it is in the run's directory, if the run has one.
        suspects
            The number of likeliest errors to show.
        images
            Embed thumbnails of them.

        Returns
        -------
        Report
        """
        from tipray.report.page import create_report

        return create_report(self, out, suspects, images)

    def _repr_html_(self) -> str:
        from tipray.report.rendering import get_template_environment

        template = get_template_environment().get_template("run.html")
        finding = self.facts.findings.get("summary")
        return template.render(summary=repr(self), finding=finding, head=self.ranking(10))
