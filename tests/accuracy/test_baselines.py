import numpy as np
import pytest
from scipy.optimize import linprog
from scipy.special import softmax

from tests.support.labelling import make_calibrated_logits
from tipray.accuracy.baselines import BASELINES, ValidationOutputs


def make_binary_logits(*first_class_probabilities):
    probabilities = np.array(first_class_probabilities)
    return np.log(np.c_[probabilities, 1 - probabilities]).astype(np.float32)


# Three of four are correct, so the threshold falls on the third most confident, 0.7.
VALIDATION = ValidationOutputs(make_binary_logits(0.9, 0.8, 0.3, 0.6), np.array([0, 0, 1, 1]))
POOL = make_binary_logits(0.95, 0.25, 0.65, 0.55, 0.4)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("mp", 0.4), ("entropy", 0.4), ("atc", 0.4), ("mp*", 0.7), ("doc", 0.75 - (0.75 - 0.7))],
)
def test_baseline_matches_hand_computed_value(name, expected):
    assert BASELINES[name](POOL, VALIDATION) == pytest.approx(expected, abs=1e-6)


def test_entropy_and_top_probability_can_disagree():
    validation = ValidationOutputs(
        np.log(np.float32([[0.6, 0.2, 0.2], [0.4, 0.3, 0.3]])), np.array([0, 1])
    )
    pool = np.log(np.float32([[0.5, 0.49, 0.01]]))
    assert (BASELINES["mp"](pool, validation), BASELINES["entropy"](pool, validation)) == (0, 1)


def test_temperature_matches_hand_computed_value():
    # The predicted odds are 9 to 1 and the observed odds 3 to 1, their square root.
    validation = ValidationOutputs(make_binary_logits(0.9, 0.9, 0.9, 0.9), np.array([0, 0, 0, 1]))
    assert validation.temperature == pytest.approx(2, rel=1e-3)
    assert BASELINES["temperature"](make_binary_logits(16 / 17), validation) == pytest.approx(
        0.8, abs=1e-3
    )


def test_ties_at_the_threshold_count_in_proportion():
    validation = ValidationOutputs(make_binary_logits(0.9, 0.9, 0.9, 0.9), np.array([0, 0, 0, 1]))
    assert BASELINES["mp"](make_binary_logits(0.9, 0.9), validation) == pytest.approx(0.75)


def test_cott_matches_linear_program():
    validation = ValidationOutputs(*make_calibrated_logits(60, seed=0))
    pool = make_calibrated_logits(60, seed=1)[0] + np.float32([2, 0, 0, 0])

    def compute_costs(logits):
        probabilities = softmax(logits.astype(float) / validation.temperature, 1)
        cost = np.abs(probabilities[:, None] - np.eye(4)).max(2)
        sums = np.r_[np.kron(np.eye(60), np.ones(4)), np.kron(np.ones(60), np.eye(4))]
        plan = linprog(
            cost.ravel(), A_eq=sums, b_eq=np.r_[np.ones(60), np.bincount(validation.labels)]
        )
        return (plan.x.reshape(60, 4) * cost).sum(1)

    threshold = np.sort(compute_costs(validation.logits))[round(60 * validation.accuracy) - 1]
    assert BASELINES["cott"](pool, validation) == pytest.approx(
        np.mean(compute_costs(pool) <= threshold)
    )


@pytest.mark.parametrize("name", BASELINES)
def test_baseline_is_accurate_without_shift(name):
    logits, labels = make_calibrated_logits(800, seed=3)
    estimate = BASELINES[name](logits, ValidationOutputs(*make_calibrated_logits(800, seed=2)))
    assert estimate == pytest.approx(np.mean(logits.argmax(1) == labels), abs=0.06)
