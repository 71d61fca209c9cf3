import copy

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tipray
from tests.support.labelling import make_calibrated_logits, score_with_gini, select_and_label
from tipray import TiprayError
from tipray.accuracy.baselines import BASELINES, ValidationOutputs
from tipray.accuracy.estimation import Estimator
from tipray.labelling.selection import RowSubset, select_batch

LOGITS, TRUTH = make_calibrated_logits(1500)
IS_CORRECT = LOGITS.argmax(1) == TRUTH


def label_errors_between_draws(run, seed):
    for step, goal in enumerate(["errors", "accuracy", "errors", "accuracy", "errors"]):
        select_and_label(run, TRUTH, 80, goal=goal, seed=seed + 1000 * step)


def import_only_errors(run, seed):
    error_rows = np.flatnonzero(~IS_CORRECT)
    run.add_labels(error_rows[::3], TRUTH[error_rows[::3]])
    select_and_label(run, TRUTH, 100, goal="accuracy", seed=seed)
    run.add_labels(error_rows[1::3], TRUTH[error_rows[1::3]])


def abandon_first_draw(run, seed):
    run.select(500, goal="accuracy", seed=seed)
    run.select(200, goal="errors")
    select_and_label(run, TRUTH, 100, goal="accuracy", seed=seed)


def select_two_draws_before_labelling(run, seed):
    ids = np.concatenate([run.select(60, goal="accuracy", seed=seed) for _ in range(2)])
    run.add_labels(ids, TRUTH[ids])


@pytest.mark.parametrize(
    "plan",
    [
        label_errors_between_draws,
        import_only_errors,
        abandon_first_draw,
        select_two_draws_before_labelling,
    ],
)
def test_interval_covers_and_point_is_unbiased(plan):
    scored, result = score_with_gini(LOGITS), []
    for seed in range(60):
        plan(run := copy.deepcopy(scored), seed)
        result.append(run.estimate())
    points = np.array([estimate.accuracy for estimate in result])
    assert (
        np.mean([estimate.low <= IS_CORRECT.mean() <= estimate.high for estimate in result]) >= 0.9
    )
    assert np.mean([estimate.high - estimate.low for estimate in result]) < 0.17
    assert abs(points.mean() - IS_CORRECT.mean()) < 3 * points.std() / len(points) ** 0.5


def test_estimate_is_guess_without_random_sample():
    run = score_with_gini(LOGITS)
    select_and_label(run, TRUTH, 300)
    result = run.estimate()
    assert (result.low, result.high, result.labelled, result.meets(0)) == (None, None, 300, False)
    assert result.accuracy == pytest.approx(IS_CORRECT.mean(), abs=0.1)
    assert "a guess" in str(result)


def test_fully_labelled_pool_is_exact():
    run = score_with_gini(LOGITS)
    select_and_label(run, TRUTH, 50, goal="accuracy")
    select_and_label(run, TRUTH, 5000, goal="accuracy")
    result = run.estimate()
    assert result.low == result.accuracy == result.high == IS_CORRECT.mean()


def test_single_row_pool():
    run = score_with_gini(LOGITS[:1])
    assert 0 <= run.estimate().accuracy <= 1
    run.add_labels(run.select(9, goal="accuracy"), ["none"])
    assert (run.estimate().high, run.estimate().method) == (0, "census")


def test_withheld_errors_do_not_raise_lower_bound():
    run = score_with_gini(LOGITS)
    ids = run.select(300, goal="accuracy")
    run.add_labels(ids[IS_CORRECT[ids]], TRUTH[ids[IS_CORRECT[ids]]])
    partial = run.estimate()
    run.add_labels(ids, TRUTH[ids])
    assert partial.missing == (~IS_CORRECT[ids]).sum()
    assert (partial.low, partial.high) == pytest.approx((run.estimate().low, 1))
    assert "worst case" in str(partial)


