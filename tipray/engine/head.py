"""The embedded Ray, run in a separate process that cannot outlive the driver.

Run as a program, it starts Ray, writes its address to standard output, and waits. When standard
input closes, which any exit of the driver causes, it kills its session and removes its files.

Ray requests cloud-metadata addresses unless HOME contains ray_bootstrap_config.yaml, so this
process gets a private HOME with an empty one. Workers switch back to the real HOME.
"""

import os
import shutil
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import IO

REAL_HOME_VARIABLE = "TIPRAY_REAL_HOME"
# The driver needs these too. The last two bind to loopback and disable the `uv run` upload.
OFFLINE_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_worker_niceness": "0",  # otherwise any busy process starves the workers
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
MAX_OBJECT_STORE_BYTES = 1 << 30  # workers read and write their own shards


def exit_with_driver(directory: Path) -> IO[str]:
    """Kill this session and remove `directory` once standard input closes.

    Returns the original standard output. File descriptor 1 is redirected to standard error.
    """
    import psutil

    def clean_up_when_driver_ends() -> None:
        try:
            os.read(0, 1)
            # A killed process's children are reparented, but stay in this session.
            while pids := [pid for pid in psutil.pids() if is_session_member(pid)]:
                for pid in pids:
                    with suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
                time.sleep(0.02)
            shutil.rmtree(directory, ignore_errors=True)
        finally:
            os._exit(0)

    def is_session_member(pid: int) -> bool:
        with suppress(OSError, psutil.Error):
            in_session = pid != os.getpid() and os.getsid(pid) == os.getpid()
            return in_session and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        return False

    driver_pipe = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    threading.Thread(target=clean_up_when_driver_ends).start()
    return driver_pipe


def main(directory: Path, core_count: int) -> None:
    """Start Ray with its files in `directory`, print its address, and block."""
    with exit_with_driver(directory) as driver_pipe:
        import psutil
        import ray

        context = ray.init(
            address="local",
            num_cpus=core_count,
            include_dashboard=False,
            log_to_driver=False,
            object_store_memory=min(psutil.virtual_memory().total // 8, MAX_OBJECT_STORE_BYTES),
            _temp_dir=str(directory),
        )
        print(context.address_info["gcs_address"], file=driver_pipe)
    threading.Event().wait()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
