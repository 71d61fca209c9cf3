"""An exclusive write lock on a directory, which a killed process does not leave stale."""

import fcntl
import os
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from tipray.core.errors import TiprayError
from tipray.filesystem.location import Location

LOCK_FILE = ".lock"
HEARTBEAT_SECONDS = 2.0
MAX_MISSED_HEARTBEATS = 4
_leases: dict[Location, Location] = {}


def lock_directory(directory: Location) -> AbstractContextManager[None]:
    """Return a context manager that holds the lock, or raises if another process holds it."""
    return _acquire_file_lock(directory) if directory.is_local else _acquire_lease(directory)


def check_lease_held(directory: Location) -> None:
    """Raise if the lease on `directory` expired and another process acquired it."""
    if (lease_file := _leases.get(directory)) and not lease_file.is_file():
        timeout = HEARTBEAT_SECONDS * MAX_MISSED_HEARTBEATS
        raise TiprayError(
            f"the lease on {directory} expired after {timeout:g} s without a heartbeat, and "
            "another tipray command took over"
        )


def _create_locked_error(directory: Location) -> TiprayError:
    return TiprayError(f"another tipray command is writing to {directory}")


@contextmanager
def _acquire_file_lock(directory: Location) -> Iterator[None]:
    os.makedirs(directory.path, exist_ok=True)
    with open((directory / LOCK_FILE).path, "w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _create_locked_error(directory) from None
        yield


@contextmanager
def _acquire_lease(directory: Location) -> Iterator[None]:
    """Hold a lease on `directory` in an object store, which has no file locks.

    Each writer creates a lease file and then lists those of other writers. A holder rewrites its
    file on every heartbeat, so a file that does not change belongs to a terminated process.
    """
    lease_file = directory / f"{LOCK_FILE}-{uuid.uuid4().hex}"
    released = threading.Event()

    def send_heartbeats() -> None:
        while not released.wait(HEARTBEAT_SECONDS):
            with suppress(OSError, TiprayError):
                check_lease_held(directory)
                lease_file.write_bytes(uuid.uuid4().bytes)

    def read_other_heartbeats() -> dict[str, bytes]:
        heartbeats = {}
        for name in directory.list_names():
            if name.startswith(LOCK_FILE) and name != lease_file.name:
                with suppress(FileNotFoundError):
                    heartbeats[name] = (directory / name).read_bytes()
        return heartbeats

    lease_file.write_bytes(b"new")
    heartbeat_thread = threading.Thread(target=send_heartbeats, daemon=True)
    heartbeat_thread.start()
    try:
        if heartbeats := read_other_heartbeats():
            for _ in range(MAX_MISSED_HEARTBEATS):
                time.sleep(HEARTBEAT_SECONDS)
                if read_other_heartbeats() != heartbeats:
                    raise _create_locked_error(directory)
            for name in heartbeats:
                (directory / name).remove()
        _leases[directory] = lease_file
        yield
    finally:
        released.set()
        heartbeat_thread.join()
        if _leases.get(directory) == lease_file:
            del _leases[directory]
        lease_file.remove()
