from pathlib import Path

import tipray
from tests.support.commands import CommandProcess
from tipray.demo.commands import BUDGET_BY_GOAL, iter_demo_commands


def test_demo_labels_estimates_and_prints_report_path_last(tmp_path):
    directory = tmp_path / "my demo"
    status, output = CommandProcess("demo", "--out", directory).wait_for_exit(timeout=400)
    assert status == 0, output
    assert Path(output.splitlines()[-1]) == directory / "run" / "report.html"
    assert "95% interval" in (directory / "run" / "report.html").read_text("utf-8")

    run = tipray.Run.open(directory / "run")
    estimate, evaluation = run.estimate(), run.evaluate(directory / "pool-labels.csv")
    assert estimate.labelled == sum(BUDGET_BY_GOAL.values())
    assert abs(estimate.accuracy - evaluation.accuracy) < 0.06
    assert evaluation.auroc > 0.85
    # A repeated demo keeps the labels, so it selects no more rows.
    assert "select" not in [command[0] for command in iter_demo_commands(directory)]
