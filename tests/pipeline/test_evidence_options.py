import numpy as np
import pytest
import safetensors.numpy

import tipray
from tipray import Evidence
from tipray.pipeline import evidence_options


class ViewsScorer:
    evidence_names = ("views",)


@pytest.mark.parametrize(
    ("requested", "stored", "is_update", "expected"),
    [
        (None, None, False, Evidence(budget=0.1)),
        (Evidence(budget=0), None, False, Evidence(budget=0)),
        (Evidence(views=True), None, False, Evidence(views=True)),
        (None, Evidence(), False, Evidence(budget=0.1)),
        (None, Evidence(), True, Evidence()),
        (None, Evidence(views=True, budget=0.3), True, Evidence(views=True, budget=0.3)),
    ],
)
def test_pool_evidence_defaults(requested, stored, is_update, expected):
    arguments = requested, None, ViewsScorer(), stored
    assert evidence_options.resolve_pool_evidence(*arguments, is_update=is_update) == expected


def test_budget_of_fit_applies_to_the_pool_and_stores_only_its_rows(colour_spec, tmp_path):
    from tests.support.synthetic_data import write_colour_images

    for seed, name in enumerate(["train", "validation", "pool"]):
        write_colour_images(tmp_path / name, 60, seed)
    splits = tmp_path / "train", tmp_path / "validation"
    monitor = tipray.fit(
        *splits, model=colour_spec, evidence=Evidence(budget=0.25), correct_clusters=1
    )
    assert "views" not in monitor.train.evidence
    assert monitor.validation.evidence["views"].any(axis=(1, 2)).all()

    run = tipray.score(tmp_path / "pool", monitor, out=tmp_path / "run")
    evidence = run.pool.take(np.arange(60)).evidence
    has_views = evidence["views"].any(axis=(1, 2))
    assert has_views.tolist() == evidence["has_costly_evidence"].astype(bool).ravel().tolist()
    files = (tmp_path / "run" / "outputs" / "_evidence").iterdir()
    assert sum(len(safetensors.numpy.load_file(file)["views"]) for file in files) == has_views.sum()
    assert 12 <= has_views.sum() <= 18
