"""Build a job's entry point and runtime environment, and submit them to a cluster."""

import shlex
import shutil
import tempfile
from pathlib import Path
from typing import Any

import tipray
from tipray.cli.jobs.job_file import STEPS_FILE, Job
from tipray.core.version import __version__
from tipray.engine.submission import JobClient

_VERSION_CHECK = f"""\
import importlib.util, sys, tipray
if importlib.util.find_spec("tipray.cli.jobs") is None:
    sys.exit(
        "tipray: the cluster has version " + tipray.__version__ + ", which cannot run a job from "
        "version {__version__}: set send_tipray: true, or install the same version there"
    )
"""


def submit_job(client: JobClient, job: Job) -> str:
    """Upload and start `job`, and return its id."""
    with tempfile.TemporaryDirectory(prefix="tipray-") as temporary_directory:
        (directory := Path(temporary_directory, "job")).mkdir()
        job.stage_files(directory)
        return client.submit_job(
            job.name, build_entrypoint(job), _build_runtime_env(job, directory)
        )


def build_entrypoint(job: Job) -> str:
    """Return the job's shell command. Without `send_tipray`, it first checks for the runner."""
    command = f"python -m tipray.cli.jobs.runner {STEPS_FILE}"
    return command if job.send_tipray else f"python -c {shlex.quote(_VERSION_CHECK)} && {command}"


def _build_runtime_env(job: Job, directory: Path) -> dict[str, Any]:
    runtime_env: dict[str, Any] = {"working_dir": str(directory), "env_vars": job.environment}
    if job.pip:
        runtime_env["pip"] = list(job.pip)
    if job.send_tipray:
        # A separate upload, so that nodes cache it and its compiled kernels between jobs.
        source, package_copy = Path(tipray.__file__).parent, directory.with_name("tipray")
        shutil.copytree(source, package_copy, ignore=shutil.ignore_patterns("__pycache__"))
        runtime_env["py_modules"] = [str(package_copy)]
    return runtime_env
