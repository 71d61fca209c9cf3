"""D_tr (Hwang, Chun and Shin, 2024): how compact and how far apart a model's classes are."""

from typing import Any

import numpy as np

from tipray.core.errors import TiprayError


def class_similarity(logits: Any) -> np.ndarray:
    """Compute the mean cosine between the logits of rows predicted as class i and as class j.

    A mean of products is the product of the means, so no pair of rows is formed. The diagonal
    includes each row's pair with itself. A row of zeros has cosine 0 with any other.

    Parameters
    ----------
    logits : array of shape (rows, classes)

    Returns
    -------
    array of shape (classes, classes), with NaN for a class that is never predicted.

    Examples
    --------
    >>> class_similarity([[2, 0], [4, 3], [0, 5]]).round(2).tolist()
    [[0.9, 0.3], [0.3, 1.0]]
    """
    values = np.asarray(logits, np.float64)
    if values.ndim != 2 or not values.size or not np.isfinite(values).all():
        raise TiprayError(
            f"`logits`: expected finite logits of shape (rows, classes), got {values.shape}"
        )
    class_count, predictions = values.shape[1], values.argmax(axis=1)
    norms = np.linalg.norm(values, axis=1, keepdims=True)
    sums = np.zeros((class_count, class_count))
    np.add.at(sums, predictions, values / np.where(norms, norms, 1))
    counts = np.bincount(predictions, minlength=class_count)
    means = sums / np.where(counts, counts, np.nan)[:, None]
    return means @ means.T
