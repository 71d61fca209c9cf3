"""Array functions that the ranking methods and the estimators share.

Except where stated, they take NumPy or CuPy arrays and return the same kind.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from tipray.kernels.devices import is_on_device, move_like, to_host
from tipray.kernels.products import as_contiguous_float32, compute_exp_sums, compute_products

EPSILON = 1e-12
VALUES_PER_SLICE, MAX_SLICE_ROWS = 1 << 18, 1 << 14
MAX_DEVICE_PRODUCT_COUNT = 1 << 26
MAX_PLATT_LOG_ODDS, MIN_PLATT_SLOPE, PLATT_ITERATION_COUNT = 15, 0.05, 30


def limit_blas_threads() -> AbstractContextManager[Any]:
    """Return a context with one BLAS thread.

    On small products, more threads spin: they gain nothing, and cost up to 15 times the CPU time
    on a busy machine. One thread also makes the rounding independent of the core count.
    """
    return threadpool_limits(1, "blas")


def iter_row_slices(array: np.ndarray) -> Iterator[slice]:
    """Yield slices of the rows of `array` that fit in the CPU's cache, or one slice on a GPU."""
    row_count, width = array.shape
    step = min(max(VALUES_PER_SLICE // width, 32), MAX_SLICE_ROWS)
    step = max(row_count, 1) if is_on_device(array) else step
    return (slice(start, start + step) for start in range(0, row_count, step))


def softmax(scores: np.ndarray, floor: float = -40) -> np.ndarray:
    """Return the softmax of the last axis, with scores clipped at `floor` below the maximum."""
    # The floor keeps float32 out of the subnormal range, where products are slow.
    powers = np.exp(np.maximum(scores - scores.max(-1, keepdims=True), floor))
    return powers / powers.sum(-1, keepdims=True)


def sigmoid(log_odds: Any) -> np.ndarray:
    """Return the logistic function of `log_odds`, without overflow."""
    return 1 / (1 + np.exp(-np.maximum(log_odds, -700)))


def compute_log_odds(probability: np.ndarray) -> np.ndarray:
    """Return the inverse of ``sigmoid``, finite at 0 and 1."""
    return np.log(np.maximum(probability, 1e-300) / np.maximum(1 - probability, 1e-16))


def center_rows(scores: np.ndarray) -> np.ndarray:
    """Subtract each row's mean."""
    return scores - scores.mean(1, keepdims=True)


def normalize_rows(vectors: np.ndarray) -> np.ndarray:
    """Scale each row to unit length. A row of zeros stays zero."""
    return vectors / np.sqrt(np.square(vectors).sum(1, keepdims=True) + np.float32(EPSILON))


def compute_squared_distances(vectors: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return squared Euclidean distances, of shape (len(vectors), len(others))."""
    distances = vectors @ (-2 * others.T)
    distances += np.square(others).sum(1)
    distances += np.square(vectors).sum(1, keepdims=True)
    return distances


def apply_affine(vectors: np.ndarray, weights: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return ``vectors @ weights.T + offsets`` in float32, for `weights` and `offsets` on the host.

    On a CPU, the result for a row does not depend on the other rows, to the last bit.
    """
    vectors = as_contiguous_float32(vectors)
    if is_on_device(vectors):
        return vectors @ move_like(weights, vectors).T + move_like(offsets, vectors)
    return compute_products(vectors, np.zeros(weights.shape[1], np.float32), weights, offsets)


def sum_exponentials_by_group(
    vectors: np.ndarray, weights: np.ndarray, offsets: np.ndarray, group_starts: np.ndarray
) -> np.ndarray:
    """Sum ``exp(apply_affine(vectors, weights, offsets))`` over consecutive groups of columns.

    Group ``g`` spans ``group_starts[g]`` to ``group_starts[g + 1]``, and may be empty. Returns
    float32 of shape (rows, groups). The exponentials must fit in float32.
    """
    vectors, sizes = as_contiguous_float32(vectors), np.diff(group_starts)
    if is_on_device(vectors):
        groups = move_like(np.repeat(np.arange(len(sizes)), sizes), vectors)
        indicators = (groups[:, None] == np.arange(len(sizes), like=vectors)).astype(np.float32)
        weights, step = move_like(weights, vectors), MAX_DEVICE_PRODUCT_COUNT // len(weights)
        blocks = (vectors[start : start + step] for start in range(0, len(vectors), step))
        return np.concatenate(
            [np.exp(apply_affine(block, weights, offsets)) @ indicators for block in blocks]
        )
    indices, origin = np.arange(len(vectors)), np.zeros(vectors.shape[1], np.float32)
    maxima, sums = compute_exp_sums(
        vectors, indices, origin, weights, offsets, np.unique(group_starts)
    )
    totals = np.zeros((len(sizes), len(vectors)), np.float32)
    totals[sizes > 0] = np.exp(maxima) * sums
    return as_contiguous_float32(totals.T)


def compute_covariance(vectors: np.ndarray) -> np.ndarray:
    """Return the covariance of the columns of `vectors`, on the host."""
    deviations = vectors - vectors.mean(0)
    return to_host(deviations.T @ deviations) / len(vectors)


def compute_matrix_power(covariance: np.ndarray, exponent: float, ridge: float) -> np.ndarray:
    """Return ``(covariance + (ridge * mean_eigenvalue + 1e-6) * I) ** exponent`` as float32."""
    eigenvalues, eigenvectors = np.linalg.eigh(covariance.astype(np.float64))
    regularized = np.maximum(eigenvalues, 0) + ridge * eigenvalues.mean() + 1e-6
    return as_contiguous_float32(eigenvectors * regularized**exponent @ eigenvectors.T)


def compute_class_means(vectors: np.ndarray, labels: np.ndarray, class_count: int) -> np.ndarray:
    """Return each class's mean of NumPy `vectors`. A class with no rows gets the overall mean."""
    counts = np.bincount(labels, minlength=class_count)
    means = np.repeat(vectors.mean(0)[None], class_count, 0)
    groups = np.split(vectors[np.argsort(labels, kind="stable")], np.cumsum(counts)[:-1])
    for label in np.flatnonzero(counts):
        means[label] = groups[label].mean(0)
    return means


def fit_platt_scaling(log_odds: np.ndarray, is_error: np.ndarray, l2_penalty: float) -> np.ndarray:
    """Fit a slope and an intercept for NumPy `log_odds`, regularised towards 1 and 0.

    `is_error` may hold probabilities. The slope stays positive, so that the order never reverses.
    """
    clipped = log_odds.clip(-MAX_PLATT_LOG_ODDS, MAX_PLATT_LOG_ODDS)
    inputs = np.stack([clipped, np.ones(len(clipped))], 1)
    identity = coefficients = np.array([1.0, 0.0])
    for _ in range(PLATT_ITERATION_COUNT):
        fitted = sigmoid(inputs @ coefficients)
        hessian = inputs.T * (fitted * (1 - fitted)) @ inputs + l2_penalty * np.eye(2)
        gradient = inputs.T @ (fitted - is_error) + l2_penalty * (coefficients - identity)
        step = np.linalg.solve(hessian, gradient)
        step /= max(1, 2 * np.abs(step).max())
        coefficients = np.maximum(coefficients - step, [MIN_PLATT_SLOPE, -np.inf])
    return coefficients
