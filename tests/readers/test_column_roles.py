"""A table's columns get their roles from `columns`, from their names, or from proof."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from scipy.special import expit, log_softmax, softmax

import tipray
from tipray import TiprayError
from tipray.data.columns import parse_columns
from tipray.readers.dispatch import open_data

ROW_COUNT = 48
RANDOM = np.random.default_rng(3)
LOGITS = RANDOM.normal(size=(ROW_COUNT, 4)) * 2
PROBABILITIES = softmax(LOGITS, 1)
NAMES = ["oak", "elm", "fir", "ash"]
FILE_NAMES = [f"leaf_{index}.png" for index in range(ROW_COUNT)]


def make_frame(values=PROBABILITIES, names=NAMES, prefix=""):
    return pd.DataFrame(values, columns=[f"{prefix}{name}" for name in names])


def read_batch(data, **options):
    pool = open_data(data, **options)
    return pool, pool.take(np.arange(pool.row_count))


def assert_probabilities(data, expected=PROBABILITIES, classes=None, **options):
    pool, batch = read_batch(data, **options)
    np.testing.assert_allclose(softmax(batch.logits, 1), expected, atol=2e-3)
    assert pool.origin.classes == (classes and tuple(classes))
    return batch


@pytest.fixture(params=["csv", "parquet", "jsonl", "frame"])
def save(request, tmp_path):
    """Return a function that saves a data frame in one of the table formats."""

    def save_frame(frame):
        path = tmp_path / f"table.{request.param}"
        if request.param == "csv":
            frame.to_csv(path, index=False)
        elif request.param == "parquet":
            frame.rename(columns=str).to_parquet(path)
        elif request.param == "jsonl":
            frame.to_json(path, orient="records", lines=True)
        return frame if request.param == "frame" else path

    return save_frame


UNIT_COLUMN = RANDOM.uniform(size=ROW_COUNT)
PROVEN_TABLES = {
    "beside features": (make_frame().assign(moisture=UNIT_COLUMN, mass=UNIT_COLUMN * 9), NAMES),
    "beside a small loss": (make_frame().assign(loss=UNIT_COLUMN / 100, fold=0), NAMES),
    "beside its maximum": (make_frame(prefix="prob_").assign(prob_max=PROBABILITIES.max(1)), NAMES),
    "shared prefix": (make_frame(prefix="model_score_").assign(rain=UNIT_COLUMN), NAMES),
    "submission": (make_frame(names="0123", prefix="c").assign(photo=FILE_NAMES), None),
    "shared suffix": (make_frame().add_suffix("_prob"), NAMES),
    "lists": (pd.DataFrame({"output": PROBABILITIES.tolist(), "other": LOGITS.tolist()}), None),
    "percentages": (make_frame(PROBABILITIES * 100), NAMES),
    "logarithms": (make_frame(log_softmax(LOGITS, 1)).assign(rain=UNIT_COLUMN), NAMES),
    "rounded": (make_frame(PROBABILITIES.round(4)), NAMES),
    "names like prefixes": (make_frame(names=(names := ["p_a", "p_b", "x", "P. c"])), names),
    "numbered from 1": (pd.DataFrame(LOGITS, columns=[1, 2, 3, 4]), "1234"),
    "numbered sparsely": (
        pd.DataFrame(PROBABILITIES, columns=[-1, 5, 20, 50]),
        ["-1", "5", "20", "50"],
    ),
}


@pytest.mark.parametrize("name", PROVEN_TABLES)
def test_class_columns_are_inferred_from_proof(name, save):
    frame, classes = PROVEN_TABLES[name]
    assert_probabilities(save(frame), classes=classes)


def make_top_k_frame(values):
    indices = np.argsort(-values)[:, :3]
    return make_frame(np.take_along_axis(values, indices, 1), "012", "prob_").join(
        make_frame(indices, "012", "index_")
    )


TOP_1 = {"predicted": LOGITS.argmax(1) % 2, "prob": PROBABILITIES.max(1)}
REFUSED_TABLES = {
    "unnamed logits": (make_frame(LOGITS), "set `columns=.*'oak', 'elm'"),
    "one unnamed score": (pd.DataFrame({"id": range(ROW_COUNT), "price": UNIT_COLUMN}), "'price'"),
    "two models": (make_frame(prefix="a_").join(make_frame(prefix="b_")), "two groups"),
    "statistic": (make_frame(LOGITS, prefix="logit_").assign(logit_max=LOGITS.max(1)), "logit_max"),
    "top-k": (make_top_k_frame(PROBABILITIES), "top-k"),
    "top-1": (pd.DataFrame(TOP_1), "top-1"),
    "top-1 as a label": (
        pd.DataFrame({"label": LOGITS.argmax(1), "prob": PROBABILITIES.max(1)}),
        "top-1",
    ),
    "unknown prediction": (make_frame().assign(prediction="yew"), "'yew'.*'prediction': 'none'"),
    "permuted prediction": (make_frame().assign(prediction=3 - LOGITS.argmax(1)), "differently"),
}


@pytest.mark.parametrize("name", REFUSED_TABLES)
def test_ambiguous_table_is_refused(name, save):
    frame, message = REFUSED_TABLES[name]
    with pytest.raises(TiprayError, match=message):
        open_data(save(frame))


@pytest.mark.parametrize("selector", ["out_*", "out_oak,out_elm,out_fir,out_ash"])
def test_stated_columns(selector, save):
    frame = make_frame(LOGITS, prefix="out_").assign(Key=FILE_NAMES, id=0)
    columns = {"logits": selector, "id": "key"}
    classes = NAMES if "*" in selector else frame.columns[:4].tolist()
    batch = assert_probabilities(save(frame), classes=classes, columns=columns)
    assert batch.ids.to_pylist() == FILE_NAMES
    with pytest.raises(TiprayError, match=r"'id': 'missing'.*'out_oak'"):
        open_data(save(frame), columns=columns | {"id": "missing"})


@pytest.mark.parametrize("prefix", ["", "logit_"])
def test_known_class_names_select_and_order_the_columns(prefix):
    frame = make_frame(LOGITS, prefix=prefix).iloc[:, ::-1].assign(rain=UNIT_COLUMN)
    assert_probabilities(frame, classes=NAMES, class_names=NAMES)


@pytest.mark.parametrize("text", ["id", "key=a", "id=", "id=a,id=b", ["id"]])
def test_malformed_columns_parameter_is_refused(text):
    with pytest.raises(TiprayError, match="`columns=`"):
        parse_columns(text)


@pytest.mark.parametrize(("header", "classes"), [("", None), ("fold oak elm fir ash", NAMES)])
def test_savetxt_with_a_leading_integer_column(header, classes, tmp_path):
    np.savetxt(
        path := tmp_path / "a.txt", np.c_[np.arange(ROW_COUNT), PROBABILITIES], header=header
    )
    assert_probabilities(path, classes=classes)


def test_named_index_is_the_ids():
    _, batch = read_batch(make_frame().set_index(pd.Index(FILE_NAMES, name="photo")))
    assert batch.ids.to_pylist() == FILE_NAMES
    _, batch = read_batch(make_frame().set_index(pd.Index(["day"] * ROW_COUNT, name="date")))
    assert batch.ids.to_pylist() == list(range(ROW_COUNT))


def test_outputs_keep_the_column_names_of_a_frame():
    assert tipray.Outputs(probabilities=make_frame(prefix="prob_")).classes == tuple(NAMES)
    assert tipray.Outputs(pd.DataFrame(LOGITS)).classes is None
    with pytest.raises(TiprayError, match="another order"):
        tipray.Outputs(make_frame(LOGITS), classes=sorted(NAMES))


DECISIONS = np.where(PROBABILITIES[:, 2] > 0.1, 2, LOGITS.argmax(1))


@pytest.mark.parametrize("predictions", [DECISIONS, np.array(NAMES)[DECISIONS]])
def test_deployed_prediction_is_ranked_and_judged(predictions, save):
    run = tipray.score(save(make_frame().assign(prediction=predictions)), method="msp")
    ranking = run.ranking().sort_by("row")
    assert ranking["prediction"].to_pylist() == DECISIONS.tolist()
    expected_scores = 1 - PROBABILITIES[np.arange(ROW_COUNT), DECISIONS]
    np.testing.assert_allclose(ranking["score"], expected_scores, atol=1e-5)
    assert run.evaluate(DECISIONS).accuracy == 1


def test_deployed_prediction_in_arrays_can_be_disabled(tmp_path):
    np.savez(path := tmp_path / "a.npz", logits=LOGITS, prediction=DECISIONS, paths=FILE_NAMES)
    _, batch = read_batch(path)
    assert batch.predictions.tolist() == DECISIONS.tolist()
    assert batch.table["uri"].to_pylist() == FILE_NAMES
    _, batch = read_batch(path, columns={"prediction": "none"})
    assert batch.predictions.tolist() == LOGITS.argmax(1).tolist()


def test_missing_prediction_fails_its_row():
    frame = pd.DataFrame({"prob": UNIT_COLUMN, "prediction": UNIT_COLUMN > 0.2}, dtype=float)
    frame.loc[5, "prediction"] = None
    run = tipray.score(frame, method="gini")
    assert run.failed()["id"].to_pylist() == [5]
    expected = np.delete(UNIT_COLUMN > 0.2, 5).tolist()
    assert run.ranking().sort_by("row")["prediction"].to_pylist() == expected


def test_sigmoid_scores_named_logits_are_inverted():
    assert_probabilities(tipray.Outputs(expit(LOGITS)))
    similarities = 0.25 + LOGITS / 100
    assert_probabilities(tipray.Outputs(similarities), softmax(similarities, 1))


def test_each_file_has_its_own_format(tmp_path):
    parts = [PROBABILITIES[:20], np.log(PROBABILITIES[20:46]), PROBABILITIES[46:]]
    for index, part in enumerate(parts):
        np.savez(tmp_path / f"{index}.npz", logits=part)
    assert_probabilities(tmp_path)
    np.savez(tmp_path / "3.npz", logits=LOGITS)
    with pytest.raises(TiprayError, match=r"0\.npz and .*3\.npz .* probabilities and logits"):
        open_data(tmp_path)


def test_top_k_arrays_are_refused(tmp_path):
    top = torch.randn(30, 9).topk(5)
    np.save(tmp_path / "a.npy", top.values)
    np.savez(tmp_path / "b.npz", logits=top.values[:4, :2], indices=top.indices[:4, :2])
    torch.save(tuple(top), tmp_path / "c.pt")
    for name in ("a.npy", "b.npz", "c.pt"):
        with pytest.raises(TiprayError, match="top-k"):
            open_data(tmp_path / name)


@pytest.mark.parametrize(
    "format_cell",
    [list, tuple, torch.tensor, lambda row: repr(row), lambda row: json.dumps(row.tolist())],
)
def test_list_reprs_in_csv(format_cell, tmp_path):
    cells = [str(format_cell(row)) for row in LOGITS.astype(np.float32)]
    pd.DataFrame({"logits": cells}).to_csv(path := tmp_path / "a.csv", index=False)
    assert_probabilities(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('logits\n"[0.1 0.2 ... 0.3 0.4]"\n', "truncated"),
        (",".join(["0.5"] * 70_000), "70,000 columns"),
        ("logit_0,logit_0,logit_1\n1.5,2.5,0.5\n", "2 columns named"),
    ],
    ids=["ellipsis", "too wide", "duplicate names"],
)
def test_unreadable_csv_is_refused(text, message, tmp_path):
    (path := tmp_path / "a.csv").write_text(text)
    with pytest.raises(TiprayError, match=message):
        open_data(path)


def test_several_image_columns_need_a_choice(tmp_path):
    table = pa.table({"left": [b"a", b"b"], "right": [b"c", b"d"]})
    table.to_pandas().to_parquet(path := tmp_path / "a.parquet")
    with pytest.raises(TiprayError, match="'left', 'right'"):
        open_data(path)
    for data in (path, table):
        fetchers, _ = open_data(data, columns={"image": "right"}).shards[0].open()
        assert [fetch() for fetch in fetchers] == [b"c", b"d"]


@pytest.mark.parametrize(("second_ids", "first_id"), [(range(100, 124), 0), (None, "a/0")])
def test_several_runs_are_one_pool(second_ids, first_id, tmp_path):
    tipray.score(tipray.Outputs(LOGITS[:24]), method="gini", out=tmp_path / "a")
    tipray.score(tipray.Outputs(LOGITS[24:], ids=second_ids), method="gini", out=tmp_path / "b")
    tipray.score([tmp_path / "a", tmp_path / "b"], method="gini", out=tmp_path / "both")
    run = tipray.Run.open(tmp_path / "both")
    assert assert_probabilities(run.pool).ids[0].as_py() == first_id
    assert len(run.ranking()["id"].unique()) == ROW_COUNT
