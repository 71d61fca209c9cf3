import json
import shlex

import pandas as pd
import pytest

import tipray
from tests.support.labelling import make_calibrated_logits, score_with_gini
from tipray.cli import application

LOGITS, TRUTH = make_calibrated_logits(1000)
ACCURACY = (LOGITS.argmax(1) == TRUTH).mean()


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    score_with_gini(LOGITS, "run")

    def run(line, status=0):
        assert application.run_command(shlex.split(line)) == status
        output = capsys.readouterr()
        return json.loads(output.out) if "--json" in line else output.out + output.err

    return run


def fill_in_labels(file):
    batch = pd.read_csv(file)
    assert batch.columns.tolist() == ["id", "uri", "label"]
    batch.assign(label=TRUTH[batch["id"]]).to_csv(file, index=False)


def test_select_label_and_require(command):
    assert command("estimate run --json")["low"] is None
    assert "a guess has no interval" in command("estimate run --require 0.1", status=3)
    command("select run --goal accuracy --budget 200 --out sample.csv")
    fill_in_labels("sample.csv")
    assert "200 new, 0 changed" in command("label run sample.csv")
    result = command("estimate run --json --by prediction --width 0.05")
    assert result["low"] < ACCURACY < result["high"]
    assert [part["value"] for part in result["slices"]] == [0, 1, 2, 3]
    assert result["labels_needed"] > 0
    assert command(f"estimate run --json --require {result['low']}")["met"]
    assert not command(f"estimate run --json --require {result['accuracy']}", status=3)["met"]
    assert "slices" in command(f"estimate run --by prediction --require {result['low']}", status=3)
    assert command("label run --export all.csv --json")["labels"] == 200


def test_estimate_all_methods(command):
    assert "--validation" in command("estimate run --method all")
    validation_logits, labels = make_calibrated_logits(300, seed=1)
    monitor = tipray.fit(validation=tipray.Outputs(validation_logits, labels=labels))
    monitor.settings["mlp-ensemble"] = {"members": 2, "steps": 20}
    tipray.score(tipray.Outputs(LOGITS), monitor, method="gini", out="monitored")
    methods = command("estimate monitored --method all --json")["methods"]
    assert [name for name, result in methods.items() if result["accuracy"] is None] == ["random"]
    assert methods["temperature"]["accuracy"] == pytest.approx(ACCURACY, abs=0.06)


def test_compare_two_models_on_one_pool(command):
    score_with_gini(LOGITS + make_calibrated_logits(1000, seed=1)[0], "worse")
    assert "they disagree on" in command("compare run worse")
    command("compare run worse --budget 150 --out disagreements.csv")
    fill_in_labels("disagreements.csv")
    command("label run disagreements.csv")
    (change,) = command("compare run worse --json")["changes"]
    assert change["low"] < change["accuracy"] < change["high"] < 0
    assert "95% interval" in command("compare run worse")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("label run missing.csv", "does not exist"),
        ("label run", "either a file"),
        ("label run --export all.csv", "no labels yet"),
        ("estimate run --require 90", "such as 0.9"),
        ("estimate run --method magic", "method must be one of"),
        ("compare run", "at least two"),
        ("compare run run --budget 5 --out same.csv", "agree on every input"),
    ],
)
def test_invalid_arguments_print_one_line(command, line, message):
    (output,) = command(line, status=1).splitlines()
    assert message in output


def test_class_metrics_and_their_gate(command):
    assert "Guesses by class" in command("estimate run --class-metrics")
    command("select run --metric recall:1 --budget 300 --out sample.csv")
    fill_in_labels("sample.csv")
    assert "%" not in command("label run sample.csv")
    result = command("estimate run --class-metrics --json")
    low = result["classes"][1]["recall_low"]
    assert sum(cell["row_count"] for cell in result["confusion_matrix"]) == pytest.approx(1000)
    assert command(f"estimate run --metric recall:1 --require {low} --json")["met"]
    assert "recall of class 1" in command("estimate run --metric recall:1 --require 0.99", status=3)
    assert "Macro F1" in command("estimate run --class-metrics")
    assert "precision" in command("estimate run --by prediction")


def test_threshold_is_verified_by_its_sample(command):
    assert "--goal threshold" in command("threshold run --precision 0.9")
    command("select run --goal threshold --precision 0.9 --budget 400 --out sample.csv")
    fill_in_labels("sample.csv")
    assert "tipray threshold run --precision 0.9" in command("label run sample.csv")
    assert command("threshold run --precision 0.9 --json")["is_verified"]
    assert "sampled errors" in command("threshold run --precision 0.9")


def test_control_characters_in_class_names_are_escaped(command):
    names = [f"\x1b[31m{index}" for index in range(4)]
    score_with_gini(LOGITS, "first", classes=names)
    score_with_gini(LOGITS[TRUTH < 2], "second", classes=names)
    for line in (
        "compare first second",
        "estimate first --class-metrics --by class_name",
        "estimate first --metric f1:0",
    ):
        assert "\x1b" not in (output := command(line))
        assert "[31m" in output
