"""A submitted job's entry point: check every path, then run the steps in order."""

import json
import os
import subprocess
import sys
import uuid
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from itertools import filterfalse
from pathlib import Path

from tipray.cli.jobs.steps import Step, is_relative_path
from tipray.cli.messages import log_to_standard_error
from tipray.core.errors import TiprayError
from tipray.core.fingerprint import compute_fingerprint
from tipray.core.logging import get_logger
from tipray.core.options import Compute
from tipray.engine.executor import Executor
from tipray.filesystem.location import WILDCARD_PATTERN, Location
from tipray.store.manifest import try_read_manifest

logger = get_logger("tipray.cli.jobs.runner")  # `__name__` is "__main__" on a cluster


def run_steps(steps: Sequence[Step]) -> int:
    """Run `steps` until one fails, and return its exit status, or 0.

    Each step writes a marker file to its output directory, and the markers are removed when the
    last step succeeds. So an interrupted job resumes, and a finished one is never skipped.
    """
    job_fingerprint = compute_fingerprint([step.arguments for step in steps])
    markers: list[Location] = []
    for step_number, step in enumerate(steps, 1):
        logger.info(f"Step {step_number} of {len(steps)}: {step}")
        output = Location.parse(step.output_paths[0]) if step.output_paths else None
        marker = output and output / f".job-{job_fingerprint}-{step_number}"
        if (
            marker
            and marker.is_file()
            and marker.read_bytes() == _compute_manifest_digest(marker.parent)
        ):
            logger.info("An earlier attempt of this job finished this step.")
        elif status := subprocess.call([sys.executable, "-m", "tipray", *step.arguments]):
            return status if status > 0 else 128 - status
        elif marker and step_number < len(steps) and marker.parent.is_directory():
            marker.write_bytes(_compute_manifest_digest(marker.parent))
        markers += filter(None, [marker])
    for marker in filter(Location.is_file, markers):
        marker.remove()
    return 0


def _compute_manifest_digest(directory: Location) -> bytes:
    return compute_fingerprint(try_read_manifest(directory)).encode()


def check_paths(steps: Sequence[Step]) -> None:
    """Raise `TiprayError` unless all nodes share the inputs and output directories of `steps`."""
    locations: list[Location] = []
    outputs: list[Location] = []
    for step in steps:
        shared_paths = filterfalse(is_relative_path, (*step.input_paths, *step.model_files))
        for location in map(Location.parse, shared_paths):
            if any(f"{location.path}/".startswith(f"{output.path}/") for output in outputs):
                continue
            if not (
                WILDCARD_PATTERN.search(location.path)
                or location.is_file()
                or location.is_directory()
            ):
                raise TiprayError(
                    f"the cluster's head cannot access {location}: if it exists, put it on a "
                    "shared file system or in an object store"
                )
            locations.append(location)
        outputs += map(Location.parse, step.output_paths)
    with Executor(Compute()) as executor, ExitStack() as probes:
        directories = {
            output.parent if output.suffix and not output.is_directory() else output
            for output in outputs
        }
        locations += [_write_probe_file(directory, probes) for directory in directories]
        executor.check_paths_visible(list(dict.fromkeys(locations)))


def _write_probe_file(directory: Location, stack: ExitStack) -> Location:
    """Write a uniquely named file, which other nodes find only if they share `directory`."""
    if directory.is_local and not directory.is_directory():
        stack.callback(_remove_if_empty, directory)
    probe = directory / f".shared-{uuid.uuid4().hex[:8]}"
    probe.write_bytes(b"")
    stack.callback(probe.remove)
    return probe


def _remove_if_empty(directory: Location) -> None:
    with suppress(OSError):
        os.rmdir(directory.path)


@log_to_standard_error()
def main(steps_file: str) -> int:
    try:
        steps = [Step.parse(arguments) for arguments in json.loads(Path(steps_file).read_text())]
        directory = os.getcwd()
        check_paths(steps)
        # Nodes on one machine each unpack the working directory again during the check.
        os.chdir(directory)
        return run_steps(steps)
    except (TiprayError, OSError) as error:
        logger.error("tipray: %s", error)
        return 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
