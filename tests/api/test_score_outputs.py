import copy
import subprocess
import sys

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tipray
from tests.support import reference
from tests.support.synthetic_data import make_labelled_logits, make_labelled_outputs
from tipray import TiprayError
from tipray.data import pool as pools
from tipray.pipeline import clustering, labelled_pool, rank

LOGITS, LABELS = make_labelled_logits(1000, seed=5)


@pytest.fixture(scope="module")
def monitor():
    return tipray.fit(
        make_labelled_outputs(800),
        make_labelled_outputs(400, seed=1),
        correct_clusters=3,
        error_clusters=2,
    )


@pytest.fixture
def tiny_shards(monkeypatch):
    monkeypatch.setattr(pools, "MAX_SHARD_ROWS", 64)
    monkeypatch.setattr(rank, "PARTITION_ROWS", 150)
    monkeypatch.setattr(rank, "KEYS_PER_PARTITION", 16)


@pytest.mark.parametrize("method", ["gini", "msp", "margin", "entropy"])
def test_confidence_methods_match_their_formulas(method):
    ranking = tipray.score(tipray.Outputs(LOGITS), method=method).ranking()
    ids = ranking["id"].to_numpy()
    np.testing.assert_allclose(
        ranking["score"],
        reference.compute_uncertainties(LOGITS)[method][ids].astype(float),
        rtol=1e-5,
    )
    assert (np.diff(ranking["score"]) <= 0).all()
    assert ranking["rank"].to_pylist() == list(range(1, 1001))
    assert ranking["prediction"].to_pylist() == LOGITS.argmax(1)[ids].tolist()


def test_random_order_depends_only_on_seed_and_ids():
    def get_ranked_ids(ids, seed):
        return (
            tipray.score(tipray.Outputs(LOGITS, ids=ids), method="random", seed=seed)
            .ranking()["id"]
            .to_pylist()
        )

    ids = [f"row {row}" for row in range(1000)]
    assert get_ranked_ids(ids, 1) == get_ranked_ids(ids[::-1], 1) != get_ranked_ids(ids, 2)


@pytest.mark.parametrize("method", ["deepfpc", "gini", "random"])
@pytest.mark.parametrize("logits", [LOGITS, LOGITS.round().clip(0, 2)], ids=["distinct", "ties"])
def test_order_is_independent_of_sharding(method, logits, monitor, tmp_path, request):
    ids = np.random.default_rng(0).permutation(1000).astype(str)
    expected = tipray.score(tipray.Outputs(logits, ids=ids), monitor, method=method).ranking()
    request.getfixturevalue("tiny_shards")
    np.savez(tmp_path / "a.npz", logits=logits[:300], ids=ids[:300])
    np.savez_compressed(tmp_path / "b.npz", logits=logits[300:], ids=ids[300:])
    tipray.score(tmp_path / "*.npz", monitor, method=method, out=tmp_path / "run")
    path = tmp_path / "run" / "ranking.parquet"
    assert len(list(path.iterdir())) > 4
    assert tipray.Run.open(tmp_path / "run").ranking().equals(expected)
    assert pq.read_table(path)["id"].equals(expected["id"])
    assert pd.read_parquet(path)["rank"].tolist() == list(range(1, 1001))
    assert duckdb.read_parquet(str(path)).count("*").fetchall() == [(1000,)]


def test_out_of_core_boxes_match_in_memory_boxes(tmp_path, request, monkeypatch):
    expected = tipray.fit(tipray.Outputs(LOGITS, labels=LABELS))
    request.getfixturevalue("tiny_shards")
    monkeypatch.setattr(clustering, "MAX_VALUES_IN_MEMORY", 0)
    table = pa.table({"logits": list(LOGITS), "labels": LABELS})
    pq.write_table(table, tmp_path / "train.parquet", row_group_size=100)
    tipray.fit(tmp_path / "train.parquet", out=tmp_path / "monitor")
    assert tipray.Monitor.open(tmp_path / "monitor").fingerprint == expected.fingerprint


