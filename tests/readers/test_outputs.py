"""Outputs in every form give the same ranking as plain logits."""

import copy

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from scipy.special import expit, log_softmax, softmax

import tipray
from tipray.pipeline.labelled_pool import LabelledPool
from tipray.readers.dispatch import open_data

RANDOM = np.random.default_rng(0)
TRUTH = RANDOM.integers(3, size=80)
LOGITS = (RANDOM.normal(size=(80, 3)) + 2 * np.eye(3)[TRUTH]).astype(np.float32)
PROBABILITIES = softmax(LOGITS.astype(np.float64), 1)
NAMES = ["owl", "cat", "dog"]


def assert_ranking(data, probabilities=PROBABILITIES, tolerance=1e-5):
    run = tipray.score(data, method="gini")
    ranking = run.ranking().sort_by("row")
    assert ranking["prediction"].to_pylist() == probabilities.argmax(1).tolist()
    np.testing.assert_allclose(ranking["score"], 1 - (probabilities**2).sum(1), atol=tolerance)
    return run


CONTAINERS = {
    "list": np.ndarray.tolist,
    "by column": np.asfortranarray,
    "big-endian": lambda array: array.astype(">f8"),
    "torch": lambda array: torch.tensor(array, requires_grad=True),
    "pandas": pd.DataFrame,
    "pandas, nullable": lambda array: pd.DataFrame(array).astype("Float64"),
    "pandas, lists": lambda array: pd.Series(list(array)),
    "polars": pl.DataFrame,
    "polars, lists": lambda array: pl.Series(array.tolist()),
    "arrow": lambda array: pa.table(list(array.T), NAMES),
    "arrow, lists": lambda array: pa.chunked_array([array[:9].tolist(), array[9:].tolist()]),
    "arrow, tensor": lambda array: pa.FixedShapeTensorArray.from_numpy_ndarray(array),
}


@pytest.mark.parametrize("container", CONTAINERS.values(), ids=CONTAINERS)
def test_containers(container):
    assert_ranking(tipray.Outputs(container(LOGITS)))
    assert_ranking(tipray.Outputs(probabilities=container(PROBABILITIES)))


def test_bfloat16():
    tensor = torch.tensor(LOGITS).bfloat16()
    assert_ranking(tipray.Outputs(tensor), softmax(tensor.double().numpy(), 1))


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_data_frame_as_data(frame):
    ids = [f"n{row}" for row in range(80)]
    run = assert_ranking(frame({"id": ids, "logits": LOGITS.tolist(), "note": ids}))
    assert run.ranking().sort_by("row")["id"][7].as_py() == "n7"


@pytest.mark.parametrize("rows", [3, 80])
@pytest.mark.parametrize("values", [PROBABILITIES, np.log(PROBABILITIES)], ids=["plain", "log"])
def test_probabilities_passed_as_logits_are_not_softmaxed_twice(values, rows):
    run = assert_ranking(tipray.Outputs(values[:rows]), PROBABILITIES[:rows])
    assert run.facts.origin.kind == "probabilities"


def test_few_integer_logits_keep_their_declared_kind():
    assert_ranking(tipray.Outputs(np.eye(2)), softmax(np.eye(2), 1))


@pytest.mark.parametrize("shape", [(80,), (80, 1)])
def test_single_column_of_a_binary_model(shape):
    logit = LOGITS[:, 0].reshape(shape) - 1
    probabilities = np.column_stack([expit(-logit), expit(logit)])
    assert_ranking(tipray.Outputs(logit), probabilities)
    assert_ranking(tipray.Outputs(probabilities=expit(logit)), probabilities)
    assert_ranking(tipray.Outputs(expit(logit)), probabilities)


def make_published_outputs():
    """Return arrays like those of published files, with the expected probabilities."""
    binary = softmax(LOGITS[:, :2] * 9.0, 1)
    confident = softmax(LOGITS.astype(np.float64) * 40, 1)
    order = np.argsort(TRUTH, kind="stable")
    sharp = softmax(LOGITS.astype(np.float64) * 8, 1)[order]
    return {
        "sums above one": ({"probabilities": binary + 1e-5}, TRUTH.clip(0, 1), "u2", binary),
        "ties at one": ({"probabilities": confident.astype("f4")}, TRUTH, "i8", confident),
        "float16, sorted": (
            {"probabilities": (sharp * 1.004).astype("f2")},
            TRUTH[order],
            "i4",
            sharp,
        ),
        "log-probabilities": ({"logits": log_softmax(LOGITS * 40, 1)}, TRUTH, "u1", confident),
    }


