"""Inference from an object store, and recovery from killed processes."""

import itertools
import os
import random
import shutil
import tarfile
from pathlib import Path

import psutil
from cyclopts import App

from benchmarks.support.directories import create_scratch_directory, get_data_path
from benchmarks.support.timing import time_tipray
from tests.support.fault_injection import KILL_TARGETS, FaultInjectionCluster
from tests.support.s3 import S3Server

IMAGES_PER_TAR = 250
MODEL_SOURCE = """
import tipray, torch, torchvision

def load():
    torch.manual_seed(0)  # speed does not depend on the weights, so none are downloaded
    preprocess = torchvision.models.ResNet18_Weights.DEFAULT.transforms()
    return tipray.Model(torchvision.models.resnet18(), preprocess=preprocess)
"""

app = App(name="clusters")


def write_pools(sources: list[Path], image_count: int, directory: Path) -> None:
    """Write `image_count` copies of `sources` to `directory`, as files and as tar archives."""
    for name in ("files", "tars"):
        (directory / name).mkdir(parents=True)
    copies = [
        source.copy(directory / "files" / f"{index:06}.jpg")
        for index, source in zip(range(image_count), itertools.cycle(sources))
    ]
    for start in range(0, image_count, IMAGES_PER_TAR):
        with tarfile.open(directory / "tars" / f"{start:06}.tar", "w") as archive:
            for file in copies[start : start + IMAGES_PER_TAR]:
                archive.add(file, file.name)


def get_server_cpu_seconds(server: S3Server) -> float:
    """Return the CPU time of the S3 server, which is the only child process, and of its proxy."""
    times = psutil.Process().children()[0].cpu_times()
    return times.user + times.system + server.proxy.get_cpu_seconds()


@app.command(name="object-store")
def time_object_store(*, image_count: int = 2000, delay_seconds: float = 0.05) -> None:
    """Score JPEGs with ResNet-18 from S3, and from a local directory.

    Needs SeaweedFS's `weed` on PATH. Each time is for a whole `tipray score`. The server and its
    proxy run on this machine, so their CPU time counts against S3.

    Parameters
    ----------
    image_count
        The size of the pool, which repeats the images of DATA/imagenet.
    delay_seconds
        The latency added to each request.
    """
    sources = sorted(get_data_path("imagenet").rglob("*.JPEG"))
    with create_scratch_directory() as directory, S3Server() as server:
        pools, model, run = directory / "pools", directory / "random_resnet.py", directory / "run"
        write_pools(sources, image_count, pools)
        model.write_text(MODEL_SOURCE)
        uri = server.upload(pools)
        server.proxy.delay = delay_seconds
        options = ["--model", f"{model}:load", "--method", "gini", "--out", run]
        environment = os.environ | server.environment
        time_tipray("score", pools / "files", *options, "--limit", 8)  # warms the caches
        local_rate = None
        for name, pool in {
            "local files": pools / "files",
            "S3 files": f"{uri}/files",
            "S3 tars": f"{uri}/tars",
        }.items():
            shutil.rmtree(run)
            server_start = get_server_cpu_seconds(server)
            usage = time_tipray("score", pool, *options, env=environment)
            server_seconds = get_server_cpu_seconds(server) - server_start
            rate = image_count / usage.seconds
            local_rate = local_rate or rate
            print(
                f"{name}: {rate:.1f} images/s, {rate / local_rate:.0%}; CPU time an image: "
                f"tipray {1000 * usage.cpu_seconds / image_count:.1f} ms, "
                f"server {1000 * server_seconds / image_count:.1f} ms",
                flush=True,
            )


@app.command(name="kills")
def inject_faults(*, run_count: int = 4, kills_per_run: int = 5, image_count: int = 1280) -> None:
    """Kill actors, nodes and the driver at seeded random times, on a head and two worker nodes.

    Each run must end with the ranking of an uninterrupted run, and may repeat only the shards
    that were in flight.
    """
    with (
        create_scratch_directory() as directory,
        FaultInjectionCluster(directory, image_count) as cluster,
    ):
        for seed in range(run_count):
            rng = random.Random(seed)
            targets = rng.sample(KILL_TARGETS * 2, kills_per_run)
            repeated_count = cluster.score_with_faults(targets, rng, f"run-{seed}")
            print(f"{', '.join(targets)}: the same ranking, {repeated_count} images repeated")
