import copy
import pickle
import subprocess
import sys
from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from sklearn.metrics import roc_auc_score

import tipray
from tipray.core.errors import TiprayError
from tipray.data.batch import Batch
from tipray.ranking.auto import fitting
from tipray.ranking.auto.evidence import probes
from tipray.ranking.metrics import compute_atpf
from tipray.ranking.registry import fit_method

CLASSES, WIDTH = 8, 24
FEW_CLASS_PRIORS = np.array([1, 1, 1, 0, 0, 0, 0, 0])


@pytest.fixture(autouse=True)
def short_training(monkeypatch):
    monkeypatch.setattr(probes, "MAX_STEPS", 120)


def make_data(rows, seed, *, classes=CLASSES, priors=None, drift=0.0, spacing=0.62):
    """Return Gaussian classes under a noisy linear head. `drift` moves them towards class 0."""
    geometry, rng = np.random.default_rng(0), np.random.default_rng(seed)
    means = geometry.normal(0, spacing, (classes, WIDTH))
    head = means + geometry.normal(0, 0.2, means.shape)
    offset = drift * (means[0] + geometry.normal(0, 0.6, WIDTH))
    labels = rng.choice(classes, rows, p=None if priors is None else priors / priors.sum())

    def sample_features():
        return means[labels] + rng.normal(size=(rows, WIDTH)) + offset

    def compute_logits(features):
        return (features @ head.T - np.square(head).sum(1) / 2).astype(np.float32)

    features = sample_features().astype(np.float32)
    return {
        "logits": compute_logits(features),
        "labels": labels,
        "features": features,
        "views": compute_logits(sample_features())[:, None],
        "second_opinion": sample_features().astype(np.float32),
        "second_logits": compute_logits(sample_features()),
        "adapted_logits": compute_logits(sample_features()),
    }


def to_outputs(data, kinds=(), **options):
    evidence = {kind: data[kind] for kind in kinds}
    return tipray.Outputs(data["logits"], labels=data["labels"], **evidence, **options)


@cache
def get_monitor(*kinds):
    train, validation = make_data(1500, 1), make_data(1500, 2)
    return tipray.fit(train=to_outputs(train, kinds), validation=to_outputs(validation, kinds))


def get_error_mask(data):
    return data["logits"].argmax(1) != data["labels"]


def compute_gain_over_gini(run, data):
    gini = tipray.score(to_outputs(data), method="gini")
    auto_atpf, gini_atpf = (
        compute_atpf(get_error_mask(data)[ranked_run.ranking()["row"].to_numpy()])
        for ranked_run in (run, gini)
    )
    return auto_atpf - gini_atpf


def get_column_by_id(run, column="score"):
    return run.ranking().sort_by("id")[column].to_numpy()


def assert_probabilities(run):
    scores = run.ranking()["score"].to_numpy()
    assert ((scores >= 0) & (scores <= 1)).all()
    assert (np.diff(scores) <= 0).all()


@pytest.mark.parametrize("kinds", [(), ("features",)])
@pytest.mark.parametrize(
    ("change", "min_gain", "inputs_changed", "priors_changed"),
    [
        ({}, -3, False, False),
        ({"priors": FEW_CLASS_PRIORS}, 15, False, True),
        ({"drift": 0.7}, 10, True, False),
        ({"priors": np.geomspace(0.05, 1, CLASSES), "drift": 0.5}, 5, True, True),
    ],
    ids=["clean", "class mix", "inputs", "both"],
)
def test_shift_is_reported_and_corrected(kinds, change, min_gain, inputs_changed, priors_changed):
    pool = make_data(3000, 3, **change)
    run = tipray.score(to_outputs(pool, kinds), get_monitor(*kinds))
    findings = run.facts.findings
    assert run.facts.method == "auto"
    assert findings["inputs_changed"] == inputs_changed
    assert findings["class_mix_changed"] == priors_changed
    assert ("inputs have changed" in findings["summary"]) == inputs_changed
    assert compute_gain_over_gini(run, pool) > min_gain
    tolerance = 0.1 if inputs_changed else 0.025
    assert run.estimate().accuracy == pytest.approx(1 - get_error_mask(pool).mean(), abs=tolerance)


