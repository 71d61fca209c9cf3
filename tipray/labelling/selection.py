"""Select the next batch to label, and record the selection."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from tipray.core.errors import TiprayError
from tipray.core.logging import get_logger
from tipray.core.options import check_at_least, check_choice
from tipray.filesystem.location import Location, PathLike
from tipray.labelling import image_export, label_files, label_studio, query_strategies
from tipray.labelling.label_index import LabelIndex, SelectionRecord
from tipray.labelling.sampling import SamplePlan, SamplingFrame, has_current_order
from tipray.ranking.mlp_ensemble.scorer import load_or_train_ensemble
from tipray.runs.stored_run import StoredRun
from tipray.store.records import SELECTIONS_DIRECTORY

logger = get_logger(__name__)

SAMPLE_GOALS = ("accuracy", "random")
THRESHOLD_GOAL = "threshold"
DIFFERENCE_GOAL = "difference"  # the goal of a draw by `compare`
GOALS = ("errors", "transfer", *SAMPLE_GOALS, THRESHOLD_GOAL)
# Intervals rest on these labels, so the labeller must not see the predictions.
BLIND_GOALS = (*SAMPLE_GOALS, THRESHOLD_GOAL, DIFFERENCE_GOAL)


@dataclass(frozen=True)
class RowSubset:
    """The rows in `rank_mask`. A draw from them records `key` and the JSON `definition`."""

    rank_mask: np.ndarray
    key: str
    definition: Mapping[str, Any] = field(default_factory=dict)


def select_batch(
    run: StoredRun,
    budget: int | None = None,
    *,
    goal: str = "errors",
    seed: int = 0,
    per_class: int | None = None,
    again: bool = False,
    out: PathLike | None = None,
    overwrite: bool = False,
    export_images: PathLike | None = None,
    subset: RowSubset | None = None,
    create_plan: Callable[[int], SamplePlan] | None = None,
) -> pa.Table:
    """Return the batch's ``id`` and, where inputs have one, ``uri``. See `Run.select`.

    `create_plan` takes the budget and returns the plan of a targeted sample.
    """
    check_choice((*GOALS, DIFFERENCE_GOAL) if again else GOALS, goal=goal)
    check_counts(budget=budget, per_class=per_class)
    check_at_least(0, seed=seed)
    if per_class and (goal != "errors" or again):
        raise TiprayError("only a new batch with `goal='errors'` can be capped by `per_class=`")
    if subset and (goal not in ("errors", *SAMPLE_GOALS) or create_plan):
        raise TiprayError(
            "`slice=` needs the goal accuracy, random or errors, and no `metric=`: "
            f"got `goal={goal!r}`"
        )
    target = label_files.check_output_file(out, overwrite)
    columns = label_files.get_template_columns(run)
    image_directory = image_export.check_export_directory(export_images, columns)
    if again:
        label_index = LabelIndex.from_run(run, columns=columns)
        batch = _get_pending_rows(label_index, goal, subset).select(columns)[:budget]
        _write_selection_file(run, _export_images(batch, image_directory), target)
        return batch

    budget = _get_default_budget(run, goal) if budget is None else int(budget)
    population_mask = subset.rank_mask if subset else None
    with run.records.lock_selections():
        label_index = LabelIndex.from_run(run)
        header = {"goal": goal, "seed": int(seed), "pool": label_index.pool_identity}
        if subset:
            header["subset"] = {"key": subset.key, "definition": subset.definition}
        if goal in BLIND_GOALS:
            plan = SamplePlan(population_mask, is_stratified=goal == "accuracy")
            plan = create_plan(budget) if create_plan else plan
            earlier_selections = _get_earlier_samples(label_index, goal, subset)
            frame = SamplingFrame.from_run(run, label_index, earlier_selections, plan)
            batch, record, design_header = frame.draw_sample(budget, seed, columns)
            header |= design_header
        else:
            excluded_mask = label_index.is_labelled | label_index.get_selected_mask(
                *GOALS, DIFFERENCE_GOAL
            )
            if goal == "errors":
                batch = query_strategies.select_likely_errors(
                    run, label_index, excluded_mask, budget, per_class, columns, population_mask
                )
            else:
                batch = query_strategies.select_most_uncertain(
                    run, label_index, excluded_mask, budget, columns
                )
            batch, record = batch.select(columns), batch.select(["id"])
        record_selection(run, batch, record, header, target, image_directory)
    if len(batch) < budget:
        reason = "the cap on each class allows" if per_class else "were left to select"
        logger.info(f"Selected {len(batch):,} inputs, not {budget:,}: all that {reason}.")
    return batch


def resolve_goal(
    goal: str | None, *, metric: str | None, precision: float | None, has_subset: bool = False
) -> str:
    """Return `goal`, or by default the goal that the other parameters of `Run.select` imply."""
    if goal is not None:
        return goal
    if precision is not None:
        return THRESHOLD_GOAL
    return "accuracy" if metric is not None or has_subset else "errors"


def check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and not isinstance(count, int | np.integer):
            raise TiprayError(f"{name} must be a whole number, got {count!r}")
    check_at_least(1, **counts)


def get_accuracy_selections(
    label_index: LabelIndex, subset_key: str | None = None
) -> list[SelectionRecord]:
    """Return the random samples of the whole pool, and those of the subset `subset_key`."""
    return [
        selection
        for selection in label_index.selections
        if selection.goal in SAMPLE_GOALS
        and selection.sample
        and (
            "subset" not in selection.header
            # Under another ranking, the same key may stand for other rows.
            or (
                selection.header["subset"]["key"] == subset_key
                and has_current_order(selection, label_index)
            )
        )
    ]


def record_selection(
    run: StoredRun,
    batch: pa.Table,
    record: pa.Table,
    header: dict[str, Any],
    target: Location | None,
    image_directory: Location | None = None,
) -> None:
    """Append `record` to the run, and then write `batch` to `target`."""
    if not len(batch):
        raise TiprayError(
            "no input is left to select: each is labelled or was selected before "
            "(`again=True` repeats those without a label)"
        )
    batch = _export_images(batch, image_directory)
    # A file without its record would be labelled, and then never count as a sample.
    run.records.append(SELECTIONS_DIRECTORY, record, header)
    try:
        _write_selection_file(run, batch, target)
    except (OSError, TiprayError) as error:
        raise TiprayError(
            f"{error}. The selection is recorded: to write it, select with "
            f"`goal={header['goal']!r}` `again=True`"
        ) from error


def _get_earlier_samples(
    label_index: LabelIndex, goal: str, subset: RowSubset | None
) -> list[SelectionRecord]:
    """Return the samples of the same population, whose unlabelled rows are not drawn again."""
    if goal == THRESHOLD_GOAL:
        return []  # its test needs a simple random sample of all unlabelled rows
    selections = get_accuracy_selections(label_index, subset.key if subset else None)
    return [item for item in selections if ("subset" in item.header) == bool(subset)]


def _export_images(batch: pa.Table, directory: Location | None) -> pa.Table:
    return image_export.export_images(batch, directory) if directory else batch


def _write_selection_file(run: StoredRun, batch: pa.Table, target: Location | None) -> None:
    if target and target.suffix == label_studio.FILE_SUFFIX:
        label_studio.write_tasks(run, batch["id"], target)
    else:
        label_files.write_label_template(target, batch)


def _get_default_budget(run: StoredRun, goal: str) -> int:
    if goal != "transfer":
        raise TiprayError(f"`goal={goal!r}` needs `budget=`, the number of inputs to select")
    transfer_percent = load_or_train_ensemble(run.monitor).options.transfer_percent
    return max(math.ceil(run.facts.ranked * transfer_percent / 100), 1)


def _get_pending_rows(label_index: LabelIndex, goal: str, subset: RowSubset | None) -> pa.Table:
    """Return the unlabelled rows that were selected for `goal`, in order of selection."""
    indices = label_index.get_pending_indices(*(SAMPLE_GOALS if goal == "accuracy" else [goal]))
    if subset:
        indices = indices[subset.rank_mask[label_index.rank_indices[indices]]]
    if not len(indices):
        raise TiprayError(f"no input that was selected with `goal={goal!r}` lacks a label")
    return label_index.table.take(indices)
