"""Checksums, and commits that are interrupted."""

import itertools
import shutil

import duckdb
import numpy as np
import polars
import pytest

import tipray
from tests.support.labelling import make_calibrated_logits, score_with_gini, select_and_label
from tipray import Outputs, TiprayError
from tipray.filesystem.location import Location

LOGITS, TRUTH = make_calibrated_logits(80)


@pytest.fixture(scope="module")
def stored_run(tmp_path_factory):
    """A run with every kind of stored file."""
    out = tmp_path_factory.mktemp("stored")
    logits, labels = make_calibrated_logits(100, seed=1)
    monitor = tipray.fit(Outputs(logits, labels=labels), correct_clusters=1, error_clusters=1)
    for row_count in (70, 80):
        pool = Outputs(LOGITS[:row_count], features=LOGITS[:row_count] + 1)
        run = tipray.score(pool, monitor, method="deepfpc", out=out, update=True)
        select_and_label(run, TRUTH, 5, goal="accuracy")
    return out


def read_every_file(directory):
    run = tipray.Run.open(directory)
    run.labels(), run.failed(), run.pool.take(np.arange(80)), run.find_monitor_rows()
    return run.monitor.boxes, run.monitor.train


@pytest.mark.parametrize("fraction", [0.3, 0.6, 0.97, None])
def test_damage_to_any_stored_file_is_detected(fraction, stored_run, tmp_path):
    directory = shutil.copytree(stored_run, tmp_path / "run")
    read_every_file(directory)
    files = [file for file in directory.rglob("[!.]*") if file.is_file()]
    assert len(files) == 15
    for file in files:
        content = file.read_bytes()
        damaged = bytearray(content if fraction else content[:-9])
        if fraction:
            damaged[int(len(content) * fraction)] ^= 1
        file.write_bytes(damaged)
        with pytest.raises(TiprayError, match=f"{file.name} is damaged"):
            read_every_file(directory)
        file.write_bytes(content)


def test_other_libraries_read_files_with_checksums(stored_run):
    file = str(stored_run / "ranking.parquet")
    assert polars.read_parquet(file)["rank"].to_list() == list(range(1, 81))
    assert duckdb.read_parquet(file).sum("rank").fetchall() == [(80 * 81 // 2,)]


def test_overwrite_repairs_a_damaged_ranking_and_keeps_labels(stored_run, tmp_path):
    directory = shutil.copytree(stored_run, tmp_path / "run")
    labels = tipray.Run.open(directory).labels().sort_by("id")
    (directory / "ranking.parquet").write_bytes(b"")
    assert score_with_gini(LOGITS, directory, overwrite=True).labels().sort_by("id").equals(labels)


def test_interrupted_overwrite_leaves_the_old_or_the_new_run(stored_run, tmp_path, monkeypatch):
    """Interrupt an overwrite before each write, move and deletion in turn."""

    def interrupt_later(operation):
        def call(*arguments):
            if next(operation_counter) >= operation_limit:
                raise KeyboardInterrupt
            return operation(*arguments)

        return call

    row_counts = []
    for operation_limit in itertools.count():
        directory = shutil.copytree(stored_run, tmp_path / str(operation_limit))
        operation_counter = itertools.count()
        with monkeypatch.context() as patch:
            for name in ("write_chunks", "move_to", "remove"):
                patch.setattr(Location, name, interrupt_later(getattr(Location, name)))
            try:
                score_with_gini(np.vstack([LOGITS, -LOGITS]), directory, overwrite=True)
                break
            except KeyboardInterrupt:
                pass
        run = tipray.Run.open(directory)
        row_counts.append(run.facts.ranked)
        assert len(run.ranking()) == len(run.pool.sample(200)) == run.facts.ranked
        assert len(run.labels()) == 10
    assert row_counts == sorted(row_counts)
    assert set(row_counts) == {80, 160}
