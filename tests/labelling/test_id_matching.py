"""Label files in other layouts, and how their keys are matched to a run."""

import json
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import tipray
from tipray import TiprayError

NAMES = ["oak", "elm", "fir"]
PATHS = ["val/1.png", "val/2.png", "val/03.png"]
SCORES = pd.DataFrame(np.eye(3) * 4, columns=NAMES).add_prefix("logit_")


def score_table(**columns):
    return tipray.score(SCORES.assign(**columns), method="gini")


def get_labels(run):
    labels = run.labels().to_pydict()
    rows = {row["id"]: row["row"] for row in run.ranking().to_pylist()}
    return {rows[key]: label for key, label in zip(labels["id"], labels["label"], strict=True)}


CVAT_IMAGES = (
    '<image name="1.png"><tag label="elm"/></image><image name="03.png"><tag label="fir"/></image>'
)
FILES = {
    "stems.csv": "ImageId,Class\n1,elm\n03,fir\n",
    "names.csv": "photo,species\n1.png,elm\n03.png,fir\n",
    "windows.csv": "path,label\nC:\\data\\val\\1.png,elm\nval\\03.png,fir\n",
    "one-hot.csv": "image_id,fir,oak,elm\n1.png,0,0,1\n03.png,1,0,0\n",
    "booleans.csv": "file,elm,fir\n1.png,True,False\n03.png,False,True\n",
    "records.jsonl": '{"file_name": "1.png", "label": 1}\n{"file_name": "03.png", "label": "fir"}',
    "cvat.xml": f"<annotations>{CVAT_IMAGES}</annotations>",
    "label-studio.csv": "annotation_id,id,image,label,lead_time\n"
    "1,1,/data/upload/4/00ff00ff-1.png,elm,2\n2,2,/data/upload/4/12345678-03.png,fir,3\n",
}


@pytest.mark.parametrize("column", ["id", "path"])
@pytest.mark.parametrize("name", FILES)
def test_keys_match_file_names(name, column, tmp_path):
    (path := tmp_path / name).write_text(FILES[name])
    run = score_table(**{column: PATHS})
    assert run.evaluate(path).accuracy == 0.5
    run.add_labels(path)
    assert get_labels(run) == {0: 1, 2: 2}


def test_file_name_in_two_directories_is_ambiguous():
    run = score_table(id=["a/1.png", "b/1.png", "b/2.png"])
    with pytest.raises(TiprayError, match=r"matches both 'a/1.png' and 'b/1.png'"):
        run.add_labels(pd.DataFrame({"id": ["1"], "label": [0]}))


def test_labels_of_another_split_are_not_matched():
    labels = pd.DataFrame({"path": ["train/2.png", "x/val/1.png"], "label": [0, 0]})
    assert score_table(id=PATHS).evaluate(labels).labelled == 1


def test_key_joins_the_passthrough_column_of_the_same_name():
    run = score_table(PassengerId=[2, 0, 1])
    run.add_labels(pd.DataFrame({"PassengerId": [0, 1], "label": ["oak", "elm"]}))
    assert get_labels(run) == {1: 0, 2: 1}


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"ImageId": [1, 2], "label": [0, 1]}, "ids are row numbers"),
        ({"id": [2, 3, 4], "label": [0, 1, 2]}, "are 2 to 4"),
        (pd.DataFrame({"label": [0, 1]}, pd.Index([1, 2], name="Key")), "ids are row numbers"),
        ({"id": [1, 2, 3], "label": [0, 1, 2]}, "count from 1"),
        ({"id": [1, 2], "label": [0, 1], "annotator": 1, "lead_time": 2}, "Label Studio"),
    ],
)
def test_foreign_keys_never_join_row_numbers(table, message):
    run = score_table()
    for read_labels in (run.add_labels, run.evaluate):
        with pytest.raises(TiprayError, match=message):
            read_labels(pd.DataFrame(table))


def test_stated_columns_of_a_label_file(tmp_path):
    (path := tmp_path / "a.csv").write_text("Week 3\nposition;first;second\n0;1;2\n2;0;0\n")
    run = score_table()
    run.add_labels(path, columns={"id": "position", "label": "second"})
    assert get_labels(run) == {0: 2, 2: 0}


def test_class_label_minus_one_is_unlabelled(tmp_path):
    features = {"info": {"features": {"label": {"names": sorted(NAMES)}}}}
    table = pa.table({"id": [0, 1, 2], "label": [2, -1, 0]})
    table = table.replace_schema_metadata({"huggingface": json.dumps(features)})
    run = score_table()
    assert run.evaluate(table).labelled == 2
    assert run.add_labels(table).empty == 1
    assert get_labels(run) == {0: 0, 2: 1}


def test_control_characters_do_not_reach_xml(tmp_path):
    run = tipray.score(tipray.Outputs(np.eye(3) * 4, classes=["a\x1b[0m", "b\0", "none"]))
    run.select(1, out=tmp_path / "tasks.json")
    choices = [
        node.get("value") for node in ElementTree.parse(tmp_path / "tasks.json.xml").iter("Choice")
    ]
    assert choices == ["0", "1", "none", "(no class)"]
