"""Render a sweep's heat map as SVG. Importing a plotting library would outlast a small sweep."""

from collections.abc import Sequence

import numpy as np

from tipray.sweeps.options import ParameterGrid
from tipray.sweeps.search import Trial

CELL_WIDTH, CELL_HEIGHT, LEFT_MARGIN, TOP_MARGIN = 60, 34, 130, 80
WORST_COLOR, BEST_COLOR = np.array([247, 251, 255]), np.array([8, 69, 148])
EMPTY_CELL_COLOR = "#e4e4e4"


def render_heat_map(ranked_trials: Sequence[Trial], grid: ParameterGrid, title: str) -> str:
    """Return an SVG of the two options with the most values.

    A cell shows its best completed trial, and darker is better. `ranked_trials` is best first.
    """
    plotted_names = sorted(grid, key=lambda name: -len(grid[name]))[:2]
    row_name, column_name = ["", *(name for name in grid if name in plotted_names)][-2:]
    rows, columns = grid.get(row_name, [None]), grid[column_name]
    completed_trials = [trial for trial in reversed(ranked_trials) if not trial.stopped_early]
    losses = {
        (trial.parameters.get(row_name), trial.parameters[column_name]): trial.loss
        for trial in completed_trials
    }
    best, worst = min(losses.values()), max(losses.values())

    elements = [
        _render_text(12, 20, title, anchor="start"),
        _render_text(LEFT_MARGIN + len(columns) * CELL_WIDTH / 2, TOP_MARGIN - 34, column_name),
        _render_text(12, TOP_MARGIN - 12, row_name, anchor="start"),
    ]
    for column_index, column in enumerate(columns):
        elements.append(
            _render_text(
                LEFT_MARGIN + (column_index + 0.5) * CELL_WIDTH, TOP_MARGIN - 12, f"{column:g}"
            )
        )
    for row_index, row in enumerate(rows):
        top = TOP_MARGIN + row_index * CELL_HEIGHT
        if row_name:
            elements.append(
                _render_text(LEFT_MARGIN - 10, top + CELL_HEIGHT / 2, f"{row:g}", anchor="end")
            )
        for column_index, column in enumerate(columns):
            loss = losses.get((row, column))
            quality = 1.0 if loss in (None, best) else (worst - loss) / (worst - best)
            elements.append(
                _render_cell(LEFT_MARGIN + column_index * CELL_WIDTH, top, loss, quality)
            )
    width = max(LEFT_MARGIN + len(columns) * CELL_WIDTH + 12, 8 * len(title))
    height = TOP_MARGIN + len(rows) * CELL_HEIGHT + 12
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="13">\n'
        '<rect width="100%" height="100%" fill="white"/>\n' + "\n".join(elements) + "\n</svg>\n"
    )


def _render_cell(left: int, top: int, loss: float | None, quality: float) -> str:
    rectangle = f'<rect x="{left}" y="{top}" width="{CELL_WIDTH - 2}" height="{CELL_HEIGHT - 2}"'
    if loss is None:
        return f'{rectangle} fill="{EMPTY_CELL_COLOR}"/>'
    fill = bytes(np.rint(WORST_COLOR + quality * (BEST_COLOR - WORST_COLOR)).astype(np.uint8)).hex()
    outline = ' stroke="#f16913" stroke-width="3"' if quality == 1 else ""
    middle = left + CELL_WIDTH / 2, top + CELL_HEIGHT / 2
    label = _render_text(*middle, f"{abs(loss):.2f}", color="white" if quality > 0.6 else "black")
    return f'{rectangle} fill="#{fill}"{outline}/>{label}'


def _render_text(
    left: float, middle: float, text: str, *, anchor: str = "middle", color: str = "black"
) -> str:
    return f'<text x="{left}" y="{middle + 4}" text-anchor="{anchor}" fill="{color}">{text}</text>'
