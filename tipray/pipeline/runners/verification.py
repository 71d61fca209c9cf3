"""Fast inference whose predictions are float32's.

A prediction can differ from float32's only where the error of the top-two margin exceeds the
margin. So the error is measured on a sample, and the rows within that bound are recomputed.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tipray.pipeline.runners.base import MODEL_FAILURE, Mode, Runner
from tipray.pipeline.runners.predictions import Predictions
from tipray.readers.fetch import InputFetcher

# Margins are in logits. A larger error would distort the scores, not only near-ties.
MAX_ERROR_BOUND = 0.75
MAX_RECOMPUTED_FRACTION = 1 / 3
RMS_MULTIPLE = 4  # the maximum of a small sample understates the tail
ROWS_PER_AUDITED_ROW = 256
MIN_CALIBRATION_ROWS = 16


@dataclass(frozen=True)
class Calibration:
    """A mode, and the bound on its margin error. With no bound, nothing is recomputed."""

    mode: Mode
    error_bound: float | None = None


def calibrate(runner: Runner, fetchers: Iterable[InputFetcher]) -> Calibration:
    """Return the fastest mode of `runner` that is accurate enough on the sample `fetchers`."""
    modes = [mode for mode in (Mode.GPU_RESIZE, Mode.FAST_ARITHMETIC) if mode in runner.batch_sizes]
    if runner.options.precision != "auto" or not modes:
        return Calibration(modes[-1] if modes else Mode.REFERENCE)
    if len(sample := list(fetchers)) < MIN_CALIBRATION_ROWS:
        return Calibration(Mode.REFERENCE)
    reference = runner.infer(sample, Mode.REFERENCE)
    is_usable = reference.is_finite
    for mode in modes if is_usable.sum() >= MIN_CALIBRATION_ROWS else ():
        fast = runner.infer(sample, mode)
        is_compared = is_usable & fast.is_finite
        if is_compared.any():
            errors = compute_margin_errors(fast.logits[is_compared], reference.logits[is_compared])
            bound = float(max(errors.max(), RMS_MULTIPLE * np.sqrt(np.square(errors).mean())))
            recomputed_fraction = np.mean(_compute_margins(fast)[is_usable] <= bound)
            if bound <= MAX_ERROR_BOUND and recomputed_fraction <= MAX_RECOMPUTED_FRACTION:
                return Calibration(mode, bound)
    return Calibration(Mode.REFERENCE)


def infer_verified(
    runner: Runner, fetchers: Sequence[InputFetcher], calibration: Calibration
) -> tuple[Predictions, int]:
    """Return the predictions for `fetchers`, and the number of rows recomputed in float32.

    A few rows outside the bound are audited too. Any recomputed row with a larger error widens
    the bound, for this call only, so that results do not depend on the order of calls.
    """
    predictions = runner.infer(fetchers, calibration.mode)
    if (bound := calibration.error_bound) is None:
        return predictions, 0
    margins = _compute_margins(predictions)
    # The fast mode alone may fail on an input. One that is unreadable would fail again.
    is_candidate = predictions.is_valid | _is_model_failure(predictions)
    candidate_count = int(is_candidate.sum())
    is_selected = is_candidate & (margins <= bound)
    is_selected[np.flatnonzero(is_candidate)[::ROWS_PER_AUDITED_ROW]] = True
    while len(indices := np.flatnonzero(is_selected)):
        reference = runner.infer([fetchers[index] for index in indices.tolist()], Mode.REFERENCE)
        is_compared = reference.is_finite & (margins[indices] >= 0)
        fast_logits = predictions.logits[indices[is_compared]]
        errors = compute_margin_errors(fast_logits, reference.logits[is_compared])
        bound = max(bound, errors.max(initial=0))
        predictions.set_rows(indices, reference)
        is_candidate[indices] = False
        is_selected = is_candidate & ((margins <= bound) | (bound > MAX_ERROR_BOUND))
    return predictions, candidate_count - int(is_candidate.sum())


def compute_margin_errors(logits: np.ndarray, reference_logits: np.ndarray) -> np.ndarray:
    """Return each row's larger error in the margin between either side's top two classes."""
    differences = logits - reference_logits
    pairs = (np.argpartition(values, -2)[:, -2:] for values in (logits, reference_logits))
    errors = [np.ptp(np.take_along_axis(differences, pair, 1), axis=1) for pair in pairs]
    return np.maximum(*errors)


def _compute_margins(predictions: Predictions) -> np.ndarray:
    """Return each row's top logit minus its second, or -1 if it failed or is not finite."""
    is_finite = predictions.is_finite
    second, first = np.partition(predictions.logits, -2)[:, -2:].T
    return np.subtract(first, second, out=np.full_like(first, -1), where=is_finite)


def _is_model_failure(predictions: Predictions) -> np.ndarray:
    reasons = predictions.failure_reasons
    return np.array([str(reason).startswith(MODEL_FAILURE) for reason in reasons])
