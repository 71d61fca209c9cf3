import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.special import logsumexp

from tipray.kernels.linear_algebra import (
    apply_affine,
    compute_class_means,
    fit_platt_scaling,
    sigmoid,
    softmax,
)
from tipray.ranking.auto.evidence import probes
from tipray.ranking.auto.near_duplicates import demote_near_duplicates
from tipray.ranking.auto.row_transforms import (
    center_logits,
    compute_error_log_odds,
    compute_split_sqrt,
)
from tipray.ranking.auto.shift_statistics import estimate_class_priors


@given(arrays(np.float32, (5, 4), elements=st.floats(-25, 25, width=32)), st.integers(0, 3))
def test_error_odds_match_their_definition(scores, prediction):
    log_odds, suggested = compute_error_log_odds(scores, np.full(5, prediction))
    others = logsumexp(np.delete(scores, prediction, 1).astype(float), 1)
    assert log_odds == pytest.approx(others - scores[:, prediction], abs=1e-4)
    assert (suggested == scores.argmax(1)).all()


@pytest.mark.parametrize(("rows", "width", "output_count"), [(1, 1, 1), (33, 7, 5), (64, 20, 8)])
def test_affine_matches_numpy(rows, width, output_count):
    rng = np.random.default_rng(0)
    shapes = (rows, width), (output_count, width), output_count
    inputs, table, offsets = (rng.standard_normal(shape, np.float32) for shape in shapes)
    assert apply_affine(inputs, table, offsets) == pytest.approx(
        inputs @ table.T + offsets, abs=1e-5
    )


def test_center_logits_clips_masked_class():
    assert center_logits(np.float32([[2, 1, -1e30]]), 8.0).tolist() == [[3, 2, -5]]


def test_split_sqrt_separates_signs():
    assert compute_split_sqrt(np.float32([[4, -9]])).tolist() == [[2, 0, 0, 3]]


def test_an_absent_class_gets_the_overall_mean():
    assert compute_class_means(np.array([1.0, 8, 3]), np.array([2, 0, 2]), 3).tolist() == [8, 4, 2]


def test_platt_scaling_recovers_line_and_keeps_positive_slope():
    log_odds = np.linspace(-6, 6, 2000)
    assert fit_platt_scaling(log_odds, sigmoid(0.5 * log_odds - 1), 1e-3) == pytest.approx(
        [0.5, -1], abs=1e-3
    )
    assert fit_platt_scaling(log_odds, sigmoid(-log_odds), 1.0)[0] > 0


def test_em_recovers_class_priors():
    rng = np.random.default_rng(0)
    values = rng.normal(np.where(rng.random(20_000) < 0.8, 1, -1))
    class_priors = estimate_class_priors(np.stack([values, -values], 1), np.float32([0.5, 0.5]))
    assert class_priors == pytest.approx([0.8, 0.2], abs=0.015)


def test_network_gradients_match_finite_differences():
    rng = np.random.default_rng(0)
    shapes = {"hidden": (6, 3), "hidden_bias": 6, "output": (2, 6), "output_bias": 2}
    network = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    inputs, labels = rng.normal(size=(9, 3)), rng.integers(2, size=9)

    def compute_loss(hidden, hidden_bias, output, output_bias):
        probabilities = softmax(
            np.maximum(inputs @ hidden.T + hidden_bias, 0) @ output.T + output_bias
        )
        decay = probes.WEIGHT_DECAY * (np.square(hidden).sum() + np.square(output).sum()) / 2
        return decay - np.log(probabilities[np.arange(9), labels]).mean()

    for name, gradient in probes._compute_gradients(network, inputs, labels).items():
        step = 1e-7 * rng.normal(size=gradient.shape)
        change = compute_loss(**network | {name: network[name] + step}) - compute_loss(**network)
        assert change == pytest.approx(np.sum(gradient * step), rel=1e-4)


def test_near_duplicates_are_demoted_across_blocks():
    rng = np.random.default_rng(0)
    embedding, validation = rng.normal(size=(2, 700, 16))
    embedding[[1, 2, 300, 600]] = embedding[0]
    order = demote_near_duplicates(np.arange(700), embedding, validation, 650)
    assert order.tolist() == [*np.delete(np.arange(700), [2, 300, 600]), 2, 300, 600]
