"""`fit`: from labelled data to a monitor."""

from collections.abc import Mapping
from typing import Any, Literal

from tipray.core.errors import TiprayError
from tipray.core.options import BoxOptions, Compute, Evidence
from tipray.filesystem.location import PathLike
from tipray.models.model import ModelLike
from tipray.pipeline.clustering import fit_boxes
from tipray.pipeline.fit import build_monitor, read_labelled_splits
from tipray.pipeline.workspace import Workspace
from tipray.ranking.registry import DEFAULT_METHOD, fit_method
from tipray.store.monitor import MANIFEST_KIND, Monitor


def fit(
    train: Any = None,
    validation: Any = None,
    *,
    model: ModelLike = None,
    correct_clusters: int | None = None,
    error_clusters: int | None = None,
    tau: float = BoxOptions.tau,
    group_errors_by: Literal["true", "predicted"] = "true",
    outside: Literal["uncertain", "reject"] = "uncertain",
    seed: int = 0,
    out: PathLike | None = None,
    overwrite: bool = False,
    columns: Mapping[str, str] | None = None,
    limit: int | None = None,
    check_accuracy: bool = True,
    evidence: Evidence | None = None,
    compute: Compute | None = None,
) -> Monitor:
    """Fit a monitor on the model's correct and misclassified rows of labelled data.

    Parameters
    ----------
    train, validation
        The model's training data, and labelled held-out data, in any form that `score` accepts.
        Either may be None. Boxes are fitted on `train` if it is given. Rows of `validation` that
        are also in `train` are left out.
    model, columns, limit, evidence, compute
        See `score`.
    correct_clusters, error_clusters, tau, group_errors_by, outside, seed
        See ``BoxOptions``.
    out
        The output directory. By default the monitor stays in memory.
    overwrite
        Replace a finished monitor in `out`.
    check_accuracy
        Raise if the labels and predictions agree no better than chance.

    Returns
    -------
    Monitor

    Examples
    --------
    >>> import tipray
    >>> fit(validation=tipray.Outputs([[3.0, 0.0], [0.0, 2.0], [1.0, 0.5]], labels=[0, 1, 1]))
    Monitor(2 classes from logits; validation 3 rows, 66.7% right)
    """
    options = BoxOptions(correct_clusters, error_clusters, tau, group_errors_by, outside, seed)
    sources = {"train": train, "validation": validation}
    if train is None and validation is None:
        raise TiprayError("fit needs labelled data: pass `train=`, `validation=` or both")
    with Workspace(out, MANIFEST_KIND, overwrite, compute) as workspace:
        origin, splits = read_labelled_splits(
            workspace, sources, model, evidence, limit, check_accuracy, columns
        )
        workspace.lock_output_directory()
        boxes = fit_boxes(splits.get("train") or splits["validation"], options, workspace)
        monitor = build_monitor(origin, options, boxes, splits)
        if workspace.output_directory:
            fit_method(DEFAULT_METHOD, monitor)  # cached, so that the first `score` need not fit it
            monitor.write(workspace.output_directory)
        return monitor
