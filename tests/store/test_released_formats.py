"""Each ``format-N`` is a labelled run of synthetic outputs in that format. Never rewrite one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import tipray

STORED = Path(__file__).with_name("format-1")
EXPECTED = json.loads((STORED / "expected.json").read_text())


def get_interval(run):
    estimate = run.estimate()
    return [estimate.accuracy, estimate.low, estimate.high]


@pytest.fixture
def run(tmp_path):
    return tipray.Run.open(shutil.copytree(STORED / "run", tmp_path / "run"))


def test_stored_labels_and_draws_give_the_same_interval(run):
    assert get_interval(run) == pytest.approx(EXPECTED["estimate"])
    assert len(run.select(40)) == 20  # the other 20 rows are labelled


@pytest.mark.parametrize(("method", "scores"), EXPECTED["first_scores"].items())
def test_stored_monitor_and_outputs_give_the_same_scores(run, method, scores):
    ranking = tipray.score(run.pool, run.monitor, method=method).ranking().sort_by("row")
    # `auto` is refitted from the monitor's samples whenever its model changes.
    tolerance = {"abs": 1e-3} if method == "auto" else {"rel": 1e-4}
    assert ranking["score"].to_pylist()[: len(scores)] == pytest.approx(scores, **tolerance)


def test_stored_ranking_keeps_its_scores(run):
    expected = EXPECTED["first_scores"]["auto"]
    scores = run.ranking().sort_by("row")["score"].to_pylist()
    assert scores[: len(expected)] == pytest.approx(expected, rel=1e-4)


def test_format_1_run_takes_new_labels_and_rescoring(run):
    run.add_labels(run.select(5, goal="accuracy"), [0] * 5)
    labels, interval = run.labels().sort_by("row"), get_interval(run)
    batch, path = run.pool.take(np.arange(40)), str(run.location)
    rescored = tipray.score(path, method="gini", out=path, overwrite=True)
    assert (rescored.format_version, len(labels)) == (2, 25)
    assert rescored.labels().sort_by("row").equals(labels)
    assert get_interval(rescored) == pytest.approx(interval)

    ids = batch.ids.to_pylist()
    grown = tipray.Outputs(np.vstack([batch.logits, [[1, 2, 3]]]), ids=[*ids, ids[-1] * 2])
    updated = tipray.score(grown, out=path, update=True)
    assert updated.labels().sort_by("row").equals(labels)
    assert get_interval(updated) == pytest.approx(interval, abs=0.05)


def test_format_1_labels_do_not_pass_to_other_outputs(run):
    batch, path = run.pool.take(np.arange(40)), str(run.location)
    other = tipray.Outputs(batch.logits / 2, ids=batch.ids)
    with pytest.raises(tipray.TiprayError, match="keep_labels"):
        tipray.score(other, out=path, overwrite=True)
    rescored = tipray.score(other, out=path, overwrite=True, keep_labels=True)
    assert get_interval(rescored) == pytest.approx(EXPECTED["estimate"])


def test_format_2_run_opens_whole(tmp_path):
    """It was rescored with `keep_labels`, and updated between its two samples."""
    directory = shutil.copytree(STORED.with_name("format-2"), tmp_path / "copy")
    expected = json.loads((directory / "expected.json").read_text())
    run = tipray.Run.open(directory / "run")
    assert get_interval(run) == pytest.approx(expected["estimate"])
    assert len(run.select(60)) == expected["unlabelled"]
    for method, scores in expected["first_scores"].items():
        ranking = tipray.score(run.pool, run.monitor, method=method).ranking().sort_by("row")
        assert ranking["score"].to_pylist()[: len(scores)] == pytest.approx(scores, abs=1e-5)