@pytest.mark.parametrize("kind", ["views", "second_opinion", "second_logits", "adapted_logits"])
def test_extra_evidence_finds_more_errors_and_suggests_their_class(kind):
    pool = make_data(2000, 3)
    run = tipray.score(to_outputs(pool, [kind]), get_monitor(kind))
    assert compute_gain_over_gini(run, pool) > 15
    assert (
        np.mean(get_column_by_id(run, "suggested") != pool["labels"])
        < 0.6 * get_error_mask(pool).mean()
    )


@pytest.mark.parametrize("kinds", [(), ("features", "views", "second_opinion")])
@pytest.mark.parametrize("drift", [0, 0.7])
def test_score_is_independent_of_batching(kinds, drift):
    pool = make_data(400, 3, drift=drift)
    batch = Batch.from_arrays(pool["logits"], **{kind: pool[kind] for kind in kinds})
    scorer = pickle.loads(pickle.dumps(fit_method("auto", get_monitor(*kinds)).adapt(batch)))
    expected = scorer.score(batch)
    for rows in np.split(np.random.default_rng(0).permutation(400), [1, 3, 36, 197]):
        part = scorer.score(batch.take(rows))
        assert (part.score == expected.score[rows]).all()
        assert (part.columns["suggested"] == expected.columns["suggested"][rows]).all()


def test_a_pool_sorted_by_class_gets_the_same_scores():
    pool = make_data(20_000, 3, drift=0.5)  # more than the sample
    order = np.argsort(pool["labels"])
    shuffled = tipray.score(to_outputs(pool), get_monitor())
    in_order = tipray.score(tipray.Outputs(pool["logits"][order], ids=order), get_monitor())
    assert (get_column_by_id(shuffled) == get_column_by_id(in_order)).all()


def test_scores_without_monitor_are_reported_uncalibrated():
    run = tipray.score(tipray.Outputs(probabilities=[[0.9, 0.1], [0.4, 0.6]]))
    assert run.ranking()["score"].to_pylist() == pytest.approx([0.4, 0.1], abs=1e-6)
    assert "uncalibrated" in run.facts.findings["summary"]


@pytest.mark.parametrize("split", ["train", "validation"])
def test_one_labelled_set_is_enough(split):
    pool = make_data(2000, 3, priors=FEW_CLASS_PRIORS)
    monitor = tipray.fit(**{split: to_outputs(make_data(800, 1), ["features"])})
    run = tipray.score(to_outputs(pool, ["features"]), monitor)
    assert compute_gain_over_gini(run, pool) > 15
    assert run.estimate().accuracy == pytest.approx(1 - get_error_mask(pool).mean(), abs=0.04)
    assert ("training data" in run.facts.findings["summary"]) == (split == "train")


def test_evidence_on_one_side_only_is_ignored():
    pool = make_data(500, 3, drift=0.5)
    expected = get_column_by_id(tipray.score(to_outputs(pool), get_monitor()))
    without_features = tipray.score(to_outputs(pool), get_monitor("features"))
    assert (get_column_by_id(without_features) == expected).all()
    assert "no features" in without_features.facts.findings["summary"]
    assert (
        get_column_by_id(tipray.score(to_outputs(pool, ["features"]), get_monitor())) == expected
    ).all()


def test_mismatched_feature_width_raises():
    pool = make_data(50, 3)
    narrow = tipray.Outputs(pool["logits"], features=pool["features"][:, :5])
    with pytest.raises(TiprayError, match="features"):
        tipray.score(narrow, get_monitor("features"))


