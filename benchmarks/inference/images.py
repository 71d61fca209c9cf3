"""Whole commands on ImageNet JPEGs: tipray against the loops in `baselines`."""

import itertools
import os
import shutil
import sys
from pathlib import Path

import pyarrow.parquet as pq

from benchmarks.support.directories import get_data_path, get_work_directory
from benchmarks.support.timing import measure_min_seconds, time_command, time_tipray

TIPRAY_OPTIONS = {
    "tipray": [],
    "tipray-no-evidence": ["--evidence-budget", "0"],
    "tipray-gini": ["--method", "gini"],
    "tipray-float32": ["--precision", "float32"],
    "tipray-ray": ["--address", "local"],
}
DIRECTORY_SIZE = 1000


def compare_image_pipelines(
    *,
    model: str = "resnet18.a1_in1k",
    image_count: int = 5000,
    sides: tuple[str, ...] = ("tipray", "dataloader", "forward"),
) -> None:
    """Print each side's seconds from process start to a ranking on disk, and the ratios.

    Parameters
    ----------
    model
        A timm model. Its monitor is fitted once on imagenet-val, and kept in the work directory.
    image_count
        The pool's size. Its files are hard links to those in imagenet.
    sides
        Any of tipray, tipray-no-evidence, tipray-gini, tipray-float32, tipray-ray, dataloader,
        nvimgcodec, ray-recipe and forward, the rate of tipray's fastest network on a ready batch.
    """
    work_directory, pool = get_work_directory("inference"), create_pool(image_count)
    monitor, run = work_directory / f"monitor-{model}", work_directory / "run"
    model_option, seconds = ["--model", f"timm:{model}"], {}
    if not (monitor / "_tipray.json").exists() and TIPRAY_OPTIONS.keys() & set(sides):
        validation = get_data_path("imagenet-val", "validation.parquet")
        timing = time_tipray("fit", "--validation", validation, *model_option, "--out", monitor)
        print(f"fit on imagenet-val: {timing.seconds:.1f} s", flush=True)
    print(f"{model}, {image_count:,} images")
    for side in sides:
        if side == "forward":
            print(f"  forward: {measure_forward_rate(model, pool):,.0f} images/s", flush=True)
        elif side in TIPRAY_OPTIONS:
            shutil.rmtree(run, ignore_errors=True)
            options = [*model_option, "--monitor", monitor, *TIPRAY_OPTIONS[side]]
            seconds[side] = time_tipray("score", pool, *options, "--out", run).seconds
            rate = measure_steady_rate(run / "outputs")
            print(f"  {side}: {seconds[side]:.1f} s; {rate:,.0f} images/s once running", flush=True)
        else:
            command = [sys.executable, "-m", f"{__package__}.baselines", side, model, pool]
            baseline_seconds = time_command(*command, work_directory / "order.npy").seconds
            ratios = (f"{name} {baseline_seconds / ours:.2f}x" for name, ours in seconds.items())
            print(f"  {side}: {baseline_seconds:.1f} s;", ", ".join(ratios), flush=True)


def create_pool(image_count: int) -> Path:
    """Return a directory with `image_count` hard links to the files in imagenet."""
    pool = get_work_directory("inference") / f"pool-{image_count}"
    if not pool.exists():
        originals = get_work_directory("inference", "originals")
        for path in get_data_path("imagenet").glob("*.JPEG"):
            shutil.copyfile(path, originals / path.name)
        sources = itertools.cycle(sorted(originals.iterdir()))
        for index, source in zip(range(image_count), sources, strict=False):
            if index % DIRECTORY_SIZE == 0:
                (directory := pool / f"{index // DIRECTORY_SIZE:04}").mkdir(parents=True)
            os.link(source, f"{directory}/{index:07}.JPEG")
    return pool


def measure_steady_rate(outputs: Path) -> float:
    """Return the images per second between saving a quarter of the parts and saving the last."""
    paths = sorted(outputs.glob("*.parquet"), key=lambda path: path.stat().st_mtime)
    first, *others = paths[len(paths) // 4 :]
    row_count = sum(pq.read_metadata(path).num_rows for path in others)
    return row_count / (others[-1].stat().st_mtime - first.stat().st_mtime)


def measure_forward_rate(model: str, pool: Path) -> float:
    """Return the images per second of the fast network alone: on a GPU, or on every core."""
    import torch

    from tipray import Evidence
    from tipray.engine.placement import choose_batch_size
    from tipray.models import torch_settings
    from tipray.models.predictor import Predictor, PredictorConfig

    example = next(pool.glob("*/*")).read_bytes()
    predictor = Predictor(PredictorConfig(f"timm:{model}", Evidence(), "auto", example))
    device = "cuda" if torch_settings.count_usable_gpus() else "cpu"
    predictor.move_to_device(device)
    batch_size = choose_batch_size(predictor.pixel_count, device)
    with torch_settings.use_thread_count(1):
        fast = predictor.accelerate(torch_settings.get_fast_dtype(device)) or predictor
        branch = fast.branches[0]
        batch = branch.preprocessor.collate_batch([predictor.example[0]] * batch_size, device)
        batch += torch.randn_like(batch)
        seconds = measure_min_seconds(
            lambda: [branch.network(batch) for _ in range(10)][-1]["logits"].cpu()
        )
    return 10 * batch_size / seconds * (1 if device == "cuda" else os.process_cpu_count())
