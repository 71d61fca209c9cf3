"""Text, ONNX and function models go through the same resumable pipeline, locally and on Ray."""

import subprocess
import sys
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tipray
from tests.support import interrupted_runs
from tests.support.commands import get_part_mtimes
from tests.support.onnx_model import write_onnx_model
from tests.support.text_model import make_texts, write_text_model
from tests.support.vendor import VendorServer, compute_probabilities
from tipray import Compute, Model, TiprayError
from tipray.engine.executor import Executor

CLIENT_SOURCE = """
import requests, tipray

def load():
    session = requests.Session()
    session.trust_env = False
    return tipray.Model(lambda texts: session.post({url!r}, json=texts, timeout=60).json())
"""


def test_each_kind_resumes_after_a_kill_and_ranks_the_same_on_ray(colour_pool, tmp_path):
    pq.write_table(pa.table({"text": make_texts(150)}), texts := tmp_path / "texts.parquet")
    with (
        VendorServer(lambda number, _: "error body" if number % 9 == 0 else None) as server,
        Executor(Compute("local")) as executor,
    ):
        (tmp_path / "client.py").write_text(CLIENT_SOURCE.format(url=server.url))
        onnx_file = write_onnx_model(tmp_path / "model.onnx", settings={"mean": 0.4, "std": 0.2})
        cases = [
            (texts, write_text_model(tmp_path / "bert"), tmp_path / "text-run"),
            (colour_pool, onnx_file, tmp_path / "onnx-run"),
            (texts, f"{tmp_path}/client.py:load", tmp_path / "function-run"),
        ]
        arguments = [str(argument) for case in cases for argument in case]
        subprocess.run([sys.executable, "-m", interrupted_runs.__name__, *arguments], check=True)
        executor.connect()
        for pool, model, out in cases:
            options = {"model": model, "method": "gini"}
            expected = tipray.score(pool, **options, compute=Compute(gpus=0)).ranking()
            before = get_part_mtimes(out)
            assert len(before) == interrupted_runs.SHARDS_BEFORE_KILL
            resumed = tipray.score(pool, **options, out=out, compute=Compute("local", 0, actors=1))
            assert before.items() < get_part_mtimes(out).items()
            assert resumed.facts.failed == 0
            assert resumed.ranking().equals(expected)

        lock = threading.Lock()
        unpicklable = Model(lambda batch: lock and compute_probabilities(batch))
        with pytest.raises(TiprayError, match="from_factory"):
            tipray.score(texts, model=unpicklable, compute=Compute("local"))
