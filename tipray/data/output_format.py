"""Detect the format of saved outputs, and convert them to finite float32 logits."""

from dataclasses import dataclass

import numpy as np

from tipray.core.errors import TiprayError
from tipray.kernels.devices import to_host

LOGITS, PROBABILITIES = "logits", "probabilities"
PERCENT, SIGMOID = "percent", "sigmoid"
MAX_WIDTH = 65_536
MIN_TOP_K_DETECTION_ROWS = 20
MIN_FORMAT_DETECTION_ROWS = 10
MIN_PROBABILITY = 1e-30
MIN_LOG_PROBABILITY = float(np.log(MIN_PROBABILITY))
SUM_TOLERANCE = 0.05  # float16, or rounding to two places, stays well inside
MAX_ABS_LOGIT = 1e15  # beyond it, squares overflow float32
NOT_FINITE_REASON = "the outputs are missing, NaN or infinite"


@dataclass(frozen=True)
class OutputFormat:
    """How saved values become logits.

    Log-probabilities have the `kind` ``probabilities`` without `needs_log`. `transform` is
    ``percent`` for probabilities that sum to 100, and ``sigmoid`` for independent scores.
    """

    kind: str
    needs_log: bool = False
    transform: str = ""

    def to_logits(self, values: np.ndarray) -> tuple[np.ndarray, dict[int, str]]:
        """Return the logits of every row, and the failure reason of each invalid row."""
        if self.needs_log:
            return _convert_probabilities(values / 100 if self.transform == PERCENT else values)
        if self.transform == SIGMOID:
            return _invert_sigmoid(values)
        with np.errstate(all="ignore"):
            logits = values.astype(np.float32, copy=False)
            if logits.shape[1] == 1:
                halves = logits.clip(MIN_LOG_PROBABILITY, -MIN_LOG_PROBABILITY) / 2
                logits = np.hstack([-halves, halves])
            flat = logits.reshape(-1) if logits.flags.c_contiguous else logits.ravel("K")
            if np.einsum("i,i->", flat, flat) < MAX_ABS_LOGIT**2:
                return logits, {}
            return _replace_masked_logits(logits)


def _convert_probabilities(values: np.ndarray) -> tuple[np.ndarray, dict[int, str]]:
    values = values.astype(np.promote_types(values.dtype, np.float32), copy=False)
    if values.shape[1] == 1:
        values = np.hstack([1 - values, values])
    with np.errstate(all="ignore"):
        row_sums = to_host(np.einsum("ij->i", values))
        invalid = ~(np.abs(row_sums - 1) <= SUM_TOLERANCE)
        if not values.min() >= -SUM_TOLERANCE:
            invalid |= to_host(values.min(1)) < -SUM_TOLERANCE
        logits = np.maximum(values, MIN_PROBABILITY)
        np.log(logits, out=logits)
    reason = "the probabilities are negative or do not sum to 1"
    failures = {
        int(row): reason if np.isfinite(row_sums[row]) else NOT_FINITE_REASON
        for row in np.flatnonzero(invalid)
    }
    return logits.astype(np.float32, copy=False), failures


def _invert_sigmoid(values: np.ndarray) -> tuple[np.ndarray, dict[int, str]]:
    values = values.astype(np.promote_types(values.dtype, np.float32), copy=False)
    is_valid = to_host(((values >= 0) & (values <= 1.001)).all(1))
    reason = "the sigmoid scores are missing or not between 0 and 1"
    # A score that was rounded to 0 or 1 gets the logit of float32's resolution.
    logits = np.log(np.maximum(values, 2.0**-24) / np.maximum(1 - values, 2.0**-24))
    return logits.astype(np.float32), dict.fromkeys(np.flatnonzero(~is_valid).tolist(), reason)


def _replace_masked_logits(logits: np.ndarray) -> tuple[np.ndarray, dict[int, str]]:
    """Replace minus infinity, with which models mask a class, by a very low logit."""
    row_maxima = logits.max(1, keepdims=True)
    invalid = np.flatnonzero(~(np.abs(row_maxima[:, 0]) < MAX_ABS_LOGIT))
    is_masked = logits <= -MAX_ABS_LOGIT
    replacement = np.where(is_masked, row_maxima + MIN_LOG_PROBABILITY, logits).min(
        1, keepdims=True
    )
    return np.where(is_masked, replacement, logits), dict.fromkeys(
        invalid.tolist(), NOT_FINITE_REASON
    )


