"""Worker processes with a timeout: the one mechanism that survives a crash or a hang."""

import gc
import mmap
import multiprocessing
import os
import queue
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from tipray.core.errors import TiprayError

PARENT_POLL_SECONDS = 0.2
type Handler = Callable[[Any, mmap.mmap | None], Any]
# Held while a child's end of its pipe is open here, so that no sibling inherits it.
_start_lock = threading.Lock()


class WorkerLostError(Exception):
    """A request crashed its worker or timed out. The message completes "the input ..."."""


class Worker:
    """A process that calls ``handler(request, shared_memory)``, and is restarted when lost."""

    def __init__(
        self, handler: Handler, timeout: float, shared_byte_count: int, may_fork: bool
    ) -> None:
        self.handler, self.timeout, self.may_fork = handler, timeout, may_fork
        self.shared_memory = None
        if shared_byte_count:
            flags = mmap.MAP_SHARED | mmap.MAP_NORESERVE  # only written pages take memory
            self.shared_memory = mmap.mmap(-1, shared_byte_count, flags)
        self.is_closed = self._is_ready = False
        self._connection: Any = None
        self._start_process()

    def call(self, request: Any) -> Any:
        """Return the handler's result, raise its exception, or raise ``WorkerLostError``."""
        self._wait_until_ready()
        try:
            self._connection.send(request)
            if not self._connection.poll(self.timeout):
                raise WorkerLostError(f"hung its worker for {self.timeout:.0f} s")
            result = self._connection.recv()
        except (WorkerLostError, EOFError, OSError) as error:
            self._restart_process()
            if isinstance(error, WorkerLostError):
                raise
            raise WorkerLostError("crashed its worker") from None
        if isinstance(result, Exception):
            raise result
        return result

    def kill(self) -> None:
        """Send SIGKILL to the process, without waiting for it."""
        with suppress(ProcessLookupError):
            if self.process.is_alive():
                os.kill(self.process.pid, signal.SIGKILL)

    def _wait_until_ready(self) -> None:
        try:
            self._is_ready = self._is_ready or self._connection.recv()
        except (EOFError, OSError) as error:
            raise TiprayError("a worker process exited while it was loading the model") from error

    def _restart_process(self) -> None:
        self.kill()
        self.process.join()
        self._connection.close()
        self._start_process()

    def _start_process(self) -> None:
        context, parent = _get_process_context(self.may_fork), multiprocessing.current_process()
        # A child runs only the handler, which takes none of the locks of other threads.
        with _start_lock, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            if self.is_closed:
                raise TiprayError("the worker pool is closed")
            self._is_ready = False
            self._connection, child_connection = context.Pipe()
            arguments = (self.handler, self.shared_memory, child_connection, os.getpid())
            self.process = context.Process(target=_serve_requests, args=arguments, daemon=True)
            # multiprocessing refuses children to a daemon. These exit with their parent anyway.
            is_daemon, parent.daemon = parent.daemon, False
            try:
                with child_connection:
                    self.process.start()
            finally:
                parent.daemon = is_daemon


class WorkerPool:
    """`worker_count` workers that any thread may use. Shared memory requires Linux."""

    def __init__(
        self,
        handler: Handler,
        worker_count: int,
        timeout: float,
        shared_byte_count: int = 0,
        may_fork: bool = True,
    ) -> None:
        self._workers = [
            Worker(handler, timeout, shared_byte_count, may_fork) for _ in range(worker_count)
        ]
        self._idle_workers: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for worker in self._workers:
            self._idle_workers.put(worker)

    @contextmanager
    def acquire_worker(self) -> Iterator[Worker]:
        """Reserve a worker, and with it the content of its shared memory."""
        worker = self._idle_workers.get()
        try:
            yield worker
        finally:
            self._idle_workers.put(worker)

    def close(self) -> None:
        """Kill the workers. Calls in progress raise ``TiprayError``."""
        with _start_lock:
            for worker in self._workers:
                worker.is_closed = True
                worker.kill()
        for worker in self._workers:
            worker.process.join()


def _get_process_context(may_fork: bool) -> Any:
    """Return fork, which shares the loaded model, if `may_fork`. It is never safe on macOS."""
    if may_fork and sys.platform == "linux":
        return multiprocessing.get_context("fork")
    from joblib.externals.loky.backend import get_context

    return get_context("loky")


def _exit_with_parent(parent_pid: int) -> None:
    while os.getppid() == parent_pid:
        time.sleep(PARENT_POLL_SECONDS)
    os._exit(1)


def _serve_requests(
    handler: Handler, shared_memory: mmap.mmap | None, connection: Any, parent_pid: int
) -> None:
    gc.freeze()  # collecting the parent's CUDA tensors would call the driver
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, args=(parent_pid,), daemon=True).start()
    connection.send(True)
    while True:
        request = connection.recv()
        try:
            connection.send(handler(request, shared_memory))
        except Exception as error:
            connection.send(error)
