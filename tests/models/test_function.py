import os
import threading
import time
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from sklearn.linear_model import LogisticRegression

import tipray
from tests.support import colour_model
from tests.support.onnx_model import write_onnx_model
from tests.support.synthetic_data import make_colour_image
from tests.support.vendor import VendorServer, compute_probabilities, create_client
from tests.test_manual import ROOT, run_examples
from tipray import Compute, Model, TiprayError
from tipray.models import retrying

TEXTS = [f"review {index}" for index in range(200)]
POOL = pa.table({"text": TEXTS})


@pytest.fixture(autouse=True)
def shorten_backoff(monkeypatch):
    monkeypatch.setattr(retrying, "FIRST_DELAY_SECONDS", 0.001)


def score(data, model, actors=2, input_timeout=None, **options):
    compute = Compute(actors=actors, input_timeout=input_timeout)
    return tipray.score(data, model=model, method="gini", compute=compute, **options)


def assert_has_service_outputs(run):
    assert run.facts.failed == 0
    expected = 2 * np.prod(compute_probabilities(TEXTS), 1)
    np.testing.assert_allclose(run.ranking().sort_by("row")["gini"], expected, atol=1e-5)


def test_failed_calls_are_retried_and_no_input_is_blamed(caplog):
    faults = {1: "unavailable", 4: "disconnect", 5: "missing row", 6: "error body", 7: "rate limit"}
    with VendorServer(lambda number, _: faults.get(number)) as server:
        run = score(POOL, Model.from_factory(partial(create_client, server.url)), input_timeout=1)
    assert_has_service_outputs(run)
    assert caplog.text.count("Retrying in") == len(faults)
    assert "Retrying in 1.0 s" in caplog.text  # as Retry-After asked
    assert "hung" not in caplog.text


def test_lasting_outage_stops_the_command_and_resuming_skips_finished_shards(tmp_path):
    with VendorServer(lambda _, texts: "unavailable" if TEXTS[150] in texts else None) as server:
        model = Model(create_client(server.url), max_attempts=3)
        with pytest.raises(TiprayError, match=r"stopped after 3 attempts.*503"):
            score(POOL, model, actors=1, out=tmp_path / "run")
        assert sum(TEXTS[150] in texts for _, texts in server.requests) == 3
        server.choose_fault, server.requests = lambda *_: None, []
        assert_has_service_outputs(score(POOL, model, out=tmp_path / "run"))
    assert not any(TEXTS[100] in texts for _, texts in server.requests)


def test_workers_do_not_share_the_callers_connection():
    with VendorServer() as server:
        assert_has_service_outputs(score(POOL, Model(create_client(server.url))))
    addresses = [address for address, _ in server.requests]
    assert not set(addresses[:2]) & set(addresses[2:])


@pytest.mark.parametrize(
    "fault", [lambda: os._exit(70), lambda: time.sleep(600)], ids=["crash", "hang"]
)
def test_call_that_loses_its_worker_is_retried(fault, tmp_path):
    def predict(texts):
        if TEXTS[100] in texts and not (tmp_path / "has_failed").exists():
            (tmp_path / "has_failed").touch()
            fault()
        return compute_probabilities(texts)

    assert_has_service_outputs(score(POOL, Model(predict), input_timeout=2))
    assert (tmp_path / "has_failed").exists()


def test_input_that_crashes_its_preprocessing_is_still_isolated(colour_pool):
    make_colour_image(0, 0).resize((colour_model.CRASH_WIDTH, 20)).save(colour_pool / "red/z.png")
    module, preprocess = (
        colour_model.build_module().eval(),
        colour_model.load_with_faults().preprocess,
    )
    run = score(colour_pool, Model(lambda images: module(images), preprocess))
    assert run.failed().to_pylist() == [{"id": "red/z.png", "reason": "it crashed its worker"}]
    (colour_pool / "red/z.png").unlink()
    expected = score(colour_pool, Model(module, preprocess)).ranking().sort_by("id")["gini"]
    np.testing.assert_allclose(run.ranking().sort_by("id")["gini"], expected, atol=1e-5)


def build_process_bound_function():
    pid, lock = os.getpid(), threading.Lock()  # a lock cannot be pickled

    def predict(texts):
        with lock:
            assert os.getpid() == pid
            return compute_probabilities(texts)

    return predict


def test_each_worker_builds_its_own_function(tmp_path):
    assert_has_service_outputs(score(POOL, Model.from_factory(build_process_bound_function)))
    (tmp_path / "model.py").write_text(
        "import os, tipray\n"
        "from tests.support.vendor import compute_probabilities\n"
        "def load():\n"
        "    pid = os.getpid()\n"
        "    return tipray.Model(lambda texts: os.getpid() == pid and compute_probabilities(texts))"
    )
    assert_has_service_outputs(score(POOL, f"{tmp_path}/model.py:load"))


def test_worker_is_spawned_beside_a_runtime_that_cannot_fork(monkeypatch):
    monkeypatch.setattr("tipray.models.function.FORK_UNSAFE_MODULES", ("tipray",))
    monkeypatch.setattr(retrying, "marks_this_process", os.getpid(), raising=False)

    def predict(texts):
        assert getattr(retrying, "marks_this_process", os.getpid()) == os.getpid()
        return compute_probabilities(texts)

    assert_has_service_outputs(score(POOL, Model(predict), actors=1))
    with pytest.raises(TiprayError, match="from_factory"):
        score(POOL, Model(build_process_bound_function()))


