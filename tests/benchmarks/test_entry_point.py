import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.__main__ import build_app, list_topics
from benchmarks.support import directories
from tests.support.synthetic_data import make_labelled_logits


@pytest.fixture
def app(monkeypatch):
    for name in (directories.DATA_VARIABLE, directories.WORK_VARIABLE):
        monkeypatch.setenv(name, "")  # restored after the options have set them
    return build_app().meta


def test_help_lists_every_topic_and_imports_none():
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "benchmarks", "--help"],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        check=True,
    )
    assert {"replication", "scale"} <= set(list_topics())
    assert [topic for topic in list_topics() if topic not in process.stdout] == []
    assert " numpy" not in process.stderr


def test_command_reads_the_data_directory(app, tmp_path, capsys):
    (directory := tmp_path / "outputs" / "model").mkdir(parents=True)
    for seed, name in enumerate(("train", "clean", "shift-mix")):
        logits, labels = make_labelled_logits(200, seed=seed)
        np.savez(directory / name, logits=logits, labels=labels)
    app(["methods", "deepfpc", "--models", "model", "--seed-count", "1", "--data", str(tmp_path)])
    assert "model shift-mix deepfpc: " in capsys.readouterr().out


def test_missing_data_names_the_path_and_the_option(app, tmp_path):
    with pytest.raises(SystemExit, match=r"fashion-cnn does not exist\. Pass --data"):
        app(["methods", "deepfpc", "--data", str(tmp_path)])