@pytest.mark.parametrize(("classes", "spacing"), [(2, 0.35), (1000, 1.1)])
def test_few_and_many_classes(classes, spacing):
    geometry = {"classes": classes, "spacing": spacing}
    validation = to_outputs(make_data(max(5 * classes, 1000), 1, **geometry))
    monitor = tipray.fit(validation=validation, correct_clusters=1, error_clusters=1)
    pool = make_data(2000, 3, **geometry)
    run = tipray.score(to_outputs(pool), monitor)
    assert compute_gain_over_gini(run, pool) > -5
    assert run.estimate().accuracy == pytest.approx(1 - get_error_mask(pool).mean(), abs=0.03)
    assert not run.facts.findings["inputs_changed"]
    assert not run.facts.findings["class_mix_changed"]


@pytest.mark.parametrize("kinds", [(), ("features",)])
@pytest.mark.parametrize("errors", [0, 3])
def test_few_validation_errors_keep_order_close_to_gini(kinds, errors):
    data, pool = make_data(200, 1), make_data(2000, 3)
    is_kept = ~get_error_mask(data) | (np.cumsum(get_error_mask(data)) <= errors)
    validation = to_outputs({name: array[is_kept] for name, array in data.items()}, kinds)
    run = tipray.score(to_outputs(pool, kinds), tipray.fit(validation=validation))
    assert_probabilities(run)
    assert compute_gain_over_gini(run, pool) > -5


@pytest.mark.parametrize("rows", [1, 2, 5, 40])
def test_tiny_labelled_sets(rows):
    monitor = tipray.fit(
        validation=to_outputs(make_data(rows, 1), ["features"]), check_accuracy=False
    )
    pool = make_data(1000, 3)
    run = tipray.score(to_outputs(pool, ["features"]), monitor)
    assert_probabilities(run)
    assert compute_gain_over_gini(run, pool) > -8


@pytest.mark.parametrize("copies", [1, 100])
def test_a_pool_of_one_row(copies):
    pool = {name: array.repeat(copies, 0) for name, array in make_data(1, 3).items()}
    run = tipray.score(to_outputs(pool, ["features"]), get_monitor("features"))
    assert_probabilities(run)
    assert len(set(get_column_by_id(run))) == 1
    assert len(run.select(copies)) == copies


def test_a_pool_of_one_class():
    pool = make_data(1000, 3, priors=np.eye(CLASSES)[2])
    run = tipray.score(to_outputs(pool, ["features"]), get_monitor("features"))
    assert run.evaluate(pool["labels"]).atpf > 95
    assert "class 2" in run.facts.findings["summary"]


def test_probabilities_with_exact_zeros():
    def to_rounded_outputs(data):
        powers = np.exp(data["logits"] - data["logits"].max(1, keepdims=True))
        probabilities = (powers / powers.sum(1, keepdims=True)).round(3)
        return tipray.Outputs(probabilities=probabilities, labels=data["labels"])

    pool = make_data(2000, 3)
    run = tipray.score(
        to_rounded_outputs(pool), tipray.fit(validation=to_rounded_outputs(make_data(2000, 1)))
    )
    assert compute_gain_over_gini(run, pool) > -5
    assert run.estimate().accuracy == pytest.approx(1 - get_error_mask(pool).mean(), abs=0.025)


