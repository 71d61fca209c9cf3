"""DSA, LSA, MDSA, MLSA, NBC, NLC and FD+: hand-computed cases, oracles and degenerate data."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from scipy.stats import gaussian_kde, multivariate_normal
from sklearn.covariance import EmpiricalCovariance
from sklearn.mixture import GaussianMixture

from tipray.core.errors import TiprayError
from tipray.core.options import BoxOptions
from tipray.data.batch import Batch
from tipray.data.model_metadata import ModelMetadata
from tipray.kernels.scan import _EMPTY_BOXES
from tipray.ranking import dsa
from tipray.ranking.registry import fit_method
from tipray.store.monitor import Monitor

METHODS = ("dsa", "lsa", "mdsa", "mlsa", "nbc", "nbc-greedy", "nlc", "fd+")


def make_batch(features, predictions=None, *, classes=2, labels=None, **layers):
    count = len(features if features is not None else next(iter(layers.values())))
    predictions = np.zeros(count, int) if predictions is None else np.asarray(predictions)
    evidence = {f"layers/{name}": np.asarray(layer, np.float32) for name, layer in layers.items()}
    if features is not None:
        evidence["features"] = np.asarray(features, np.float32)
    labels = predictions if labels is None else labels
    return Batch.from_arrays(np.eye(classes)[predictions], labels, **evidence)


def make_monitor(reference, split="train"):
    origin, counts = ModelMetadata(reference.logits.shape[1]), {"rows": len(reference), "errors": 0}
    return Monitor.build(origin, BoxOptions(), _EMPTY_BOXES, {split: reference}, {split: counts})


def compute_scores(method, train, pool):
    return fit_method(method, make_monitor(train)).score(pool.with_labels(None)).score


def make_blobs(rows, width, seed, classes=3):
    """Return correlated features around one center per class."""
    geometry_rng = np.random.default_rng(0)
    mixing, centers = (
        geometry_rng.normal(size=(width, width)),
        4 * geometry_rng.normal(size=(classes, width)),
    )
    rng = np.random.default_rng(seed)
    predictions = rng.integers(classes, size=rows)
    features = rng.normal(size=(rows, width)) @ mixing + centers[predictions]
    return make_batch(features, predictions, classes=classes)


def apply_oracle_by_class(oracle, train, pool):
    expected = np.empty(len(pool))
    for index in np.unique(pool.labels):
        class_features = train.features[train.labels == index].astype(np.float64)
        expected[pool.labels == index] = oracle(class_features, pool.features[pool.labels == index])
    return expected


def test_dsa_matches_hand_computed_values():
    train = make_batch([[0, 0], [4, 0], [10, 0], [4, 3]], [0, 0, 1, 1])
    pool = make_batch([[-3, -4], [5, 0], [5, 0]], [0, 0, 1])
    # The anchors are (0, 0), (4, 0) and (4, 3), which lie 5, 3 and 3 from the other class.
    assert compute_scores("dsa", train, pool) == pytest.approx([5 / 5, 1 / 3, 10**0.5 / 3])


def test_dsa_equals_a_search_of_all_pairs():
    train, pool = make_blobs(700, 21, 1), make_blobs(150, 21, 2)
    distances = cdist(pool.features, train.features)
    distances[pool.labels[:, None] != train.labels] = np.inf
    anchor_distances = cdist(train.features[distances.argmin(axis=1)], train.features)
    anchor_distances[pool.labels[:, None] == train.labels] = np.inf
    expected = distances.min(axis=1) / anchor_distances.min(axis=1)
    assert compute_scores("dsa", train, pool) == pytest.approx(expected, rel=1e-5)


def test_dsa_of_a_class_never_predicted_anchors_on_any_class():
    train = make_batch([[0], [1], [5], [9]], [0, 0, 1, 1], classes=3)
    assert compute_scores("dsa", train, make_batch([[11]], [2], classes=3)) == pytest.approx(
        [2 / 8]
    )


def test_mdsa_matches_hand_computed_values():
    train = make_batch([[1, 0, 7], [-1, 0, 7], [0, 2, 7], [0, -2, 7]])  # variances 1/2, 2 and 0
    assert compute_scores("mdsa", train, make_batch([[1, 4, 7], [0, 0, 9]])) == pytest.approx(
        [10, 0]
    )


@pytest.mark.parametrize(("rows", "width"), [(600, 19), (40, 50)])
def test_mdsa_equals_scikit_learn(rows, width):
    train, pool = make_blobs(rows, width, 1), make_blobs(90, width, 2)
    expected = apply_oracle_by_class(
        lambda class_features, queries: (
            EmpiricalCovariance().fit(class_features).mahalanobis(queries)
        ),
        train,
        pool,
    )
    assert compute_scores("mdsa", train, pool) == pytest.approx(expected, rel=1e-3)


def compute_kernel_surprise(class_features, queries):
    neurons = np.argsort(class_features.var(axis=0))[-300:]
    return -gaussian_kde(class_features[:, neurons].T).logpdf(queries[:, neurons].T)


@pytest.mark.parametrize(("rows", "width", "classes"), [(600, 7, 3), (700, 320, 1)])
def test_lsa_equals_scipy(rows, width, classes):
    train, pool = make_blobs(rows, width, 1, classes), make_blobs(40, width, 2, classes)
    expected = apply_oracle_by_class(compute_kernel_surprise, train, pool)
    assert compute_scores("lsa", train, pool) == pytest.approx(expected, rel=1e-4)


def test_lsa_leaves_out_dead_neurons_and_does_not_underflow():
    train, pool = make_blobs(300, 5, 1), make_blobs(40, 5, 2)
    pool = make_batch(pool.features * 50, pool.labels, classes=3)
    padded = (
        make_batch(np.pad(batch.features, ((0, 0), (2, 1))), batch.labels, classes=3)
        for batch in (train, pool)
    )
    expected = apply_oracle_by_class(compute_kernel_surprise, train, pool)
    assert expected.min() > 800
    assert compute_scores("lsa", *padded) == pytest.approx(expected, rel=1e-4)


def test_mlsa_equals_scikit_learn_on_overlapping_modes():
    rng = np.random.default_rng(0)
    modes = np.array([[0, 0, 0], [4, 0, 0], [0, 5, 1]])
    train, pool = (
        make_batch(modes[rng.integers(3, size=rows)] + rng.normal(size=(rows, 3)) * [1, 1.4, 0.5])
        for rows in (1500, 100)
    )
    mixture = GaussianMixture(3, random_state=0).fit(train.features.astype(np.float64))
    assert mixture.n_iter_ > 2
    expected = -mixture.score_samples(pool.features)
    assert compute_scores("mlsa", train, pool) == pytest.approx(expected, abs=1e-3)


def test_mlsa_with_fewer_rows_than_neurons_equals_full_covariances():
    rng = np.random.default_rng(0)
    modes = [rng.normal(size=(5, 40)).astype(np.float32) + 30 * index for index in range(3)]
    pool = make_batch(rng.normal(size=(6, 40)) + 30 * (np.arange(6) % 3)[:, None])
    densities = [
        multivariate_normal(
            class_features.mean(axis=0, dtype=float),
            np.cov(class_features.T, bias=True) + 1e-6 * np.eye(40),
        ).logpdf(pool.features)
        for class_features in modes
    ]
    expected = np.log(3) - np.logaddexp.reduce(densities)
    assert compute_scores("mlsa", make_batch(np.concatenate(modes)), pool) == pytest.approx(
        expected, 1e-4
    )


# Deviations 1, 2 and 0 give the ranges [-0.5, 2.5], [-1, 5] and [0, 0].
RANGES = make_batch([[0, 0, 0], [2, 4, 0]])


def test_nbc_matches_hand_computed_values():
    pool = make_batch([[2.5, -1, 0], [2.6, 0, 0], [-0.6, 5.1, 0.1]])
    assert compute_scores("nbc", RANGES, pool).tolist() == [0, 1, 3]


def test_nbc_reads_its_margin_from_the_monitor():
    monitor = make_monitor(RANGES)
    monitor.settings["nbc"] = {"deviations": 0}
    assert fit_method("nbc", monitor).score(make_batch([[2.5, -1, 0]])).score.tolist() == [2]


def test_greedy_nbc_puts_new_bounds_before_repeats():
    pool = make_batch([[9, 9, 0], [1, 1, 0], [9, 9, 9], [-9, 1, 0]])
    scorer = fit_method("nbc-greedy", make_monitor(RANGES)).adapt(pool)
    assert np.argsort(-scorer.score(pool).score).tolist() == [2, 3, 0, 1]


def test_nlc_equals_recomputed_covariances():
    train, pool = make_blobs(400, 30, 1), make_blobs(25, 30, 2)

    def compute_coverage(rows):
        return sum(abs(np.cov(layer.T, bias=True)).mean() for layer in np.hsplit(rows, [9]))

    before = compute_coverage(train.features)
    expected = [
        401 * (compute_coverage(np.vstack([train.features, row])) - before) for row in pool.features
    ]
    layered = (
        make_batch(rows[:, :2], early=rows[:, :9], late=rows[:, 9:])
        for rows in (train.features, pool.features)
    )
    assert compute_scores("nlc", *layered) == pytest.approx(expected, abs=1e-4)


def test_fd_plus_matches_hand_computed_values():
    # Both means are 1. By label, the patterns are (1, 1/2) and (0, 1/2).
    train = make_batch([[2, 2], [2, 0], [0, 2], [0, 0]], [0, 1, 1, 1], labels=[0, 0, 1, 1])
    pool = make_batch([[3, 3], [3, 0], [0, 0]], [0, 1, 0])
    assert compute_scores("fd+", train, pool).tolist() == [0.25, 0.75, 0.75]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("train_rows", [50, 900])
def test_scores_are_bitwise_independent_of_batching(method, train_rows):
    scorer = fit_method(method, make_monitor(make_blobs(train_rows, 37, 1)))
    pool = make_blobs(1500, 37, 2)
    if method == "nbc-greedy":
        scorer = scorer.adapt(pool)
    expected = scorer.score(pool).score
    unpickled = pickle.loads(pickle.dumps(scorer))
    for part in np.split(np.random.default_rng(0).permutation(1500), [0, 1, 3, 20, 87, 400]):
        assert np.array_equal(unpickled.score(pool.take(part)).score, expected[part])


@pytest.mark.parametrize("method", METHODS)
@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    rows=st.integers(1, 12),
    width=st.integers(1, 9),
    levels=st.integers(1, 3),
    scale=st.sampled_from([1e-6, 1, 1e6]),
    seed=st.integers(0, 99),
)
def test_degenerate_training_data_gives_finite_scores(method, rows, width, levels, scale, seed):
    """Duplicates, dead neurons, single rows and a class that is never predicted."""
    rng = np.random.default_rng(seed)
    features = rng.integers(levels, size=(rows, width)) * scale
    train = make_batch(features, rng.integers(3, size=rows), classes=4)
    queries = np.vstack([rng.normal(size=(7, width)) * scale, np.full(width, 3e38)])
    pool = make_batch(queries, np.arange(8) % 4, classes=4)
    assert np.isfinite(compute_scores(method, train, pool)).all()


@pytest.mark.parametrize("method", METHODS)
def test_missing_or_mismatched_activations_raise(method):
    logits_only, with_features = Batch.from_arrays(np.eye(2), [0, 1]), make_batch([[0, 1], [2, 3]])
    for train, pool, message in (
        (logits_only, with_features, "needs features.*model"),
        (with_features, logits_only, "needs features.*model"),
        (with_features, make_batch([[1, 2, 3]]), "expected 2 columns in features, got 3"),
        (make_batch(None, stem=[[0], [1]]), with_features, "layers/stem.*`layers=`"),
    ):
        with pytest.raises(TiprayError, match=message):
            compute_scores(method, train, pool)


def test_saved_monitor_caches_fit_on_validation_rows(tmp_path, monkeypatch):
    pool = make_blobs(30, 6, 2)
    make_monitor(make_blobs(200, 6, 1), "validation").save(tmp_path / "monitor")
    first = fit_method("dsa", Monitor.open(tmp_path / "monitor")).score(pool).score
    monkeypatch.delattr(dsa, "_compute_other_class_distances")
    second = fit_method("dsa", Monitor.open(tmp_path / "monitor")).score(pool).score
    assert np.array_equal(first, second)
