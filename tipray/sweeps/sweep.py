"""`sweep`: search a method's options on labelled data, and fit a monitor with the best."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, Literal

import pyarrow as pa

from tipray.core.errors import TiprayError
from tipray.core.fingerprint import compute_fingerprint
from tipray.core.logging import get_logger
from tipray.core.options import BoxOptions, Compute, Evidence
from tipray.core.progress import track_progress
from tipray.engine.executor import Executor
from tipray.filesystem.location import Location, PathLike
from tipray.models.model import ModelLike
from tipray.pipeline.clustering import BoxFitter, fit_boxes
from tipray.pipeline.fit import build_monitor, read_labelled_splits
from tipray.pipeline.labelled_pool import LabelledPool
from tipray.pipeline.workspace import WORK_DIRECTORY, Workspace
from tipray.ranking.method import Scorer
from tipray.ranking.mlp_ensemble.options import EnsembleOptions
from tipray.ranking.mlp_ensemble.scorer import EnsembleScorer
from tipray.ranking.registry import DEFAULT_METHOD
from tipray.store.manifest import write_manifest, write_table
from tipray.store.monitor import SPLITS, Monitor
from tipray.sweeps.box_trials import BOX_SCORERS, BoxObjective, scan_each_value
from tipray.sweeps.ensemble_trials import (
    DEFAULT_OPTIONS_KEY,
    EnsembleObjective,
    get_training_stages,
)
from tipray.sweeps.heat_map import render_heat_map
from tipray.sweeps.held_out import (
    choose_evaluation_pools,
    create_evaluation_splits,
    remove_test_rows,
)
from tipray.sweeps.options import ENSEMBLE_METHOD, ParameterGrid, Space, Strategy, TrialParameters
from tipray.sweeps.recommendation import choose_method, compare_rankings
from tipray.sweeps.search import Search, Trial

logger = get_logger(__name__)

MANIFEST_KIND = "sweep"
TRIALS_FILE, HEAT_MAP_FILE, MONITOR_DIRECTORY = "trials.parquet", "heat-map.svg", "monitor"
type Report = dict[str, dict[str, float]]


@dataclass(frozen=True)
class SweepResult:
    """The result of `sweep`.

    Attributes
    ----------
    best
        The options of the best trial on the selection split.
    report
        By metric, the value on the test split for the best trial (``best``) and for other methods.
        The metrics are ``atpf`` and, for ``mlp-ensemble``, ``miss``.
    trials
        One row for each trial, best first.
    monitor
        The monitor, fitted with `best`.
    recommended_method
        The `method` for `score` that had the highest ATPF in `report`.
    recommended_estimator
        For ``mlp-ensemble``, the `method` for `Run.estimate` that had the lowest miss in `report`.
        Otherwise None.
    """

    best: TrialParameters
    report: Report
    trials: pa.Table
    monitor: Monitor
    recommended_method: str
    recommended_estimator: str | None


def sweep(
    train: Any = None,
    validation: Any = None,
    *,
    out: PathLike,
    pools: Sequence[Any] = (),
    method: str = "deepfpc",
    space: Space | None = None,
    strategy: Strategy | None = None,
    group_errors_by: Literal["true", "predicted"] = "true",
    outside: Literal["uncertain", "reject"] = "uncertain",
    model: ModelLike = None,
    overwrite: bool = False,
    columns: Mapping[str, str] | None = None,
    limit: int | None = None,
    check_accuracy: bool = True,
    evidence: Evidence | None = None,
    compute: Compute | None = None,
) -> SweepResult:
    """Find a method's best options, fit a monitor with them, and compare it with `auto`.

    Parameters
    ----------
    train, validation, group_errors_by, outside
        See `fit`.
    model, columns, limit, check_accuracy, evidence, compute
        See `fit`.
    out
        The output directory. Repeat an interrupted call to resume it.
    pools
        Labelled pools to evaluate on, each with the same weight. By default `validation`.
    method
        ``deepfpc`` or ``deepabstraction``, evaluated by ATPF, or ``mlp-ensemble``, evaluated by
        the absolute error of its accuracy estimate.
    space
        The values to try.
    strategy
        The search algorithm, its budget and the seed.
    overwrite
        Replace a finished sweep in `out`.

    Returns
    -------
    SweepResult
    """
    strategy = strategy or Strategy()
    base_options = BoxOptions(group_errors_by=group_errors_by, outside=outside, seed=strategy.seed)
    grid = (space or Space()).build_grid(method)
    _check_grid(grid, method)
    if validation is None and (method == ENSEMBLE_METHOD or train is None or not len(pools)):
        raise TiprayError("a sweep needs held-out labelled data: pass `validation=`")
    inputs = {"train": train, "validation": validation}
    inputs |= {f"pool-{number}": pool for number, pool in enumerate(pools, 1)}
    with Workspace(out, MANIFEST_KIND, overwrite, compute) as workspace:
        origin, splits = read_labelled_splits(
            workspace, inputs, model, evidence, limit, check_accuracy, columns
        )
        fit_name = "train" if "train" in splits and method != ENSEMBLE_METHOD else "validation"
        fit_data, evaluation_pools = choose_evaluation_pools(splits, fit_name, strategy.seed)
        selection_splits, test_splits = zip(
            *(create_evaluation_splits(data, strategy.seed) for data in evaluation_pools),
            strict=True,
        )
        workspace.lock_output_directory()
        directory = workspace.get_writable_directory()
        cache_directory = _get_cache_directory(directory, splits, base_options, method)
        search = Search(
            grid, strategy, cache_directory / compute_fingerprint(method, grid, asdict(strategy))
        )
        monitor_splits = {name: splits[name] for name in SPLITS if name in splits}
        box_data = next(iter(monitor_splits.values()))
        best_scorer: Scorer
        if method == ENSEMBLE_METHOD:
            stages = get_training_stages(strategy.early_stopping)
            training_batch = fit_data.draw_reference_sample(strategy.seed)
            objective = EnsembleObjective(training_batch, selection_splits, stages, cache_directory)
            best = _run_trials_on_tune(search, objective, workspace.executor)
            best_scorer = EnsembleScorer(objective.load_or_train_ensemble(best, stages[-1]))
            options, boxes = base_options, fit_boxes(box_data, base_options, workspace)
        else:
            fitter = BoxFitter(fit_data, group_errors_by, workspace)
            scans = scan_each_value(
                fitter, search.candidates, base_options, selection_splits, cache_directory
            )
            best = _run_trials(search, BoxObjective(method, outside, scans, selection_splits))
            options = replace(base_options, **best)
            boxes = fitter.fit(options)
            best_scorer = BOX_SCORERS[method](boxes, outside)
            if fit_data is not box_data:
                boxes = fit_boxes(box_data, options, workspace)

        monitor = test_monitor = build_monitor(origin, options, boxes, monitor_splits)
        monitor.settings = {ENSEMBLE_METHOD: best} if method == ENSEMBLE_METHOD else {}
        if validation is not None:  # `auto` is fitted on it, so it must lose the test rows
            remaining = remove_test_rows(splits["validation"], evaluation_pools, test_splits)
            if (remaining.labels != splits["validation"].labels).any():
                test_monitor_splits = monitor_splits | {"validation": remaining}
                test_monitor = build_monitor(origin, options, boxes, test_monitor_splits)
        comparison = compare_rankings(best_scorer, test_monitor, test_splits, strategy.seed)
        report = {"atpf": comparison.atpf}
        if method == ENSEMBLE_METHOD:
            errors = objective.compute_test_errors(best, test_splits)
            report = {"miss": errors | {DEFAULT_METHOD: comparison.auto_absolute_error}} | report
        return _write_results(directory, method, search, report, monitor)


def _check_grid(grid: ParameterGrid, method: str) -> None:
    for name, values in grid.items():
        for value in values:
            (EnsembleOptions if method == ENSEMBLE_METHOD else BoxOptions)(**{name: value})


def _get_cache_directory(
    directory: Location, splits: dict[str, LabelledPool], options: BoxOptions, method: str
) -> Location:
    """Return the directory for fits and trials. Other data or options get another directory."""
    sources = {
        name: (data.pool.fingerprint, data.count_rows_and_errors()) for name, data in splits.items()
    }
    key = compute_fingerprint(sources, asdict(options), method == ENSEMBLE_METHOD)
    return directory / WORK_DIRECTORY / key


def _run_trials(search: Search, objective: BoxObjective) -> TrialParameters:
    """Run the remaining trials in this process, and return the best parameters.

    A box trial takes about a millisecond, which is far less than scheduling it on Tune.
    """
    with _track_trials(search):
        for parameters in iter(search.ask, None):
            search.tell(Trial(parameters, objective.compute_loss(parameters), False))
    return search.rank_trials()[0].parameters


def _run_trials_on_tune(
    search: Search, objective: EnsembleObjective, executor: Executor
) -> TrialParameters:
    """Run the remaining trials on Ray Tune, and return the best parameters."""
    with _track_trials(search):
        if search.remaining_count:
            core_count = max(int(executor.connect().get("CPU", 1)), 1)
            from tipray.engine.tuning import run_on_tune

            worker_count = executor.compute.actors or core_count
            run_on_tune(search, objective, worker_count, lambda *trial: search.tell(Trial(*trial)))
    return search.rank_trials()[0].parameters


@contextmanager
def _track_trials(search: Search) -> Iterator[None]:
    if search.trials:
        logger.info(f"Reusing {len(search.trials):,} of {search.budget:,} stored trials.")
    with track_progress("Sweeping", search.remaining_count, "trials") as advance:
        search.on_trial = partial(advance, 1)
        yield


def _write_results(
    directory: Location, method: str, search: Search, report: Report, monitor: Monitor
) -> SweepResult:
    ranked_trials = search.rank_trials()
    metric, title = (
        ("miss", "Accuracy miss in points") if method == ENSEMBLE_METHOD else ("atpf", "ATPF")
    )
    columns = {name: [trial.parameters[name] for trial in ranked_trials] for name in search.grid}
    columns[metric] = [abs(trial.loss) for trial in ranked_trials]
    columns["stopped_early"] = [trial.stopped_early for trial in ranked_trials]
    table = pa.table(columns)
    write_manifest(directory, MANIFEST_KIND)
    write_table(directory / TRIALS_FILE, table)
    heat_map = render_heat_map(
        ranked_trials, search.grid, f"{title} of {method}, on the selection split"
    )
    (directory / HEAT_MAP_FILE).write_bytes(heat_map.encode())
    monitor.save(directory / MONITOR_DIRECTORY, overwrite=True)
    atpf_losses = {name: -atpf for name, atpf in report["atpf"].items()}
    recommended_method, recommended_estimator = choose_method(atpf_losses, method), None
    if "miss" in report:  # the monitor stores the best options, so the defaults are no candidate
        errors = {
            name: miss for name, miss in report["miss"].items() if name != DEFAULT_OPTIONS_KEY
        }
        recommended_estimator = choose_method(errors, method)
    best = ranked_trials[0].parameters
    summary = {"method": method, "best": best, "report": report} | asdict(search.strategy)
    recommendations = {
        "recommended_method": recommended_method,
        "recommended_estimator": recommended_estimator,
    }
    write_manifest(directory, MANIFEST_KIND, summary | recommendations)
    return SweepResult(best, report, table, monitor, recommended_method, recommended_estimator)
