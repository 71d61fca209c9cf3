import numpy as np
import pytest
from sklearn.metrics.pairwise import cosine_similarity

from tipray.core.errors import TiprayError
from tipray.ranking.similarity import class_similarity


def test_class_similarity_equals_pairwise_mean():
    logits = np.vstack([np.random.default_rng(0).normal(size=(60, 4)), np.zeros(4)])
    groups = [logits[logits.argmax(axis=1) == index] for index in range(4)]
    expected = [[cosine_similarity(group, other).mean() for other in groups] for group in groups]
    assert class_similarity(logits) == pytest.approx(np.array(expected))


def test_unpredicted_class_is_nan():
    assert np.isnan(class_similarity([[1, 0]])).tolist() == [[False, True], [True, True]]


@pytest.mark.parametrize("logits", [[1, 2], [[np.nan, 1]], np.zeros((0, 3))])
def test_invalid_logits_raise(logits):
    with pytest.raises(TiprayError, match="finite logits"):
        class_similarity(logits)
