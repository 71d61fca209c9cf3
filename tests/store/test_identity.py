"""Rescoring a run of saved outputs: labels, samples, overlaps and draw records."""

import os
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from scipy.special import softmax

import tipray
from tests.support.labelling import make_calibrated_logits, score_with_gini, select_and_label
from tipray import Outputs, TiprayError
from tipray.data.content_hash import HASH_OF_OUTPUTS, find_overlap
from tipray.kernels import row_hash
from tipray.labelling.label_index import LabelIndex

LOGITS, TRUTH = make_calibrated_logits(600)
OTHER_LOGITS, OTHER_TRUTH = make_calibrated_logits(600, seed=1)
IDS = np.arange(600) * 2
TRUTH_BY_ID = np.repeat(TRUTH, 2)


def get_labels(run):
    return dict(zip(*run.labels().select(["id", "label"]).to_pydict().values(), strict=True))


@pytest.fixture
def labelled(tmp_path):
    run = score_with_gini(LOGITS, tmp_path, ids=IDS)
    select_and_label(run, TRUTH_BY_ID, 100, goal="accuracy")
    return run


def test_compiled_and_array_hashes_are_equal(monkeypatch):
    expected = row_hash.hash_rows(LOGITS)
    monkeypatch.setattr(row_hash, "MIN_VALUES_FOR_KERNEL", 0)
    for matrix in (LOGITS, np.asfortranarray(LOGITS), LOGITS.astype(np.float64)):
        np.testing.assert_array_equal(row_hash.hash_rows(matrix), expected)
    assert (
        len({*expected, *row_hash.hash_rows(-LOGITS), *row_hash.hash_rows(LOGITS[:, ::-1])}) == 1800
    )


def test_changed_outputs_need_keep_labels(labelled, tmp_path):
    labels, ranking = get_labels(labelled), labelled.ranking()
    with pytest.raises(TiprayError, match=r"600 of 600 ids .*`keep_labels=True`"):
        score_with_gini(LOGITS * 2, tmp_path, ids=IDS, overwrite=True)
    run = tipray.Run.open(tmp_path)
    assert run.ranking().equals(ranking)
    np.testing.assert_array_equal(run.pool.take(np.arange(600)).logits, LOGITS)
    estimate = run.estimate()
    run = score_with_gini(LOGITS * 2, tmp_path, ids=IDS, overwrite=True, keep_labels=True)
    assert (get_labels(run), run.estimate()) == (labels, estimate)
    assert get_labels(score_with_gini(LOGITS * 2, tmp_path, ids=IDS, overwrite=True)) == labels


def test_saturated_outputs_do_not_pass_for_the_same_inputs(tmp_path):
    def make_outputs(seed):
        is_second_class = np.random.default_rng(seed).random(300) < 0.05
        return Outputs(probabilities=np.eye(2)[is_second_class.astype(int)], ids=IDS[:300])

    tipray.score(make_outputs(0), out=tmp_path).add_labels([0], [1])
    with pytest.raises(TiprayError, match="keep_labels"):
        tipray.score(make_outputs(1), out=tmp_path, overwrite=True)


