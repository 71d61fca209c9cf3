import json
from datetime import datetime, timedelta

import numpy as np
import pyarrow as pa
import pytest
from scipy.stats import hypergeom

import tipray
from tipray.accuracy.estimation import Estimator
from tipray.analysis import membership, pool_sample, statistics
from tipray.analysis.pool_analysis import PoolAnalysis
from tipray.cli.application import run_command


def get_worst_slice(run):
    return run.find_slices().to_pylist()[0]


def describe_drift(run):
    return [group.description for group in PoolAnalysis(Estimator(run)).drift_groups]


def create_paths(pool):
    return [
        f"/data/site{group % 2}/cam{group}/{row}.jpg"
        for row, group in enumerate(pool.assign_groups())
    ]


@pytest.mark.parametrize("method", ["auto", "gini"])
def test_failing_directory_is_first_and_reported_once(pool, monitor, method):
    paths = create_paths(pool)
    slices = tipray.score(pool.to_outputs(ids=paths), monitor, method=method).find_slices()
    worst, *others = slices.to_pylist()
    assert worst["description"] == "under site0/cam0/"
    assert worst["row_count"] == pool.is_planted.sum()
    assert (worst["low"], worst["high"]) == (None, None)
    assert worst["error_rate"] > 5 * pool.is_error[~pool.is_planted].mean()
    assert len(worst["example_ids"]) == 10
    assert all("/cam0/" in example for example in worst["example_ids"])
    assert not [row for row in others if "site" in row["description"]]


@pytest.mark.parametrize(
    ("create_column", "expected"),
    [
        (lambda groups: [f"<v{group}>" for group in groups], "device = <v0>"),
        (lambda groups: pa.array(groups, mask=groups == 0), "device is missing"),
        (lambda groups: np.where(groups == 0, np.nan, np.linspace(0, 1, 3000)), "device = nan"),
        (lambda groups: groups == 0, "device = true"),
        (lambda groups: groups + np.linspace(0, 0.5, len(groups)), "device up to 0.4"),
        (
            lambda groups: [
                datetime(2026, 3, 1) + timedelta(days=int(group), seconds=row)
                for row, group in enumerate(groups)
            ],
            "device up to 2026-03-01 00:",
        ),
    ],
)
def test_failing_column_value_or_range_is_first(pool, monitor, create_column, expected):
    table = pool.to_table(device=create_column(pool.assign_groups()), shift=np.arange(3000) % 3)
    worst = get_worst_slice(tipray.score(table, monitor))
    assert worst["description"].startswith(expected)
    assert pool.is_planted[worst["example_ids"]].all()


def test_pair_of_columns_is_found_where_neither_explains_the_errors(pool, monitor):
    first, second = np.divmod(pool.assign_groups(9), 3)
    worst = get_worst_slice(tipray.score(pool.to_table(lens=first, site=second), monitor))
    assert worst["description"] == "lens = 0 and site = 0"


def test_image_property_defines_a_slice_and_describes_drift(pool, monitor):
    run = tipray.score(pool.to_outputs(has_properties=True), monitor)
    worst = get_worst_slice(run)
    assert worst["description"].startswith("brightness up to 0.")
    assert pool.is_planted[worst["example_ids"]].all()
    run = tipray.score(pool.to_outputs(has_properties=True, ids=create_paths(pool)), monitor)
    [description] = describe_drift(run)
    percentage, _, text = description.partition("% ")
    assert int(percentage) == pytest.approx(100 * pool.is_planted.mean(), abs=1)
    assert text == "of inputs, nearly all under site0/cam0/, are darker than validation"
    assert get_worst_slice(run)["description"] == "under site0/cam0/ (darker than the rest)"


def test_drifted_group_is_a_slice_even_if_it_fails_only_a_little(create_pool, monitor):
    pool = create_pool(2000, seed=4)
    is_grey = np.arange(2000) < 200
    pool.properties[is_grey, 3] = 0
    pool.logits[:10] /= 20
    pool.features[:10] /= 20
    run = tipray.score(pool.to_outputs(has_properties=True), monitor)
    assert describe_drift(run) == [
        "10% of inputs are less saturated than validation: they are greyscale"
    ]
    [row] = [row for row in run.find_slices().to_pylist() if row["kind"] == "property"]
    assert (row["description"].split()[0], row["row_count"]) == ("greyscale", 200)


def test_cluster_is_found_without_metadata(pool, monitor):
    run = tipray.score(pool.to_outputs(), monitor)
    worst = get_worst_slice(run)
    assert worst["description"].startswith("a cluster unlike the labelled data")
    assert pool.is_planted[worst["example_ids"]].all()
    [description] = describe_drift(run)
    assert "% of inputs are unlike validation in their features" in description


def test_duplicates_are_described_as_such(create_pool, monitor):
    pool = create_pool(2000, seed=3)
    pool.logits[:400], pool.features[:400] = pool.logits[0], pool.features[0]
    ids = [f"{'frozen' if row < 400 else 'live'}/{row}" for row in range(2000)]
    assert describe_drift(tipray.score(pool.to_outputs(ids=ids), monitor)) == [
        "20% of inputs, nearly all under frozen/, are near-duplicates of other inputs"
    ]


