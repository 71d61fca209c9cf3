"""Text pools in each format, through a function that reports what it was given."""

import csv
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tipray
from tests.support.vendor import compute_probabilities
from tipray import Compute, Evidence, Model, TiprayError

MODEL = Model(compute_probabilities, classes=["negative", "positive"])
AWKWARD_TEXTS = [
    'a "quoted", text; and more',
    "two\nlines",
    "=1+1",
    "naïve 日本語",
    "007",
    "<b>bold",
]
TEXTS = [*AWKWARD_TEXTS, *(f"review number {index}" for index in range(70))]


def score(data, **options):
    return tipray.score(data, model=MODEL, method="gini", compute=Compute(actors=1), **options)


def get_column(run, name):
    return run.ranking().sort_by("row")[name].to_pylist()


def write_pool(form, directory):
    frame, path = pd.DataFrame({"text": TEXTS, "label": 1}), directory / f"pool.{form}"
    if form == "csv":
        frame.to_csv(path, index=False)
    elif form == "single-column.csv":
        frame[["text"]].rename(columns={"text": "Sentence"}).to_csv(path, index=False)
    elif form == "jsonl":
        frame.rename(columns={"text": "review"}).to_json(path, orient="records", lines=True)
    elif form == "parquet":
        frame.to_parquet(path, row_group_size=50)
    elif form == "dataset":
        import datasets

        return datasets.Dataset.from_dict(frame.to_dict("list"))
    else:
        path.mkdir()
        for index, text in enumerate(TEXTS):
            (path / f"{index:03}.txt").write_text(text, "utf-16" if index == 3 else "utf-8")
        return f"{path}/*.txt" if form == "glob" else path
    return path


@pytest.mark.parametrize(
    "form", ["csv", "single-column.csv", "jsonl", "parquet", "dataset", "directory", "glob"]
)
def test_each_format_gives_the_model_the_same_texts(form, tmp_path):
    run = score(write_pool(form, tmp_path))
    assert get_column(run, "text") == TEXTS
    assert get_column(run, "prediction") == np.argmax(compute_probabilities(TEXTS), 1).tolist()
    assert "label" not in run.columns


def test_stated_text_column_takes_precedence_and_long_texts_are_stored_in_part():
    long_text = "word " * 1000
    frame = pd.DataFrame({"body": [long_text, "short"], "text": "title", "file": "a.png"})
    run = score(frame, columns={"text": "body"})
    assert get_column(run, "text") == [long_text[:2000], "short"]
    assert get_column(run, "input_text") == ["title", "title"]
    expected = 2 * np.prod(compute_probabilities([long_text, "short"]), 1)
    np.testing.assert_allclose(get_column(run, "gini"), expected, atol=1e-5)


def test_unusable_texts_are_failed_rows(tmp_path):
    assert score(pa.table({"text": ["fine", None, " \n"]})).failed().to_pylist() == [
        {"id": index, "reason": "the text is empty"} for index in (1, 2)
    ]
    for name, content in {"a": b"fine", "b": b"\x89PNG\0\0", "c": b""}.items():
        (tmp_path / f"{name}.txt").write_bytes(content)
    assert score(tmp_path).failed()["reason"].to_pylist() == [
        "not a text file",
        "the text is empty",
    ]


def test_class_directories_of_text_files_are_labels(tmp_path):
    for index, (text, row) in enumerate(zip(TEXTS, compute_probabilities(TEXTS), strict=True)):
        directory = tmp_path / MODEL.classes[np.argmax(row) ^ (index < 5)]
        directory.mkdir(exist_ok=True)
        (directory / f"{index}.txt").write_text(text)
    monitor = tipray.fit(validation=tmp_path, model=MODEL, compute=Compute(actors=1))
    assert monitor.splits["validation"] == {"rows": len(TEXTS), "errors": 5}
    assert score(tmp_path).evaluate(tmp_path).errors == 5


def test_label_files_show_the_text_and_are_read_back(tmp_path):
    pool = write_pool("csv", tmp_path)
    run = score(pool, out=tmp_path / "run")
    run.select(len(TEXTS), out=tmp_path / "batch.csv")
    with open(tmp_path / "batch.csv", newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert list(rows[0]) == ["id", "text", "label"]
    expected = [f"'{text}" if text.startswith("=") else text for text in TEXTS]
    assert {int(row["id"]): row["text"] for row in rows} == dict(enumerate(expected))
    run.select(again=True, out=tmp_path / "tasks.json")
    tasks = json.loads((tmp_path / "tasks.json").read_text())
    assert {task["data"]["text"] for task in tasks} == set(TEXTS)

    pd.DataFrame(rows).assign(label="positive").to_csv(tmp_path / "batch.csv", index=False)
    error_count = get_column(run, "prediction").count(0)
    assert run.add_labels(tmp_path / "batch.csv").errors == error_count
    assert run.evaluate(pool).errors == error_count


def test_update_infers_only_new_texts(tmp_path, caplog):
    pq.write_table(pa.table({"text": TEXTS[:60]}), tmp_path / "pool.parquet")
    score(tmp_path / "pool.parquet", out=tmp_path / "run")
    pq.write_table(pa.table({"text": TEXTS}), tmp_path / "pool.parquet")
    run = score(tmp_path / "pool.parquet", out=tmp_path / "run", update=True)
    assert "Found 16 new or changed inputs" in caplog.text
    assert run.ranking().equals(score(tmp_path / "pool.parquet").ranking())


@pytest.mark.parametrize("evidence", [{"views": True}, {"adapt_batch_norm": True}])
def test_image_evidence_is_refused(evidence):
    with pytest.raises(TiprayError, match=f"`{next(iter(evidence))}=True`"):
        score(pa.table({"text": TEXTS}), evidence=Evidence(**evidence))
