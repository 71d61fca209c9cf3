"""Read the deployed predictions that were saved beside a model's scores."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tipray.data.classes import UNLABELLED, ClassVocabulary, UnknownClassError
from tipray.data.columns import DEPLOYED_PREDICTION_COLUMN, is_numeric_type, is_scalar_type
from tipray.data.ids import as_arrow_array
from tipray.data.pool import FAILURE_COLUMN
from tipray.readers.roles import ColumnRoles, has_fractions

INVALID_PREDICTION_REASON = "the prediction is missing or is not a class"
MIN_RENAMING_CHECK_ROWS = 10


def find_prediction_vocabulary(
    roles: ColumnRoles, predictions: Any, values: np.ndarray, classes: Sequence[str] | None
) -> ClassVocabulary | None:
    """Return the vocabulary that encodes the first `predictions`, or None to use the argmax.

    `values` are the scores of the same rows, of shape (rows, classes).
    """
    predictions = as_arrow_array(predictions, "prediction")
    holds_classes = is_scalar_type(predictions.type) and not has_fractions(predictions)
    if "prediction" not in roles.stated and not (holds_classes and len(predictions.drop_null())):
        return None
    class_count = max(values.shape[1], 2)
    names = classes if len(classes or ()) == class_count else None
    vocabulary = ClassVocabulary(class_count, names)
    is_known = ~np.isnan(values).any(1) & np.asarray(predictions.is_valid())
    predictions, values = predictions.filter(is_known), values[is_known]
    if values.shape[1] == 1:
        is_probability = ((values >= 0) & (values <= 1)).all()
        top_classes = (values[:, 0] > 0.5 * is_probability).astype(int)
    else:
        top_classes = values.argmax(1)
    pairs = set(zip(predictions.to_pylist(), top_classes.tolist(), strict=True))
    is_renamed_argmax = len(pairs) == len(dict(pairs)) == len(set(top_classes))
    indices, error = _encode_leniently(predictions, vocabulary)
    if error and is_renamed_argmax and not (names and (indices == top_classes).mean() >= 0.9):
        return None
    problem = None
    if error and np.mean(indices < 0) > 0.1:
        problem = f"has a prediction that is not a class in {roles['prediction']!r} ({error})"
    elif (
        is_renamed_argmax
        and len(pairs) > 1
        and len(indices) >= MIN_RENAMING_CHECK_ROWS
        and (indices != top_classes).any()
    ):
        problem = f"orders the classes differently in {roles['prediction']!r} and in its scores"
    if problem:
        raise roles.create_error(f"{problem}. To judge the top class instead", prediction="none")
    return vocabulary


def encode_predictions(predictions: Any, vocabulary: ClassVocabulary) -> dict[str, pa.Array]:
    """Return the chunk columns with the class indices, and the reason for each invalid one."""
    indices, _ = _encode_leniently(as_arrow_array(predictions, "prediction"), vocabulary)
    reasons = pa.array([None, INVALID_PREDICTION_REASON]).take((indices < 0).astype(np.int8))
    return {DEPLOYED_PREDICTION_COLUMN: pa.array(indices.clip(0)), FAILURE_COLUMN: reasons}


def _encode_leniently(
    predictions: pa.Array, vocabulary: ClassVocabulary
) -> tuple[np.ndarray, UnknownClassError | None]:
    """Return class indices that are negative for unknown classes, and the first such error."""
    if vocabulary.has_ambiguous_numeric_names and is_numeric_type(predictions.type):
        predictions = predictions.cast(pa.string())  # scikit-learn predicts names, not indices
    if predictions.null_count == len(predictions):
        return np.full(len(predictions), UNLABELLED, np.int32), None
    encoded = predictions.dictionary_encode(null_encoding="encode")
    indices, first_error = np.full(len(encoded.dictionary), UNLABELLED, np.int32), None
    for code, label in enumerate(encoded.dictionary.to_pylist()):
        try:
            indices[code] = vocabulary.encode_label(label)
        except UnknownClassError as error:
            first_error = first_error or error
    return indices[encoded.indices.to_numpy()], first_error