@pytest.mark.parametrize("name", make_published_outputs())
def test_numerical_irregularities_of_published_outputs(tmp_path, name):
    arrays, labels, label_type, probabilities = make_published_outputs()[name]
    np.savez_compressed(
        file := tmp_path / "outputs.npz", labels=labels.astype(label_type), **arrays
    )
    run = assert_ranking(file, probabilities, tolerance=2e-3)
    assert run.evaluate(file).accuracy == pytest.approx(np.mean(probabilities.argmax(1) == labels))


def test_rows_whose_top_probability_rounds_to_one_are_ordered():
    tail_probabilities = 10.0 ** -np.arange(20, 9, -1)
    probabilities = np.column_stack([np.ones(11), tail_probabilities]).astype(np.float32)
    run = tipray.score(tipray.Outputs(probabilities=probabilities), method="gini")
    assert run.ranking()["id"].to_pylist() == list(range(10, -1, -1))


LABEL_FORMS = {
    "one-hot": np.eye(3)[TRUTH],
    "one-hot, boolean": pd.get_dummies(TRUTH),
    "one-hot, lists": np.eye(3, dtype=int)[TRUTH].tolist(),
    "one-hot, torch": torch.eye(3)[TRUTH],
    "smoothed": np.eye(3)[TRUTH] * 0.9 + 0.1 / 3,
    "float": TRUTH.astype(np.float32),
    "float16": TRUTH.astype(np.float16),
    "column": TRUTH[:, None],
    "torch": torch.tensor(TRUTH),
    "digits": TRUTH.astype(str),
    "names": np.array(NAMES)[TRUTH],
    "bytes": np.array(NAMES, bytes)[TRUTH],
    "categories": pd.Series(np.array(NAMES)[TRUTH], dtype="category"),
    "polars": pl.Series(np.array(NAMES)[TRUTH]),
    "frame": pd.DataFrame({"label": TRUTH}),
}


@pytest.mark.parametrize("labels", LABEL_FORMS.values(), ids=LABEL_FORMS)
def test_forms_of_labels(labels):
    pool = open_data(tipray.Outputs(LOGITS, labels=labels, classes=NAMES))
    assert LabelledPool.from_pool(pool).labels.tolist() == TRUTH.tolist()


def make_frame(values=PROBABILITIES, prefix="prob_", names=NAMES):
    return pd.DataFrame(values, columns=[f"{prefix}{name}" for name in names])


FILES = {
    "a.npy": lambda file: np.save(file, np.asfortranarray(LOGITS)),
    "a.npz": lambda file: np.savez(file, Probs=PROBABILITIES, temperature=1.0),
    "a.pt": lambda file: torch.save(torch.tensor(LOGITS), file),
    "b.pt": lambda file: torch.save({"logits": torch.tensor(LOGITS), "epoch": 3}, file),
    "batches.pt": lambda file: torch.save(list(torch.tensor(LOGITS).split(32)), file),
    "a.parquet": lambda file: pq.write_table(pa.table({"logits": LOGITS.tolist()}), file, 7),
    "b.parquet": lambda file: make_frame().to_parquet(file),
    "a.csv": lambda file: make_frame().to_csv(file),
    "b.csv": lambda file: (
        make_frame(LOGITS, "logit_", "012").iloc[:, ::-1].to_csv(file, index=False)
    ),
    "c.csv": lambda file: make_frame().to_csv(file, sep=";", decimal=",", encoding="utf-8-sig"),
    "d.csv": lambda file: make_frame(prefix="").to_csv(file),
    "e.csv": lambda file: pd.DataFrame(LOGITS).to_csv(file),
    "f.csv": lambda file: pd.DataFrame(LOGITS).to_csv(file, index=False),
    "g.csv": lambda file: pd.DataFrame({"logits": LOGITS.tolist()}).to_csv(file),
    "h.csv": lambda file: pd.DataFrame({"logits": list(LOGITS)}).to_csv(file, index=False),
    "i.csv": lambda file: np.savetxt(file, LOGITS, delimiter=","),
    "title.csv": lambda file: file.write_text("Week 3\n\n" + make_frame().to_csv(index=False)),
    "a.txt": lambda file: np.savetxt(file, PROBABILITIES),
    "a.tsv": lambda file: make_frame().to_csv(file, sep="\t", encoding="utf-16"),
}


@pytest.mark.parametrize("name", FILES)
def test_files(tmp_path, name):
    FILES[name](tmp_path / name)
    assert_ranking(tmp_path / name)


@pytest.mark.parametrize(("last", "ids"), [("3.5,-1.0", [1, 2]), ("0.5,0.1", ["1", "2", "Total"])])
def test_totals_row_is_dropped_only_if_it_holds_the_sums(last, ids, tmp_path):
    text = f"id,logit_0,logit_1\n1,1.5,0.5\n2,2.0,-1.5\nTotal,{last}\n"
    (file := tmp_path / "a.csv").write_text(text)
    assert sorted(tipray.score(file).ranking()["id"].to_pylist()) == ids


