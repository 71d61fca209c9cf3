"""Learn from labels, by kernel logistic regression on top of the pool's class scores."""

import numpy as np

from tipray.kernels.linear_algebra import (
    compute_covariance,
    compute_matrix_power,
    limit_blas_threads,
    normalize_rows,
    softmax,
)
from tipray.kernels.products import as_contiguous_float32

MAX_LABEL_COUNT = 3000
MAX_MULTIPLICATIONS = 1 << 31  # per iteration: the label count squared, times the class count
BLOCK_ROWS = 2048
# The constant term of the kernel learns the class priors.
KERNEL_AMPLITUDE, KERNEL_CONCENTRATION, KERNEL_CONSTANT = 8.0, 3.0, 0.3
SCORE_SHRINKAGE, HALF_WEIGHT_LABEL_COUNT = 0.4, 20
ITERATION_COUNT, CURVATURE = 8, 0.35
MIN_UNKNOWN_LOG_ODDS = -4.0


def select_training_indices(label_count: int, class_count: int) -> np.ndarray:
    """Return evenly spaced indices of as many labels as the regression can afford."""
    count = min(label_count, MAX_LABEL_COUNT, int((MAX_MULTIPLICATIONS / class_count) ** 0.5))
    return np.linspace(0, label_count - 1, count).astype(np.int64)


def compute_label_weight(label_count: int) -> float:
    """Return the weight of the labels against the label-free scores, from 0 to 1."""
    return label_count / (label_count + HALF_WEIGHT_LABEL_COUNT)


def update_scores_from_labels(
    scores: np.ndarray,
    embedding: np.ndarray,
    labels: np.ndarray,
    unknown_log_odds: np.ndarray | None = None,
) -> np.ndarray:
    """Return new class scores for the unlabelled rows, which precede the labelled rows.

    With `unknown_log_odds` or a label of -1, the result has a last column for unknown inputs.
    """
    scores = scores * np.float32(1 - SCORE_SHRINKAGE * compute_label_weight(len(labels)))
    if unknown_log_odds is not None or (labels < 0).any():
        offsets = MIN_UNKNOWN_LOG_ODDS if unknown_log_odds is None else unknown_log_odds
        offsets = np.clip(offsets, MIN_UNKNOWN_LOG_ODDS, -MIN_UNKNOWN_LOG_ODDS)
        scores = np.column_stack([scores, as_contiguous_float32(scores.max(1) + offsets)])
    unlabelled_count = len(scores) - len(labels)
    with limit_blas_threads():
        whitening = compute_matrix_power(compute_covariance(embedding), -0.25, 0.05)
        directions = normalize_rows((embedding - embedding.mean(0)) @ whitening)
        labelled = directions[unlabelled_count:]
        kernel = _compute_kernel(labelled, labelled)
        weights = _fit_dual_weights(kernel, scores[unlabelled_count:], labels)
        for start in range(0, unlabelled_count, BLOCK_ROWS):
            rows = slice(start, min(start + BLOCK_ROWS, unlabelled_count))
            scores[rows] += _compute_kernel(directions[rows], labelled) @ weights
    return as_contiguous_float32(scores[:unlabelled_count])


def _compute_kernel(directions: np.ndarray, others: np.ndarray) -> np.ndarray:
    values = (KERNEL_CONCENTRATION * directions) @ others.T
    np.exp(values, out=values)
    values *= np.float32(KERNEL_AMPLITUDE * np.exp(-KERNEL_CONCENTRATION))
    values += np.float32(KERNEL_AMPLITUDE * KERNEL_CONSTANT)
    return values


def _fit_dual_weights(kernel: np.ndarray, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Run Newton's method with a fixed curvature, so that one factorization serves every step."""
    from scipy.linalg import cho_factor, cho_solve

    targets, weights = np.zeros_like(scores), np.zeros_like(scores)
    targets[np.arange(len(labels)), labels] = 1
    system = CURVATURE * kernel + np.eye(len(labels), dtype=np.float32)
    with limit_blas_threads():  # again, because the import may have loaded SciPy's own BLAS
        factor = cho_factor(system.T, overwrite_a=True, check_finite=False)
        for _ in range(ITERATION_COUNT):
            residual = targets - softmax(scores + kernel @ weights) - weights
            weights += cho_solve(factor, residual, check_finite=False)
    return weights