def test_pending_draw_does_not_change_interval():
    run = score_with_gini(LOGITS)
    select_and_label(run, TRUTH, 200, goal="accuracy")
    before = run.estimate()
    ids = run.select(200, goal="accuracy")
    run.add_labels(ids[:3], TRUTH[ids[:3]])
    assert (run.estimate().low, run.estimate().high) == (before.low, before.high)
    assert "197 inputs are in a sample that counts once" in str(run.estimate())


def test_sample_survives_rescoring(tmp_path):
    ids = np.arange(1500) * 2
    run = score_with_gini(LOGITS, tmp_path, ids=ids)
    select_and_label(run, np.repeat(TRUTH, 2), 100, goal="accuracy")
    before, options = run.estimate(), {"out": tmp_path, "overwrite": True}
    assert (
        tipray.score(tipray.Outputs(LOGITS, ids=ids), method="random", **options).estimate()
        == before
    )
    result = score_with_gini(LOGITS[:900], ids=ids[:900], **options).estimate()
    assert not result.is_guess
    assert result.low < np.mean(LOGITS[:900].argmax(1) == TRUTH[:900]) < result.high


def test_non_probability_scores_are_sampled_uniformly():
    run = tipray.score(tipray.Outputs(LOGITS), method="entropy")
    assert run.estimate().accuracy == pytest.approx(score_with_gini(LOGITS).estimate().accuracy)
    ids = select_and_label(run, TRUTH, 150, goal="accuracy")
    assert run.estimate().accuracy == pytest.approx(IS_CORRECT[ids].mean(), abs=0.005)


def test_random_method_returns_sample_mean():
    run = score_with_gini(LOGITS)
    with pytest.raises(TiprayError, match="--goal random"):
        run.estimate("random")
    ids = select_and_label(run, TRUTH, 100, goal="random")
    assert run.estimate("random").accuracy == pytest.approx(IS_CORRECT[ids].mean())


def test_baselines_use_monitor_validation_outputs():
    validation_logits, labels = make_calibrated_logits(400, seed=1)
    monitor = tipray.fit(validation=tipray.Outputs(validation_logits, labels=labels))
    run = tipray.score(tipray.Outputs(LOGITS[:400]), monitor, method="gini")
    for name, baseline in BASELINES.items():
        expected = baseline(LOGITS[:400], ValidationOutputs(validation_logits, labels))
        assert run.estimate(name).accuracy == pytest.approx(expected, abs=0.005)
    with pytest.raises(TiprayError, match="`validation=`"):
        score_with_gini(LOGITS).estimate("atc")


@pytest.mark.parametrize("column_type", [pa.string(), pa.dictionary(pa.int32(), pa.string())])
def test_estimate_by_manifest_column(column_type, tmp_path):
    sites = np.where(IS_CORRECT | (np.arange(1500) % 3 == 0), "north", "south").astype(object)
    sites[::5], sites[1] = "south", None
    table = pa.table({"logits": LOGITS.tolist(), "site": pa.array(sites).cast(column_type)})
    pq.write_table(table, tmp_path / "pool.parquet")
    run = tipray.score(tmp_path / "pool.parquet", method="margin")
    assert all(result.is_guess for result in run.estimate_by("site").values())
    is_covered = []
    for seed in range(20):
        select_and_label(labelled_run := copy.deepcopy(run), TRUTH, 400, goal="accuracy", seed=seed)
        slices = labelled_run.estimate_by("site")
        assert list(slices) == ["north", "south", None]
        for site, result in slices.items():
            assert result.ranked == (sites == site).sum()
            is_covered.append(result.low <= IS_CORRECT[sites == site].mean() <= result.high)
        assert slices["south"].high < slices["north"].low
    assert np.mean(is_covered) >= 0.92
    with pytest.raises(TiprayError, match="no column 'place'"):
        run.estimate_by("place")