def test_reference_sample_is_stratified_by_class(monkeypatch):
    monkeypatch.setattr(labelled_pool, "REFERENCE_SAMPLE_ROWS", 100)
    labels = np.repeat([0, 1, 2], [900, 99, 1])
    sample = tipray.fit(tipray.Outputs(np.eye(3)[labels] * 4, labels=labels)).train
    assert np.bincount(sample.labels).tolist() == [90, 10, 1]
    assert (sample.logits.argmax(1) == sample.labels).all()


@pytest.mark.parametrize("is_stored", [False, True])
def test_invalid_rows_are_listed_and_the_rest_ranked(is_stored, tmp_path, tiny_shards):
    logits = LOGITS.copy()
    logits[3, 1], logits[640:704], logits[7, 0], logits[8, 0] = np.nan, np.nan, np.inf, -np.inf
    original_logits = logits.copy()
    run = tipray.score(tipray.Outputs(logits), out=tmp_path / "run" if is_stored else None)
    failed = run.failed().to_pydict()
    assert failed["id"] == [3, 7, *range(640, 704)]
    assert all("NaN" in reason for reason in failed["reason"])
    assert sorted(run.ranking()["id"].to_pylist() + failed["id"]) == list(range(1000))
    np.testing.assert_array_equal(logits, original_logits)


def test_pool_of_mostly_nan_rows_raises():
    with pytest.raises(TiprayError, match=r"900 of the 1,000 rows .* NaN"):
        tipray.score(tipray.Outputs(np.where(np.arange(1000)[:, None] < 900, np.nan, LOGITS)))


@pytest.mark.parametrize(
    ("make_pool", "message"),
    [
        (lambda: tipray.Outputs(LOGITS[:, :3]), "has 3 classes, but the monitor has 4"),
        (lambda: tipray.Outputs(probabilities=np.full((5, 4), 0.25)), "holds probabilities"),
        (lambda: tipray.Outputs(LOGITS[:3], ids=["a", "b", "a"]), "duplicate ids: 'a'"),
        (lambda: tipray.Outputs(LOGITS[:0]), "empty"),
        (lambda: "nowhere.npz", "nowhere.npz does not exist"),
    ],
)
def test_refused_pool_creates_no_directory(make_pool, message, monitor, tmp_path):
    with pytest.raises(TiprayError, match=message):
        tipray.score(make_pool(), monitor, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_pool_labels_are_never_read(monitor, tmp_path):
    # Object arrays cannot be read without pickle, so touching these would fail.
    np.savez(tmp_path / "pool.npz", logits=LOGITS, labels=LABELS.astype(object))
    run = tipray.score(tmp_path / "pool.npz", monitor)
    assert (
        copy.deepcopy(run).ranking().equals(tipray.score(tipray.Outputs(LOGITS), monitor).ranking())
    )


@pytest.mark.parametrize("method", [None, "deepfpc"])
def test_scoring_saved_outputs_loads_no_heavy_library(method, tmp_path):
    np.savez(tmp_path / "data.npz", logits=LOGITS, labels=LABELS)
    tipray.fit(validation=tmp_path / "data.npz", out=tmp_path / "monitor")
    arguments = [
        "score",
        "data.npz",
        "--monitor",
        "monitor",
        "--out",
        "run",
        *["--method", method] * bool(method),
    ]
    program = (
        "import sys; from tipray.cli import application; application.build_app();"
        "assert 'numpy' not in sys.modules;"
        f"assert application.run_command({arguments}) == 0;"
        "print({'torch', 'ray', 'sklearn', 'pydantic_core'} & set(sys.modules))"
    )
    assert subprocess.check_output(
        [sys.executable, "-c", program], cwd=tmp_path, text=True
    ).endswith("set()\n")
