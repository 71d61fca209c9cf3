import copy
import json

import numpy as np
import pytest

import tipray
from tests.support.labelling import make_calibrated_logits, score_with_gini, select_and_label
from tipray import TiprayError

LOGITS, TRUTH = make_calibrated_logits(4000, logit_scale=5)
IS_CORRECT = LOGITS.argmax(1) == TRUTH
SCORED = tipray.score(tipray.Outputs(LOGITS))


def get_accepted_ids(run, result):
    ranking = run.ranking()
    return ranking["id"].to_numpy()[ranking["score"].to_numpy() <= result.threshold]


def test_threshold_is_unverified_without_labels():
    result = SCORED.find_threshold(0.95)
    accepted_ids = get_accepted_ids(SCORED, result)
    assert (result.is_verified, result.coverage) == (False, len(accepted_ids) / 4000)
    assert IS_CORRECT[accepted_ids].mean() == pytest.approx(0.95, abs=0.015)
    assert "Unverified" in str(result)
    assert result.curve["risk"].null_count == len(result.curve)


def test_sample_verifies_most_of_the_best_threshold():
    run = copy.deepcopy(SCORED)
    select_and_label(run, TRUTH, 1000, goal="threshold", precision=0.95)
    result = run.find_threshold(0.95)
    assert result.is_verified
    assert IS_CORRECT[get_accepted_ids(run, result)].mean() >= 0.95
    assert result.coverage > 0.8 * SCORED.find_threshold(0.95).coverage
    last_point = result.curve.to_pylist()[-1]
    assert last_point["risk_low"] < 1 - IS_CORRECT.mean() < last_point["risk_high"]


def test_confident_errors_verify_nothing_over_repeated_draws():
    labels = np.where(np.arange(4000) % 16 == 0, (LOGITS.argmax(1) + 1) % 4, TRUTH)
    run = copy.deepcopy(SCORED)
    for _ in range(5):
        select_and_label(run, labels, 300, goal="threshold", precision=0.95)
        result = run.find_threshold(0.95)
        accepted_ids = get_accepted_ids(run, result)
        assert np.sum(LOGITS.argmax(1)[accepted_ids] != labels[accepted_ids]) <= 0.05 * len(
            accepted_ids
        )
    assert result.coverage < 0.1
    json.dumps(result.to_json(), allow_nan=False)


def test_withheld_labels_count_as_errors():
    run, complete = copy.deepcopy(SCORED), copy.deepcopy(SCORED)
    ids = run.select(1000, precision=0.95)
    run.add_labels(ids[IS_CORRECT[ids]], TRUTH[ids[IS_CORRECT[ids]]])
    select_and_label(complete, TRUTH, 1000, precision=0.95)
    result = run.find_threshold(0.95)
    assert result.threshold == complete.find_threshold(0.95).threshold
    assert result.missing_count == len(run.select(goal="threshold", again=True)) > 0


def test_labels_chosen_for_being_correct_do_not_verify():
    run, ids = copy.deepcopy(SCORED), np.flatnonzero(IS_CORRECT)[::3]
    run.add_labels(ids, TRUTH[ids])
    assert not run.find_threshold(0.95).is_verified


def test_sample_does_not_verify_another_ranking(tmp_path):
    run = score_with_gini(LOGITS, tmp_path)
    select_and_label(run, TRUTH, 800, precision=0.9)
    assert tipray.Run.open(tmp_path).find_threshold(0.9).is_verified
    rescored = tipray.score(tipray.Outputs(LOGITS), method="margin", out=tmp_path, overwrite=True)
    assert not rescored.find_threshold(0.9).is_verified


def test_tied_scores_are_accepted_together():
    logits, labels = np.float32([[9, 0]] * 300 + [[1, 0]] * 100), np.r_[[0] * 350, [1] * 50]
    run = score_with_gini(logits)
    select_and_label(run, labels, 400, precision=0.95)
    result = run.find_threshold(0.95)
    assert (result.is_verified, result.accepted_count) == (True, 300)


@pytest.mark.parametrize("precision", [None, 0.0, 1.0, 99, float("nan")])
def test_invalid_precision_is_rejected(precision):
    with pytest.raises(TiprayError, match="between 0 and 1"):
        copy.deepcopy(SCORED).select(10, goal="threshold", precision=precision)
