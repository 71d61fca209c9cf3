import numpy as np
import pytest

import tipray
from tipray.data.batch import Batch
from tipray.ranking.pnorm import EXPONENTS, PNormScorer
from tipray.ranking.registry import fit_method

LOGITS = np.random.default_rng(0).standard_normal((2000, 12), np.float32)


def compute_reference_scores(logits, exponent):
    centered = logits.astype(float) - logits.mean(1, keepdims=True)
    return 1 - centered.max(1) / np.linalg.norm(centered, exponent, axis=1)


@pytest.mark.parametrize("exponent", EXPONENTS)
def test_scores_match_definition(exponent):
    scores = PNormScorer(exponent).score(Batch.from_arrays(LOGITS)).score
    assert scores == pytest.approx(compute_reference_scores(LOGITS, exponent), abs=1e-5)


def test_exponent_is_selected_on_validation():
    scores = compute_reference_scores(LOGITS, 7)
    labels = (LOGITS.argmax(1) + (scores > np.quantile(scores, 0.7))) % 12
    monitor = tipray.fit(validation=tipray.Outputs(LOGITS, labels=labels))
    assert fit_method("pnorm", monitor).exponent == 7


def test_constant_and_extreme_logits_score_without_monitor():
    pool = tipray.Outputs([[1e6, -1e6, -1e6], [0, 0, 0], [2, 2, 0]])
    assert tipray.score(pool, method="pnorm").ranking()["id"].to_pylist() == [1, 2, 0]


def test_deployed_prediction_is_scored():
    batch = Batch.from_arrays([[1, 0, -1]] * 2, predictions=[0, 2])
    assert PNormScorer(2).score(batch).score == pytest.approx([1 - 0.5**0.5, 1 + 0.5**0.5])
