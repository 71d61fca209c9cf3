"""The tables of docs/replication.md. Each replaces the text between its two HTML comments."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from benchmarks.replication import papers
from benchmarks.replication.results import Column, Results
from benchmarks.replication.settings import DOCS_DIRECTORY, Settings

PAGE = "replication.md"
ACCURACY = "model's accuracy"
DIAGNOSTICS = ("deepabstraction, true label", "deepfpc, true label")
MISSING = "-"


def _format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] + ["--:"] * (len(header) - 1), *rows]
    return "\n".join("| " + " | ".join(line).replace("*", r"\*") + " |" for line in lines)


def _format_mean(values: Sequence[float]) -> str:
    """Format the mean over seeds, and the standard deviation unless it rounds to 0."""
    if not len(values):
        return MISSING
    deviation = f"{np.std(values, ddof=1):.1f}" if len(values) > 1 else "0.0"
    return f"{np.mean(values):.1f}" + f" ± {deviation}" * (deviation != "0.0")


def _format_title(column: Column) -> str:
    return f"{Path(column[0].rpartition(':')[0] or column[0]).name} {column[1]}"


def _get_paper_experiment(column: Column) -> str | None:
    return papers.COUNTERPARTS.get(column[0].rpartition(":")[0], {}).get(column[1])


def _format_paper_atpf(letter: str, row: str) -> str:
    values = papers.ACCURACY if row == ACCURACY else papers.ATPF.get(row)
    return f"{values[papers.EXPERIMENTS.index(letter)]:.1f}" if values else MISSING


def _format_atpf_table(results: Results, columns: list[Column], rows: Sequence[str]) -> str:
    """Format each of `columns`, followed by the paper's nearest experiment if there is one."""
    cells = {}
    for column in columns:
        cells[column, _format_title(column)] = [
            _format_mean(results.get_values("atpf", column, row)) for row in rows
        ]
        if letter := _get_paper_experiment(column):
            cells[column, f"paper, {letter}"] = [
                _format_paper_atpf(letter, row.removesuffix(", true label")) for row in rows
            ]
    return _format_table(
        ["ATPF", *(title for _, title in cells)], zip(rows, *cells.values(), strict=True)
    )


def format_ranking(results: Results, saved: bool) -> str:
    columns = results.get_columns("atpf", saved=saved)
    rows = [
        row for row in results.get_row_names("atpf", columns) if saved or row not in DIAGNOSTICS
    ]
    return _format_atpf_table(results, columns, sorted(rows, key=lambda row: row != ACCURACY))


def format_true_label(results: Results) -> str:
    rows = ["gini", "deepabstraction", DIAGNOSTICS[0], "deepfpc", DIAGNOSTICS[1]]
    return _format_atpf_table(results, results.get_columns("atpf", saved=False), rows)


def format_similarity(results: Results) -> str:
    from scipy.stats import spearmanr

    def format_correlations(points: list[tuple[float, ...]]) -> str:
        if len(points) < 3:
            return "too few models"
        compactness, separability, atpf, lead = zip(*points, strict=True)
        return "; ".join(
            f"{name} with ATPF {spearmanr(values, atpf).statistic:+.2f}, and with the lead "
            f"{spearmanr(values, lead).statistic:+.2f}"
            for name, values in {"diagonal": compactness, "off-diagonal": separability}.items()
        )

    points, rows = [], []
    for subject, pool in results.get_columns("atpf"):
        if pool == "clean":
            fpc, gini = (
                results.compute_mean("atpf", (subject, pool), row) for row in ("deepfpc", "gini")
            )
            names = ("errors", "compactness", "separability")
            errors, *cosines = (
                results.compute_mean("similarity", (subject, "train"), row) for row in names
            )
            points.append((*cosines, fpc, fpc - gini))
            cells = (f"{value:.3f}" for value in cosines)
            rows.append([subject, f"{errors:,.0f}", *cells, f"{fpc:.1f}", f"{fpc - gini:+.1f}"])
    leads = np.subtract(papers.ATPF["deepfpc"], papers.ATPF["gini"])
    paper_points = list(zip(papers.COMPACTNESS, papers.SEPARABILITY, papers.ATPF["deepfpc"], leads))  # noqa: B905
    header = [
        "model",
        "errors fitted on",
        "diagonal",
        "off-diagonal",
        "DeepFPC's ATPF",
        "its lead over Gini",
    ]
    return (
        f"{_format_table(header, rows)}\n\nRank correlations:\n\n"
        f"- These {len(points)} models: {format_correlations(points)}.\n"
        f"- The paper's {len(paper_points)}: {format_correlations(paper_points)}."
    )


