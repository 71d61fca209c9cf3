"""Whitening with possibly singular covariances, for the surprise methods."""

import numpy as np

from tipray.kernels.products import compute_squared_norms

# Below this fraction of the largest variance, a variance is rounding error.
MIN_RELATIVE_VARIANCE = 1e-13


def compute_principal_axes(centered: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the nonzero eigenvalues of ``centered.T @ centered`` and their vectors as rows."""
    is_wide = len(centered) < centered.shape[1]
    eigenvalues, eigenvectors = np.linalg.eigh(
        centered @ centered.T if is_wide else centered.T @ centered
    )
    is_nonzero = eigenvalues > MIN_RELATIVE_VARIANCE * eigenvalues.max(initial=0)
    eigenvalues, axes = eigenvalues[is_nonzero], eigenvectors.T[is_nonzero]
    return eigenvalues, axes @ centered / np.sqrt(eigenvalues)[:, None] if is_wide else axes


def compute_squared_mahalanobis(
    rows: np.ndarray, row_indices: np.ndarray, center: np.ndarray, whitening: np.ndarray
) -> np.ndarray:
    """Return ``|whitening @ (row - center)|^2`` for each of `row_indices`."""
    offsets, starts = np.zeros(len(whitening), np.float32), np.array([0, len(whitening)])
    return compute_squared_norms(rows, row_indices, center, whitening, offsets, starts[:0], starts)[
        0
    ]
