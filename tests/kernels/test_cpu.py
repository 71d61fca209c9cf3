import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from tests.support.reference import (
    assert_scan_matches_reference,
    compute_box_membership,
    make_edge_cases,
)
from tipray.kernels import cpu, scan_logits


@pytest.mark.parametrize("width", [2, 3, 10, 16, 17, 33, 100, 1000])
def test_scan_equals_the_float64_reference(width):
    logits, boxes = make_edge_cases(width, seed=width)
    assert_scan_matches_reference(scan_logits(logits, boxes, all_measures=True), logits, boxes)


def test_ablations_keep_one_factor():
    logits, boxes = make_edge_cases(10)
    boxes = replace(
        boxes,
        error_starts=np.r_[0, [1] * 10],
        error_bounds=boxes.error_bounds[:1],
        centroids=boxes.centroids[:1],
    )
    logits = logits[logits.argmax(1) == 0]
    distance = scan_logits(logits, boxes, angle=False).dist_fpc
    np.testing.assert_allclose(
        distance, np.linalg.norm(logits - boxes.centroids[0], axis=1), rtol=1e-5
    )
    product = distance * scan_logits(logits, boxes, distance=False).dist_fpc
    np.testing.assert_allclose(
        product, compute_box_membership(logits, boxes)[2], rtol=1e-4, atol=1e-12
    )


def test_confident_rows_do_not_tie_at_zero():
    gini = scan_logits(np.float32([[margin, 0, 0] for margin in (20, 50, 200, 600)])).uncertainty[
        "gini"
    ]
    np.testing.assert_allclose(gini, 4 * np.exp([-20.0, -50, -200, -600]), rtol=1e-5)


@pytest.mark.parametrize("width", [5, 40])
@pytest.mark.parametrize("non_finite", [np.nan, np.inf, -np.inf])
def test_a_row_that_is_not_finite_has_no_prediction(width, non_finite):
    logits, boxes = make_edge_cases(width)
    logits[0], logits[1, -1] = non_finite, non_finite
    assert scan_logits(logits, boxes).prediction[:3].tolist() == [-1, -1, logits[2].argmax()]


def test_a_result_does_not_depend_on_the_split_over_threads(monkeypatch):
    logits, boxes = make_edge_cases(33)
    unsplit = scan_logits(logits, boxes)
    monkeypatch.setattr(cpu, "VALUES_PER_TASK", 7 * 33)
    split = scan_logits(logits, boxes)
    assert unsplit.dist_fpc.tobytes() == split.dist_fpc.tobytes()
    assert unsplit.uncertainty["gini"].tobytes() == split.uncertainty["gini"].tobytes()


@given(
    arrays(
        np.float32,
        st.tuples(st.integers(1, 5), st.integers(2, 40)),
        elements=st.floats(-1e6, 1e6, width=32),
    )
)
def test_any_finite_row_has_its_first_maximum_and_a_gini_in_range(logits):
    result = scan_logits(logits)
    assert result.prediction.tolist() == logits.argmax(1).tolist()
    assert (result.uncertainty["gini"] >= 0).all()
    assert (result.uncertainty["gini"] <= 1 - 1 / logits.shape[1] + 1e-6).all()


def test_a_second_process_loads_the_compiled_kernel_from_the_cache():
    scan_logits(np.ones((1, 3), np.float32))
    program = (
        "import numpy as np; from tipray.kernels import cpu, scan_logits; "
        "scan_logits(np.ones((1, 3)));"
        "stats = cpu.compile_kernel(True).stats; print(len(stats.cache_hits), "
        "len(stats.cache_misses))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["1", "0"]


def test_grouping_rows_by_class_changes_no_result(monkeypatch):
    logits, boxes = make_edge_cases(33)
    ungrouped = scan_logits(logits, boxes)
    monkeypatch.setattr(cpu, "CACHE_BYTES", 0)
    assert len(cpu.compute_cache_friendly_order(logits, boxes.centroids)) == len(logits)
    grouped = scan_logits(logits, boxes)
    assert ungrouped.dist_fpc.tobytes() == grouped.dist_fpc.tobytes()
    assert ungrouped.membership.tobytes() == grouped.membership.tobytes()
