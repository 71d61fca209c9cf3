import copy

import numpy as np
import pytest
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support

import tipray
from tests.support.labelling import make_calibrated_logits, score_with_gini, select_and_label
from tipray import TiprayError

KINDS = ("precision", "recall", "f1")
LOGITS, TRUTH = make_calibrated_logits(1500)


def compute_true_metrics(logits, labels):
    classes = np.arange(logits.shape[1])
    values = precision_recall_fscore_support(labels, logits.argmax(1), labels=classes, average=None)
    return dict(zip(KINDS, values, strict=False))


def make_rare_class_pool(row_count=20_000):
    """Return calibrated binary logits and labels, with about 2% positives."""
    rng = np.random.default_rng(0)
    labels = (rng.random(row_count) < 0.02).astype(int)
    log_odds = 3 * (rng.standard_normal(row_count) + 3 * labels) - 4.5 + np.log(0.02)
    return np.c_[np.zeros(row_count), log_odds].astype(np.float32), labels


def test_fully_labelled_pool_matches_scikit_learn():
    run, labels = score_with_gini(LOGITS), np.where(np.arange(1500) < 30, -1, TRUTH)
    run.add_labels(np.arange(1500), ["none" if label < 0 else label for label in labels])
    table = run.estimate_class_metrics()
    for kind, expected in compute_true_metrics(LOGITS, labels).items():
        macro = run.estimate_metric(kind)
        assert [macro.low, macro.value, macro.high] == pytest.approx([expected.mean()] * 3)
        for suffix in ("", "_low", "_high"):
            assert table[kind + suffix].to_pylist() == pytest.approx(expected)
    matrix = confusion_matrix(labels, LOGITS.argmax(1))
    for cell in run.estimate_confusion_matrix().to_pylist():
        expected_count = matrix[cell["label"] + 1, cell["prediction"] + 1]
        assert cell["row_count"] == cell["labelled_count"] == expected_count


def test_metrics_are_guesses_without_sample():
    run = tipray.score(tipray.Outputs(LOGITS))
    select_and_label(run, TRUTH, 50)
    table = run.estimate_class_metrics()
    assert table["recall_low"].null_count == 4
    expected = compute_true_metrics(LOGITS, TRUTH)["recall"]
    assert table["recall"].to_pylist() == pytest.approx(expected, abs=0.05)
    assert not run.estimate_metric("f1").meets(0)


@pytest.mark.parametrize("metric", [None, "f1"])
def test_class_and_macro_intervals_cover(metric):
    scored, expected = score_with_gini(LOGITS), compute_true_metrics(LOGITS, TRUTH)
    is_covered = []
    for seed in range(30):
        run = copy.deepcopy(scored)
        select_and_label(run, TRUTH, 200, goal="accuracy", metric=metric, seed=seed)
        table, macro = run.estimate_class_metrics(), run.estimate_metric("recall")
        is_covered.append(macro.low <= expected["recall"].mean() <= macro.high)
        assert macro.high - macro.low < 0.15
        for kind, values in expected.items():
            lows, highs = (table[f"{kind}_{bound}"].to_numpy() for bound in ("low", "high"))
            is_covered.extend((lows <= values) & (values <= highs))
    assert np.mean(is_covered) >= 0.93


def test_targeted_sample_beats_random_sample_of_three_times_its_size():
    logits, labels = make_rare_class_pool()
    scored = tipray.score(tipray.Outputs(logits, classes=["normal", "fraud"]))
    recall, widths = compute_true_metrics(logits, labels)["recall"][1], {}
    for budget, options in ((300, {"metric": "recall:fraud"}), (900, {"goal": "random"})):
        results = []
        for seed in range(8):
            select_and_label(run := copy.deepcopy(scored), labels, budget, seed=seed, **options)
            results.append(run.estimate_metric("recall:fraud"))
        assert sum(result.low <= recall <= result.high for result in results) >= 7
        widths[budget] = np.mean([result.high - result.low for result in results])
    assert widths[300] < widths[900]


def test_samples_with_different_targets_do_not_degrade_each_other():
    logits, labels = make_rare_class_pool()
    run = tipray.score(tipray.Outputs(logits))
    select_and_label(run, labels, 300, goal="accuracy")
    accuracy, recall = run.estimate(), run.estimate_metric("recall:1")
    select_and_label(run, labels, 300, metric="recall:1")
    assert run.estimate().low > accuracy.low - 0.005
    targeted = run.estimate_metric("recall:1")
    assert targeted.high - targeted.low < 0.9 * (recall.high - recall.low)


def test_never_predicted_class_has_undefined_precision_and_zero_recall():
    run = score_with_gini(LOGITS - np.float32([0, 0, 0, 99]))
    select_and_label(run, TRUTH, 200, metric="recall:3")
    row = run.estimate_class_metrics().to_pylist()[3]
    assert (row["precision"], row["recall"], row["recall_high"]) == (None, 0, 0)


def test_failed_rows_count_as_false_negatives_in_gate():
    logits = np.where(np.arange(1500)[:, None] < 300, np.nan, LOGITS)
    run = score_with_gini(logits)
    select_and_label(run, TRUTH, 1200, goal="accuracy")
    for name in ("recall:0", "recall", "f1"):
        result = run.estimate_metric(name)
        assert result.meets(0.3)
        assert not result.meets(result.low - 0.05)
    assert run.estimate_metric("precision:0").meets(run.estimate_metric("precision:0").low)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "auc"}, "metric must be one of"),
        ({"metric": "recall:9"}, "recall:9"),
        ({"metric": "recall:"}, "names no class"),
        ({"metric": "f1", "goal": "errors"}, "needs `goal='accuracy'`"),
    ],
)
def test_invalid_metric_is_rejected(options, message):
    with pytest.raises(TiprayError, match=message):
        score_with_gini(LOGITS).select(10, **options)
