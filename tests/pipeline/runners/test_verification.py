"""The rule that recomputes near-ties, against a runner with a known error."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tipray.pipeline.runners.base import MODEL_FAILURE, Mode
from tipray.pipeline.runners.predictions import Predictions
from tipray.pipeline.runners.verification import Calibration, calibrate, infer_verified

ROWS = list(range(2000))


class NoisyRunner:
    """Its inputs are row indices. Each fast mode adds uniform noise of a given amplitude."""

    def __init__(self, amplitudes, seed=0, scale=3):
        random = np.random.default_rng(seed)
        exact = random.normal(0, scale, (len(ROWS), 6)).astype(np.float32)
        self.logits = {Mode.REFERENCE: exact} | {
            mode: exact + random.uniform(-amplitude, amplitude, exact.shape).astype(np.float32)
            for mode, amplitude in amplitudes.items()
        }
        self.batch_sizes, self.options = self.logits, SimpleNamespace(precision="auto")
        self.fast_failures = {}

    def infer(self, rows, mode):
        predictions = Predictions.allocate(len(rows), {"logits": (6,)})
        predictions.logits[:] = self.logits[mode][list(rows)]
        if mode is not Mode.REFERENCE:
            predictions.failure_reasons[:] = [self.fast_failures.get(row) for row in rows]
        return predictions


@given(st.integers(0, 1000), st.floats(1e-4, 0.08))
def test_predictions_equal_float32s(seed, amplitude):
    runner = NoisyRunner({Mode.FAST_ARITHMETIC: amplitude}, seed)
    calibration = calibrate(runner, ROWS[:32])
    predictions, recomputed_count = infer_verified(runner, ROWS, calibration)
    assert calibration.mode is Mode.FAST_ARITHMETIC
    assert 0 < recomputed_count < len(ROWS) / 4
    expected = runner.logits[Mode.REFERENCE].argmax(1)
    np.testing.assert_array_equal(predictions.logits.argmax(1), expected)


@pytest.mark.parametrize(
    ("resize_error", "arithmetic_error", "scale", "expected"),
    [
        (0.01, 0.001, 3, Mode.GPU_RESIZE),
        (1, 0.001, 3, Mode.FAST_ARITHMETIC),
        (1, 1, 300, Mode.REFERENCE),
        (0.01, 0.01, 0.01, Mode.REFERENCE),
    ],
)
def test_calibration_rejects_harmful_modes(resize_error, arithmetic_error, scale, expected):
    amplitudes = {Mode.GPU_RESIZE: resize_error, Mode.FAST_ARITHMETIC: arithmetic_error}
    assert calibrate(NoisyRunner(amplitudes, scale=scale), ROWS[:256]).mode is expected


def test_model_that_overflows_runs_in_float32():
    runner = NoisyRunner({Mode.FAST_ARITHMETIC: 0.001})
    runner.logits[Mode.FAST_ARITHMETIC][::2] = np.nan
    assert calibrate(runner, ROWS[:256]) == Calibration(Mode.REFERENCE)


def test_non_finite_rows_and_model_failures_are_recomputed():
    runner = NoisyRunner({Mode.FAST_ARITHMETIC: 0.001})
    runner.logits[Mode.FAST_ARITHMETIC][[501, 502], 0] = np.nan, np.inf
    runner.fast_failures = {503: f"{MODEL_FAILURE}: overflow", 504: "the file is empty"}
    predictions, _ = infer_verified(runner, ROWS, calibrate(runner, ROWS[:256]))
    np.testing.assert_array_equal(
        predictions.logits[501:504], runner.logits[Mode.REFERENCE][501:504]
    )
    assert np.flatnonzero(~predictions.is_valid).tolist() == [504]


@pytest.mark.parametrize(("amplitude", "is_all_recomputed"), [(0.1, False), (2, True)])
def test_audit_widens_a_bound_that_is_too_small(amplitude, is_all_recomputed):
    runner = NoisyRunner({Mode.FAST_ARITHMETIC: amplitude})
    predictions, count = infer_verified(runner, ROWS, Calibration(Mode.FAST_ARITHMETIC, 1e-6))
    expected = runner.logits[Mode.REFERENCE].argmax(1)
    np.testing.assert_array_equal(predictions.logits.argmax(1), expected)
    assert (count == len(ROWS)) == is_all_recomputed
