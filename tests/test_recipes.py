"""Runs the Python examples of docs/recipes.md, given the variables that its text describes."""

import io
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import tipray

PAGE = Path(__file__).parents[1] / "docs" / "recipes.md"
COLOURS = ["red", "green", "blue"]


@pytest.fixture(autouse=True)
def change_to_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_examples(heading):
    section = PAGE.read_text("utf-8").split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"(?s)```python\n(.*?)```", section)


def test_text_model():
    random = np.random.default_rng(0)
    labels = random.choice(["good", "bad"], 700)
    word_probabilities = {"good": [0.35, 0.1, 0.3, 0.25], "bad": [0.1, 0.35, 0.25, 0.3]}
    words = ["fine", "awful", "film", "plot"]
    texts = [" ".join(random.choice(words, 6, p=word_probabilities[label])) for label in labels]
    frame = pd.DataFrame({"text": texts, "label": labels})
    namespace = {"labelled": frame[:400], "pool": frame[400:][["text"]]}
    exec(*read_examples("A scikit-learn or text model"), namespace)

    suspects = namespace["suspects"]
    assert list(namespace["model"].predict(suspects["text"])) == list(suspects["class_name"])
    assert namespace["run"].evaluate(labels[400:]).auroc > 0.7
    assert suspects["text"][0] in Path("run/report.html").read_text("utf-8")


def test_hugging_face_data_set():
    datasets = pytest.importorskip("datasets")
    class_label = datasets.ClassLabel(names=sorted(COLOURS))
    features = datasets.Features({"image": datasets.Image(), "label": class_label})
    random = np.random.default_rng(0)

    def make_split(rows):
        truth = random.integers(3, size=rows)
        pixels = (random.integers(120, size=(rows, 3)) + 70 * np.eye(3)[truth]).astype(np.uint8)
        images = []
        for pixel in pixels:
            Image.new("RGB", (18, 18), tuple(pixel)).save(content := io.BytesIO(), "PNG")
            images.append({"bytes": content.getvalue(), "path": None})
        labels = [COLOURS[index] for index in truth]
        return datasets.Dataset.from_dict({"image": images, "label": labels}, features)

    splits = {"validation": make_split(90), "test": make_split(90)}
    namespace = {"splits": splits, "spec": f"{Path(__file__).parent}/support/colour_model.py:load"}
    exec(*read_examples("A Hugging Face data set"), namespace)

    run, suspects = namespace["run"], namespace["suspects"]
    predicted = np.array(run.ranking(20)["class_name"].to_pylist())
    errors = np.sum(predicted != class_label.int2str(list(suspects["label"])))
    result = run.evaluate("pool.parquet")
    assert result.accuracy > 0.75
    assert errors > result.errors / 2
    assert Path("run/report.html").read_text("utf-8").count("data:image/png") == 90


def test_fiftyone(monkeypatch):
    monkeypatch.setenv("FIFTYONE_DO_NOT_TRACK", "true")
    fiftyone = pytest.importorskip("fiftyone", reason="needs FiftyOne and its database")
    random = np.random.default_rng(0)
    logits = random.normal(size=(400, 3)) * 3
    truth = (logits + random.gumbel(size=logits.shape)).argmax(1)
    monitor = tipray.fit(
        validation=tipray.Outputs(logits[:300], labels=truth[:300], classes=COLOURS)
    )
    dataset = fiftyone.Dataset()
    dataset.add_samples(
        fiftyone.Sample(f"{row}.png", predictions=fiftyone.Classification(logits=logits[row]))
        for row in range(300, 400)
    )
    namespace = {"dataset": dataset, "monitor": monitor}
    scoring, labelling = read_examples("FiftyOne")
    exec(scoring, namespace)
    assert namespace["suspects"].values("id")[:10] == namespace["run"].ranking(10)["id"].to_pylist()

    for sample in dataset.match_tags("to_label").iter_samples(autosave=True):
        label = COLOURS[truth[int(Path(sample.filepath).stem)]]
        sample["ground_truth"] = fiftyone.Classification(label=label)
    exec(labelling, namespace)
    estimate = namespace["estimate"]
    assert estimate.drawn == 50
    assert estimate.low <= np.mean((logits.argmax(1) == truth)[300:]) <= estimate.high
    dataset.delete()
