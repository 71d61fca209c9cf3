"""Labels that the browser stores, across reports, imports and rescoring."""

import numpy as np
import pytest

import tipray
from tests.support.browser import get_answers, get_run_labels, open_report, press_keys, save_labels
from tipray.report import galleries

LOGITS = np.linspace(0.1, 3, 30)[:, None] * [1, 0, -1]
IDS = [f"n{row}" for row in range(30)]


def score_logits(directory, logits=LOGITS, **options):
    return tipray.score(tipray.Outputs(logits, ids=IDS), method="gini", out=directory, **options)


@pytest.fixture
def run(tmp_path):
    """A run whose ranking is n0, n1 and so on."""
    return score_logits(tmp_path / "run")


def test_runs_with_equal_ids_and_predictions_share_no_labels(page, run, tmp_path):
    open_report(page, run, "suspects")
    press_keys(page, "2")
    open_report(page, score_logits(tmp_path / "other"), "suspects")
    assert get_answers(page, 1) == ["no label"]
    assert page.is_disabled("#save")
    open_report(page, run, "suspects")
    assert get_answers(page, 1) == ["→ class 2"]


@pytest.mark.parametrize("is_correction_saved", [False, True])
def test_correction_after_an_import_survives_the_next_report(page, run, is_correction_saved):
    open_report(page, run, "suspects")
    press_keys(page, "1", "0")
    run.add_labels(save_labels(page))
    press_keys(page, "ArrowLeft", "ArrowLeft", "2", "2")
    if is_correction_saved:
        save_labels(page)
    open_report(page, run, "found")
    assert get_answers(page, 1) == ["→ class 2"]
    assert "1 label" in page.inner_text("#carried")  # n1, which is no error and has no card
    run.add_labels(save_labels(page))
    assert get_run_labels(run) == {"n0": 2, "n1": 2}
    open_report(page, run, "found")
    assert page.is_disabled("#save")


def test_reverting_an_imported_correction_is_saved(page, run):
    run.add_labels(["n0"], [1])
    open_report(page, run, "found")
    press_keys(page, "2")
    run.add_labels(save_labels(page))
    press_keys(page, "Control+z")
    run.add_labels(save_labels(page))
    assert get_run_labels(run) == {"n0": 1}


def test_unsaved_labels_survive_rescoring_and_a_move(page, run, tmp_path):
    open_report(page, run, "suspects")
    press_keys(page, "2", "1")
    score_logits(tmp_path / "run", -LOGITS[::-1], overwrite=True, keep_labels=True)
    moved = tipray.Run.open((tmp_path / "run").rename(tmp_path / "moved"))
    open_report(page, moved, "suspects", suspects=29)
    assert get_answers(page, 29)[-1] == "→ class 1"
    moved.add_labels(save_labels(page))
    assert get_run_labels(moved) == {"n0": 2, "n1": 1}


def test_labels_for_replaced_inputs_wait_for_a_decision(page, run, tmp_path):
    open_report(page, run, "suspects")
    press_keys(page, "2", "1")
    run = score_logits(tmp_path / "run", LOGITS * 1.5, overwrite=True)
    open_report(page, run, "suspects", suspects=1)
    assert get_answers(page, 1) == ["no label"]
    assert page.is_disabled("#save")
    page.click("#conflicts summary")
    page.click("#conflicts li:has-text('n0') button:has-text('Use mine')")
    page.click("#conflicts li:has-text('n1') button:has-text('Discard')")
    assert page.is_hidden("#conflicts")
    run.add_labels(save_labels(page))
    assert get_run_labels(run) == {"n0": 2}


def test_stored_label_without_a_card_is_not_exported_over_a_newer_one(page, run):
    open_report(page, run, "suspects")
    press_keys(page, "2")
    run.add_labels(["n0"], [0])
    open_report(page, run, "suspects")
    press_keys(page, "1")
    run.add_labels(save_labels(page))
    assert get_run_labels(run) == {"n0": 0, "n1": 1}
    assert "n0 = class 2: the run has since" in page.text_content("#conflicts")


def test_label_given_with_the_prediction_in_view_does_not_prefill_a_sample(page, run, monkeypatch):
    open_report(page, run, "suspects")
    press_keys(page, "Enter", "Enter")
    sampled = run.select(30, goal="accuracy").tolist()
    with monkeypatch.context() as patch:
        patch.setattr(galleries, "MAX_GALLERY_ROWS", 1)  # most of the sample has no card
        open_report(page, run, "sample")
        assert page.is_disabled("#save")
    open_report(page, run, "sample")
    assert get_answers(page, 30) == ["no label"] * 30
    assert "class 0" not in page.text_content("#conflicts")
    assert page.is_disabled("#save")
    page.locator("#cards .card").nth(sampled.index("n0")).click()
    press_keys(page, "1")
    run.add_labels(save_labels(page))
    assert get_run_labels(run) == {"n0": 1}
