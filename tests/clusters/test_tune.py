"""Sweeps whose trials run on Ray Tune."""

import json

import numpy as np
import pyarrow.parquet as pq

import tipray
from tests.support.synthetic_data import make_labelled_logits


def write_splits(directory):
    for seed, name in enumerate(("train", "validation")):
        logits, labels = make_labelled_logits(1500, seed=seed)
        np.savez(directory / f"{name}.npz", logits=logits, labels=labels)
    return directory / "train.npz", directory / "validation.npz"


def test_box_sweep_with_address_equals_one_without(cluster, tmp_path):
    train, validation = write_splits(tmp_path)
    status, output = cluster.run_tipray(
        *("sweep", "--train", train, "--validation", validation, "--out", tmp_path / "tune"),
        *("--correct-clusters", 1, 4, "--error-clusters", 1, 2, 5),
        *("--address", cluster.address, "--json"),
    )
    lines = [line for line in output.splitlines() if not line.endswith(" left")]
    assert (status, len(lines)) == (0, 1), output
    local_sweep = tipray.sweep(
        train, validation, out=tmp_path / "here", space=tipray.Space([1, 4], [1, 2, 5])
    )
    assert pq.read_table(tmp_path / "tune" / "trials.parquet").equals(local_sweep.trials)
    assert json.loads(lines[0])["best"] == local_sweep.best


def test_ensemble_sweep_stops_high_loss_trials_early(cluster, tmp_path):
    status, output = cluster.run_tipray(
        *("sweep", "--method", "mlp-ensemble", "--validation", write_splits(tmp_path)[1]),
        *("--members", 2, "--width", 8, "--dropout", 0.1, "--transfer-percent", 1, 2),
        *("--threshold", 0.01, 0.6, 0.7, 0.99, "--search", "optuna", "--trials", 7),
        *("--address", cluster.address, "--out", tmp_path / "sweep", "--json"),
    )
    assert status == 0, output
    result = json.loads(output.splitlines()[-1])
    trials = pq.read_table(tmp_path / "sweep" / "trials.parquet").to_pylist()
    assert len(trials) == 7
    assert not trials[0]["stopped_early"]
    assert trials[-1]["stopped_early"]
    assert result["best"]["threshold"] in (0.6, 0.7)
    assert result["miss"]["best"] < 15
    assert tipray.Monitor.open(result["monitor"]).settings == {"mlp-ensemble": result["best"]}