def test_few_changed_rows_lose_their_labels_until_keep_labels(labelled, tmp_path, caplog):
    labels, logits = get_labels(labelled), LOGITS.copy()
    changed_id = next(iter(labels))
    logits[changed_id // 2] += 1
    run = score_with_gini(logits, tmp_path, ids=IDS, overwrite=True)
    assert labels.keys() - get_labels(run).keys() == {changed_id}
    assert "1 of 100 labels" in caplog.text
    run = score_with_gini(logits, tmp_path, ids=IDS, overwrite=True, keep_labels=True)
    assert get_labels(run) == labels


def test_sample_counts_for_the_rows_that_it_was_drawn_from(labelled, tmp_path):
    before = labelled.estimate()
    pool = Outputs(np.vstack([OTHER_LOGITS[:12], LOGITS]), ids=np.r_[IDS[:12] + 1, IDS])
    run = tipray.score(pool, out=tmp_path, update=True)
    index = LabelIndex.from_run(run)
    assert (index.version_row_counts.tolist(), index.selections[0].pool_version) == ([600, 12], 0)
    after = run.estimate()
    assert before.low - 0.03 < after.low < after.high < before.high + 0.03
    assert labelled.estimate() == after  # the earlier object reads the new run


def test_labels_follow_rows_whose_numbers_shift(tmp_path):
    (tmp_path / "pool").mkdir()
    np.save(tmp_path / "pool" / "b.npy", LOGITS)
    tipray.score(tmp_path / "pool", out=tmp_path / "run").add_labels([0, 7], [3, 1])
    np.save(tmp_path / "pool" / "a.npy", OTHER_LOGITS[:50])
    run = tipray.score(tmp_path / "pool", out=tmp_path / "run", update=True)
    assert get_labels(run) == {50: 3, 57: 1}


def test_batch_selected_before_its_inputs_changed_is_refused(tmp_path):
    ids, logits = score_with_gini(LOGITS, tmp_path, ids=IDS).select(5), LOGITS.copy()
    logits[ids[0] // 2] = OTHER_LOGITS[0]
    run = score_with_gini(logits, tmp_path, ids=IDS, overwrite=True)
    with pytest.raises(TiprayError, match=f"1 of these ids, such as {ids[0]}, name other inputs"):
        run.add_labels(ids, TRUTH_BY_ID[ids])
    assert run.add_labels(ids[1:], TRUTH_BY_ID[ids[1:]]).total == 4


def test_draw_records_grow_linearly(tmp_path):
    run = score_with_gini(LOGITS, tmp_path)
    run.select(10, goal="random")
    for _ in range(8):
        select_and_label(run, TRUTH, 10, goal="errors")
        select_and_label(run, TRUTH, 10, goal="accuracy")
    row_counts = [
        pq.read_metadata(file).num_rows for file in (tmp_path / "draws").glob("*.parquet")
    ]
    assert max(row_counts) <= 20
    index = LabelIndex.from_run(tipray.Run.open(tmp_path))
    last = index.selections[-1]
    assert sorted([*last.certainty_indices, *last.row_indices]) == list(
        np.flatnonzero(index.is_labelled)
    )


def test_training_rows_are_left_out_of_validation():
    train = Outputs(LOGITS, labels=TRUTH)
    mixed = Outputs(np.vstack([LOGITS[:50], OTHER_LOGITS]), labels=np.r_[TRUTH[:50], OTHER_TRUTH])
    options = {"correct_clusters": 1, "error_clusters": 1}
    assert tipray.fit(train, mixed, **options).splits["validation"]["rows"] == 600
    with pytest.raises(TiprayError, match=r"all 600 rows .* are also in `train=`"):
        tipray.fit(train, train, **options)


def test_pool_rows_that_the_monitor_was_fitted_on_are_found(caplog):
    monitor = tipray.fit(validation=Outputs(LOGITS, labels=TRUTH), correct_clusters=1)
    run = tipray.score(Outputs(np.vstack([OTHER_LOGITS, LOGITS[:40]])), monitor, method="deepfpc")
    assert sorted(run.ranking()["id"].to_numpy()[run.find_monitor_rows()]) == list(range(600, 640))
    assert "fitted on 40 of the 640" in caplog.text


@pytest.mark.parametrize("decimals", [1, 2, 3, 5])
@pytest.mark.parametrize("row_count", [200, 20_000])
def test_rounded_outputs_do_not_overlap_by_chance(decimals, row_count):
    hashes, reference = (
        row_hash.hash_rows(softmax(make_calibrated_logits(count, seed, 2)[0], 1).round(decimals))
        for seed, count in enumerate([row_count, 5000])
    )
    assert not find_overlap(hashes, reference, HASH_OF_OUTPUTS).any()


def test_changing_monitor_settings_keeps_its_runs_valid(tmp_path):
    monitor = tipray.fit(
        Outputs(LOGITS, labels=TRUTH), correct_clusters=1, out=tmp_path / "monitor"
    )
    monitor.settings["nbc"] = {"deviations": 1}
    tipray.score(Outputs(OTHER_LOGITS), monitor, method="deepfpc", out=tmp_path / "run")
    monitor.settings["nbc"] = {"deviations": 2}
    monitor.save(tmp_path / "monitor", overwrite=True)
    assert tipray.Run.open(tmp_path / "run").monitor.settings == {"nbc": {"deviations": 1}}
    tipray.fit(Outputs(LOGITS[1:], labels=TRUTH[1:]), out=tmp_path / "monitor", overwrite=True)
    with pytest.raises(TiprayError, match="monitor has changed"):
        tipray.Run.open(tmp_path / "run").get_scorer()


def test_run_finds_its_outputs_after_a_move_or_touch(tmp_path):
    (tmp_path / "a").mkdir()
    np.savez(tmp_path / "a" / "pool.npz", logits=LOGITS, ids=IDS)
    tipray.score(tmp_path / "a" / "pool.npz", out=tmp_path / "a" / "run")
    shutil.copytree(tmp_path / "a" / "run", tmp_path / "run_alone")
    assert tipray.Run.open(tmp_path / "run_alone").pool.paths == (str(tmp_path / "a" / "pool.npz"),)
    os.rename(tmp_path / "a", tmp_path / "b")
    os.utime(tmp_path / "b" / "pool.npz")
    assert tipray.Run.open(tmp_path / "b" / "run").pool.row_count == 600
    np.savez(tmp_path / "b" / "pool.npz", logits=LOGITS, ids=IDS + 1)
    with pytest.raises(TiprayError, match=r"b/pool\.npz has changed"):
        tipray.Run.open(tmp_path / "b" / "run").pool.take(np.arange(1))
