import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

import tipray
from tests.support.synthetic_data import make_labelled_logits
from tipray.cli.application import run_command
from tipray.cli.jobs import job_file, runner
from tipray.cli.jobs.job_file import STEPS_FILE, Job
from tipray.cli.jobs.steps import Step
from tipray.cli.jobs.submission import _build_runtime_env, build_entrypoint

EXAMPLES = sorted((Path(__file__).parents[3] / "jobs").glob("*.yaml"))
SCORE = "score s3://bucket/pool --out s3://bucket/run"


def load_job(directory, *steps, **keys):
    (directory / "job.yaml").write_text(yaml.safe_dump({"steps": list(steps)} | keys))
    return Job.from_file(directory / "job.yaml")


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_example_jobs_are_valid(path, capsys):
    assert run_command(["submit", str(path), "--check", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["steps"] > 1


def test_job_uploads_model_and_listed_files_but_no_hidden_file(tmp_path):
    expected = ["best.pt", "lists/pool.csv", "names.txt", "net/layers.py", "net/model.py"]
    for name in [*expected, "net/.env", "net/.git/config", "other.py"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"load = {name!r}")
    step = "score lists/*.csv --model net/model.py:load --weights best.pt --classes names.txt"
    job = load_job(tmp_path, f"tipray {step} --out '/shared/a run; $HOME'", files=["net", "lists"])
    assert list(map(str, job.files)) == expected
    job.stage_files(tmp_path / "staged")
    assert (tmp_path / "staged/net/layers.py").read_text() == "load = 'net/layers.py'"
    assert (
        json.loads((tmp_path / "staged" / STEPS_FILE).read_text())[0][-1] == "/shared/a run; $HOME"
    )


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(content)


@pytest.mark.parametrize(
    ("spec", "prefix"), [("net/model.py:load", "net/"), ("model:load", "")], ids=["file", "module"]
)
def test_job_uploads_local_imports_of_model_transitively(tmp_path, spec, prefix):
    imported = {
        "model.py": "import os, layers\ndef load():\n    from blocks.attention import head",
        "layers.py": "import importlib, model\nimportlib.import_module('plugin')",
        "plugin.py": "from namespace import member",
        "namespace/member.py": "",
        "blocks/__init__.py": "from . import base",
        "blocks/base.py": "",
        "blocks/attention/head.py": "from ..shared import VALUE",
        "blocks/shared.py": "VALUE = 1",
    }
    write_files(tmp_path / prefix, imported | {"unused.py": "", "blocks/unused.py": ""})
    job = load_job(tmp_path, f"{SCORE} --model {spec}")
    assert set(map(str, job.files)) == {prefix + name for name in imported}
    job.stage_files(tmp_path / "staged")
    command = [sys.executable, "-c", "import model; model.load()"]
    subprocess.run(command, cwd=tmp_path / "staged" / prefix, check=True)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"model.py": "def build(): pass"}, "has no function 'load'"),
        ({"model.py": "from layers import load", "layers.py": "def"}, "layers.py is not valid"),
    ],
)
def test_model_file_that_cannot_load_is_rejected(tmp_path, files, message):
    write_files(tmp_path, files)
    with pytest.raises(tipray.TiprayError, match=message):
        load_job(tmp_path, f"{SCORE} --model model.py:load")


def test_runtime_env_has_pip_packages_and_tipray_copy(tmp_path):
    from ray.runtime_env import RuntimeEnv

    (tmp_path / "job").mkdir()
    runtime_env = _build_runtime_env(
        load_job(tmp_path, SCORE, pip=["einops>=0.8"]), tmp_path / "job"
    )
    assert RuntimeEnv(**runtime_env).pip_config()["packages"] == ["einops>=0.8"]
    assert (Path(runtime_env["py_modules"][0]) / "cli" / "jobs" / "runner.py").is_file()


