"""Jobs on a head and two worker nodes, with token authentication."""

import json
import re
import signal

import numpy as np
import psutil
import pytest
import yaml

import tipray
from tests.support.synthetic_data import (
    make_labelled_logits,
    write_colour_images,
    write_colour_model,
)
from tipray.cli.application import run_command

SLOW_MODEL = """
import os, time, tipray

def load():
    print("loading", os.environ["PACE"], tipray.__file__, os.getpid(), flush=True)
    time.sleep(600)
"""


def write_job(directory, *steps, **keys):
    # Sending tipray makes the nodes compile its kernels again, so no test that scores does.
    content = {"steps": list(steps), "send_tipray": False} | keys
    (directory / "job.yaml").write_text(yaml.safe_dump(content))
    return directory / "job.yaml"


def run_submit(cluster, *arguments, **options):
    return cluster.run_tipray("submit", "--address", cluster.jobs_address, *arguments, **options)


def test_job_with_data_in_s3_matches_local_ranking(cluster, s3, tmp_path):
    write_colour_images(tmp_path / "data" / "pool", 100)
    logits, labels = make_labelled_logits(300, class_count=3)
    np.savez(tmp_path / "data" / "train.npz", logits=logits, labels=labels)
    uri, spec = s3.upload(tmp_path / "data"), write_colour_model(tmp_path)
    monitor = tipray.fit(f"{uri}/train.npz", out=f"{uri}/monitor")
    job = write_job(
        tmp_path,
        f"score {uri}/pool --monitor {uri}/monitor --model colour_model.py:load "
        f"--method deepfpc --out {uri}/run",
    )
    s3.proxy.failure_rate = 0.05
    status, output = run_submit(cluster, job)
    assert status == 0, output
    assert "Ranked 100 inputs" in output

    local_run = tipray.score(tmp_path / "data" / "pool", monitor, model=spec, method="deepfpc")
    columns = ["id", "prediction", "score"]
    cluster_ranking = tipray.Run.open(f"{uri}/run").ranking(columns=columns)
    assert cluster_ranking.to_pylist() == local_run.ranking(columns=columns).to_pylist()

    logs = [path for path in cluster.directory.glob("session_2*/logs/**/*") if path.is_file()]
    assert any(b"actor_name:MapWorker" in path.read_bytes() for path in logs)
    written = [
        output.encode(),
        *s3.read_objects(uri).values(),
        *(path.read_bytes() for path in logs),
    ]
    for secret in (s3.secret, s3.key, cluster.token):
        assert not any(secret.encode() in content for content in written)


def test_inaccessible_path_is_rejected_before_any_step(cluster, tmp_path):
    np.savez(tmp_path / "pool.npz", logits=make_labelled_logits(20)[0])
    job = write_job(
        tmp_path,
        f"score {tmp_path}/pool.npz --method gini --out {tmp_path}/first",
        f"score ~/pool.npz --method gini --out {tmp_path}/second",
    )
    status, output = run_submit(cluster, job, environment={"HOME": str(tmp_path)})
    assert status == 1
    assert re.search(r"cannot access \S+/pool\.npz", output), output
    assert not (tmp_path / "first").exists()


def test_job_returns_exit_status_of_its_step(cluster, tmp_path):
    np.savez(tmp_path / "pool.npz", logits=make_labelled_logits(200)[0])
    tipray.score(tmp_path / "pool.npz", method="gini", out=tmp_path / "run")
    job = write_job(
        tmp_path,
        f"estimate {tmp_path}/run --method mp* --require 0.99",
    )
    status, output = run_submit(cluster, job, "--json")
    assert status == 3, output
    assert json.loads(output.splitlines()[-1])["status"] == 3


def test_detach_attach_interrupt_and_stop(cluster, tmp_path, colour_pool):
    (tmp_path / "slow.py").write_text(SLOW_MODEL)
    step = f"infer {colour_pool} --model slow.py:load --out {tmp_path}/outputs"
    job = write_job(tmp_path, step, environment={"PACE": "slowly"}, send_tipray=True)
    status, output = run_submit(cluster, job, "--detach")
    job_id = output.split()[-1]
    assert (status, job_id[:7]) == (0, "tipray-"), output

    attach_arguments = ("submit", "--address", cluster.jobs_address, "--attach", job_id)
    with cluster.start_tipray(*attach_arguments) as attached:
        log = ""
        while "loading slowly" not in log:
            line = attached.stdout.readline()
            assert line, log
            log += line
        attached.send_signal(signal.SIGTERM)
        assert "The job is still running" in attached.stdout.read()
    *_, source, pid = line.split()
    assert "py_modules" in source  # the copy of tipray that was sent
    driver = psutil.Process(int(pid))

    assert run_submit(cluster, "--stop", job_id) == (0, f"Stopped {job_id}.\n")
    status, output = cluster.run_tipray(*attach_arguments)
    assert (status, "loading slowly" in output) == (143, True)
    assert not driver.is_running() or driver.status() == psutil.STATUS_ZOMBIE


def test_invalid_token_or_job_id_prints_one_line(cluster):
    status, output = run_submit(
        cluster, "--attach", "any", environment={"RAY_AUTH_TOKEN": "hunter2"}
    )
    assert (status, output.count("\n")) == (1, 1), output
    assert "rejected the token" in output
    assert "hunter2" not in output
    # The option takes precedence over a variable that names another address.
    environment = {"RAY_API_SERVER_ADDRESS": f"{cluster.jobs_address}/elsewhere"}
    status, output = run_submit(cluster, "--stop", "none", environment=environment)
    assert (status, output) == (1, f"tipray: {cluster.jobs_address} has no job none\n")


@pytest.mark.parametrize("arguments", [[], ["job.yaml", "--stop", "a"], ["--stop", "a", "--check"]])
def test_submit_requires_exactly_one_action(arguments, capsys):
    assert run_command(["submit", *arguments]) == 1
    assert "exactly one of" in capsys.readouterr().err
