"""Rescoring a run of images: what is inferred again, and which labels stay."""

import io
import os
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tipray
from tests.support.synthetic_data import make_colour_image, write_colour_images, write_colour_model
from tipray import ModelSpec, TiprayError
from tipray.cli.application import run_command
from tipray.pipeline.infer import Inference


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """Work in a directory with 45 images in ``pool``, and return each id's label."""
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    write_colour_model(Path())
    return write_colour_images(Path("pool"), 45)


@pytest.fixture
def inferred_counts(monkeypatch):
    """The row count of each shard that is sent to the model."""
    counts, iter_results = [], Inference._iter_results

    def count_rows(self, pool, jobs, scoring):
        for result in iter_results(self, pool, jobs, scoring):
            counts.append(result.part.row_count)
            yield result

    monkeypatch.setattr(Inference, "_iter_results", count_rows)
    return counts


MODEL = "colour_model.py:load"


def score(data="pool", **options):
    return tipray.score(data, **{"model": MODEL, "method": "gini", "out": "run"} | options)


def get_labels(run):
    return dict(zip(*run.labels().select(["id", "label"]).to_pydict().values(), strict=True))


def encode_image(seed):
    buffer = io.BytesIO()
    make_colour_image(seed % 3, [9, seed]).save(buffer, "PNG")
    return buffer.getvalue()


def assert_equals_fresh_run(run, data="pool"):
    actual, expected = (item.ranking().sort_by("row") for item in (run, score(data, out=None)))
    exact_columns = ["id", "uri", "row", "prediction", "content_hash"]
    assert actual.select(exact_columns).equals(expected.select(exact_columns))
    np.testing.assert_allclose(actual["score"], expected["score"], atol=1e-5)


def test_update_infers_only_new_and_changed_files(project, inferred_counts):
    Path("pool/red/broken.png").write_bytes(b"not an image")
    score().add_labels(project)
    Path("pool/blue/000.png").write_bytes(encode_image(0))
    Path("pool/red/zzz.png").write_bytes(encode_image(1))
    Path("pool/green/0001.png").write_bytes(encode_image(2))
    Path("pool/green/0004.png").unlink()
    os.utime("pool/red/0003.png")
    inferred_counts.clear()
    run = tipray.score("pool", out="run", update=True)
    assert sum(inferred_counts) == 3
    assert (run.facts.method, run.facts.ranked, run.facts.failed) == ("gini", 46, 1)
    assert project.keys() - get_labels(run).keys() == {"green/0001.png", "green/0004.png"}
    assert_equals_fresh_run(run)
    assert len(pd.read_parquet("run/outputs")) == 47


def test_update_accepts_one_new_file_that_is_invalid():
    score()
    Path("pool/red/new.png").write_bytes(b"")
    assert score(update=True).failed()["id"].to_pylist() == ["red/new.png"]


@pytest.mark.parametrize("suffix", ["tar", "parquet"])
def test_update_reuses_rows_inside_archives(suffix, inferred_counts):
    def write_archive(name, seeds):
        if suffix == "parquet":
            return pd.DataFrame({"image": map(encode_image, seeds)}).to_parquet(f"{name}.parquet")
        with tarfile.open(f"{name}.tar", "w") as archive:
            for seed in seeds:
                member = tarfile.TarInfo(f"{seed}.png")
                member.size = len(content := encode_image(seed))
                archive.addfile(member, io.BytesIO(content))

    write_archive("b", range(6))
    write_archive("c", range(6, 12))
    run = score(f"*.{suffix}")
    labelled = run.ranking(1).to_pylist()[0]
    run.add_labels([labelled["id"]], [2])
    write_archive("a", [20, 21])
    write_archive("c", range(6, 13))
    inferred_counts.clear()
    run = score(f"*.{suffix}", update=True)
    assert sum(inferred_counts) == 3
    rows = run.ranking().sort_by("row").take(run.labels()["row"])
    assert rows["content_hash"].to_pylist() == [labelled["content_hash"]]
    assert_equals_fresh_run(run, f"*.{suffix}")