@pytest.mark.parametrize(
    ("step", "keys", "message"),
    [
        ("scor a --out /b", {}, "step 1 .*scor"),
        (f"{SCORE} --metod gini", {}, "--metod"),
        (f"{SCORE} --method ginni", {}, "ginni"),
        ("score s3://bucket/pool", {}, "--out"),
        ("score 'open", {}, "no closing quotation"),
        (f"{SCORE} --address local", {}, "remove --address"),
        ("score s3://bucket/pool --out run", {}, "would be lost"),
        ("compare /a /b --report page.html", {}, "would be lost"),
        ("select /run --out /a.csv --export-images images", {}, "would be lost"),
        ("score pool --out s3://bucket/run", {}, "cannot access pool"),
        (f"{SCORE} --model absent.py:load", {}, "absent.py does not exist"),
        (f"{SCORE} --weights ../best.pt", {}, "is not below"),
        (f"{SCORE} --limit 0", {}, "limit.* at least 1, got 0"),
        (f"{SCORE} --seed=-1", {}, "seed.* at least 0"),
        (f"{SCORE} --batch-size 0", {}, "at least 1, got 0"),
        (f"{SCORE} --precision float8", {}, "float8"),
        (f"{SCORE} --image-size 0", {}, "at least 1, got 0"),
        (f"{SCORE} --mean 0.5,0.5", {}, "mean"),
        (f"{SCORE} --model timm:resnett50.a1_in1k", {}, "no such architecture"),
        (f"{SCORE} --model torchvision:resnett50", {}, "no such architecture"),
        (f"{SCORE} --model s3://bucket/best.pt", {}, "looks like weights"),
        ("select /run --out /a.csv --budget 0", {}, "budget.* at least 1"),
        ("select /run --out /a.csv --goal error", {}, "--goal"),
        ("select /run --out /a.csv --metric recal:cat", {}, "recal"),
        ("label /run /a.csv --columns identifier=name", {}, "identifier"),
        ("estimate /run --method gues", {}, "gues"),
        ("estimate /run --require 90", {}, "from 0 to 1, got 90"),
        ("threshold /run --precision 99", {}, "between 0 and 1, got 99"),
        ("sweep --train /a --out /b --trials 5", {}, "grid search"),
        ("sweep --train /a --out /b --correct-clusters 0 1", {}, "at least 1, got 0"),
        ("sweep --validation /a --out /b --method mlp-ensemble --dropout 2", {}, "dropout"),
        (SCORE, {"file": []}, "expected the keys .* got file"),
        (SCORE, {"name": "a b"}, "name in"),
        (SCORE, {"environment": {"AWS_SECRET_ACCESS_KEY": "hunter2"}}, "looks like a secret"),
        (SCORE, {"environment": {"AZURE_STORAGE_CONNECTION_STRING": "hunter2"}}, "a secret"),
        (SCORE, {"environment": {"HF_TOKEN": "hunter2"}}, "looks like a secret"),
        (SCORE, {"environment": {"HTTPS_PROXY": "http://me:hunter2@proxy"}}, "password"),
        (SCORE, {"pip": ["git+https://me:hunter2@host.example/a.git"]}, "password"),
        (SCORE, {"pip": ["git+https://hunter2@host.example/a.git"]}, "password"),
        ("score s3://me:hunter2@bucket/pool --bad", {}, "password"),
    ],
)
def test_invalid_job_raises_one_line_error(tmp_path, step, keys, message):
    with pytest.raises(tipray.TiprayError, match=message) as raised:
        load_job(tmp_path, step, **keys)
    assert "\n" not in str(raised.value)
    assert "hunter2" not in str(raised.value)


def test_invalid_yaml_and_large_files_are_rejected(tmp_path, monkeypatch):
    (tmp_path / "job.yaml").write_text("steps:\n  - a\n password: hunter2")
    with pytest.raises(tipray.TiprayError, match=r"not valid YAML: see line 3$"):
        Job.from_file(tmp_path / "job.yaml")
    monkeypatch.setattr(job_file, "MAX_UPLOAD_BYTES", 10)
    (tmp_path / "best.pt").write_bytes(bytes(11))
    with pytest.raises(tipray.TiprayError, match="object store"):
        load_job(tmp_path, f"{SCORE} --weights best.pt")


def test_job_resumes_after_failure_and_is_not_skipped_once_finished(
    tmp_path, monkeypatch, capsys, caplog
):
    monkeypatch.setattr(runner.subprocess, "call", lambda command: run_command(command[3:]))
    steps = [
        Step.parse(f"score {tmp_path}/{name}.npz --method gini --out {tmp_path}/{name}")
        for name in ("first", "second")
    ]
    np.savez(tmp_path / "first.npz", logits=make_labelled_logits(20)[0])
    assert runner.run_steps(steps) == 1
    np.savez(tmp_path / "second.npz", logits=make_labelled_logits(30)[0])
    assert runner.run_steps(steps) == 0
    assert tipray.Run.open(tmp_path / "second").facts.ranked == 30
    assert "An earlier attempt" in caplog.text
    assert runner.run_steps(steps) == 1
    assert "pass --overwrite" in capsys.readouterr().err


def test_entrypoint_names_the_cluster_version_when_it_lacks_the_runner(tmp_path):
    (tmp_path / "tipray" / "cli").mkdir(parents=True)
    (tmp_path / "tipray" / "__init__.py").write_text("__version__ = '0.0.1'")
    (tmp_path / "job.yaml").write_text("steps: [estimate /runs/first]\nsend_tipray: false")
    environment = os.environ | {"PATH": str(Path(sys.executable).parent)}
    entrypoint = build_entrypoint(Job.from_file(tmp_path / "job.yaml"))
    result = subprocess.run(
        entrypoint, shell=True, cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 1
    assert "the cluster has version 0.0.1" in result.stderr
