"""Dark squares are class 0 and bright ones class 1. The model's threshold is too low."""

import json
import runpy

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import tipray
from tipray import TiprayError
from tipray.cli import application
from tipray.retraining.result import compare_correctness

MODEL = """
import torch, tipray
from torchvision import transforms

def load(ending=torch.nn.Identity(), rows=slice(2)):
    weights, biases = torch.tensor([[0.0] * 3, [4.0] * 3]), torch.tensor([0.0, -3.0])
    head = torch.nn.Linear(3, len(biases[rows]))
    head.weight.data, head.bias.data = weights[rows], biases[rows]
    module = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), head, ending)
    preprocess = transforms.Compose([transforms.ToTensor()])
    return tipray.Model(module, preprocess, classes=["dark", "bright"])

def softmax():
    return load(torch.nn.Softmax(1))

def sigmoid():
    return load(torch.nn.Sigmoid(), slice(1, 2))
"""
FAST_TRAINING = tipray.Training("adam", 0.1, batch_size=16, epochs=30)
LEVELS = {
    "train": [*range(0, 40, 4), *range(200, 240, 4)],
    "pool": range(61, 190, 4),
    "test": [10, 70, 82, 94, 170, 182, 210, 250],
    "validation": [75, 99, 163, 187],
}


def get_class_name(level):
    return "bright" if level > 128 else "dark"


def write_image(directory, level):
    directory.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (4, 4), (level,) * 3).save(directory / f"{level}.png")


def make_labelled_run(model="model.py:load", out="run"):
    run = tipray.score("pool", model=model, method="gini", out=out)
    ids = run.ranking()["id"].to_pylist()
    run.add_labels(ids, [name.split("/")[0] for name in ids])
    return run


def retrain(run="run", **options):
    defaults = {"train": "train", "test": "test", "out": "new", "training": FAST_TRAINING}
    return tipray.retrain(run, **defaults | options)


def measure_accuracy(model, data="test"):
    return tipray.score(data, model=model, method="gini").evaluate(data).accuracy


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.py").write_text(MODEL)
    for split, levels in LEVELS.items():
        for level in levels:
            write_image(tmp_path / split / get_class_name(level), level)


@pytest.mark.parametrize("function", ["load", "softmax", "sigmoid"])
def test_retrained_model_improves_and_loads_from_any_directory(tmp_path, monkeypatch, function):
    result = retrain(make_labelled_run(f"model.py:{function}"), validation="validation")
    assert (result.before, result.after, result.fixed, result.broken) == (5 / 8, 1, 3, 0)
    assert (result.added, result.trained_on) == (33, 53)
    assert measure_accuracy(f"model.py:{function}") == 5 / 8
    monkeypatch.chdir(tmp_path / "pool")
    assert measure_accuracy(tmp_path / "new", tmp_path / "test") == 1


def test_an_exported_model_is_retrained_from_images_in_parquet(tmp_path):
    module, sizes = runpy.run_path("model.py")["load"]().module, [{0: torch.export.Dim.AUTO}]
    program = torch.export.export(module, (torch.rand(2, 3, 4, 4),), dynamic_shapes=sizes)
    torch.export.save(program, "model.pt2")
    files = sorted(tmp_path.glob("pool/*/*.png"))
    pq.write_table(pa.table({"image": [file.read_bytes() for file in files]}), "pool.parquet", 8)
    spec = tipray.ModelSpec("model.pt2", classes="dark,bright", mean="0", std="1")
    run = tipray.score("pool.parquet", model=spec, method="gini")
    run.add_labels(np.arange(len(files)), [file.parent.name for file in files])
    result = retrain(run)
    assert (result.before, result.after, measure_accuracy("new")) == (5 / 8, 1, 1)


def test_a_model_in_memory_is_left_unchanged():
    model = runpy.run_path("model.py")["load"]()
    retrain(make_labelled_run(model), model=model)
    assert model.module[2].bias.tolist() == [0, -3]
    assert measure_accuracy(tipray.ModelSpec("model.py:load", "new/weights.safetensors")) == 1
    with pytest.raises(TiprayError, match="as `weights=`"):
        measure_accuracy("new")


def test_new_model_keeps_preprocessing_of_run():
    spec = tipray.ModelSpec("model.py:load", mean="0.5", std="0.1")
    make_labelled_run(spec)
    result = retrain(model="model.py:load", training=tipray.Training(epochs=1))
    assert result.before == measure_accuracy(spec) == measure_accuracy("new") == 1


def test_images_that_were_trained_on_are_not_tested(tmp_path):
    make_labelled_run()
    for level in (61, 4, 75):  # from the pool, the training data and the validation data
        write_image(tmp_path / "test" / "dark", level)
    result = retrain(validation="validation")
    assert (result.tested, result.overlapping) == (8, 3)
    with pytest.raises(TiprayError, match="every image of `test=`"):
        retrain(test="pool", out="other")
    assert not (tmp_path / "other").exists()


