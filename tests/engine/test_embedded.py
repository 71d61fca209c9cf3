import ipaddress
import os
import signal
import time
from contextlib import suppress
from unittest.mock import patch

import numpy as np
import psutil
import pytest

import tipray
from tests.support.commands import CommandProcess, get_part_mtimes
from tests.support.synthetic_data import (
    make_colour_image,
    make_labelled_logits,
    write_colour_images,
)
from tipray import Compute, TiprayError
from tipray.cli.application import run_command
from tipray.engine.executor import Executor
from tipray.engine.resources import ActorResources


def get_socket_addresses(command):
    addresses = set()
    for process in command.find_processes():
        with suppress(psutil.Error):
            for connection in process.net_connections():
                addresses |= {end.ip for end in (connection.laddr, connection.raddr) if end}
    return {
        getattr(address := ipaddress.ip_address(item), "ipv4_mapped", None) or address
        for item in addresses
    }


def test_embedded_ray_uses_loopback_and_resumes_after_sigint(colour_spec, tmp_path):
    write_colour_images(tmp_path / "pool", 300)
    (home := tmp_path / "home").mkdir()
    spec, out = colour_spec.replace(":load", ":load_with_delay"), tmp_path / "run"
    arguments = ["score", tmp_path / "pool", "--model", spec, "--method", "gini", "--out", out]
    command = CommandProcess(*arguments, "--address", "local", HOME=home)
    command.wait_until(lambda: get_part_mtimes(out))
    addresses = get_socket_addresses(command)
    (head,) = (item for item in command.find_processes() if "tipray.engine.head" in item.cmdline())
    private_home = head.environ()["HOME"]
    had_launcher_file = os.path.exists(f"{private_home}/ray_bootstrap_config.yaml")
    os.killpg(command.pid, signal.SIGINT)
    status, output = command.wait_for_exit()

    assert addresses
    assert all(address.is_loopback for address in addresses)
    assert had_launcher_file  # this file stops Ray from requesting cloud-metadata addresses
    assert (status, output.splitlines()[-1][:19]) == (130, "tipray: interrupted")
    assert "Traceback" not in output
    assert command.find_processes() == []
    assert not os.path.exists(private_home)
    assert not [path for path in home.rglob("*") if "ray" in path.name]

    part_mtimes = get_part_mtimes(out)
    assert run_command([*map(str, arguments), "--actors", "8"]) == 0
    assert part_mtimes.items() < get_part_mtimes(out).items()
    expected = tipray.score(tmp_path / "pool", model=colour_spec, method="gini").ranking()
    assert tipray.Run.open(out).ranking()["id"].equals(expected["id"])


def test_killed_driver_leaves_no_process(tmp_path):
    np.save(tmp_path / "pool.npy", make_labelled_logits(100)[0])
    command = CommandProcess(
        "score", tmp_path / "pool.npy", "--address", "local", "--out", tmp_path / "run"
    )
    command.wait_until(lambda: len(command.find_processes()) > 4)
    command.kill()
    assert command.find_orphaned_processes() == []
    command.wait_for_exit()


@pytest.fixture(scope="module")
def ray():
    """Start an embedded Ray that reports one GPU, which Ray does not verify."""
    one_gpu = patch.dict(os.environ, RAY_OVERRIDE_RESOURCES='{"GPU": 1}')
    with one_gpu, Executor(Compute(address="local")) as executor:
        executor.connect()
        import ray

        yield ray


def test_actors_use_real_home_and_propagate_errors(ray):
    def get_home(item):
        if item:
            raise TiprayError("one line")
        return os.path.expanduser("~")

    with Executor(Compute(address="local")) as executor:
        results = executor.map_on_actors(get_home, [0, 1], ActorResources(1))
        assert next(results) == os.path.expanduser("~")
        with pytest.raises(TiprayError, match=r"^one line$"):
            next(results)
    assert ray.is_initialized()  # the fixture owns the connection


def test_actors_can_hold_a_gpu(ray):
    with Executor(Compute(address="local")) as executor:
        results = executor.map_on_actors(
            lambda item: (item, os.environ["CUDA_VISIBLE_DEVICES"]),
            [0, 1, 2],
            ActorResources(1, 1, 0.5, 2),
        )
        assert sorted(results) == [(0, "0"), (1, "0"), (2, "0")]


def test_task_may_outlast_no_progress_timeout_of_ray_data(ray, monkeypatch):
    context = ray.data.DataContext.get_current()
    monkeypatch.setattr(context, "execution_no_progress_timeout_s", 0.2)
    with Executor(Compute(address="local")) as executor:
        assert list(executor.map_on_actors(time.sleep, [1], ActorResources(1))) == [None]
    assert context.execution_no_progress_timeout_s == 0.2


def test_task_that_always_crashes_its_actor_raises_after_bounded_retries(ray, tmp_path):
    def crash(directory):
        (directory / str(os.getpid())).touch()
        os._exit(70)

    with (
        Executor(Compute(address="local")) as executor,
        pytest.raises(TiprayError, match="crashed its actor 3 times"),
    ):
        list(executor.map_on_actors(crash, [tmp_path], ActorResources(1)))
    assert len(list(tmp_path.iterdir())) == 3


def test_attempts_on_lost_nodes_do_not_count_as_crashes(ray, monkeypatch):
    from tipray.engine.actors import MAX_CRASHES_PER_ITEM, _record_attempt

    with monkeypatch.context() as patched:
        patched.setattr(type(ray.get_runtime_context()), "get_node_id", lambda _: "lost node")
        for _ in range(5 * MAX_CRASHES_PER_ITEM):
            _record_attempt("key")
    for _ in range(MAX_CRASHES_PER_ITEM):
        _record_attempt("key")
    with pytest.raises(TiprayError, match="crashed its actor"):
        _record_attempt("key")


def test_ray_dataset_of_outputs_matches_arrays(ray):
    logits, labels = make_labelled_logits(300)
    rows = [{"logits": row, "labels": label} for row, label in zip(logits, labels, strict=True)]
    dataset = ray.data.from_items(rows, override_num_blocks=3)
    run = tipray.score(
        dataset, tipray.fit(dataset), method="deepfpc", compute=Compute(address="local")
    )
    arrays = tipray.Outputs(logits, labels=labels)
    assert run.ranking().equals(
        tipray.score(arrays, tipray.fit(arrays), method="deepfpc").ranking()
    )


def test_ray_dataset_of_decoded_images_is_scored(ray, colour_spec):
    rows = [
        {"image": np.asarray(make_colour_image(index % 3, index)), "id": f"#{index}"}
        for index in range(20)
    ]
    run = tipray.score(ray.data.from_items(rows, override_num_blocks=2), model=colour_spec)
    assert run.evaluate({f"#{index}": index % 3 for index in range(20)}).accuracy > 0.7