def test_texts_are_described_by_words_and_length(pool, monitor):
    rng = np.random.default_rng(0)
    texts = [
        " ".join(f"w{word}" for word in rng.integers(200, size=rng.integers(5, 30)))
        + " Sarcasm! yeah" * 12 * int(is_planted)
        for is_planted in pool.is_planted
    ]
    description = get_worst_slice(tipray.score(pool.to_table(text=texts), monitor))["description"]
    assert all(part in description for part in ('"sarcasm"', '"yeah"', "longer than the rest"))


def test_random_groups_and_class_prior_shift_are_not_reported(create_pool, monitor):
    for seed in range(2, 7):
        pool, rng = create_pool(3000, seed=seed), np.random.default_rng(seed)
        ids = [f"dir{rng.integers(30)}/{row}" for row in range(3000)]
        table = pool.to_table(id=ids, camera=rng.integers(50, size=3000), size=rng.random(3000))
        table = table.append_column(
            "confidence", [pool.logits.max(1) - np.sort(pool.logits)[:, -2]]
        )
        run = tipray.score(table.filter((pool.labels == 0) | (rng.random(3000) < 0.15)), monitor)
        assert set(run.find_slices()["kind"].to_pylist()) <= {"class", "confusion", "cluster"}
        assert describe_drift(run) == []


def test_labels_reveal_a_slice_of_confident_errors(create_pool, monitor):
    pool, sites = create_pool(3000, seed=2), np.arange(3000) % 8
    run = tipray.score(pool.to_table(site=sites), monitor)
    assert "site" not in str(run.find_slices()["description"])
    ids = run.select(300, goal="accuracy")
    run.add_labels(ids, ((pool.labels + (sites == 5)) % 4)[ids])
    worst = get_worst_slice(run)
    assert worst["description"] == "site = 5"
    assert 0.7 < worst["low"] <= worst["error_rate"] <= worst["high"]


@pytest.mark.parametrize("has_paths", [True, False])
def test_selecting_a_slice_gives_its_interval_and_not_the_pools(pool, monitor, tmp_path, has_paths):
    ids = create_paths(pool) if has_paths else list(range(3000))
    run = tipray.score(pool.to_outputs(ids=ids), monitor, out=tmp_path / "run")
    before = get_worst_slice(run)
    selected = run.select(60, slice=1).tolist()
    rows = [ids.index(row_id) for row_id in selected]
    assert pool.is_planted[rows].mean() > 0.8
    run.add_labels(selected, pool.labels[rows])
    after = get_worst_slice(tipray.Run.open(tmp_path / "run"))
    assert (after["row_count"], after["sampled_count"]) == (before["row_count"], 60)
    assert after["low"] < pool.is_error[pool.is_planted].mean() < after["high"] < after["low"] + 0.3
    assert run.estimate().is_guess
    with pytest.raises(tipray.TiprayError, match="`slice=99` matches 0 of"):
        run.select(5, slice=99)


def test_large_pool_is_searched_through_a_sample(pool, monitor, monkeypatch):
    monkeypatch.setattr(pool_sample, "MAX_RANDOM_ROWS", 1500)
    monkeypatch.setattr(pool_sample, "TOP_ROW_COUNT", 50)
    by_directory = get_worst_slice(tipray.score(pool.to_outputs(ids=create_paths(pool)), monitor))
    assert by_directory["row_count"] == pool.is_planted.sum()
    run = tipray.score(pool.to_outputs(), monitor)
    exact = get_worst_slice(run)
    monkeypatch.setattr(membership, "MAX_CHEAP_VALUE_COUNT", 0)
    estimated = get_worst_slice(run)
    assert (exact["is_row_count_exact"], estimated["is_row_count_exact"]) == (True, False)
    assert estimated["row_count"] == pytest.approx(exact["row_count"], rel=0.2)
    assert len(run.select(1000, slice=1)) == exact["row_count"]


@pytest.mark.parametrize("row_count", [1, 2, 40])
def test_tiny_or_constant_pool_has_no_slices(row_count):
    slices = tipray.score(tipray.Outputs(np.tile([2.0, 1, 0], (row_count, 1)))).find_slices()
    assert len(slices) == 0
    assert {"description", "row_count", "error_rate", "low", "high", "example_ids"} <= set(
        slices.column_names
    )


def test_command_prints_slices_and_drift_without_control_characters(
    pool, monitor, tmp_path, capsys
):
    ids = [path.replace("cam0", "cam\x1b[2J") for path in create_paths(pool)]
    tipray.score(pool.to_outputs(ids=ids), monitor, out=tmp_path / "run")
    assert run_command(["slices", str(tmp_path / "run")]) == 0
    output = capsys.readouterr().out
    assert output.startswith("Drift: ")
    assert "under site0/cam\\x1b[2J/" in output
    assert "\x1b" not in output
    assert run_command(["slices", str(tmp_path / "run"), "--limit", "1", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert [row["slice"] for row in result["slices"]] == [1]
    assert result["drift"][0]["fraction"] == pytest.approx(0.08, abs=0.02)


def test_mean_bound_holds_for_a_very_skewed_population():
    counts = np.arange(1, 11)
    surprise = statistics.compute_mean_surprise(20, counts / 20, 0.01, 0.01 * 0.99)
    assert (np.exp(-surprise) >= hypergeom.sf(counts - 1, 1000, 10, 20)).all()
    assert surprise[-1] > 20