def test_unreadable_and_classless_images_are_excluded(tmp_path, caplog):
    make_labelled_run().add_labels(["dark/61.png"], ["none"])
    (tmp_path / "pool/dark/65.png").unlink()
    (tmp_path / "train/dark/0.png").write_text("no image")
    result = retrain()
    assert (result.added, result.trained_on) == (31, 50)
    assert "1 changed or cannot be read, and 1 have no class" in caplog.text


def test_second_round_does_not_overwrite_initial_weights(tmp_path):
    retrain(make_labelled_run())
    weights = (tmp_path / "new/weights.safetensors").read_bytes()
    second = make_labelled_run("new", "second")
    with pytest.raises(TiprayError, match="overwrite"):
        retrain()
    with pytest.raises(TiprayError, match="weights to start from"):
        retrain(second, overwrite=True)
    assert retrain(second, out="newer").before == 1
    assert (tmp_path / "new/weights.safetensors").read_bytes() == weights
    (tmp_path / "new").rename(tmp_path / "gone")
    assert measure_accuracy("newer") == 1


def test_missing_or_mismatched_inputs_are_rejected():
    with pytest.raises(TiprayError, match="no labels yet"):
        retrain(tipray.score("pool", model="model.py:load", method="gini"))
    outputs_run = tipray.score(tipray.Outputs(np.eye(2) * 3), method="gini")
    outputs_run.add_labels([0], [1])
    with pytest.raises(TiprayError, match="where its images are"):
        retrain(outputs_run)
    make_labelled_run()
    with pytest.raises(TiprayError, match="`train=` to be images"):
        retrain(train=tipray.Outputs(np.eye(2) * 3))
    torch.save({"2.weight": torch.ones(2, 3), "2.bias": torch.ones(2)}, "other.pt")
    with pytest.raises(TiprayError, match="different models"):
        retrain(model=tipray.ModelSpec(weights="other.pt"))


def test_retrain_command(capsys):
    make_labelled_run()
    arguments = "retrain run --train train --test test --out new --train-rows 10 --epochs 2 --json"
    assert application.run_command(arguments.split()) == 0
    output = json.loads(capsys.readouterr().out)
    assert (output["model"], output["before"], len(output["losses"])) == ("new", 5 / 8, 2)
    assert 33 < output["trained_on"] < 53


def test_several_runs_are_merged_and_the_latest_label_wins(tmp_path, capsys):
    make_labelled_run().add_labels(["dark/61.png"], ["bright"])
    for level in (61, 62):
        write_image(tmp_path / "week" / "dark", level)
    later = tipray.score("week", model="model.py:load", method="gini", out="later")
    later.add_labels(["dark/61.png", "dark/62.png"], ["dark", "dark"])
    result = retrain(["run", later])
    assert (result.added, result.after, result.change) == (34, 1, 3 / 8)
    assert result.low < 0 < result.high
    assert result.verdict == "inconclusive"
    arguments = "retrain run later --train train --test test --validation validation --out other"
    assert application.run_command([*arguments.split(), "--epochs", "1"]) == 0
    assert "--validation validation --model other" in capsys.readouterr().out


def test_rows_that_the_model_was_retrained_on_do_not_certify_it():
    old = tipray.score("pool", model="model.py:load", method="gini", out="run")
    ids = old.ranking()["id"].to_pylist()
    labels = {name: name.split("/")[0] for name in ids}
    old.add_labels(dict(list(labels.items())[::2]))
    retrain()
    new = tipray.score("pool", model="new", method="gini")
    new.add_labels(labels)
    difference = tipray.compare(old, new).difference()
    assert (difference.shared, difference.excluded, new.evaluate(labels).excluded) == (16, 17, 17)
    assert "retrained on 17" in str(new.estimate())


def test_image_that_changed_since_it_was_labelled_is_excluded(tmp_path):
    make_labelled_run()
    Image.new("RGB", (4, 4), (255,) * 3).save(tmp_path / "pool/dark/61.png")
    assert retrain(training=tipray.Training(epochs=1)).added == 32


@pytest.mark.parametrize(
    ("fixed", "broken", "verdict"),
    [(30, 10, "better"), (10, 30, "worse"), (12, 8, "inconclusive"), (0, 0, "inconclusive")],
)
def test_verdict_follows_paired_interval(fixed, broken, verdict):
    indices = np.arange(1000)
    result = compare_correctness(indices >= fixed, indices < 1000 - broken)
    assert result["verdict"] == verdict
    assert result["low"] < result["change"] == (fixed - broken) / 1000 < result["high"]
    assert result["high"] - result["low"] < 0.03
