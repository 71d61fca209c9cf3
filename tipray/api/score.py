"""`score`: from a pool to a run."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tipray.api.run import Run
from tipray.core.fingerprint import compute_fingerprint
from tipray.core.logging import get_logger
from tipray.core.options import Compute, Evidence
from tipray.data.columns import parse_columns
from tipray.data.pool import Pool
from tipray.filesystem.location import PathLike
from tipray.models.model import ModelLike
from tipray.pipeline import rank
from tipray.pipeline.duplicates import find_duplicates
from tipray.pipeline.score import resolve_model, score_inputs, score_saved_outputs
from tipray.pipeline.stored_opinion import join_stored_opinion
from tipray.pipeline.workspace import Workspace
from tipray.ranking.method import ReportingScorer, reports_duplicates
from tipray.ranking.registry import DEFAULT_METHOD, check_method, fit_method
from tipray.readers.class_files import resolve_spec_classes
from tipray.runs.commit import commit_run
from tipray.store.manifest import get_staging_directory
from tipray.store.monitor import Monitor
from tipray.store.run_manifest import MANIFEST_KIND, RANKING_FILE, RunMetadata

logger = get_logger(__name__)


def score(
    data: Any,
    monitor: Monitor | PathLike | None = None,
    *,
    model: ModelLike = None,
    method: str | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    update: bool = False,
    keep_labels: bool = False,
    columns: Mapping[str, str] | None = None,
    limit: int | None = None,
    seed: int | None = None,
    evidence: Evidence | None = None,
    compute: Compute | None = None,
) -> Run:
    """Rank a pool from the most likely error to the least likely. Its labels are never read.

    Parameters
    ----------
    data
        Images, texts, table rows or saved outputs: paths, globs or URIs, ``Outputs``, a data frame
        or a ``ray.data.Dataset``.
    monitor
        The result of `fit`, or its directory. Methods that use only confidence need none.
    model
        For inputs: a spec such as ``"timm:resnet18"``, a ``ModelSpec`` or a ``Model``. By default,
        the monitor's.
    method
        The ranking method. By default, ``auto``.
    out
        The output directory. Repeating an interrupted call resumes it. By default the run stays
        in memory.
    overwrite
        Replace a finished run in `out`. Inputs that are still in the pool keep their labels.
    update
        Replace a finished run in `out`, inferring only new and changed inputs. `monitor`, `model`,
        `method`, `columns`, `seed` and `evidence` default to that run's.
    keep_labels
        State that saved outputs which differ from that run's are for the same inputs.
    columns
        The column that fills each role in a table, such as ``{"id": "ImageId"}``.
    limit
        Use only this many rows, from the start of the pool.
    seed
        The random seed, for the methods that use one. By default, 0.
    evidence
        What inference saves beside the logits. By default, what the monitor has.
    compute
        Where and how the work runs.

    Returns
    -------
    Run

    Examples
    --------
    >>> import tipray
    >>> run = score(tipray.Outputs([[4.0, 0.0], [0.1, 0.2]]), method="gini")
    >>> run.ranking()["id"].to_pylist()
    [1, 0]
    """
    check_method(method or DEFAULT_METHOD)
    if monitor is not None and not isinstance(monitor, Monitor):
        monitor = Monitor.open(monitor)
    with Workspace(out, MANIFEST_KIND, overwrite, compute, update=update) as workspace:
        directory = workspace.output_directory
        previous = Run.open(directory) if directory and update and workspace.is_finished else None
        if previous:
            monitor, method = monitor or previous.monitor, method or previous.facts.method
            columns = columns or previous.column_roles
            seed = previous.facts.seed if seed is None else seed
        method, seed, columns = method or DEFAULT_METHOD, int(seed or 0), parse_columns(columns)
        model = resolve_spec_classes(model, columns)
        source = workspace.open_data(
            data,
            model,
            monitor.origin if monitor else previous.facts.origin if previous else None,
            columns=columns,
            limit=limit,
        )
        task = rank.ScoringTask(
            fit_method(method, monitor, seed),
            workspace.work_directory,
            compute_fingerprint(method, seed, columns, monitor and monitor.fingerprint),
        )
        if isinstance(source, Pool):
            if previous and not source.origin.classes:
                source = _inherit_class_names(source, previous)
            source = join_stored_opinion(source, evidence)
            scored = score_saved_outputs(workspace, source, task, monitor, model)
        else:
            if previous and not (monitor and monitor.origin.spec.model):
                model = resolve_model(model, previous.facts.origin.spec, str(directory))
            scored = score_inputs(workspace, source, task, monitor, model, evidence)

        pool, scorer, results = scored.pool, scored.scorer, scored.results
        failed, classes = rank.collect_failed_rows(results), pool.origin.classes
        counts = pool.row_count - len(failed), len(failed), pool.skipped_count
        findings = scorer.findings if isinstance(scorer, ReportingScorer) else {}
        run = Run(
            RunMetadata(method, seed, pool.origin, *counts, findings),
            pool=pool,
            monitor=monitor,
            scorer=scorer,
            keep_alive=workspace.temporary_directory,
        )
        spills = [result.scores for result in results if result.ranked_count]
        duplicates = find_duplicates(pool, spills) if reports_duplicates(scorer) else None
        if directory is None:
            tables = [spill.read() for spill in spills]
            run.set_result_tables(rank.rank_tables(tables, classes, duplicates), failed)
        else:
            ranking_location = get_staging_directory(directory) / RANKING_FILE
            commit_run(
                run,
                directory,
                rank.write_ranking(results, classes, duplicates, ranking_location, scored.mapper),
                failed,
                outputs=scored.outputs,
                columns=columns,
                skipped_paths=workspace.skipped_paths,
                keep_labels=keep_labels,
            )
    if monitor and (fitted_count := int(run.find_monitor_rows().sum())):
        logger.warning(
            f"The monitor was fitted on {fitted_count:,} of the {run.facts.ranked:,} ranked rows. "
            "`evaluate` leaves them out."
        )
    return run


def _inherit_class_names(pool: Pool, previous: Run) -> Pool:
    """Return `pool` with the class names of the run that it updates, if it has as many classes."""
    origin = previous.facts.origin
    if origin.class_count != pool.origin.class_count:
        return pool
    return replace(pool, origin=replace(pool.origin, classes=origin.classes))
