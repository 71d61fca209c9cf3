"""Run the command line as a subprocess, and find its descendants."""

import os
import subprocess
import sys
import time
import uuid
from contextlib import suppress

import psutil


class CommandProcess(subprocess.Popen):
    """A tipray process whose descendants all inherit `tag` in their environment."""

    def __init__(self, *arguments, **environment):
        self.tag = uuid.uuid4().hex
        # Without SPT_NOENV, Ray's process titles overwrite the environment.
        environment |= {"TIPRAY_TEST_TAG": self.tag, "SPT_NOENV": "1"}
        super().__init__(
            [sys.executable, "-m", "tipray", *map(str, arguments)],
            env=os.environ | {name: str(value) for name, value in environment.items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    def find_processes(self):
        processes = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("TIPRAY_TEST_TAG") == self.tag:
                    processes.append(process)
        return processes

    def wait_for_exit(self, timeout=240):
        """Return the exit status and combined output."""
        try:
            output = self.communicate(timeout=timeout)[0]
        finally:
            self.kill()
        return self.returncode, output

    def wait_until(self, condition, timeout=180):
        deadline = time.monotonic() + timeout
        while not condition():
            assert self.poll() is None, self.stdout.read()
            assert time.monotonic() < deadline, "timed out"
            time.sleep(0.02)

    def find_orphaned_processes(self, timeout=20):
        deadline = time.monotonic() + timeout
        while (processes := self.find_processes()) and time.monotonic() < deadline:
            time.sleep(0.1)
        return processes


def get_part_mtimes(run_directory):
    """Return the modification time of each committed part, by file name."""
    return {
        path.name: path.stat().st_mtime_ns for path in run_directory.glob("outputs/part-*.parquet")
    }