@pytest.fixture
def frame():
    values = np.random.default_rng(0).normal(size=(300, 3))
    labels = np.where(values.sum(1) + np.random.default_rng(1).normal(size=300) > 0, "yes", "no")
    return pd.DataFrame(values, columns=["x0", "x1", "x2"]).assign(region="north", label=labels)


@pytest.mark.parametrize("form", ["frame", "csv", "parquet"])
def test_estimator_takes_its_own_columns_and_names_the_classes(form, frame, tmp_path):
    estimator, data = LogisticRegression().fit(frame[["x2", "x0"]], frame["label"]), frame
    if form != "frame":
        getattr(frame, f"to_{form}")(data := tmp_path / f"pool.{form}", index=False)
    run = score(data, Model(estimator))
    ranking, expected = run.ranking().sort_by("row"), estimator.predict(frame[["x2", "x0"]])
    assert ranking["class_name"].to_pylist() == expected.tolist()
    assert ranking["x1"].to_pylist() == frame["x1"].tolist()
    assert run.evaluate(data).errors == np.sum(expected != frame["label"])


@pytest.mark.filterwarnings("error:X has feature names")
def test_estimator_fitted_on_an_array_gets_an_array(frame):
    values = frame[["x0", "x1"]].to_numpy()
    estimator = LogisticRegression().fit(values, frame["label"] == "yes")
    run = score(pd.DataFrame(values), Model(estimator.predict_proba))
    predictions = run.ranking().sort_by("row")["prediction"].to_numpy()
    np.testing.assert_array_equal(predictions, estimator.predict(values))


def test_function_never_sees_labels_and_may_return_features_or_nan(frame, tmp_path):
    def predict(rows):
        assert list(rows) == ["x0", "x1", "x2", "region"]
        probabilities = np.where(
            rows["x0"] == frame["x0"][20], np.nan, 1 / (1 + np.exp(-rows["x0"]))
        )
        return {"probabilities": probabilities, "features": rows[["x1", "x2"]]}

    run = score(frame, Model(predict), out=tmp_path / "run")
    assert run.failed()["id"].to_pylist() == [20]
    batch = run.pool.take(np.arange(20))
    np.testing.assert_allclose(np.diff(batch.logits)[:, 0], frame["x0"][:20], atol=1e-5)
    np.testing.assert_allclose(batch.evidence["features"], frame[["x1", "x2"]][:20], atol=2e-3)
    with pytest.raises(TiprayError, match="cannot be an input"):
        score(frame, Model(predict), columns={"inputs": "x0,label", "label": "label"})


def test_csv_cells_have_the_types_that_pandas_gives_them(tmp_path):
    (path := tmp_path / "pool.csv").write_text("a,b,c,d\n1.5,True,007,x\nNA,False,12,N/A\n")

    def predict(rows):
        if len(rows) == 2:
            pd.testing.assert_frame_equal(rows, pd.read_csv(path))
        return np.ones((len(rows), 2))

    assert score(path, Model(predict, max_attempts=1)).facts.ranked == 2


def test_torch_module_over_columns(frame):
    module = torch.nn.Linear(2, 2).requires_grad_(False)
    model = Model(module, lambda row: np.float32(list(row.values())))
    run = score(frame, model, columns={"inputs": "x0,x1"})
    expected = module(torch.tensor(frame[["x0", "x1"]].to_numpy(np.float32))).argmax(1)
    assert run.ranking().sort_by("row")["prediction"].to_pylist() == expected.tolist()


def test_stored_outputs_of_a_changed_function_are_not_reused(tmp_path):
    score(POOL, Model(lambda texts: np.flip(compute_probabilities(texts), 1)), out=tmp_path / "run")
    run = score(POOL, Model(compute_probabilities), out=tmp_path / "run", overwrite=True)
    expected = np.argmax(compute_probabilities(TEXTS), 1).tolist()
    assert run.ranking().sort_by("row")["prediction"].to_pylist() == expected


def test_monitor_refuses_another_version():
    labelled = POOL.append_column("label", [np.argmax(compute_probabilities(TEXTS), 1)])
    monitor = tipray.fit(validation=labelled, model=Model(compute_probabilities, version="1"))
    with pytest.raises(TiprayError, match="different models"):
        score(POOL, Model(compute_probabilities, version="2"), monitor=monitor)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda texts: [1] * len(texts), "after 3 attempts.*predict_proba"),
        (lambda texts: texts.missing, "after 3 attempts.*AttributeError"),
        (lambda texts: [0.3 if text in TEXTS[:16] else 4.0 for text in texts], "output_kind"),
        ("not a function", "got str"),
    ],
)
def test_invalid_function_is_refused(function, message):
    with pytest.raises(TiprayError, match=message):
        score(POOL, Model(function, max_attempts=4))


def test_examples_of_the_manual_run(frame, colour_pool, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_onnx_model(tmp_path / "model.onnx")
    pd.DataFrame({"text": TEXTS}).to_csv("reviews.csv", index=False)
    frame = frame.rename(columns={"x0": "age", "x1": "income"})
    namespace = {"train": frame[:100], "validation": frame[100:200], "pool": frame[200:]}
    with VendorServer() as server:
        monkeypatch.setenv("VENDOR_URL", server.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        run_examples(ROOT / "docs" / "black-box.md", namespace)
    assert_has_service_outputs(tipray.Run.open("vendor-run"))
    assert (namespace["run"].facts.ranked, tipray.Run.open("run").facts.ranked) == (100, 90)