def test_labels_needed_achieves_requested_width():
    run = score_with_gini(LOGITS)
    assert 200 < run.labels_needed(0.06) < 700
    select_and_label(run, TRUTH, 150, goal="accuracy")
    select_and_label(run, TRUTH, run.labels_needed(0.06), goal="accuracy")
    assert run.estimate().high - run.estimate().low == pytest.approx(0.06, rel=0.2)
    assert run.labels_needed(0.1) == 0


def test_failed_rows_count_as_errors_in_gate():
    run = score_with_gini(np.where(np.arange(1500)[:, None] < 600, np.nan, LOGITS))
    select_and_label(run, TRUTH, 300, goal="accuracy")
    estimate = run.estimate()
    assert estimate.gate_low == pytest.approx(0.6 * estimate.low)
    assert (estimate.meets(0.4), estimate.meets(0.6)) == (True, False)


def test_mostly_unanswered_sample_gives_guess():
    run = score_with_gini(LOGITS)
    ids = run.select(200, goal="accuracy")
    run.add_labels(ids[:99], TRUTH[ids[:99]])
    assert (run.estimate().is_guess, run.estimate().method) == (True, "guess")
    run.add_labels(ids[:100], TRUTH[ids[:100]])
    assert run.estimate().missing == 100


def test_later_draws_spend_less_of_the_lower_tail():
    run, tails = score_with_gini(LOGITS), []
    for _ in range(3):
        select_and_label(run, TRUTH, 100, goal="accuracy")
        tails.append(Estimator(run).pooled_sample.rule.lower_tail)
    assert tails[0] == 0.02 > tails[1] > tails[2]
    assert run.estimate().equivalent_random_labels > 150


def test_sample_counts_for_its_part_of_a_grown_pool(tmp_path):
    ids = np.array([f"row {index}" for index in range(1500)])
    truth = np.r_[TRUTH[:1200], (LOGITS[1200:].argmax(1) + 1) % 4]  # every new row is an error
    accuracy = np.mean(LOGITS.argmax(1) == truth)

    def label_sample(run):
        sampled_ids = run.select(300, goal="accuracy")
        run.add_labels(sampled_ids, truth[[int(name[4:]) for name in sampled_ids]])
        return run.estimate()

    before = label_sample(score_with_gini(LOGITS[:1200], tmp_path, ids=ids[:1200]))
    run = score_with_gini(LOGITS, tmp_path, ids=ids, overwrite=True)
    grown = run.estimate()
    assert (grown.low, grown.high) == pytest.approx((0.8 * before.low, 0.8 * before.high + 0.2))
    assert "300 inputs arrived" in str(grown)
    assert all(item.high - item.low > 0.15 for item in run.estimate_by("prediction").values())
    after = label_sample(run)
    assert after.low < accuracy < after.high < after.low + 0.12
    assert after.drawn == 600


def test_subset_sample_counts_only_for_its_subset():
    run, rank_mask = score_with_gini(LOGITS), np.arange(1500) < 400
    subset_ids = run.ranking()["id"].to_numpy()[rank_mask]
    ids = select_batch(run, 100, goal="accuracy", subset=RowSubset(rank_mask, "top"))[
        "id"
    ].to_numpy()
    run.add_labels(ids, TRUTH[ids])
    assert np.isin(ids, subset_ids).all()
    assert run.estimate().is_guess
    assert Estimator(run).estimate_subset(rank_mask).is_guess
    estimate = Estimator(run).estimate_subset(rank_mask, subset_key="top")
    assert estimate.low < IS_CORRECT[subset_ids].mean() < estimate.high < estimate.low + 0.2


def test_none_labels_estimate_the_unknown_fraction():
    run = score_with_gini(LOGITS)
    assert run.estimate().unknown_fraction is None
    ids = run.select(300, goal="accuracy")
    run.add_labels(ids, [TRUTH[index] if index % 10 else "none" for index in ids])
    assert 0.04 < run.estimate().unknown_fraction.low < 0.1 < run.estimate().unknown_fraction.high
    assert "Inputs of no known class" in str(run.estimate())