def test_csv_keeps_its_ids_class_names_and_other_columns(tmp_path):
    ids = [f"{row:03}" for row in range(80)]
    make_frame().assign(ID=ids, site="north", label=TRUTH).to_csv(
        file := tmp_path / "a.csv", index=False
    )
    ranking = assert_ranking(file).ranking().sort_by("row")
    assert ranking["id"].to_pylist() == ids
    assert ranking["class_name"].to_pylist() == [NAMES[index] for index in LOGITS.argmax(1)]
    assert "site" in ranking.column_names
    assert "label" not in ranking.column_names


@pytest.mark.parametrize("header", ["logit_0,logit_1,logit_2", "owl,cat,dog", "0,1,2"])
def test_non_numeric_cell_fails_its_row_and_keeps_its_class(tmp_path, header):
    rows = [header, "#DIV/0!,1.5,0.5", "3.5,\u22121.5,0.5", "0.5,0.5,2.5"]
    (file := tmp_path / "a.csv").write_text("\n".join(rows), "utf-8")
    columns = {"logits": header} if header.startswith("owl") else None
    run = tipray.score(open_data(file, columns=columns), method="gini")
    assert run.failed()["id"].to_pylist() == [0]
    assert run.ranking().sort_by("id")["prediction"].to_pylist() == [0, 2]


def test_class_whose_column_is_all_text_is_not_dropped(tmp_path):
    (file := tmp_path / "a.csv").write_text("logit_0,logit_1,logit_2\n1.5,0.5,(2.5)\n")
    with pytest.raises(tipray.TiprayError, match="missing, NaN"):
        tipray.score(file, method="gini")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_accents_are_decoded(tmp_path, encoding):
    (file := tmp_path / "a.csv").write_text("ID,PROB_CAT,PROB_ÉPÉE\né1,0.25,0.75\n", encoding)
    (row,) = tipray.score(file, method="gini").ranking().to_pylist()
    assert (row["id"], row["class_name"]) == ("é1", "ÉPÉE")


def test_pt_file_runs_no_code(tmp_path):
    class Opens:
        def __reduce__(self):
            return open, (str(tmp_path / "opened"), "w")

    torch.save({"logits": Opens()}, tmp_path / "a.pt")
    with pytest.raises(tipray.TiprayError, match="pickled code"):
        open_data(tmp_path / "a.pt")
    assert not (tmp_path / "opened").exists()


def test_multi_label_outputs_are_refused():
    mostly_single = np.eye(3)[TRUTH] * 0.98 + 0.005
    mostly_single[::4] = [0.9, 0.8, 0.1]
    for values in (expit(LOGITS), mostly_single):
        with pytest.raises(tipray.TiprayError, match="multi-label"):
            open_data(tipray.Outputs(probabilities=values))
    with pytest.raises(tipray.TiprayError, match="multi-label"):
        tipray.Outputs(LOGITS, labels=LOGITS > 0)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"probabilities": LOGITS}, "are they logits"),
        ({"logits": TRUTH}, "not predictions"),
        ({"logits": LOGITS, "labels": TRUTH[1:]}, "80 rows, but `label` has 79"),
        ({"logits": LOGITS[:, :, None]}, "shape"),
        ({"logits": [[1.0, 2.0], [3.0]]}, "not an array of numbers"),
    ],
)
def test_refusals(options, cause):
    with pytest.raises(tipray.TiprayError, match=cause):
        open_data(tipray.Outputs(**options))


def test_invalid_row_fails_alone_and_masked_class_is_valid():
    logits = LOGITS.copy()
    logits[3, 0], logits[5, 1], logits[7, 2] = np.nan, np.inf, -np.inf
    run = tipray.score(tipray.Outputs(logits), method="gini")
    assert run.failed()["id"].to_pylist() == [3, 5]
    assert run.facts.ranked == 78


@pytest.mark.parametrize("kind", ["logits", "probabilities"])
def test_callers_arrays_are_never_changed(kind):
    values = LOGITS if kind == "logits" else PROBABILITIES.astype(np.float32)
    arrays = {kind: values.copy(), "labels": TRUTH.astype(np.int32), "features": LOGITS * 2}
    arrays[kind][0, 0] = -np.inf if kind == "logits" else np.nan
    before = copy.deepcopy(arrays)
    outputs = tipray.Outputs(**arrays)
    tipray.fit(train=outputs)
    tipray.score(outputs, tipray.fit(validation=outputs))
    tipray.score(outputs).evaluate(arrays["labels"])
    np.testing.assert_equal(arrays, before)
