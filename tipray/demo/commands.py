"""The demo's commands, in the order that a user would type them."""

import csv
from collections.abc import Iterator
from pathlib import Path

from tipray.core.logging import get_logger
from tipray.demo.setup import GROUND_TRUTH_FILE
from tipray.store.records import LABELS_DIRECTORY

logger = get_logger(__name__)

BUDGET_BY_GOAL = {"errors": 30, "accuracy": 150}
MANUAL_LABEL_COUNT = 40


def iter_demo_commands(directory: Path) -> Iterator[list[str]]:
    """Yield the arguments of each command. The caller must run one before requesting the next.

    A repeated demo keeps the labels of the first.
    """

    def get_path(name: str) -> str:
        return str(directory / name)

    def build_select_command(goal: str, budget: int, name: str) -> list[str]:
        options = ["--goal", goal, "--budget", str(budget), "--out", get_path(name)]
        return ["select", run, *options, *overwrite]

    monitor, run = get_path("monitor"), get_path("run")
    model = ["--model", get_path("model.py:load")]
    overwrite = ["--overwrite"] * (directory / "monitor").exists()
    labelled_data = ["--train", get_path("train"), "--validation", get_path("validation")]
    yield ["fit", *labelled_data, *model, "--out", monitor, *overwrite]
    score_options = [*model, "--monitor", monitor, "--address", "local"]
    yield ["score", get_path("pool"), *score_options, "--out", run, *overwrite]
    if not (directory / "run" / LABELS_DIRECTORY).exists():
        for goal, budget in BUDGET_BY_GOAL.items():
            yield build_select_command(goal, budget, f"{goal}.csv")
            _fill_label_template(directory / f"{goal}.csv", directory / GROUND_TRUTH_FILE)
            yield ["label", run, get_path(f"{goal}.csv")]
        yield ["estimate", run]
        logger.info("\nThe next sample is left for you to label in the report.")
        yield build_select_command("accuracy", MANUAL_LABEL_COUNT, "yours.csv")
    else:
        yield ["estimate", run]
    yield ["evaluate", run, "--labels", get_path(GROUND_TRUTH_FILE)]
    yield ["report", run]


def _fill_label_template(template_path: Path, labels_path: Path) -> None:
    logger.info("\nYou would now fill in that file. The demo copies the data set's labels into it.")
    labels = dict(csv.reader(labels_path.read_text().splitlines()))
    rows = csv.reader(template_path.read_text("utf-8-sig").splitlines())
    with open(template_path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([row_id, uri, labels[row_id]] for row_id, uri, _ in rows)
