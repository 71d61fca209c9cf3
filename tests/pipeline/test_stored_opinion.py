import numpy as np
import pytest

import tipray
from tests.support.labelling import make_calibrated_logits, score_with_gini
from tipray import Evidence, Outputs, TiprayError


def make_split(seed, directory):
    """Return logits, labels and a better model's logits, which are stored in reverse order."""
    logits, labels = make_calibrated_logits(400, seed)
    second_logits = logits / 2 + 3 * np.eye(4, dtype=np.float32)[labels]
    score_with_gini(second_logits[::-1], directory, ids=np.arange(400)[::-1])
    return logits, labels, second_logits


def test_stored_run_gives_the_same_ranking_as_its_logits(tmp_path):
    logits, labels, second_logits = make_split(0, tmp_path / "validation")
    evidence = Evidence(second_opinion=str(tmp_path / "validation"))
    monitor = tipray.fit(
        None, Outputs(logits, labels=labels), evidence=evidence, correct_clusters=1
    )
    assert (
        monitor.validation.evidence["second_logits"].argmax(1) == monitor.validation.labels
    ).mean() > 0.9

    logits, _, second_logits = make_split(1, tmp_path / "pool")
    np.save(tmp_path / "pool.npy", logits)
    evidence = Evidence(second_opinion=str(tmp_path / "pool"))
    tipray.score(tmp_path / "pool.npy", monitor, evidence=evidence, out=tmp_path / "run")
    run = tipray.Run.open(tmp_path / "run")
    expected = tipray.score(Outputs(logits, second_logits=second_logits), monitor)
    assert run.ranking().equals(expected.ranking())
    stored_logits = run.pool.take(np.arange(400)).evidence["second_logits"]
    np.testing.assert_array_equal(stored_logits, second_logits)
    with pytest.raises(TiprayError, match="lacks 1, such as 400"):
        tipray.score(Outputs(logits, ids=np.arange(1, 401)), monitor, evidence=evidence)
