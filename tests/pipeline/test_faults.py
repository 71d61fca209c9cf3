import errno
import os
import shutil

import psutil
import pytest

import tipray
from tests.support import colour_model
from tests.support.commands import CommandProcess, get_part_mtimes
from tests.support.synthetic_data import make_colour_image
from tipray import Compute, ModelSpec, TiprayError
from tipray.filesystem.location import Location
from tipray.store.manifest import lock_output_directory


def add_image(path, width):
    make_colour_image(0, 0).resize((width, 20)).save(path)


@pytest.mark.parametrize("ray_options", [[], ["--address", "local"]], ids=["in-process", "on Ray"])
def test_an_input_that_crashes_or_hangs_its_worker_is_isolated(
    ray_options, colour_pool, colour_spec, tmp_path
):
    add_image(colour_pool / "red" / "crash.png", colour_model.CRASH_WIDTH)
    add_image(colour_pool / "red" / "raise.png", colour_model.RAISE_WIDTH)
    expected = {
        "red/crash.png": "it crashed its worker",
        "red/raise.png": "preprocessing failed: too narrow",
    }
    if not ray_options:
        add_image(colour_pool / "red" / "a hang.png", colour_model.HANG_WIDTH)
        expected["red/a hang.png"] = "it hung its worker for 3 s"
    spec = colour_spec.replace(":load", ":load_with_faults")
    options = ["--input-timeout", 3, "--actors", 1, *ray_options]
    command = CommandProcess(
        "score", colour_pool, "--model", spec, *options, "--out", tmp_path / "run"
    )
    status, output = command.wait_for_exit()
    assert status == 0, output
    run = tipray.Run.open(tmp_path / "run")
    assert dict(zip(*run.failed().to_pydict().values(), strict=True)) == expected
    assert run.facts.ranked == 90
    assert command.find_orphaned_processes() == []


@pytest.fixture
def simulate_full_disk(monkeypatch):
    """Return a function that makes every write to a path containing `name` fail with ENOSPC."""
    rename = os.replace

    def fail_on(name):
        def replace(source, target):
            if name in str(target):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            rename(source, target)

        monkeypatch.setattr(os, "replace", replace if name else rename)

    return fail_on


@pytest.fixture
def interrupted_run(colour_pool, colour_spec, tmp_path, simulate_full_disk):
    """Return a run that stopped before its last shard, and a function that resumes it."""
    out = tmp_path / "run"

    def resume(model=colour_spec, **options):
        return tipray.score(colour_pool, model=model, out=out, compute=Compute(actors=1), **options)

    simulate_full_disk("part-000002")
    with pytest.raises(TiprayError, match="No space left"):
        resume()
    simulate_full_disk(None)
    return out, resume


def test_a_full_disk_loses_nothing(interrupted_run, colour_pool, colour_spec):
    out, resume = interrupted_run
    before = get_part_mtimes(out)
    assert len(before) == 2
    assert not (out / "ranking.parquet").exists()
    for unfinished in (out, out / "outputs"):
        with pytest.raises(TiprayError, match="unfinished"):
            tipray.score(unfinished)
    assert resume().ranking().equals(tipray.score(colour_pool, model=colour_spec).ranking())
    assert before.items() < get_part_mtimes(out).items()
    assert not list(out.rglob("*.tmp")) + list(out.rglob("_work"))


def test_changed_files_are_redone_and_new_ones_reported(interrupted_run, colour_pool, caplog):
    out, resume = interrupted_run
    before = get_part_mtimes(out)
    make_colour_image(0, 0).save(colour_pool / "blue" / "0002.png")
    (colour_pool / "blue" / "0005.png").unlink()
    shutil.copy(colour_pool / "blue" / "0008.png", colour_pool / "blue" / "00 new.png")
    run = resume()
    assert "1 files arrived" in caplog.text
    assert len(before.items() & get_part_mtimes(out).items()) == 1
    assert run.failed().to_pylist() == [
        {"id": "blue/0005.png", "reason": "the file does not exist"}
    ]
    assert {"id": "blue/0002.png", "class_name": "red"} in run.ranking(
        columns=["id", "class_name"]
    ).to_pylist()
    assert (resume(overwrite=True).facts.ranked, run.facts.ranked) == (90, 89)


@pytest.mark.parametrize("change", ["weights", "preprocessing"])
def test_results_of_another_model_are_never_mixed_in(
    change, interrupted_run, colour_pool, colour_spec
):
    out, resume = interrupted_run
    before = get_part_mtimes(out)
    other = colour_spec.replace(":load", ":load_with_other_weights")
    model = other if change == "weights" else ModelSpec(colour_spec, mean="0.3")
    assert resume(model).ranking().equals(tipray.score(colour_pool, model=model).ranking())
    assert not before.keys() & get_part_mtimes(out).keys()


def test_a_second_command_on_one_run_is_refused(interrupted_run):
    out, resume = interrupted_run
    with (
        lock_output_directory(Location.parse(out), "run", False),
        pytest.raises(TiprayError, match="another tipray"),
    ):
        resume()


def test_too_little_space_is_refused_before_the_work(
    colour_pool, colour_spec, tmp_path, monkeypatch
):
    usage = shutil.disk_usage(tmp_path)._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(TiprayError, match="GB free"):
        tipray.score(colour_pool, model=colour_spec, out=tmp_path / "run")
    assert not get_part_mtimes(tmp_path / "run")


@pytest.mark.parametrize("gpus", [0, pytest.param(1, marks=pytest.mark.gpu)])
def test_python_call_survives_an_input_that_crashes(gpus, colour_pool, colour_spec):
    add_image(colour_pool / "red" / "crash.png", colour_model.CRASH_WIDTH)
    children_before = set(psutil.Process().children())
    spec = colour_spec.replace(":load", ":load_with_faults")
    run = tipray.score(colour_pool, model=spec, compute=Compute(gpus=gpus))
    assert run.failed().to_pylist() == [{"id": "red/crash.png", "reason": "it crashed its worker"}]
    assert run.facts.ranked == 90
    assert set(psutil.Process().children()) <= children_before


def test_score_stops_when_every_input_crashes_its_worker(colour_pool, colour_spec):
    for path in sorted(colour_pool.rglob("*.png"))[1:]:
        add_image(path, colour_model.CRASH_WIDTH)
    with pytest.raises(TiprayError, match="consecutive inputs crashed its worker"):
        tipray.score(colour_pool, model=colour_spec.replace(":load", ":load_with_faults"))
