import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from tipray.ranking import metrics

IS_ERROR = np.array([1, 0, 1, 0, 0, 1], bool)


def test_metrics_match_hand_computed_values():
    assert metrics.compute_atpf(IS_ERROR) == pytest.approx(100 / 3 * (1 + 1 / 2 + 2 / 3))
    assert metrics.compute_apfd(IS_ERROR) == pytest.approx(1 - (1 + 3 + 6) / 18 + 1 / 12)
    assert metrics.compute_rauc(IS_ERROR) == pytest.approx(
        (1 + 1 + 2 + 2 + 2 + 3) / (1 + 2 + 3 + 3 + 3 + 3)
    )
    assert metrics.compute_rauc(IS_ERROR, 2) == pytest.approx(2 / 3)
    assert metrics.compute_auroc(IS_ERROR) == pytest.approx(5 / 9)
    assert metrics.count_errors_found(IS_ERROR, 3) == 2


@pytest.mark.parametrize(
    "metric",
    [metrics.compute_atpf, metrics.compute_apfd, metrics.compute_rauc, metrics.compute_auroc],
)
def test_metric_is_nan_without_errors(metric):
    assert math.isnan(metric(np.zeros(4, bool)))


@given(st.lists(st.booleans(), min_size=2).filter(lambda flags: len(set(flags)) == 2))
def test_auroc_equals_scikit_learn_and_errors_first_is_perfect(flags):
    is_error = np.array(flags)
    assert metrics.compute_auroc(is_error) == pytest.approx(
        roc_auc_score(is_error, -np.arange(len(is_error)))
    )
    perfect_order = np.sort(is_error)[::-1]
    assert (
        metrics.compute_atpf(perfect_order),
        metrics.compute_rauc(perfect_order),
        metrics.compute_auroc(perfect_order),
    ) == (100, 1, 1)
