import multiprocessing
import os
import time
from contextlib import closing

import pytest

from tipray.engine.worker_pool import WorkerLostError, WorkerPool


def handle_request(request, shared_memory):
    if request == "crash":
        os._exit(70)
    time.sleep(600 * (request == "hang"))
    if request == "raise":
        raise KeyError("expected")
    shared_memory[:2] = b"ok"
    return os.getpid()


@pytest.fixture
def worker():
    with closing(WorkerPool(handle_request, 1, 1, 4096)) as pool, pool.acquire_worker() as worker:
        yield worker


@pytest.mark.parametrize(("request_name", "message"), [("crash", "crashed"), ("hang", "hung")])
def test_lost_worker_is_replaced(worker, request_name, message):
    first_pid = worker.call("pid")
    with pytest.raises(WorkerLostError, match=message):
        worker.call(request_name)
    assert worker.call("pid") not in (first_pid, os.getpid())
    assert worker.shared_memory[:2] == b"ok"


def test_exception_is_raised_in_the_caller_and_keeps_the_worker(worker):
    pid = worker.call("pid")
    with pytest.raises(KeyError, match="expected"):
        worker.call("raise")
    assert worker.call("pid") == pid


def test_daemonic_process_can_start_workers(monkeypatch):
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    with closing(WorkerPool(handle_request, 1, 5, 4096)) as pool, pool.acquire_worker() as worker:
        assert worker.call("pid") != os.getpid()
    assert multiprocessing.current_process().daemon