def test_update_refuses_another_model_and_overwrite_keeps_labels(project):
    score().add_labels(project)
    other = f"{MODEL}_with_other_weights"
    with pytest.raises(TiprayError, match=r"different models.*overwrite=True"):
        score(model=other, update=True)
    assert get_labels(score(model=other, overwrite=True)) == project


def test_labels_follow_content_and_not_ids(project):
    run = score()
    sample = run.select(20, goal="accuracy")
    run.add_labels(sample, [project[name] for name in sample])
    labels, estimate = get_labels(run), run.estimate()
    write_colour_images(Path("next_week"), 45, seed=1)
    run = score("next_week", overwrite=True, keep_labels=True)
    assert (get_labels(run), run.estimate().low) == ({}, None)
    assert score(overwrite=True).estimate() == estimate
    os.rename("pool/red", "pool/rouge")
    expected = {name.replace("red/", "rouge/"): label for name, label in labels.items()}
    assert get_labels(score(update=True)) == expected


def test_copied_project_uses_its_own_images_monitor_and_model(inferred_counts):
    write_colour_images(Path("validation"), 30, seed=2)
    tipray.fit(validation="validation", model=MODEL, out="monitor")
    tipray.score("pool", "monitor", out="run")
    os.chdir("..")
    shutil.copytree("project", "moved")
    run, root = tipray.Run.open("moved/run"), os.path.abspath("moved")
    assert run.monitor.location.path == f"{root}/monitor"
    assert run.monitor.origin.spec.model == f"{root}/{MODEL}"
    for table in (run.ranking(), run.pool.take(np.arange(3)).table):
        assert all(uri.startswith(f"{root}/pool/") for uri in table["uri"].to_pylist())
    Path("moved/pool/red/new.png").write_bytes(encode_image(0))
    inferred_counts.clear()
    assert run_command(["score", "moved/pool", "--out", "moved/run", "--update"]) == 0
    assert (sum(inferred_counts), tipray.Run.open("moved/run").facts.ranked) == (1, 46)


def test_monitor_refuses_other_preprocessing():
    monitor = tipray.fit(validation="pool", model=MODEL)
    with pytest.raises(TiprayError, match="different preprocessing"):
        tipray.score("pool", monitor, model=ModelSpec(mean="0.1"))


def test_failed_overwrite_keeps_the_run_and_its_outputs():
    score()
    files = [path for path in Path("run").rglob("*") if path.is_file()]
    contents = [path.read_bytes() for path in files]
    for path in list(Path("pool").rglob("*.png"))[5:]:
        path.write_bytes(b"truncated")
    with pytest.raises(TiprayError, match="stopped"):
        score(overwrite=True)
    assert [path.read_bytes() for path in files] == contents
    assert len(pd.read_parquet("run/outputs")) == tipray.Run.open("run").pool.row_count == 45


def test_overwrite_infers_a_damaged_part_again(inferred_counts):
    expected = score().ranking()
    part = min(Path("run/outputs").glob("*.parquet"))
    part.write_bytes(part.read_bytes()[:200] + b"\xff" * 8 + part.read_bytes()[208:])
    with pytest.raises(TiprayError, match="is damaged"):
        tipray.score("run")
    inferred_counts.clear()
    assert score(overwrite=True).ranking().equals(expected)
    assert len(inferred_counts) == 1


def test_validation_images_that_are_training_images_are_left_out():
    write_colour_images(Path("validation"), 12, seed=3)
    shutil.copy("pool/red/0000.png", "validation/red/copy.png")
    monitor = tipray.fit("pool", "validation", model=MODEL, correct_clusters=1, error_clusters=1)
    assert monitor.splits["validation"]["rows"] == 12
