"""The commands that select inputs and add their labels: select and label."""

from typing import Literal

import tipray
from tipray.cli.common import (
    JsonFlag,
    OverwriteFlag,
    print_json,
    print_next_command,
    quote_argument,
)
from tipray.cli.messages import escape_control_characters


def select(
    run: str,
    /,
    *,
    out: str,
    budget: int | None = None,
    goal: Literal["errors", "accuracy", "threshold", "transfer", "random", "difference"]
    | None = None,
    metric: str | None = None,
    precision: float | None = None,
    slice: str | None = None,
    per_class: int | None = None,
    again: bool = False,
    seed: int = 0,
    export_images: str | None = None,
    overwrite: OverwriteFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Select the next inputs to label.

    Parameters
    ----------
    run
        A run directory, from score.
    out
        A CSV file to write, with id, uri and an empty label. A .json gets Label Studio tasks.
    budget
        The number of inputs.
    goal
        errors (the default): the likeliest errors. accuracy: a sample whose labels give
        intervals. threshold: a sample that verifies a threshold. transfer: the query that
        retrains mlp-ensemble. random: a simple random sample. difference: with --again, the
        disagreements that compare drew.
    metric
        For the goal accuracy, the metric whose interval should be narrowest: precision, recall
        or f1 for the macro average, or with a class, such as recall:fraud.
    precision
        For the goal threshold, the precision to verify, such as 0.99.
    slice
        Select from one slice only: its number in the output of slices. The default goal is then
        accuracy.
    per_class
        The maximum number of inputs of one predicted class, for the goal errors.
    again
        Select nothing new: list the inputs selected for this goal that have no label yet.
    seed
        The seed of a sample.
    export_images
        A new directory for copies of the images, which the file's uri then names.
    """
    from tipray.labelling.selection import resolve_goal

    resolved_goal = resolve_goal(
        goal, metric=metric, precision=precision, has_subset=slice is not None
    )
    ids = tipray.Run.open(run).select(
        budget,
        goal=resolved_goal,
        metric=metric,
        precision=precision,
        slice=slice,
        seed=seed,
        per_class=per_class,
        again=again,
        out=out,
        overwrite=overwrite,
        export_images=export_images,
    )
    if as_json:
        print_json({"out": out, "goal": resolved_goal, "selected": len(ids)})
        return
    print_labelling_instructions(len(ids), run, out)


def print_labelling_instructions(count: int, run: str, out: str) -> None:
    name = escape_control_characters(out)
    if out.lower().endswith(".json"):
        print(f"Wrote {count:,} tasks to {name}, and their labelling interface to {name}.xml.")
        print("Give both to a Label Studio project, and export its annotations as JSON.")
        print_next_command("label", run, "EXPORT.json")
        return
    print(
        f"Wrote {count:,} inputs to {name}. Fill in `label` with a class, or `none` if none fits."
    )
    print("Or label them in a browser: tipray report", quote_argument(run))
    print_next_command("label", run, out)


def label(
    run: str,
    file: str | None = None,
    /,
    *,
    columns: str | None = None,
    export: str | None = None,
    overwrite: bool = False,
    as_json: JsonFlag = False,
) -> None:
    """Add labels to a run, or export those that it has.

    Parameters
    ----------
    run
        A run directory, from score.
    file
        CSV or Parquet with id and label, or Label Studio's export. A later label for an input
        corrects the earlier one.
    columns
        Column roles of a table, as ROLE=NAME pairs, such as id=ImageId,label=Class.
    export
        Write the run's labels: CSV or Parquet for another run, or .npz with the outputs, for fit.
    overwrite
        Replace the file at --export.
    """
    from tipray.data.columns import parse_columns
    from tipray.labelling.selection import THRESHOLD_GOAL
    from tipray.store.records import SELECTIONS_DIRECTORY

    if (file is None) == (export is None):
        raise tipray.TiprayError("give either a file of labels to add, or --export FILE")
    opened_run = tipray.Run.open(run)
    if export is not None:
        count = opened_run.export_labels(export, overwrite=overwrite)
        if as_json:
            print_json({"out": export, "labels": count})
        else:
            print(f"Wrote {count:,} labels to {escape_control_characters(export)}.")
        return
    summary = opened_run.add_labels(file, columns=parse_columns(columns))
    if as_json:
        print_json(summary)
        return
    print(summary)
    selections = opened_run.records.read(SELECTIONS_DIRECTORY)
    if selections and (header := selections[-1].header)["goal"] == THRESHOLD_GOAL:
        print_next_command("threshold", run, "--precision", header["precision"])
    elif selections and "metric" in header:
        print_next_command("estimate", run, "--class-metrics")
    else:
        print_next_command("estimate", run)
