"""What can be checked of the files in cluster/ without Kubernetes, AWS, Slurm or Docker."""

import json
import os
import re
import shlex
import subprocess
import sys
import tomllib
from importlib.resources import files
from pathlib import Path

import jsonschema
import pytest
import yaml

from tipray.cli.jobs.steps import Step

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "cluster"
DOCKERFILE = (FOLDER / "Dockerfile").read_text()


def load(name):
    return yaml.safe_load((FOLDER / name).read_text())


def start_options(arguments):
    """What ``ray start`` would make of these arguments. Nothing is started."""
    from ray.scripts.scripts import start

    return start.make_context("start", arguments).params


@pytest.mark.parametrize("name", ["ray-cluster.yaml", "ray-job.yaml"])
def test_kuberay_files_are_closed_and_scale_their_gpu_workers(name):
    resource = load(name)
    spec = resource["spec"].get("rayClusterSpec", resource["spec"])
    assert resource["apiVersion"] == "ray.io/v1"
    assert spec["authOptions"] == {"mode": "token"}
    assert spec["enableInTreeAutoscaling"]
    assert f"ray=={spec['rayVersion']}" in DOCKERFILE
    assert spec["headGroupSpec"]["serviceType"] == "ClusterIP"
    assert not re.search("hostNetwork|hostPort|enableIngress|privileged", json.dumps(resource))

    protected = load("network-policy.yaml")["spec"]["podSelector"]["matchLabels"]
    (workers,) = spec["workerGroupSpecs"]
    assert workers["minReplicas"] == 0 < workers["maxReplicas"]
    assert workers["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]
    for group in (spec["headGroupSpec"], workers):
        assert protected.items() <= group["template"]["metadata"]["labels"].items()
        assert all(isinstance(value, str) for value in group["rayStartParams"].values())
        start_options([f"--{key}={value}" for key, value in group["rayStartParams"].items()])


def test_the_ray_job_runs_a_real_command_on_gpus_that_it_can_get():
    spec = load("ray-job.yaml")["spec"]
    arguments = Step.parse(spec["entrypoint"]).arguments
    most = spec["rayClusterSpec"]["workerGroupSpecs"][0]["maxReplicas"]
    assert int(arguments[arguments.index("--gpus") + 1]) <= most


def test_the_vm_file_fits_the_schema_and_opens_no_port():
    config = load("aws-vms.yaml")
    jsonschema.validate(
        config, json.loads((files("ray") / "autoscaler/ray-schema.json").read_text())
    )
    assert "security_group" not in config["provider"]
    assert "~/.ray/auth_token" in config["file_mounts"]
    for kind in ("worker", "head"):
        before, arguments = config[f"{kind}_start_ray_commands"][-1].split("ray start")
        assert "RAY_AUTH_MODE=token" in before
        options = start_options(shlex.split(arguments))
    assert options["dashboard_host"] == "127.0.0.1"


def test_the_slurm_script_starts_each_node_with_a_token_and_returns_the_status(tmp_path):
    calls = tmp_path / "calls"
    stand_ins = {
        "scontrol": "printf 'first\\nsecond\\nthird\\n'",
        "srun": f'echo "$RAY_AUTH_MODE ${{#RAY_AUTH_TOKEN}} $*" >> {calls}',
        # Making the token is real. Counting Ray's nodes is counting the calls above.
        "python": f'[ $# = 2 ] && exec {sys.executable} "$@"\n'
        f'until [ "$(cat {calls} | wc -l)" -ge "$4" ]; do sleep 0.01; done',
        "tipray": '[ "$3" = --check ] || exit 3',
    }
    for name, body in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"SLURM_JOB_NODELIST": "any", "SLURM_CPUS_ON_NODE": "8", "SLURM_JOB_ID": "1"}
    environment = slurm | {"PATH": f"{tmp_path}:{os.defpath}"}
    command = ["bash", FOLDER / "slurm.sbatch", "job.yaml"]
    assert subprocess.run(command, env=environment, timeout=60).returncode == 3

    lines = calls.read_text().splitlines()
    assert all(line.startswith("token 64 ") for line in lines)
    head, *workers = (start_options(line.split("ray start")[1].split()) for line in lines)
    assert (head["head"], head["dashboard_host"]) == (True, "127.0.0.1")
    assert [worker["address"] for worker in workers] == ["first:6379"] * 2


def test_the_image_copies_what_exists_and_runs_as_a_user():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    assert set(re.search(r"/src\[(.+?)\]", DOCKERFILE)[1].split(",")) <= set(extras)
    sent = (FOLDER / "Dockerfile.dockerignore").read_text().split()
    for sources in re.findall(r"(?m)^COPY (.+) \S+$", DOCKERFILE):
        assert all((ROOT / name).exists() and f"!{name}" in sent for name in sources.split())
    assert "\nUSER 1000\n" in DOCKERFILE
    assert "EXPOSE" not in DOCKERFILE
