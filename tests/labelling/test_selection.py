import copy
from dataclasses import dataclass

import numpy as np
import pytest

import tipray
from tests.support.labelling import make_calibrated_logits, score_with_gini, select_and_label
from tipray import TiprayError
from tipray.labelling import query_strategies
from tipray.ranking.mlp_ensemble.scorer import load_or_train_ensemble

LOGITS, TRUTH = make_calibrated_logits(600)
PREDICTIONS = LOGITS.argmax(1)


@pytest.fixture(autouse=True)
def _use_small_batches(monkeypatch):
    monkeypatch.setattr("tipray.runs.stored_run.BATCH_ROWS", 97)


def test_errors_goal_follows_ranking_and_skips_labelled_and_pending_rows():
    run = score_with_gini(LOGITS)
    order = run.ranking()["id"].to_numpy()
    run.add_labels(order[[1]], [0])
    assert run.select(3).tolist() == order[[0, 2, 3]].tolist()
    assert run.select(200).tolist() == order[4:204].tolist()


def test_selections_are_disjoint_until_pool_is_exhausted(caplog):
    run = score_with_gini(LOGITS)
    goals = ["accuracy", "accuracy", "random", "errors"]
    ids = np.concatenate([run.select(170, goal=goal) for goal in goals])
    assert sorted(ids) == list(range(600))
    assert "Selected 90 inputs, not 170" in caplog.text
    with pytest.raises(TiprayError, match="no input is left"):
        run.select(1)


def test_per_class_quota_includes_rare_class():
    logits = LOGITS - np.float32([0, 0, 0, 9])
    logits[7] = [0, 0, 0, 60]
    run = score_with_gini(logits)
    order = run.ranking()["id"].to_numpy()
    classes = logits.argmax(1)[order]
    expected = [
        row for index, row in enumerate(order) if (classes[:index] == classes[index]).sum() < 10
    ]
    assert run.select(100, per_class=10).tolist() == expected
    assert expected[-1] == 7


@dataclass
class LowestRowFirst:
    seen: tuple = ()
    evidence_names = ()

    def rank_candidates(self, candidates, labelled, budget):
        self.seen = candidates, labelled
        return np.argsort(candidates.row_indices)


def test_feedback_scorer_reorders_bounded_candidates(monkeypatch):
    run, scorer = score_with_gini(LOGITS), LowestRowFirst()
    monkeypatch.setattr(query_strategies, "LABEL_FEEDBACK_METHODS", ("gini",))
    monkeypatch.setattr(query_strategies, "MIN_CANDIDATE_COUNT", 80)
    monkeypatch.setattr(run, "get_scorer", lambda: scorer)
    order = run.ranking()["id"].to_numpy()
    run.add_labels(order[:2], ["none", 3])
    assert run.select(5).tolist() == sorted(order[2:82])[:5]
    candidates, labelled = scorer.seen
    assert (len(candidates), candidates.labels, labelled.labels.tolist()) == (80, None, [-1, 3])
    assert np.array_equal(labelled.logits, LOGITS[order[:2]])
    assert np.bincount(PREDICTIONS[run.select(8, per_class=2)]).tolist() == [2] * 4


def test_sample_is_shuffled_and_deterministic(tmp_path):
    run = score_with_gini(LOGITS)
    ids = copy.deepcopy(run).select(100, goal="accuracy", seed=5)
    rank_indices = np.argsort(run.ranking()["id"].to_numpy())[ids]
    assert abs(np.corrcoef(rank_indices, np.arange(100))[0, 1]) < 0.3
    assert np.array_equal(
        ids, score_with_gini(LOGITS, tmp_path).select(100, goal="accuracy", seed=5)
    )
    assert not np.array_equal(ids, run.select(100, goal="accuracy", seed=6))


def test_again_returns_only_pending_rows():
    run = score_with_gini(LOGITS)
    ids = run.select(20, goal="accuracy")
    run.add_labels(ids[:15], TRUTH[ids[:15]])
    assert run.select(goal="accuracy", again=True).tolist() == ids[15:].tolist()
    with pytest.raises(TiprayError, match="lacks a label"):
        run.select(goal="errors", again=True)


def test_transfer_selects_by_ensemble_entropy():
    validation_logits, labels = make_calibrated_logits(500, seed=1)
    monitor = tipray.fit(validation=tipray.Outputs(validation_logits, labels=labels))
    # Without dropout, the estimate does not depend on the order of the rows.
    settings = {"members": 3, "steps": 50, "transfer_percent": 2, "dropout": 0}
    monitor.settings["mlp-ensemble"] = settings
    run = tipray.score(tipray.Outputs(LOGITS), monitor, method="mlp-ensemble")
    ensemble = load_or_train_ensemble(monitor)
    scores = run.ranking().sort_by("id")["score"].to_numpy()
    assert np.array_equal(scores, ensemble.predict_error_probability(LOGITS))
    before = run.estimate("mlp-ensemble")

    selected_ids = select_and_label(run, TRUTH, None, goal="transfer")
    assert selected_ids.tolist() == np.argsort(-ensemble.compute_entropy(LOGITS))[:12].tolist()
    after, is_correct = (
        run.estimate("mlp-ensemble"),
        PREDICTIONS[selected_ids] == TRUTH[selected_ids],
    )
    accuracies = ensemble.transfer(LOGITS[selected_ids], is_correct).estimate_member_accuracies(
        np.delete(LOGITS, selected_ids, 0)
    )
    assert after.accuracy == pytest.approx(
        (is_correct.sum() + accuracies.mean() * 588) / 600, abs=0.002
    )
    assert (bool(before.notes), bool(after.notes), after.low) == (True, False, None)
    assert after.spread > 0


def test_deep_copy_has_independent_records():
    run = score_with_gini(LOGITS)
    select_and_label(run, TRUTH, 5)
    select_and_label(copy.deepcopy(run), TRUTH, 5)
    assert len(run.labels()) == 5


def test_existing_output_file_is_kept_and_nothing_is_recorded(tmp_path):
    run, file = score_with_gini(LOGITS), tmp_path / "batch.csv"
    file.write_text("a day's work")
    with pytest.raises(TiprayError, match="may hold labels"):
        run.select(5, out=file)
    assert file.read_text() == "a day's work"
    assert run.select(1)[0] == run.ranking()["id"][0].as_py()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": 0}, "at least 1"),
        ({"budget": 0.1}, "whole number"),
        ({}, "`budget=`"),
        ({"budget": 5, "goal": "fun"}, "goal must be"),
        ({"budget": 5, "goal": "accuracy", "per_class": 1}, "capped"),
        ({"budget": 5, "goal": "transfer"}, "needs a monitor"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(TiprayError, match=message):
        score_with_gini(LOGITS).select(**options)


def test_selection_is_recorded_before_its_file_is_written(tmp_path):
    run = score_with_gini(LOGITS, tmp_path / "run")
    (tmp_path / "file").touch()
    with pytest.raises(TiprayError, match="selection is recorded"):
        run.select(20, goal="accuracy", out=tmp_path / "file" / "batch.csv")
    assert len(run.select(goal="accuracy", again=True, out=tmp_path / "batch.csv")) == 20
