"""The command that runs a job file on a cluster."""

import shlex
import sys
from functools import partial

import tipray
from tipray.cli.common import EXIT_INTERRUPTED, JsonFlag, print_json
from tipray.cli.messages import print_message


def submit(
    job_file: str | None = None,
    /,
    *,
    address: str | None = None,
    check: bool = False,
    detach: bool = False,
    attach: str | None = None,
    stop: str | None = None,
    as_json: JsonFlag = False,
) -> int:
    """Run a job file on a Ray cluster, show its output, and exit with its status.

    Parameters
    ----------
    job_file
        YAML with the commands to run. Submitting an interrupted job again resumes it.
    address
        The cluster's Jobs API. By default RAY_API_SERVER_ADDRESS, or http://127.0.0.1:8265.
    check
        Validate the job file and exit. No cluster is needed.
    detach
        Print the job's id and leave it running.
    attach
        Follow the job with this id, from the start of its output.
    stop
        Stop the job with this id.
    """
    from tipray.cli.jobs.job_file import Job
    from tipray.cli.jobs.submission import submit_job
    from tipray.engine.submission import JobClient

    if [job_file, attach, stop].count(None) != 2 or (job_file is None and (check or detach)):
        raise tipray.TiprayError("expected exactly one of: a job file, --attach ID or --stop ID")

    def print_result(text: str, **fields: object) -> None:
        print_json(fields) if as_json else print(text)

    job = None if job_file is None else Job.from_file(job_file)
    if job and check:
        step_count, file_count = len(job.steps), len(job.files)
        print_result(
            f"Valid. Steps: {step_count}. Files to send: {file_count:,}.",
            steps=step_count,
            files=file_count,
        )
        return 0
    client = JobClient(address)
    if stop is not None:
        was_running = client.stop_job(stop)
        print_result(
            f"Stopped {stop}." if was_running else f"{stop} had ended.",
            id=stop,
            stopped=was_running,
        )
        return 0
    job_id = submit_job(client, job) if job else str(attach)
    command = shlex.join(["tipray", "submit", "--address", client.address])
    if job:
        print_message(f"Submitted {job_id}. To follow it: {command} --attach {job_id}")
    if detach:
        print_result(job_id, id=job_id)
        return 0
    write_log = partial(print, end="", flush=True, file=sys.stderr if as_json else sys.stdout)
    try:
        status = client.stream_logs(job_id, write_log)
    except KeyboardInterrupt:
        print_message(f"\nThe job is still running. To stop it: {command} --stop {job_id}")
        return EXIT_INTERRUPTED
    if as_json:
        print_json({"id": job_id, "status": status})
    return status
