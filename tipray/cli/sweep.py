"""The `sweep` command."""

from typing import Annotated, Literal

from cyclopts import Group, Parameter

import tipray
from tipray.cli.common import (
    ComputeOptions,
    EvidenceOptions,
    JsonFlag,
    LimitOption,
    ModelOptions,
    OverwriteFlag,
    print_json,
    print_next_command,
    print_table,
)
from tipray.cli.pipeline import ColumnsOption
from tipray.sweeps.options import Space, Strategy

SpaceOptions = Annotated[Space | None, Parameter(name="*", group=Group("Values", sort_key=0))]
PREVIEW_TRIAL_COUNT = 5
METRIC_TITLES = {"atpf": "ATPF", "miss": "Accuracy miss in points"}


def sweep(
    *,
    train: list[str] | None = None,
    validation: list[str] | None = None,
    pools: list[str] | None = None,
    out: str,
    method: Literal["deepfpc", "deepabstraction", "mlp-ensemble"] = "deepfpc",
    search: Literal["grid", "random", "optuna"] = "grid",
    trials: int | None = None,
    early_stopping: Annotated[bool, Parameter(negative="--no-early-stopping")] = True,
    seed: int = 0,
    group_errors_by: Literal["true", "predicted"] = "true",
    outside: Literal["uncertain", "reject"] = "uncertain",
    overwrite: OverwriteFlag = False,
    columns: ColumnsOption = None,
    limit: LimitOption = None,
    check_accuracy: Annotated[bool, Parameter(negative="--no-check-accuracy")] = True,
    as_json: JsonFlag = False,
    space: SpaceOptions = None,
    spec: ModelOptions = None,
    evidence: EvidenceOptions = None,
    compute: ComputeOptions = None,
) -> None:
    """Find a method's best options, fit a monitor with them, and compare it with auto.

    Parameters
    ----------
    train
        The model's training data, with labels.
    validation
        Labelled data that the model was not trained on.
    pools
        Labelled pools to evaluate on, one for each path. By default --validation.
    out
        The directory for the trials, heat map and monitor. Repeat the command to resume.
    method
        mlp-ensemble is evaluated by the error of its accuracy estimate, and the others by ATPF.
    search
        grid tries every combination, random a random subset, and optuna uses the TPE sampler.
    trials
        The number of combinations that random and optuna try. By default 24.
    early_stopping
        For mlp-ensemble: stop poor trials after a fraction of their training steps (ASHA).
    seed
        The seed for the search, the split of the labelled data, and k-means.
    group_errors_by
        As for fit.
    outside
        As for fit.
    check_accuracy
        As for fit.
    """
    from tipray.data.columns import parse_columns  # loads pyarrow

    result = tipray.sweep(
        train,
        validation,
        out=out,
        pools=pools or (),
        method=method,
        space=space,
        strategy=Strategy(search, trials, early_stopping, seed),
        group_errors_by=group_errors_by,
        outside=outside,
        model=spec,
        overwrite=overwrite,
        columns=parse_columns(columns),
        limit=limit,
        check_accuracy=check_accuracy,
        evidence=evidence,
        compute=compute,
    )
    monitor, rows = result.monitor.location, result.trials.to_pylist()
    if as_json:
        summary = {"out": out, "monitor": str(monitor), "trials": len(rows), "best": result.best}
        summary["recommended_method"] = result.recommended_method
        summary["recommended_estimator"] = result.recommended_estimator
        print_json(summary | result.report)
        return
    stopped_count = sum(row.pop("stopped_early") for row in rows)
    print(f"Wrote {len(rows):,} trials to {out}; {stopped_count:,} stopped early. The best:")
    best_rows = rows[: min(PREVIEW_TRIAL_COUNT, len(rows) - stopped_count)]
    print_table(list(rows[0]), ([f"{value:.4g}" for value in row.values()] for row in best_rows))
    for metric, values in result.report.items():
        comparison = ", ".join(f"{name} {value:.2f}" for name, value in values.items())
        print(f"{METRIC_TITLES[metric]} on the test split: {comparison}.")
    print(f"Recommended method: {result.recommended_method}, with the highest ATPF.")
    options = ["--monitor", monitor, "--method", result.recommended_method, "--out", "run"]
    print_next_command("score", "DATA", *options)
    if estimator := result.recommended_estimator:
        print(f"Recommended estimator: {estimator}, with the smallest miss.")
        print_next_command("estimate", "run", "--method", estimator)
