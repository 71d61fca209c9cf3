"""Measure the wall-clock time, CPU time and memory of calls and of commands."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import psutil

TIPRAY_COMMAND = [sys.executable, "-m", "tipray"]
MEMORY_POLL_SECONDS = 0.02

Clock = Callable[[], float]


class CommandUsage(NamedTuple):
    """The resources that a command used."""

    seconds: float
    peak_memory_gb: float  # resident, of the command's main process
    cpu_seconds: float  # of that process and of the descendants that it waited for


def time_call[T](function: Callable[[], T], clock: Clock = time.perf_counter) -> tuple[T, float]:
    """Return the result of `function` and its seconds on `clock`."""
    start = clock()
    return function(), clock() - start


def measure_min_seconds(
    function: Callable[[], object], repeat_count: int = 3, clock: Clock = time.perf_counter
) -> float:
    """Return the seconds on `clock` of the fastest of `repeat_count` calls."""
    return min(time_call(function, clock)[1] for _ in range(repeat_count))


def time_command(*command: object, **popen_options: Any) -> CommandUsage:
    """Run `command` without its standard output, and raise if its exit status is not 0."""
    arguments, peak_bytes = list(map(str, command)), 0
    start, start_cpu = time.perf_counter(), _get_child_cpu_seconds()
    with psutil.Popen(arguments, stdout=subprocess.DEVNULL, **popen_options) as process:
        while True:
            with suppress(psutil.Error):
                peak_bytes = max(peak_bytes, process.memory_info().rss)
            with suppress(psutil.TimeoutExpired):
                if status := process.wait(MEMORY_POLL_SECONDS):
                    raise subprocess.CalledProcessError(status, arguments)
                break
    seconds, cpu_seconds = time.perf_counter() - start, _get_child_cpu_seconds() - start_cpu
    return CommandUsage(seconds, peak_bytes / 1e9, cpu_seconds)


def time_tipray(*arguments: object, **popen_options: Any) -> CommandUsage:
    """Run ``tipray`` with `arguments` in a new process."""
    return time_command(*TIPRAY_COMMAND, *arguments, **popen_options)


def _get_child_cpu_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system
