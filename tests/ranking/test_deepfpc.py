import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tipray
from tests.support import reference
from tests.support.synthetic_data import make_labelled_logits, make_labelled_outputs
from tipray.ranking import boxes
from tipray.ranking.boxes import fit_clusters

# Class 0 is correct within [4, 6] x [0, 1]. The errors are two of class 0, predicted as 1 ...
TRAIN = [([4, 0], 0), ([6, 1], 0), ([0, 5], 1), ([1, 2], 0), ([2, 4], 0)]
# ... and two of class 1, predicted as 0, which span [2, 4] x [1, 1.5] around (3, 1.25).
TRAIN += [([2, 1], 1), ([4, 1.5], 1)]


def fit_example_monitor(**options):
    logits, labels = zip(*TRAIN, strict=True)
    return tipray.fit(
        tipray.Outputs(logits, labels=labels), correct_clusters=1, error_clusters=1, **options
    )


def get_columns_by_id(run):
    return run.ranking().sort_by("id").to_pydict()


def test_deepfpc_matches_hand_computed_values():
    pool = tipray.Outputs([[5, 0.5], [3, 1.25], [4, 1], [9, 0], [2.5, 1]])
    run = tipray.score(pool, fit_example_monitor(group_errors_by="predicted"), method="deepfpc")
    assert get_columns_by_id(run)["verdict"] == [
        "accept",
        "reject",
        "uncertain",
        "uncertain",
        "reject",
    ]
    assert get_columns_by_id(run)["dist_fpc"][1] == 0
    assert get_columns_by_id(run)["dist_fpc"][3] == pytest.approx(
        math.hypot(6, 1.25) * math.atan2(1.25, 3)
    )
    assert run.ranking()["id"].to_pylist() == [1, 4, 2, 3, 0]


def test_errors_belong_to_their_true_class_by_default():
    run = tipray.score(tipray.Outputs([[3, 1.25]]), fit_example_monitor(), method="deepfpc")
    assert get_columns_by_id(run)["verdict"] == ["uncertain"]
    angle = math.atan2(3, 1.5) - math.atan2(1.25, 3)
    assert get_columns_by_id(run)["dist_fpc"] == [pytest.approx(math.hypot(1.5, 1.75) * angle)]


def test_outside_option_rejects_input_in_no_box():
    run = tipray.score(
        tipray.Outputs([[9.0, 0]]), fit_example_monitor(outside="reject"), method="deepabstraction"
    )
    assert get_columns_by_id(run)["verdict"] == ["reject"]


@pytest.mark.parametrize("grouping", ["true", "predicted"])
@pytest.mark.parametrize("method", ["deepfpc", "deepabstraction"])
def test_the_ranking_equals_the_reference(method, grouping):
    train = make_labelled_outputs(600)
    monitor = tipray.fit(train, correct_clusters=5, error_clusters=3, group_errors_by=grouping)
    # Training rows lie on the faces of their boxes.
    logits = np.vstack([train.values[:200], make_labelled_logits(200, seed=1)[0]])
    ranking = tipray.score(tipray.Outputs(logits), monitor, method=method).ranking()
    verdicts = reference.compute_verdicts(logits, monitor.boxes)
    gini, dist_fpc = (
        reference.compute_uncertainties(logits)["gini"],
        reference.compute_box_membership(logits, monitor.boxes)[2],
    )
    levels = [["reject", "uncertain", "accept"].index(verdict) for verdict in verdicts]
    expected = np.lexsort((-gini, dist_fpc if method == "deepfpc" else -gini, levels))
    assert ranking["id"].to_pylist() == expected.tolist()
    assert ranking["verdict"].to_pylist() == verdicts[expected].tolist()


def test_ties_break_by_gini_then_id_without_training_errors():
    train = tipray.Outputs([[3, 0, 0], [0, 3, 0]], labels=[0, 1])  # and class 2 has no samples
    pool = tipray.Outputs(
        [[0, 0, 9], [5, 0, 0], [0, 0, 1], [5, 0, 0], [3, 0, 0]], ids=list("edcba")
    )
    ranking = tipray.score(
        pool, tipray.fit(train, correct_clusters=10, error_clusters=10), method="deepfpc"
    ).ranking()
    assert ranking["id"].to_pylist() == list("cbdea")
    assert ranking["dist_fpc"].to_pylist() == [math.inf] * 5
    assert ranking["score"].to_pylist() == [1, 1, 1, 1, 0]


@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 2)), min_size=1, max_size=30),
    st.none() | st.integers(1, 15),
)
def test_every_point_is_in_a_box_and_boxes_never_outnumber_distinct_points(points, count):
    array = np.float32(points)
    lower, upper = fit_clusters(array, count, tau=0.1, seed=0).bounds.transpose(1, 0, 2)
    assert ((lower <= array[:, None]) & (array[:, None] <= upper)).all(2).any(1).all()
    assert len(lower) == min(count or len(lower), len(set(points)))


def test_tau_finds_separate_groups():
    random = np.random.default_rng(0)
    points = random.normal(size=(600, 30)) + 30 * np.eye(30)[random.integers(3, size=600)]
    assert len(fit_clusters(points.astype(np.float32), None, tau=0.1, seed=0).bounds) == 3


def test_boxes_over_memory_limit_raise(monkeypatch):
    monkeypatch.setattr(boxes, "MAX_BOX_BYTES", 1000)
    with pytest.raises(tipray.TiprayError, match="use fewer clusters"):
        tipray.fit(make_labelled_outputs(300), correct_clusters=10, error_clusters=10)


@pytest.mark.parametrize(("rows", "clusters"), [(11, 11), (40, 1)])
def test_tau_assigns_one_box_per_point_in_small_groups(rows, clusters):
    points = np.eye(rows, dtype=np.float32)  # one more cluster saves 1 / (rows - clusters)
    assert len(fit_clusters(points, None, tau=0.1, seed=0).bounds) == clusters
