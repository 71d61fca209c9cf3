"""Check that the manual's examples run, its commands parse and its links resolve."""

import csv
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv as pa_csv
import pytest
import torch
import torchvision

import tipray
from benchmarks.__main__ import build_app as build_benchmark_app
from benchmarks.__main__ import list_topics
from tests.support.synthetic_data import (
    make_labelled_logits,
    write_colour_images,
    write_colour_model,
)
from tipray.cli import application
from tipray.cli.common import normalize_arguments

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def read_code_blocks(page):
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```", page.read_text("utf-8"))


def parse_commands(block):
    lines = block.replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("tipray ")]


def run_examples(page, namespace, labels=None):
    """Run each code block of `page`. With `labels`, fill in label files before they are read."""
    for language, block in read_code_blocks(page):
        if file := re.match(r"# (\w+\.py)\n", block):
            Path(file[1]).write_text(block)
        elif language == "python":
            exec(block, namespace)
        for command in parse_commands(block):
            if command[0] == "sweep" and "mlp-ensemble" in command:
                continue  # needs Ray; tests/clusters/test_tune.py covers it
            is_import = command[0] == "label" and labels is not None
            if is_import:
                fill_label_file(Path(command[-1]), labels)
            assert application.run_command(command) == 0, command
            if is_import:  # another example may write a file of the same name
                Path(command[-1]).unlink()


def fill_label_file(path, labels):
    """Set the label of each row to ``labels[row]``, and keep the file's other columns."""
    with open(path, newline="", encoding="utf-8-sig") as file:
        rows = [row | {"label": labels[int(row["id"])]} for row in csv.DictReader(file)]
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    sys.modules.pop("model", None)


def test_readme_examples_run(working_directory):
    write_colour_images(working_directory / "validation", 90, seed=1)
    write_colour_images(working_directory / "pool", 240)
    Path(write_colour_model(working_directory).removesuffix(":load")).rename("model.py")
    logits, labels = make_labelled_logits(500)
    namespace = {
        "logits": logits,
        "labels": labels,
        "pool_logits": make_labelled_logits(300, seed=1)[0],
    }
    run_examples(ROOT / "README.md", namespace)
    assert len(namespace["suspects"]) == 100
    assert namespace["accuracy"] == pytest.approx((logits.argmax(1) == labels).mean(), abs=0.1)
    assert tipray.Run.open("run").facts.ranked == 240


def test_models_page_examples_run(working_directory):
    write_colour_images(working_directory / "pool", 4)
    torch.save(torchvision.models.resnet18(num_classes=3).state_dict(), "weights.pt")
    run_examples(ROOT / "docs" / "models.md", {})
    first, *others = (tipray.Run.open(name) for name in ("run", "tuned", "exported", "by-margin"))
    for other in others:
        assert other.facts.origin.weights == first.facts.origin.weights
        assert next(other.pool.iter_batches()).logits == pytest.approx(
            next(first.pool.iter_batches()).logits, abs=1e-3
        )


@pytest.mark.parametrize("name", ["accuracy", "labelling", "report", "sweeps", "thresholds"])
def test_examples_on_saved_outputs_run(working_directory, name):
    for seed, split in enumerate(("train", "validation", "pool")):
        logits, labels = make_labelled_logits(2000, seed=seed, margin=5.5)
        np.savez(split, logits=logits, labels=labels)
    pa_csv.write_csv(pa.table({"id": np.arange(len(labels)), "label": labels}), "labels.csv")
    classes = ["genuine", "fraud", "refund", "other"]
    monitor = tipray.fit(validation=tipray.Outputs(**np.load("validation.npz"), classes=classes))
    monitor.settings["mlp-ensemble"] = {"members": 2, "steps": 20}  # quick to train
    monitor.save("monitor")
    page = ROOT / "docs" / f"{name}.md"
    code = "".join(block for _, block in read_code_blocks(page))
    rng = np.random.default_rng(0)
    for run_name in sorted({"run", *re.findall(r"\b(?:old|new|week-?\d)\b", code)}):
        if f"--out {run_name}\n" not in code:
            outputs = tipray.Outputs(logits + rng.normal(0, 0.5, logits.shape))
            tipray.score(outputs, "monitor", out=run_name)
    namespace = {"tipray": tipray, "their_labels": labels[:200]}
    if Path("run").exists():
        namespace["run"] = tipray.Run.open("run")
    assert parse_commands(code)
    run_examples(page, namespace, labels)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_resolve(page):
    app = application.build_app()
    for command in (
        command for _, block in read_code_blocks(page) for command in parse_commands(block)
    ):
        app.parse_args(normalize_arguments(command), exit_on_error=False)
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_benchmark_commands_exist(page):
    app = build_benchmark_app()
    for words in re.findall(
        r"python -m benchmarks([ .][a-z][\w-]*)( [a-z][\w-]*)?", page.read_text("utf-8")
    ):
        topic, command = (word.strip() for word in words)
        assert topic in list_topics()
        assert not command or command in app[topic]
