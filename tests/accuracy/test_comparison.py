import copy

import numpy as np
import pytest

import tipray
from tests.support.labelling import make_calibrated_logits, score_with_gini, select_and_label
from tipray import TiprayError

LOGITS, TRUTH = make_calibrated_logits(2000)
WORSE = LOGITS + 2 * make_calibrated_logits(2000, seed=1, logit_scale=1)[0]
DISAGREE = LOGITS.argmax(1) != WORSE.argmax(1)
DIFFERENCE = np.mean(WORSE.argmax(1) == TRUTH) - np.mean(LOGITS.argmax(1) == TRUTH)


def test_paired_sample_draws_disagreements_and_interval_covers():
    scored, second, result = score_with_gini(LOGITS), score_with_gini(WORSE), []
    for seed in range(60):
        comparison = tipray.compare(first := copy.deepcopy(scored), second)
        ids = comparison.select(80, seed=seed)
        assert DISAGREE[ids].all()
        first.add_labels(ids, TRUTH[ids])
        result.append(comparison.difference())
    assert (
        np.mean([difference.low <= DIFFERENCE <= difference.high for difference in result]) >= 0.9
    )
    assert np.mean([difference.change for difference in result]) == pytest.approx(
        DIFFERENCE, abs=0.01
    )
    assert np.mean([difference.high - difference.low for difference in result]) < 0.13


def test_pairing_ignores_row_order_and_merges_labels(monkeypatch):
    monkeypatch.setattr("tipray.accuracy.paired_comparison.ROWS_PER_PARTITION", 700)
    names = np.array([f"image {row}" for row in range(2000)])
    first, second = (
        score_with_gini(LOGITS, ids=names),
        score_with_gini(WORSE[::-1], ids=names[::-1]),
    )
    ids = tipray.compare(first, second).select(100)
    assert tipray.compare(first, second).difference().low is None
    second.add_labels(ids, TRUTH[[int(name.split()[1]) for name in ids]])
    forward, backward = (
        tipray.compare(*runs).difference() for runs in ((first, second), (second, first))
    )
    assert (forward.disagreements, forward.drawn) == (DISAGREE.sum(), 100)
    assert (forward.low, forward.change) == pytest.approx((-backward.high, -backward.change))
    first.add_labels(names[DISAGREE], TRUTH[DISAGREE])
    exact = tipray.compare(first, second).difference()
    assert (exact.low, exact.high) == pytest.approx((DIFFERENCE, DIFFERENCE))


def test_pairing_excludes_failed_rows():
    invalid_logits = WORSE.copy()
    invalid_logits[:10] = np.nan
    result = tipray.compare(score_with_gini(LOGITS), score_with_gini(invalid_logits)).difference()
    assert (result.shared, result.disagreements) == (1990, DISAGREE[10:].sum())


def test_different_pools_of_equal_length_are_not_paired():
    weeks = tipray.compare(
        score_with_gini(LOGITS), score_with_gini(make_calibrated_logits(2000, seed=2)[0])
    )
    (change,) = weeks.summarise()[1]
    assert (change.paired, change.low) == (None, None)
    assert change.drift < 0.03
    with pytest.raises(TiprayError, match="one pool"):
        weeks.select(10)


def test_class_prior_shift_is_distinguished_from_drift():
    logits = make_calibrated_logits(4000, seed=3)[0]
    shifted_logits = logits[(logits.argmax(1) != 2) | (np.arange(4000) % 10 == 0)]
    prior_shift, drift = tipray.compare(
        *map(score_with_gini, (LOGITS, shifted_logits, shifted_logits[1:] / 3))
    ).summarise()[1]
    distributions = [np.bincount(rows.argmax(1)) / len(rows) for rows in (LOGITS, shifted_logits)]
    assert prior_shift.class_mix == pytest.approx(
        np.abs(distributions[0] - distributions[1]).sum() / 2
    )
    assert next(iter(prior_shift.movers)) == "class 2"
    assert prior_shift.drift < 0.03
    assert drift.class_mix < 0.001
    assert drift.drift > 0.3


def test_independent_samples_give_interval_on_change():
    logits, truth = make_calibrated_logits(1800, seed=4, logit_scale=1)
    earlier, later = score_with_gini(LOGITS), score_with_gini(logits)
    select_and_label(earlier, TRUTH, 300, goal="accuracy")
    select_and_label(later, truth, 300, goal="accuracy")
    (change,) = tipray.compare(earlier, later).summarise()[1]
    true_change = np.mean(logits.argmax(1) == truth) - np.mean(LOGITS.argmax(1) == TRUTH)
    assert change.low <= true_change <= change.high < 0


def test_different_classes_are_rejected():
    with pytest.raises(TiprayError, match="other classes"):
        tipray.compare(score_with_gini(LOGITS), score_with_gini(LOGITS[:, :3]))


def test_guessed_difference_is_at_most_the_disagreement():
    (change,) = tipray.compare(score_with_gini(LOGITS), score_with_gini(LOGITS / 9)).summarise()[1]
    assert (change.accuracy, change.paired.disagreements) == (0, 0)
    logits = np.r_[WORSE[:50], LOGITS[50:]] / 9
    (change,) = tipray.compare(score_with_gini(LOGITS), score_with_gini(logits)).summarise()[1]
    assert (change.accuracy, change.low) == (-DISAGREE[:50].sum() / 2000, None)


def test_rows_in_the_monitors_training_split_are_excluded():
    memorized = np.r_[LOGITS[:600] + 30 * np.eye(4, dtype="f4")[TRUTH[:600]], LOGITS[600:]]
    monitor = tipray.fit(tipray.Outputs(memorized[:600], labels=TRUTH[:600]))
    first = score_with_gini(LOGITS)
    first.add_labels(np.arange(2000), TRUTH)
    second = tipray.score(tipray.Outputs(memorized), monitor, method="gini")
    difference = tipray.compare(first, second).difference()
    assert (difference.change, difference.shared, difference.excluded) == (0, 1400, 600)


def test_different_pools_that_reuse_ids_are_not_paired():
    ids, other_logits = (
        [f"frame {index}" for index in range(2000)],
        make_calibrated_logits(2000, 2)[0],
    )
    weeks = tipray.compare(*(score_with_gini(logits, ids=ids) for logits in (LOGITS, other_logits)))
    assert weeks.summarise()[1][0].paired is None
