import csv
import unicodedata

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tipray
from tests.support.labelling import make_calibrated_logits, score_with_gini, select_and_label
from tipray import TiprayError

IDS = ["007", "7", "9007199254740993123", "=1+1", "café, crème"]
CLASSES = ["cat", "hot dog", "owl"]


def create_run(ids=IDS, out=None, classes=CLASSES, **options):
    logits = make_calibrated_logits(len(ids), class_count=3)[0]
    return score_with_gini(logits, out, ids=ids, classes=classes, **options)


def get_labels(run):
    return dict(zip(*run.labels().select(["id", "label"]).to_pydict().values(), strict=True))


def add_label_file(run, directory, content):
    file = directory / "labels.csv"
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return run.add_labels(file)


PLAIN = 'id,label\n007,1\n9007199254740993123,2\n"café, crème",none\n7,\n'
VARIANTS = {
    "plain": PLAIN,
    "semicolons": "id;label\r\n007;1\r\n9007199254740993123;2,0\r\ncafé, crème;None\r\n",
    "tabs in UTF-16": "id\tlabel\n007\t1\n9007199254740993123\t2\ncafé, crème\tnone".encode(
        "utf-16"
    ),
    "byte-order mark": PLAIN.encode("utf-8-sig"),
    "Windows code page": PLAIN.encode("cp1252"),
    "separate accents": unicodedata.normalize("NFD", PLAIN),
    "header case": PLAIN.replace("id,label", " ID , Label"),
    "blank rows": PLAIN.replace("\n", "\n,\n\n"),
    "title row": "Labels for week 3,\n\n" + PLAIN,
    "no header": PLAIN.removeprefix("id,label\n"),
    "names": PLAIN.replace(",1", ",Hot_Dog").replace(",2", ", owl "),
    "a row twice": PLAIN + "007,hot dog\n",
    "more columns": 'label,who,id\n1.0,a,007\n2,b,9007199254740993123\nnone,,"café, crème"\n',
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_label_file_variants(variant, tmp_path):
    run = create_run()
    add_label_file(run, tmp_path, VARIANTS[variant])
    assert get_labels(run) == {"007": 1, "9007199254740993123": 2, "café, crème": -1}


def test_19_digit_integer_id_is_not_rounded(tmp_path):
    run = create_run([9007199254740993122, 9007199254740993123, -4])
    add_label_file(run, tmp_path, "id,label\n9007199254740993123,1\n-4,0\n")
    assert get_labels(run) == {9007199254740993123: 1, -4: 0}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("7,0\n\nnope,1", "line 5: this run has no input with the id 'nope'$"),
        ("9.0072E+18,1", "line 3: .* import that column as text"),
        ("7,wolf", "line 3: 'wolf' is not one of the model's 3 classes"),
        ("7,3", "line 3: .* count from 1"),
        ("7,0\n007,owl", "line 4: the id '007' has the label 'owl', but '0' in line 2"),
        (",1", "line 3: a label with no id"),
    ],
)
def test_bad_row_is_named_and_nothing_is_applied(rows, message, tmp_path):
    run = create_run()
    with pytest.raises(TiprayError, match=message):
        add_label_file(run, tmp_path, f"id,label\n007,0\n{rows}\n")
    assert get_labels(run) == {}


@pytest.mark.parametrize("content", ["", "id,answer\n7,1\n", "7,a,1\n"])
def test_file_without_the_columns_is_refused(content, tmp_path):
    with pytest.raises(TiprayError, match="id and label"):
        add_label_file(create_run(), tmp_path, content)


awkward_text = st.text(st.sampled_from("=+-@' \t\n\",;a0é"), max_size=5)


