"""Connect to a Ray cluster, or start an embedded one that uses only the loopback interface."""

import logging
import os
import secrets
import signal
import site
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from tipray.core.concurrency import get_core_count
from tipray.core.errors import TiprayError, summarize_error
from tipray.core.options import Compute
from tipray.core.overrides import override_attributes, override_environment
from tipray.engine import head
from tipray.filesystem.location import Location

MAX_TEMP_DIRECTORY_LENGTH = 20  # a Unix socket's whole path must fit in about 100 bytes
LOG_TAIL_BYTES = 1 << 14


@contextmanager
def connect_to_ray(compute: Compute, log_location: Location | None) -> Iterator[None]:
    """Connect for the duration of the block. An existing connection is reused and left open."""
    with ExitStack() as stack:
        log_file = stack.enter_context(_open_log_file(log_location))
        should_initialize = not is_ray_initialized()
        address = compute.address or os.environ.get("RAY_ADDRESS", "local")
        if should_initialize and address == "local":
            address = stack.enter_context(_start_embedded_ray(log_file))
        import ray
        import ray.data

        stack.enter_context(_redirect_ray_logging(log_file))
        if should_initialize:
            stack.callback(ray.shutdown)
            _init_ray(address, log_file)
            stack.enter_context(_redirect_ray_logging(log_file))  # ray.init resets the handlers
        yield


def _init_ray(address: str, log_file: IO[str]) -> None:
    """Call ``ray.init``, with its native messages in `log_file` and without its SIGTERM handler."""
    import ray

    sigterm_handler, standard_error = signal.getsignal(signal.SIGTERM), os.dup(2)
    os.dup2(log_file.fileno(), 2)
    try:
        with override_environment({"RAY_BACKEND_LOG_LEVEL": "fatal"}):
            ray.init(address, log_to_driver=False, configure_logging=False)
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise TiprayError(
            f"cannot connect to Ray at {address}: {summarize_error(error)}"
        ) from error
    finally:
        os.dup2(standard_error, 2)
        os.close(standard_error)
        with suppress(ValueError, TypeError):  # not the main thread, or not a Python handler
            signal.signal(signal.SIGTERM, sigterm_handler)


def is_ray_initialized() -> bool:
    """Return whether this process is connected to Ray, without importing it."""
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def is_single_machine() -> bool:
    """Return whether every node of the connected cluster is this machine."""
    import socket

    import ray

    return {node["NodeManagerHostname"] for node in ray.nodes()} == {socket.gethostname()}


@contextmanager
def _start_embedded_ray(log_file: IO[str]) -> Iterator[str]:
    is_short = len(tempfile.gettempdir()) <= MAX_TEMP_DIRECTORY_LENGTH
    directory = Path(tempfile.mkdtemp(prefix="tipray", dir=None if is_short else "/tmp"))
    (directory / "ray_bootstrap_config.yaml").write_text("{}")
    settings = head.OFFLINE_ENVIRONMENT | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
    home_settings = {
        "HOME": str(directory),
        head.REAL_HOME_VARIABLE: os.path.expanduser("~"),
        "PYTHONUSERBASE": site.getuserbase(),
    }
    process = subprocess.Popen(
        [sys.executable, "-m", head.__name__, str(directory), str(get_core_count())],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=log_file,
        env=os.environ | settings | home_settings,
        start_new_session=True,
        text=True,
    )
    with process, _apply_driver_settings(settings):
        import ray.data  # noqa: F401 (a slow import, overlapped with the start of the head)

        assert process.stdout is not None
        if not (address := process.stdout.readline().strip()):
            raise TiprayError(f"the embedded Ray did not start: see {log_file.name}")
        try:
            yield address
        finally:
            _copy_worker_errors(directory, log_file)


@contextmanager
def _apply_driver_settings(settings: dict[str, str]) -> Iterator[None]:
    """Apply `settings` to this process's Ray within the block.

    Ray reads them once, and has no public way to reload them if the caller imported it earlier.
    These private names are why pyproject.toml has an upper bound on Ray's version.
    """
    from ray import _raylet
    from ray._private import ray_constants

    def reload_settings() -> None:
        _raylet.Config.initialize("")
        _raylet.AuthenticationTokenLoader.instance().reset_cache()

    constants: dict[str, Any] = {
        "ENABLE_RAY_CLUSTER": False,
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": False,
    }
    try:
        with override_environment(settings), override_attributes(ray_constants, **constants):
            reload_settings()
            yield
    finally:
        reload_settings()


def _copy_worker_errors(directory: Path, log_file: IO[str]) -> None:
    for path in sorted(directory.glob("session_latest/logs/worker-*.err")):
        with suppress(OSError):
            log_file.write(path.read_bytes()[-LOG_TAIL_BYTES:].decode(errors="replace"))


@contextmanager
def _open_log_file(log_location: Location | None) -> Iterator[IO[Any]]:
    if log_location and log_location.is_local:
        with open(log_location.path, "a", buffering=1) as file:
            yield file
        return
    with tempfile.NamedTemporaryFile("a", buffering=1, prefix="tipray-", suffix=".log") as file:
        try:
            yield file
        finally:
            if log_location:
                log_location.write_bytes(Path(file.name).read_bytes())


@contextmanager
def _redirect_ray_logging(log_file: IO[str]) -> Iterator[None]:
    handler = logging.StreamHandler(log_file)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    with ExitStack() as stack, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"ray\.")
        for name in ("ray", "ray.data"):
            logger = logging.getLogger(name)
            stack.enter_context(override_attributes(logger, handlers=[handler], propagate=False))
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.INFO)
        yield
