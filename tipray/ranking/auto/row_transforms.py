"""Row-wise functions, whose result for a row does not depend on the other rows."""

from functools import cache

import numpy as np

from tipray.core.jit import jit_compile
from tipray.kernels import scan_logits
from tipray.kernels.arrays import as_read_only
from tipray.kernels.devices import is_on_device, to_host
from tipray.kernels.products import as_contiguous_float32, compile_kernel


def center_logits(logits: np.ndarray, max_range: float) -> np.ndarray:
    """Clip `logits` at `max_range` below each row's maximum, and subtract the row's mean."""
    if not is_on_device(logits):
        return _center_logits_on_cpu(as_read_only(logits), np.float32(max_range))
    logits = as_contiguous_float32(logits)
    clipped = np.maximum(logits - logits.max(1, keepdims=True), np.float32(-max_range))
    return clipped - clipped.mean(1, keepdims=True)


@jit_compile(error_model="numpy", fastmath={"reassoc", "nsz", "nnan"})
def _center_logits_on_cpu(logits: np.ndarray, max_range: np.float32) -> np.ndarray:
    """Fuse the passes of `center_logits`. NumPy reduces short rows an order of magnitude slower."""
    result = np.empty(logits.shape, np.float32)
    for row in range(len(logits)):
        source, target = logits[row], result[row]
        maximum, total = source[0], np.float32(0)
        for column in range(len(source)):
            maximum = max(maximum, source[column])
        for column in range(len(source)):
            total += max(source[column] - maximum, -max_range)
        mean = total / np.float32(len(source))
        for column in range(len(source)):
            target[column] = max(source[column] - maximum, -max_range) - mean
    return result


def compute_signed_sqrt(values: np.ndarray) -> np.ndarray:
    """Return ``sign(values) * sqrt(|values|)``, which shortens the tails of activations."""
    if is_on_device(values):
        values = as_contiguous_float32(values)
        return np.copysign(np.sqrt(np.abs(values)), values)
    if values.dtype == np.float16:  # a lookup is several times faster than NumPy's conversion
        return _get_float16_roots().take(values.view(np.uint16), mode="wrap")
    return _compute_signed_sqrt_on_cpu(as_read_only(values))


@cache
def _get_float16_roots() -> np.ndarray:
    with np.errstate(invalid="ignore"):
        values = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
    return compute_signed_sqrt(values)


@compile_kernel
def _compute_signed_sqrt_on_cpu(values: np.ndarray) -> np.ndarray:
    return np.copysign(np.sqrt(np.abs(values)), values)  # one pass, where NumPy takes three


def compute_split_sqrt(values: np.ndarray) -> np.ndarray:
    """Return the square roots of the positive parts, followed by those of the negative parts."""
    parts = np.hstack([values, -values])
    return np.sqrt(np.maximum(parts, 0, out=parts), out=parts)


def compute_error_log_odds(
    scores: np.ndarray, predictions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the log-odds against `predictions` under the softmax of `scores`, and the argmax."""
    uncertainty, top_classes = _compute_uncertainty(scores)
    # The offset from the maximum is zero wherever the prediction is the argmax.
    offsets, differing = np.zeros(len(scores)), np.flatnonzero(top_classes != predictions)
    offsets[differing] = to_host(
        scores[differing, predictions[differing]] - scores[differing, top_classes[differing]]
    )
    odds = uncertainty / (1 - uncertainty) - np.expm1(offsets)
    return np.log(np.maximum(odds, 1e-300)) - offsets, top_classes


def compute_confidence(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's maximum softmax probability and its argmax, on the host."""
    uncertainty, top_classes = _compute_uncertainty(scores)
    return 1 - uncertainty, top_classes


def _compute_uncertainty(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scan = scan_logits(scores, all_measures=True)
    return scan.uncertainty["msp"], scan.prediction