@given(st.lists(awkward_text, min_size=1, max_size=12, unique=True))
def test_any_id_is_escaped_and_round_trips(tmp_path_factory, ids):
    run, file = create_run(ids), tmp_path_factory.mktemp("ids") / "batch.csv"
    selected = run.select(len(ids), out=file)
    with open(file, newline="", encoding="utf-8-sig") as stream:
        header, *rows = csv.reader(stream)
    assert header == ["id", "uri", "label"]
    assert not any(row[0].lstrip().startswith(("=", "+", "-", "@")) for row in rows)
    with open(file, "w", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows(
            [header, *([*row[:2], index % 3] for index, row in enumerate(rows))]
        )
    run.add_labels(file)
    assert get_labels(run) == {row_id: index % 3 for index, row_id in enumerate(selected)}


def test_formula_id_is_found_after_a_spreadsheet_drops_the_quote(tmp_path):
    run = create_run()
    add_label_file(run, tmp_path, "id,label\n=1+1,2\n")
    assert get_labels(run) == {"=1+1": 2}


def test_later_label_corrects_and_an_empty_one_does_not(tmp_path):
    create_run(out=tmp_path).add_labels({"007": "cat", "7": 1, "=1+1": 2})
    frame = pd.DataFrame({"id": ["007", "7", "=1+1", IDS[2]], "label": [2, None, 2, 0]})
    summary = tipray.Run.open(tmp_path).add_labels(frame)
    assert (summary.new, summary.changed, summary.unchanged, summary.empty) == (1, 1, 1, 1)
    assert get_labels(tipray.Run.open(tmp_path)) == {"007": 2, "7": 1, "=1+1": 2, IDS[2]: 0}
    assert tipray.Run.open(tmp_path).add_labels([], []).total == 4


def test_label_for_a_failed_input_is_skipped():
    logits, truth = make_calibrated_logits(200)
    logits[3] = np.nan
    run = score_with_gini(logits)
    summary = run.add_labels(np.arange(200), truth)
    assert (summary.new, summary.failed) == (199, 1)
    assert (run.estimate().ranked, run.estimate().failed) == (199, 1)


def test_labels_outlive_overwrite_unless_they_would_mean_something_else(tmp_path, caplog):
    create_run(out=tmp_path).add_labels(["007", "7"], [1, 2])
    options = {"overwrite": True, "keep_labels": True}
    assert get_labels(create_run(IDS[:0:-1], tmp_path, **options)) == {"7": 2}
    assert get_labels(create_run(IDS, tmp_path, CLASSES[::-1], **options)) == {}
    assert "Left out 1 earlier label files" in caplog.text
    assert get_labels(create_run(IDS, tmp_path, overwrite=True)) == {"007": 1, "7": 2}


def test_labels_by_row_number_do_not_pass_to_other_outputs(tmp_path):
    logits, truth = make_calibrated_logits(50)
    select_and_label(score_with_gini(logits, tmp_path), truth, 5)
    with pytest.raises(tipray.TiprayError, match="keep_labels=True"):
        score_with_gini(logits + 1, tmp_path, overwrite=True)
    rescored = tipray.score(tipray.Outputs(logits), method="random", out=tmp_path, overwrite=True)
    assert len(rescored.labels()) == 5


@pytest.mark.parametrize("name", ["labels.csv", "labels.tsv", "labels.parquet"])
def test_exported_labels_suit_a_model_with_another_class_order(name, tmp_path):
    run, other = create_run(), create_run(classes=CLASSES[::-1])
    run.add_labels(["007", "=1+1", "café, crème"], [0, "none", 1])
    assert run.export_labels(tmp_path / name) == 3
    other.add_labels(tmp_path / name)
    assert get_labels(other) == {"007": 2, "=1+1": -1, "café, crème": 1}


def test_exported_outputs_can_be_fitted(tmp_path):
    logits, truth = make_calibrated_logits(300)
    run = score_with_gini(logits, features=logits[:, :2])
    ids = select_and_label(run, truth, 120, goal="accuracy")
    run.export_labels(tmp_path / "known.npz")
    monitor = tipray.fit(train=tmp_path / "known.npz")
    errors = (logits.argmax(1) != truth)[ids].sum()
    assert monitor.splits["train"] == {"rows": 120, "errors": errors}
    assert monitor.train.features.shape == (120, 2)