def format_active_learning(results: Results) -> str:
    columns = results.get_columns("active")

    def format_cell(column: Column, row: str) -> str:
        values, random_values = (
            results.get_values("active", column, name) for name in (row, "random")
        )
        lead = np.mean(values) - np.mean(random_values)
        return _format_mean(values) + f" ({lead:+.1f})" * (row != "random")

    rows = (
        [row, *(format_cell(column, row) for column in columns)]
        for row in results.get_row_names("active", columns)
    )
    return _format_table(["selected by", *map(_format_title, columns)], rows)


def format_timing(results: Results) -> str:
    columns = results.get_columns("timing")
    rows = (
        [row, *(f"{results.compute_mean('timing', column, row):.1f}" for column in columns)]
        for row in results.get_row_names("timing", columns)
    )
    return _format_table(["CPU milliseconds", *map(_format_title, columns)], rows)


def format_misses(results: Results, table: str, saved: bool) -> str:
    """Format one row for each pool, because there are more pools than estimators."""
    columns = results.get_columns(table, saved=saved)
    first = [ACCURACY, "mlp-ensemble", "random, 1%", "random, 10%"]
    names = list(dict.fromkeys(first + results.get_row_names(table, columns)))
    means = np.array(
        [[results.compute_mean(table, column, name) for name in names] for column in columns]
    )
    rows = [
        [
            _format_title(column),
            *(_format_mean(results.get_values(table, column, name)) for name in names),
        ]
        for column in columns
    ]
    overall = [["mean", *(f"{value:.1f}" for value in means.mean(axis=0))]]
    return _format_table(["pool", *names], rows + overall)


def format_monitor_claim(results: Results) -> str:
    columns = results.get_columns("miss")

    def count_wins(baseline: str) -> int:
        pairs = (
            [results.compute_mean("miss", column, row) for row in ("mlp-ensemble", baseline)]
            for column in columns
        )
        return sum(error < baseline_error for error, baseline_error in pairs)

    return (
        f"With 1% of the labels, the monitor misses by less than a random 10% on "
        f"{count_wins('random, 10%')} of these {len(columns)} pools, "
        f"and by less than a random 1% on {count_wins('random, 1%')}."
    )


def format_slides(
    title: str,
    pools: Sequence[str],
    accuracies: Sequence[float],
    estimates: Mapping[str, Sequence[float]],
) -> str:
    """Format the true `accuracies` that the slides report, and the error of each estimate."""
    errors = abs(np.subtract(list(estimates.values()), accuracies))
    rows = (
        [pool, *(f"{value:.1f}" for value in values)]
        for pool, values in zip(pools, np.vstack([accuracies, errors]).T, strict=True)
    )
    return _format_table([f"the slides' {title}", ACCURACY, *estimates], rows)


def format_tables(results: Results) -> dict[str, str]:
    """Return each table for which there are results, by the name in its opening comment."""
    tables = {
        "slides": format_slides(
            "traffic signs", papers.SIGN_POOLS, papers.SIGN_ACCURACY, papers.SIGN_ESTIMATES
        ),
        "slides-imagenet": format_slides(
            "ImageNet", papers.IMAGENET_POOLS, papers.IMAGENET_ACCURACY, papers.IMAGENET_ESTIMATES
        ),
    }
    for suffix, saved in {"": False, "-saved": True}.items():
        if results.get_columns("atpf", saved=saved):
            tables[f"ranking{suffix}"] = format_ranking(results, saved)
        if results.get_columns("miss", saved=saved):
            tables[f"misses{suffix}"] = format_misses(results, "miss", saved)
    if results.get_columns("atpf", saved=False):
        tables |= {
            "true-label": format_true_label(results),
            "similarity": format_similarity(results),
        }
    if results.get_columns("miss-imagenet"):
        tables["misses-imagenet"] = format_misses(results, "miss-imagenet", saved=True)
    if results.get_columns("miss"):
        tables["monitor-claim"] = format_monitor_claim(results)
    if results.get_columns("active"):
        tables["active-learning"] = format_active_learning(results)
    if results.get_columns("timing"):
        tables["timing"] = format_timing(results)
    return tables


def write_page(results: Results, settings: Settings) -> Path:
    """Write the page to `settings.out`, and return its path.

    A table with no results keeps its text in the docs directory. In any other it is left out, so
    that the project's figures are not mistaken for those of the user's models.
    """
    tables = format_tables(results)
    is_in_docs = settings.out.resolve() == DOCS_DIRECTORY.resolve()

    def replace_table(match: re.Match[str]) -> str:
        table = tables.get(match[1], match[2] if is_in_docs else "Not run.")
        return f"<!-- {match[1]} -->\n{table}\n<!-- end -->"

    template = (DOCS_DIRECTORY / PAGE).read_text(encoding="utf-8")
    text = re.sub(r"(?s)<!-- ([a-z-]+) -->\n(.*?)\n<!-- end -->", replace_table, template)
    settings.out.mkdir(parents=True, exist_ok=True)
    (settings.out / PAGE).write_text(text, encoding="utf-8")
    return settings.out / PAGE