@given(arrays(np.float32, (35, CLASSES), elements=st.floats(-(2.0**49), 2.0**49, width=32)))
def test_any_finite_outputs_get_probabilities(logits):
    batch = Batch.from_arrays(logits, features=np.tile(logits, WIDTH // CLASSES))
    for monitor in (get_monitor(), get_monitor("features")):
        scores = fit_method("auto", monitor).adapt(batch).score(batch).score
        assert ((scores >= 0) & (scores <= 1)).all()


def test_a_saved_monitor_scores_without_fitting_again(tmp_path, monkeypatch):
    pool, monitor = make_data(300, 3, drift=0.5), copy.copy(get_monitor("features"))
    expected = get_column_by_id(tipray.score(to_outputs(pool, ["features"]), monitor))
    monitor.save(tmp_path / "monitor")
    monkeypatch.delattr(fitting, "StackingFitter")
    assert (
        get_column_by_id(tipray.score(to_outputs(pool, ["features"]), tmp_path / "monitor"))
        == expected
    ).all()

    np.savez(tmp_path / "pool.npz", logits=pool["logits"], features=pool["features"])
    script = (
        "import sys, tipray; tipray.score('pool.npz', 'monitor');"
        "assert not {'sklearn', 'torch', 'scipy.optimize'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_label_feedback_finds_confident_errors():
    pool = make_data(2000, 3)
    pool["labels"][pool["labels"] < 2] = 7
    run = tipray.score(to_outputs(pool, ["features"]), get_monitor("features"))
    ranked = run.ranking()["id"].to_numpy()
    sampled_ids = run.select(300, goal="random")
    run.add_labels(sampled_ids, pool["labels"][sampled_ids])
    unlabelled = ranked[~np.isin(ranked, sampled_ids)]
    assert (
        get_error_mask(pool)[run.select(200)].mean()
        > get_error_mask(pool)[unlabelled[:200]].mean() + 0.15
    )


def test_label_feedback_learns_from_none_labels():
    pool = make_data(1000, 3)
    is_unknown = pool["logits"].argmax(1) == 4
    run = tipray.score(to_outputs(pool, ["features"]), get_monitor("features"))
    labelled_ids = np.flatnonzero(is_unknown)[:30]
    run.add_labels(labelled_ids, ["none"] * 30)
    assert is_unknown[run.select(50)].mean() > 0.7


@pytest.mark.parametrize("kinds", [(), ("features",)])
def test_near_identical_inputs_do_not_fill_a_batch(kinds):
    pool, monitor = make_data(2000, 3), get_monitor(*kinds)
    run = tipray.score(to_outputs(pool, kinds), monitor)
    ranked = run.ranking()["id"].to_numpy()
    assert list(run.select(50)) == list(ranked[:50])

    rows = np.append(np.arange(2000), np.full(60, ranked[0]))
    pool = {name: array[rows] for name, array in pool.items()}
    for name in ("logits", "features"):
        pool[name] += np.random.default_rng(0).normal(0, 0.01, pool[name].shape)
    batch = tipray.score(to_outputs(pool, kinds), monitor).select(50)
    assert 1 <= np.sum(rows[batch] == ranked[0]) <= 2


def mask_costly_evidence(data, kind, has_evidence):
    mask = has_evidence.reshape(-1, *[1] * (data[kind].ndim - 1))
    evidence = {kind: data[kind] * mask, "has_costly_evidence": has_evidence}
    return Batch.from_arrays(data["logits"], **evidence)


@pytest.mark.parametrize("kind", ["views", "second_logits", "second_opinion"])
@pytest.mark.parametrize("drift", [0, 0.5])
def test_partial_costly_evidence_is_calibrated_in_both_groups(kind, drift):
    pool, scorer = make_data(4000, 3, drift=drift), fit_method("auto", get_monitor(kind))
    cheap_batch, is_error = Batch.from_arrays(pool["logits"]), get_error_mask(pool)
    cheap_scores = scorer.adapt(cheap_batch).score(cheap_batch).score
    gini = cheap_batch.scan().uncertainty["gini"]
    has_evidence = (gini > np.quantile(gini, 0.6)) | (np.arange(4000) % 16 == 0)
    batch = mask_costly_evidence(pool, kind, has_evidence)
    adapted = scorer.adapt(batch)
    scores = adapted.score(batch).score

    assert np.array_equal(scores[~has_evidence], cheap_scores[~has_evidence])
    for group in (has_evidence, ~has_evidence):
        assert scores[group].mean() == pytest.approx(is_error[group].mean(), abs=0.03 + drift / 10)
    atpf, cheap_atpf = (compute_atpf(is_error[np.argsort(-s)]) for s in (scores, cheap_scores))
    assert atpf > cheap_atpf + 5
    assert np.array_equal(adapted.score(batch.slice_rows(slice(290, 320))).score, scores[290:320])


def append_rows(pool, features, labels):
    """Append rows with `features`, whose logits follow from the same linear head."""
    inputs = np.column_stack([pool["features"], np.ones(len(pool["labels"]))])
    head = np.linalg.lstsq(inputs, pool["logits"])[0]
    rows = {"logits": features @ head[:-1] + head[-1], "features": features, "labels": labels}
    return {
        name: np.concatenate([pool[name], array], dtype=pool[name].dtype)
        for name, array in rows.items()
    }


@pytest.mark.parametrize("kinds", [(), ("features",)])
def test_unknown_inputs_are_detected_and_counted_as_errors(kinds):
    rng = np.random.default_rng(0)
    features = rng.normal(0, 2, WIDTH) + rng.normal(0, 0.7, (450, WIDTH))
    pool = append_rows(make_data(2550, 3), features, np.full(450, -1))
    run = tipray.score(to_outputs(pool, kinds), get_monitor(*kinds))
    assert roc_auc_score(pool["labels"] < 0, get_column_by_id(run, "unknown_score")) > 0.97
    assert run.facts.findings["unknown_fraction"] == pytest.approx(0.15, abs=0.04)
    assert run.estimate().accuracy == pytest.approx(1 - get_error_mask(pool).mean(), abs=0.04)
    assert "no known class" in run.facts.findings["summary"]


@pytest.mark.parametrize("change", [{}, {"drift": 0.7}, {"priors": FEW_CLASS_PRIORS}])
def test_shift_of_whole_pool_is_not_reported_as_unknown(change):
    run = tipray.score(
        to_outputs(make_data(3000, 3, **change), ["features"]), get_monitor("features")
    )
    assert run.facts.findings["unknown_fraction"] < 0.01


@pytest.mark.parametrize("kinds", [(), ("features",)])
@pytest.mark.parametrize("noise", [0, 0.02])
@pytest.mark.parametrize("rank", [0, 400])
def test_copies_of_one_input_do_not_change_other_scores(kinds, noise, rank):
    pool = make_data(2000, 3)
    expected = get_column_by_id(tipray.score(to_outputs(pool, kinds), get_monitor(*kinds)))
    index = np.argsort(expected)[rank]
    features = pool["features"][index] + np.random.default_rng(0).normal(0, noise, (900, WIDTH))
    pool = append_rows(pool, features, np.full(900, pool["labels"][index]))
    run = tipray.score(to_outputs(pool, kinds), get_monitor(*kinds))
    assert get_column_by_id(run)[:2000] == pytest.approx(expected, abs=0.02)
    assert run.facts.findings["unknown_fraction"] < 0.01
    assert not run.facts.findings["inputs_changed"]
    assert not run.facts.findings["class_mix_changed"]


def test_deployed_predictions_are_scored():
    pool = make_data(3000, 3)
    predictions = (pool["logits"] + 3 * np.eye(CLASSES)[0]).argmax(1)
    batch = Batch.from_arrays(pool["logits"], predictions=predictions)
    scores = fit_method("auto", get_monitor()).adapt(batch).score(batch).score
    assert scores.mean() == pytest.approx(np.mean(predictions != pool["labels"]), abs=0.025)


@pytest.mark.parametrize("is_informative", [True, False])
def test_informative_second_opinion_replaces_the_fallback_to_gini(is_informative):
    validation, pool = make_data(1500, 2, classes=2), make_data(3000, 3, classes=2, drift=1.0)
    if not is_informative:
        for data in (validation, pool):
            np.random.default_rng(0).shuffle(data["second_opinion"])
    monitor = tipray.fit(validation=to_outputs(validation, ["features", "second_opinion"]))
    run = tipray.score(to_outputs(pool, ["features", "second_opinion"]), monitor)
    assert (run.facts.findings["caution"] < 0.1) == is_informative
    assert compute_gain_over_gini(run, pool) > (15 if is_informative else -3)
