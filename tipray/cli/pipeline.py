"""The commands from data to a ranking: infer, fit, score and evaluate."""

from typing import Annotated

from cyclopts import Parameter

import tipray
from tipray.cli.common import (
    BoxFlags,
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
from tipray.ranking.registry import DEFAULT_METHOD, METHODS

PREVIEW_ROW_COUNT = 5
_METHOD_HELP = f"One of: {', '.join(METHODS)}. By default, {DEFAULT_METHOD}."
ColumnsOption = Annotated[
    str | None,
    Parameter(help="Column roles of a table, as ROLE=NAME pairs, such as id=ImageId,label=Class."),
]


def infer(
    *data: str,
    out: str,
    overwrite: OverwriteFlag = False,
    update: bool = False,
    columns: ColumnsOption = None,
    limit: LimitOption = None,
    as_json: JsonFlag = False,
    spec: ModelOptions = None,
    evidence: EvidenceOptions = None,
    compute: ComputeOptions = None,
) -> None:
    """Run a model once, and save its logits and features.

    Parameters
    ----------
    data
        Images, texts or rows: directories, globs, tables or WebDataset files; local or URIs.
    out
        The output directory, which fit and score accept as data.
    update
        Bring the finished outputs in --out up to date, inferring only new and changed inputs.
    """
    from tipray.filesystem.location import Location
    from tipray.store.outputs import read_outputs_manifest

    pool = tipray.infer(
        _require_data(data),
        spec,
        out=out,
        overwrite=overwrite,
        update=update,
        columns=_parse_columns(columns),
        limit=limit,
        evidence=evidence,
        compute=compute,
    )
    failed = read_outputs_manifest(Location.parse(out)).failed_count
    if as_json:
        print_json(
            {
                "out": out,
                "saved": pool.row_count - failed,
                "failed": failed,
                "skipped": pool.skipped_count,
            }
        )
        return
    print(
        f"Saved outputs for {pool.row_count - failed:,} inputs in {out}; {failed:,} failed, "
        f"{pool.skipped_count:,} files skipped."
    )
    print_next_command("score", out, "--out", "run")


def fit(
    *,
    train: list[str] | None = None,
    validation: list[str] | None = None,
    out: str,
    overwrite: OverwriteFlag = False,
    columns: ColumnsOption = None,
    limit: LimitOption = None,
    check_accuracy: Annotated[bool, Parameter(negative="--no-check-accuracy")] = True,
    as_json: JsonFlag = False,
    spec: ModelOptions = None,
    boxes: BoxFlags = None,
    evidence: EvidenceOptions = None,
    compute: ComputeOptions = None,
) -> None:
    """Fit a monitor on the model's correct and misclassified rows of labelled data.

    Parameters
    ----------
    train
        The model's training data: images in one subdirectory per class, or any data with labels.
    validation
        Labelled data that the model was not trained on.
    out
        The output directory for the monitor.
    check_accuracy
        Stop if the labels and predictions agree no better than chance.
    """
    monitor = tipray.fit(
        train,
        validation,
        model=spec,
        out=out,
        overwrite=overwrite,
        columns=_parse_columns(columns),
        limit=limit,
        check_accuracy=check_accuracy,
        evidence=evidence,
        compute=compute,
        **vars(boxes) if boxes else {},
    )
    if as_json:
        print_json({"out": out, "classes": monitor.origin.class_count, **monitor.splits})
        return
    print(f"Wrote {out}: {monitor}")
    print_next_command("score", "DATA", "--monitor", out, "--out", "run")


def score(
    *data: str,
    out: str,
    monitor: str | None = None,
    method: Annotated[str | None, Parameter(help=_METHOD_HELP)] = None,
    seed: int | None = None,
    overwrite: OverwriteFlag = False,
    update: bool = False,
    keep_labels: bool = False,
    columns: ColumnsOption = None,
    limit: LimitOption = None,
    as_json: JsonFlag = False,
    spec: ModelOptions = None,
    evidence: EvidenceOptions = None,
    compute: ComputeOptions = None,
) -> None:
    """Rank a pool from the most likely error to the least likely.

    Parameters
    ----------
    data
        Images, texts, table rows or saved outputs: paths, globs or URIs. A run directory gives its
        outputs.
    out
        The output directory for the run. The same command resumes an interrupted one.
    monitor
        A monitor directory, from fit. It supplies the model if --model is left out.
    seed
        The random seed, for the methods that use one. By default, 0.
    update
        Infer only the inputs that are new or changed since the run in --out, and keep its labels.
    keep_labels
        With --overwrite or --update: changed saved outputs are for the same inputs.
    """
    run = tipray.score(
        _require_data(data),
        monitor,
        model=spec,
        method=method,
        out=out,
        overwrite=overwrite,
        update=update,
        keep_labels=keep_labels,
        columns=_parse_columns(columns),
        limit=limit,
        seed=seed,
        evidence=evidence,
        compute=compute,
    )
    facts = run.facts
    if as_json:
        counts = {
            name: getattr(facts, name)
            for name in ("method", "ranked", "failed", "skipped", "findings")
        }
        print_json({"out": out} | counts)
        return
    print_summary(run, out)
    print_next_command("report", out)


def print_summary(run: tipray.Run, out: str) -> None:
    facts = run.facts
    failed = f"{facts.failed:,} failed" + " (see failed.parquet)" * bool(facts.failed)
    print(
        f"Ranked {facts.ranked:,} inputs by {facts.method} into {out}; {failed}, "
        f"{facts.skipped:,} files skipped."
    )
    if summary := facts.findings.get("summary"):
        print(summary)
    rows = [
        (row["rank"], row["id"], row.get("class_name", row["prediction"]), f"{row['score']:.3f}")
        for row in run.ranking(PREVIEW_ROW_COUNT).to_pylist()
    ]
    print_table(("rank", "id", "prediction", "score"), rows)


def evaluate(
    run: str, /, *, labels: list[str], columns: ColumnsOption = None, as_json: JsonFlag = False
) -> None:
    """Measure a ranking against true labels.

    Parameters
    ----------
    run
        A run directory, from score.
    labels
        A file with id and label, images in one subdirectory per class, or any data with labels.
    """
    result = tipray.Run.open(run).evaluate(labels, columns=_parse_columns(columns))
    if as_json:
        print_json(result)
        return
    print(result.format_summary())
    metrics = {"ATPF": result.atpf, "APFD": result.apfd, "RAUC": result.rauc, "AUROC": result.auroc}
    print(
        f"{result.method}:",
        ", ".join(f"{name} {_format_metric(value)}" for name, value in metrics.items()),
    )
    rows = [
        (f"{budget:,}", f"{error_count:,}", _format_metric(result.rauc_by_budget[budget]))
        for budget, error_count in result.errors_found.items()
    ]
    print_table(("budget", "errors found", "RAUC"), rows)


def _format_metric(value: float | None) -> str:
    return "undefined" if value is None else f"{value:.4g}"


def _parse_columns(columns: str | None) -> dict[str, str]:
    from tipray.data.columns import parse_columns  # loads pyarrow

    return parse_columns(columns)


def _require_data(data: tuple[str, ...]) -> tuple[str, ...]:
    if not data:
        raise tipray.TiprayError("expected DATA: one or more paths, globs or URIs")
    return data
