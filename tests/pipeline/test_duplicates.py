import numpy as np
import pytest
from scipy.special import softmax

import tipray
from tipray.data import pool as pool_module
from tipray.pipeline import rank

CLASS_COUNT, FEATURE_COUNT = 20, 32
CENTERS = np.random.default_rng(0).normal(size=(CLASS_COUNT, FEATURE_COUNT))


def make_features(row_count, seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(CLASS_COUNT, size=row_count)
    return CENTERS[labels] + rng.normal(0, 1.5, (row_count, FEATURE_COUNT)), labels


def to_outputs(features, **options):
    return tipray.Outputs(features @ CENTERS.T / 3, features=features, **options)


def get_originals(run):
    return run.ranking().sort_by("row")["duplicate_of"].to_pylist()


@pytest.fixture(scope="module")
def monitor():
    features, labels = make_features(380, 1)
    return tipray.fit(validation=to_outputs(features, labels=labels))


def test_exact_copies_refer_to_the_first_row_without_a_monitor():
    logits = (make_features(5, 2)[0] @ CENTERS.T)[[0, 1, 0, 2, 3, 1, 0]]
    logits[3] = np.nan
    run = tipray.score(tipray.Outputs(logits, ids=list("gfedcba")))
    assert get_originals(run) == [None, None, "g", None, "f", "g"]
    assert "duplicate_of" not in tipray.score(tipray.Outputs(logits), method="gini").columns


def test_near_copies_are_found_across_shards_and_partitions(monitor, tmp_path, monkeypatch):
    features, _ = make_features(1000, 2)
    copies = features[:200] + np.random.default_rng(0).normal(0, 0.03, (200, FEATURE_COUNT))
    features = np.concatenate([features, copies])
    run = tipray.score(to_outputs(features), monitor)
    originals = get_originals(run)
    assert originals[:1000] == [None] * 1000
    assert np.mean(np.array(originals[1000:]) == np.arange(200)) > 0.95
    assert "duplicate_sketch" not in run.columns

    monkeypatch.setattr(pool_module, "MAX_SHARD_ROWS", 250)
    monkeypatch.setattr(rank, "PARTITION_ROWS", 400)
    assert get_originals(tipray.score(to_outputs(features), monitor, out=tmp_path)) == originals


def test_few_validation_rows_of_wide_features_give_no_false_copies():
    rng = np.random.default_rng(0)
    features, weights = rng.normal(size=(1120, 2048)), rng.normal(size=(2048, 100)) / 20
    logits = features @ weights
    validation = tipray.Outputs(
        logits[:120], features=features[:120], labels=logits[:120].argmax(1)
    )
    monitor = tipray.fit(validation=validation, correct_clusters=1, error_clusters=1)
    run = tipray.score(tipray.Outputs(logits[120:], features=features[120:]), monitor)
    assert get_originals(run) == [None] * 1000


@pytest.mark.parametrize("class_count", [2, CLASS_COUNT])
def test_equal_rounded_outputs_are_not_copies(class_count):
    probabilities = softmax(make_features(1000, 2)[0] @ CENTERS[:class_count].T / 3, 1).round(2)
    assert len(np.unique(probabilities, axis=0)) < 1000
    run = tipray.score(tipray.Outputs(probabilities=probabilities))
    assert run.ranking()["duplicate_of"].null_count == run.facts.ranked
