import numpy as np
import pandas as pd
import polars as pl
import pytest

import tipray
from tests.support.labelling import make_calibrated_logits, score_with_gini, select_and_label

IDS = ["007", "=1+1", "cat/b.png", "1234567890123456789", "é"]
NAMES = ["cat", "dog"]
LOGITS = np.array([[0.1, 0], [0, 0.2], [0.3, 0], [0, 0.4], [5, 0]])  # already in rank order
TRUTH = [1, 1, 1, 1, 0]  # so the first and third are wrong
TABLE = pd.DataFrame({"id": IDS, "label": [NAMES[item] for item in TRUTH]})[::-1]


def score_pool(**options):
    return tipray.score(tipray.Outputs(LOGITS, classes=NAMES, **options), method="gini")


def assert_expected_metrics(result):
    assert (result.labelled, result.errors) == (5, 2)
    assert result.apfd == pytest.approx(1 - (1 + 3) / (2 * 5) + 1 / (2 * 5))


FILES = {
    "plain.csv": lambda file: TABLE.to_csv(file, index=False),
    "no-header.csv": lambda file: TABLE.to_csv(file, index=False, header=False),
    "excel.csv": lambda file: file.write_text(
        "Week 3;\r\n;\r\n" + TABLE.rename(columns=str.upper).to_csv(sep=";", index=False), "cp1252"
    ),
    "quoted.csv": lambda file: file.write_text(TABLE.to_csv().replace("=1", "'=1"), "utf-8"),
    "repeated.csv": lambda file: pd.concat([TABLE, TABLE]).to_csv(file),
    "in-order.txt": lambda file: np.savetxt(file, TRUTH, "%d"),
    "table.parquet": TABLE.to_parquet,
    "in-order.npy": lambda file: np.save(file, TRUTH),
    "one-hot.npz": lambda file: np.savez(file, ids=IDS[::-1], labels=np.eye(2)[TRUTH[::-1]]),
    "outputs.npz": lambda file: np.savez(file, logits=LOGITS, labels=TRUTH),
    "outputs.csv": lambda file: (
        pd.DataFrame(LOGITS).add_prefix("logit_").assign(label=TRUTH).to_csv(file)
    ),
    "outputs.parquet": pd.DataFrame({"logits": list(LOGITS), "label": TRUTH}).to_parquet,
}


@pytest.mark.parametrize("name", FILES)
def test_label_files(tmp_path, name):
    FILES[name](tmp_path / name)
    assert_expected_metrics(score_pool(ids=IDS).evaluate([str(tmp_path / name)]))


@pytest.mark.parametrize(
    "labels",
    [
        *(TRUTH, np.array(TRUTH), np.eye(2)[TRUTH], [NAMES[item] for item in TRUTH]),
        *(TABLE, pl.from_pandas(TABLE), dict(zip(IDS, TRUTH, strict=True))),
        tipray.Outputs(LOGITS, labels=TRUTH),
    ],
)
def test_labels_in_memory(labels):
    assert_expected_metrics(score_pool(ids=IDS).evaluate(labels))


def test_class_directories_and_path_list(tmp_path):
    ids = [f"{NAMES[label]}/{row} a.png" for row, label in enumerate(TRUTH)]
    for path in (tmp_path / "images" / item for item in ids):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    (tmp_path / "val.txt").write_text("".join(map("{} {}\n".format, ids, TRUTH, strict=True)))
    assert_expected_metrics(score_pool(ids=ids).evaluate(tmp_path / "images"))
    assert_expected_metrics(score_pool(ids=ids).evaluate(tmp_path / "val.txt"))


def test_only_labelled_rows_count_and_none_is_an_error():
    result = score_pool().evaluate({0: "cat", 1: "none", 2: None, 99: "dog"})
    assert (result.labelled, result.errors) == (2, 1)


def test_labels_are_not_remapped_to_match_predictions():
    # In lexicographic order the directory "2" would be class 4, which is what the model predicts.
    run = tipray.score(tipray.Outputs(np.eye(12)[[4] * 60] * 5), method="gini")
    assert run.evaluate(["2"] * 60).errors == 60


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,label\n007,cat\n007,dog\n", "'007' appears 2 times"),
        ("id,label\n007,cow\n", "id '007': 'cow' is not one of"),
        ("id,label\n7,cat\n", "like 7, and the run's are like '007'"),
        ("id,label\n007,\n", "no labels"),
        ("id,label\n\n,cat\n", "line 3: a label with no id"),
        ("label\n1\n0\n", "2 labels and no ids, but the run has 5 rows"),
        ("Site,Day,Label\n" + "a,b,1\n" * 5, "needs columns with the roles id and label"),
    ],
)
def test_invalid_label_file_is_rejected(tmp_path, text, message):
    (tmp_path / "labels.csv").write_text(text)
    with pytest.raises(tipray.TiprayError, match=message):
        score_pool(ids=IDS).evaluate(tmp_path / "labels.csv")


def test_accuracy_is_reported_only_for_representative_labels():
    logits, labels = make_calibrated_logits(3000)
    run = score_with_gini(logits)

    def evaluate_rows(ids):
        return run.evaluate(dict(zip(ids.tolist(), labels[ids].tolist(), strict=True)))

    top = evaluate_rows(run.ranking()["id"].to_numpy()[:300])
    assert top.accuracy is None
    assert "%" not in top.format_summary()
    even = evaluate_rows(np.arange(300))
    assert even.accuracy == pytest.approx(1 - even.errors / 300)
    sampled = evaluate_rows(select_and_label(run, labels, 300, goal="accuracy"))
    assert sampled.accuracy == pytest.approx(run.estimate().accuracy)
    assert sampled.accuracy > 1.02 - sampled.errors / 300


def test_rows_that_the_monitor_was_fitted_on_are_excluded():
    logits, labels = make_calibrated_logits(500)
    monitor = tipray.fit(validation=tipray.Outputs(logits[:200], labels=labels[:200]))
    run = tipray.score(tipray.Outputs(logits), monitor)
    result = run.evaluate(labels)
    assert (result.labelled, result.excluded) == (300, 200)
    assert result.accuracy == pytest.approx(np.mean(logits[200:].argmax(1) == labels[200:]))
    assert "fitted on 200" in str(run.estimate())
    with pytest.raises(tipray.TiprayError, match="fitted on"):
        tipray.score(tipray.Outputs(logits[:200]), monitor).evaluate(labels[:200])