def detect_output_format(
    head: np.ndarray, declared_kind: str | None, name: str, expected_kind: str | None = None
) -> OutputFormat:
    """Detect the format of the outputs named `name` from their first rows, `head`.

    `declared_kind` is what the user called the values, if anything. A few rows of logits can look
    like probabilities by chance, so those must match closely unless `expected_kind` decides.
    """
    head = to_host(head)
    head = head[~np.isnan(head).any(1)].astype(np.float64)
    if not len(head):
        return OutputFormat(declared_kind or LOGITS, declared_kind == PROBABILITIES)
    tolerance = SUM_TOLERANCE
    if (
        declared_kind == LOGITS
        and len(head) < MIN_FORMAT_DETECTION_ROWS
        and expected_kind != PROBABILITIES
    ):
        if expected_kind == LOGITS or head.shape[1] == 1 or (head == head.round()).all():
            return OutputFormat(LOGITS)
        tolerance = 1e-5
    in_range = ((head >= 0) & (head <= 1.001)).all(1)
    if head.shape[1] == 1:
        is_probability = declared_kind == PROBABILITIES or bool(in_range.all())
        return OutputFormat(PROBABILITIES, True) if is_probability else OutputFormat(LOGITS)
    if _is_top_k(head):
        raise create_top_k_error(name)
    with np.errstate(over="ignore", invalid="ignore"):
        sums_to_one = np.abs(head.sum(1) - 1) <= tolerance
        if np.mean(in_range & sums_to_one) > 0.9:
            return OutputFormat(PROBABILITIES, True)
        if np.mean(np.abs(np.exp(head).sum(1) - 1) <= tolerance / 5) > 0.9:
            return OutputFormat(PROBABILITIES)
        is_percent = (head >= 0).all(1) & (np.abs(head.sum(1) - 100) <= 40 * tolerance)
        if np.mean(is_percent) > 0.9:
            return OutputFormat(PROBABILITIES, True, PERCENT)
    spans_unit_interval = in_range.all() and head.min() < 0.1 and head.max() > 0.9
    is_conclusive = len(head) >= MIN_FORMAT_DETECTION_ROWS and (head != head.round()).any()
    if declared_kind == LOGITS and spans_unit_interval and is_conclusive:
        return OutputFormat(LOGITS, transform=SIGMOID)
    if declared_kind == LOGITS or (declared_kind is None and not in_range.all()):
        return OutputFormat(LOGITS)
    # Rows of zeros are failed inputs. Many rows of a multi-label model do sum to 1.
    unnormalized_count = np.sum(in_range & ~sums_to_one & head.any(1))
    if sums_to_one.mean() >= 0.5 and unnormalized_count < max(len(head) / 10, 3):
        return OutputFormat(PROBABILITIES, True)
    if in_range.all():
        raise TiprayError(
            f"the rows of {name} do not sum to 1, like the sigmoid scores of a multi-label model. "
            "If each input has one class, name the scores `logits`"
        )
    raise TiprayError(f"the probabilities of {name} are not between 0 and 1: are they logits?")


def is_descending(values: np.ndarray) -> bool:
    """Return whether every row without NaN is sorted in descending order."""
    values = values[~np.isnan(values).any(1)]
    return bool(len(values)) and bool((values[:, :-1] >= values[:, 1:]).all())


def _is_top_k(head: np.ndarray) -> bool:
    """Return whether the rows are sorted, and are too wide or too incomplete to be so by chance."""
    if not is_descending(head) or len(np.unique(head[:, -1])) < MIN_TOP_K_DETECTION_ROWS:
        return False
    sums = head.sum(1)
    return head.shape[1] >= 5 or bool(head.min() >= 0 and sums.max() < 1.001 and sums.min() < 0.98)


def create_top_k_error(name: str) -> TiprayError:
    return TiprayError(
        f"the scores in {name} are sorted in descending order, as top-k outputs are: save the "
        "score of every class, in class order"
    )


def check_shape(shape: tuple[int, ...], dtype: np.dtype, name: str) -> None:
    if len(shape) not in (1, 2) or dtype.kind not in "fiub" or 0 in shape[1:]:
        raise TiprayError(
            f"expected {name} to be numbers of shape (rows, classes), got {dtype} of shape {shape}"
        )
    if shape[1:] in ((), (1,)) and dtype.kind != "f":
        raise TiprayError(f"{name} is one column of integers: pass scores, not predictions")
    check_width(shape[1:], name)


def check_width(row_shape: tuple[int, ...], name: str) -> None:
    if (width := int(np.prod(row_shape))) > MAX_WIDTH:
        raise TiprayError(f"a row of {name} has {width:,} values, and the limit is {MAX_WIDTH:,}")
