"""The command that finds where a model fails."""

from typing import Any

import tipray
from tipray.cli.common import JsonFlag, print_json, print_next_command, print_table
from tipray.cli.messages import escape_control_characters

PRINTED_EXAMPLE_COUNT = 3


def slices(run: str, /, *, limit: int = 10, as_json: JsonFlag = False) -> None:
    """Find the groups of inputs with the most excess errors, and describe drift.

    Parameters
    ----------
    run
        A run directory, from score.
    limit
        The maximum number of slices to list, up to 20.
    """
    from tipray.accuracy.estimation import Estimator
    from tipray.analysis.pool_analysis import PoolAnalysis
    from tipray.analysis.slices import tabulate_slices

    analysis = PoolAnalysis(Estimator(tipray.Run.open(run)))
    rows = tabulate_slices(analysis, limit).to_pylist()
    drift = [
        {"description": group.description, "fraction": group.fraction}
        for group in analysis.drift_groups
    ]
    if as_json:
        print_json({"slices": rows, "drift": drift})
        return
    for group in analysis.drift_groups:
        print(f"Drift: {escape_control_characters(group.description)}.")
    if not rows:
        print("No group of inputs has significantly more errors than the rest.")
        return
    header = ("slice", "inputs", "error rate", "95% interval", "excess errors", "description")
    print_table(header, map(_format_row, rows))
    for row in rows[:PRINTED_EXAMPLE_COUNT]:
        examples = ", ".join(map(str, row["example_ids"][:PRINTED_EXAMPLE_COUNT]))
        print(f"Examples of slice {row['slice']}: {escape_control_characters(examples)}")
    print_next_command("select", run, "--slice", 1, "--budget", 50, "--out", "slice.csv")


def _format_row(row: dict[str, Any]) -> tuple[Any, ...]:
    return (
        row["slice"],
        f"{'' if row['is_row_count_exact'] else 'about '}{row['row_count']:,}",
        f"{row['error_rate']:.0%}",
        "a guess" if row["low"] is None else f"{row['low']:.0%} to {row['high']:.0%}",
        f"{row['excess_error_count']:,.0f}",
        row["description"],
    )
