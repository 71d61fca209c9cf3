"""Batches for other tools: a directory of images, and Label Studio."""

import csv
import io
import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import tipray
from tipray.cli import application

IDS = ["../../up.png", "a/b.png", "a_b.png", "007"]
NAMES = ["cat", "<dog> & co", "$5"]


def encode_image(shade, image_format):
    Image.new("RGB", (9, 9), (shade, 0, 0)).save(content := io.BytesIO(), image_format)
    return content.getvalue()


@pytest.fixture
def run(tmp_path):
    """Its images are inside a Parquet file, and it ranks them in the order of ``IDS``."""
    images = [encode_image(row, "JPEG" if row else "PNG") for row in range(4)]
    pd.DataFrame({"image": images}).to_parquet(tmp_path / "images.parquet")
    frame = pd.DataFrame({f"logit_{name}": np.arange(1.0, 5) * (name == "cat") for name in NAMES})
    uris = [f"{tmp_path}/images.parquet#group=0&row={row}" for row in range(4)]
    return tipray.score(frame.assign(id=IDS, uri=uris), method="gini", out=tmp_path / "run")


def test_exported_images_are_originals_inside_the_directory(run, tmp_path):
    out, directory = tmp_path / "batch.csv", tmp_path / "a" / "b" / "copies"
    options = ["--budget", "4", "--out", str(out), "--export-images", str(directory)]
    assert application.run_command(["select", str(run.location), *options]) == 0
    rows = list(csv.DictReader(out.read_text().splitlines()))
    assert [row["id"] for row in rows] == IDS
    assert [Path(row["uri"]) for row in rows] == sorted(directory.iterdir())
    assert [Path(row["uri"]).name for row in rows] == [
        "1-_up.png",
        "2-a_b.jpg",
        "3-a_b.jpg",
        "4-007.jpg",
    ]
    assert Path(rows[2]["uri"]).read_bytes() == encode_image(2, "JPEG")


def test_refused_export_records_no_selection(run, tmp_path):
    with pytest.raises(tipray.TiprayError, match="not empty"):
        run.select(2, export_images=tmp_path)
    (tmp_path / "images.parquet").unlink()
    with pytest.raises(tipray.TiprayError, match="none of the images"):
        tipray.Run.open(run.location).select(1, export_images=tmp_path / "copies")
    assert run.select(2).tolist() == IDS[:2]
    with pytest.raises(tipray.TiprayError, match="no images"):
        tipray.score(np.eye(2) * 3, method="gini").select(1, export_images=tmp_path / "copies")


def make_annotation(choice, cancelled=False):
    result = {"from_name": "label", "type": "choices", "value": {"choices": [choice]}}
    return {"was_cancelled": cancelled, "result": [result]}


def test_label_studio_round_trip(run, tmp_path):
    run.select(4, out=tmp_path / "tasks.json")
    tasks = json.loads((tmp_path / "tasks.json").read_text())
    assert [task["data"]["tipray_id"] for task in tasks] == IDS
    assert all(set(task["data"]) == {"tipray_id", "image"} for task in tasks)
    assert tasks[0]["data"]["image"].startswith("data:image/png;base64,")
    interface = ElementTree.parse(tmp_path / "tasks.json.xml")
    cat, dog, five, none = (choice.get("value") for choice in interface.iter("Choice"))
    answers = [
        [make_annotation(dog)] * 2,
        [make_annotation(five)],
        [make_annotation(cat, True)],
        [make_annotation(none)],
    ]
    exported = [
        task | {"id": 9, "annotations": annotations}
        for task, annotations in zip(tasks, answers, strict=True)
    ]
    (tmp_path / "export.json").write_text(json.dumps(exported))
    assert run.add_labels(tmp_path / "export.json").empty == 1
    assert run.labels()["label"].to_pylist() == [1, 2, -1]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("min.json", '[{"id": 1, "tipray_id": "0", "label": "1"}, {"id": 2, "tipray_id": "2"}]'),
        ("export.csv", f"id,image,label,tipray_id\n1,{'x' * 200_000},1,0\n2,x,,2\n"),
    ],
    ids=["JSON-MIN", "CSV"],
)
def test_label_studio_task_counter_is_not_an_id(tmp_path, name, content):
    run = tipray.score(np.linspace(-3, 4, 3), method="gini")
    (tmp_path / name).write_text(content)
    run.add_labels(tmp_path / name)
    assert run.labels().select(["id", "label"]).to_pylist() == [{"id": 0, "label": 1}]


@pytest.mark.parametrize(
    ("tasks", "cause"),
    [
        ([{"id": 1, "label": "cat"}], "task 1 .* has no tipray_id"),
        ({"007": "cat"}, "as an export from Label Studio"),
        (
            [
                {
                    "data": {"tipray_id": "007"},
                    "annotations": [make_annotation("cat"), make_annotation("none")],
                }
            ],
            "'007' has the label 'none', but 'cat'",
        ),
    ],
)
def test_refused_exports(run, tmp_path, tasks, cause):
    (tmp_path / "export.json").write_text(json.dumps(tasks))
    with pytest.raises(tipray.TiprayError, match=cause):
        run.add_labels(tmp_path / "export.json")


def test_text_tasks(tmp_path):
    run = tipray.score(pd.DataFrame({"logit": [-0.1, 3.0], "text": ["so-so", "great"]}))
    run.select(1, out=tmp_path / "tasks.json")
    tasks = json.loads((tmp_path / "tasks.json").read_text())
    assert tasks == [{"data": {"tipray_id": "0", "text": "so-so"}}]
    assert '<Text name="text" value="$text" />' in (tmp_path / "tasks.json.xml").read_text()
