"""Slices: how often a planted group is found, and how often a random one is reported."""

import io
import itertools
from functools import cache
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from cyclopts import App
from PIL import Image, ImageEnhance, ImageFilter

import tipray
from benchmarks.support.directories import (
    create_scratch_directory,
    get_data_path,
    get_work_directory,
)
from tipray.accuracy.estimation import Estimator
from tipray.analysis.pool_analysis import PoolAnalysis
from tipray.analysis.slices import tabulate_slices
from tipray.data.batch import FEATURES, PROPERTIES, Batch
from tipray.readers.dispatch import open_data

app = App(name="slices")

MODELS = ("cifar10-resnet20", "fashion-cnn")
GROUP_COUNT = 12
type Metadata = Literal["directory", "column", "none", "logits", "no-monitor"]
type Arrays = dict[str, np.ndarray]
IMAGE_CORRUPTIONS = {
    "dark": lambda image: ImageEnhance.Brightness(image).enhance(0.25),
    "bright": lambda image: ImageEnhance.Brightness(image).enhance(2.5),
    "blurred": lambda image: image.filter(ImageFilter.GaussianBlur(1)),
    "low-contrast": lambda image: ImageEnhance.Contrast(image).enhance(0.3),
    "greyscale": lambda image: image.convert("L"),
}


class Trial(NamedTuple):
    """`error_rate_miss` is the guess minus the truth, or None if the group was not found."""

    error_rate_miss: float | None
    has_drift: bool


@cache
def load_outputs(model: str, name: str) -> Arrays:
    return dict(np.load(get_data_path("outputs", model) / f"{name}.npz"))


@cache
def fit_monitor(model: str, *, has_features: bool = True) -> tipray.Monitor:
    outputs = load_outputs(model, "validation")
    features = outputs["features"] if has_features else None
    validation = tipray.Outputs(outputs["logits"], labels=outputs["labels"], features=features)
    return tipray.fit(validation=validation, correct_clusters=1, error_clusters=1)


def to_list_column(matrix: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(matrix.astype(np.float32).ravel(), matrix.shape[1])


def create_table(outputs: Arrays, rng: np.random.Generator, **groups: np.ndarray) -> pa.Table:
    """Return a pool whose directories and columns are random, unless given in `groups`."""
    row_count = len(outputs["logits"])
    directories = groups.get("directory", rng.integers(GROUP_COUNT, size=row_count))
    cameras = groups.get("column", rng.integers(GROUP_COUNT, size=row_count))
    return pa.table(
        {
            "id": [f"site{directory}/{row}" for row, directory in enumerate(directories)],
            "logits": to_list_column(outputs["logits"]),
            "features": to_list_column(outputs["features"]),
            "camera": [f"camera{camera}" for camera in cameras],
            "operator": rng.integers(40, size=row_count),
            "temperature": rng.normal(size=row_count),
        }
    )


def plant_group(
    clean: Arrays, corrupted: Arrays, row_count: int, rng: np.random.Generator
) -> tuple[Arrays, np.ndarray]:
    """Return a shuffled pool with 3 to 15% of its rows from `corrupted`, and their mask."""
    planted_count, order = int(row_count * rng.uniform(0.03, 0.15)), rng.permutation(row_count)
    picks = [
        (source, rng.choice(len(source["labels"]), count, replace=False))
        for source, count in ((corrupted, planted_count), (clean, row_count - planted_count))
    ]
    pool = {name: np.concatenate([source[name][rows] for source, rows in picks]) for name in clean}
    return {name: values[order] for name, values in pool.items()}, order < planted_count


def run_trial(run: tipray.Run, outputs: Arrays, is_planted: np.ndarray, name: str | None) -> Trial:
    """Look for the planted group among the first three slices. Print them if `name` is given."""
    analysis = PoolAnalysis(Estimator(run))
    slices = tabulate_slices(analysis, 3).to_pylist()
    error_rate = np.mean((outputs["logits"].argmax(1) != outputs["labels"])[is_planted])
    misses = [
        row["error_rate"] - error_rate
        for row in slices
        if is_planted[[int(str(row_id).rpartition("/")[2]) for row_id in row["example_ids"]]].mean()
        >= 0.8
    ]
    if name:
        print(f"{name}: {is_planted.sum()} rows, {error_rate:.0%} wrong, found: {bool(misses)}")
        for group in analysis.drift_groups:
            print(f"    {group.description}")
        for row in slices:
            print(f"    {row['row_count']:5} {row['error_rate']:.0%} {row['description']}")
    return Trial(misses[0] if misses else None, bool(analysis.drift_groups))


def print_trials(name: str, trials: list[Trial]) -> None:
    misses = [trial.error_rate_miss for trial in trials if trial.error_rate_miss is not None]
    print(
        f"{name}: found in {len(misses)} of {len(trials)} trials, drift described in "
        f"{sum(trial.has_drift for trial in trials)}; the guessed error rate misses by "
        f"{100 * np.mean(np.abs(misses)):.1f} points"
    )


@app.command(name="planted")
def measure_planted_groups(
    *,
    metadata: tuple[Metadata, ...] = ("directory", "column", "none", "logits", "no-monitor"),
    repeat_count: int = 4,
    row_count: int = 5000,
    seed: int = 0,
    verbose: bool = False,
) -> None:
    """Print how often a corrupted group in a clean pool is among the first three slices.

    Parameters
    ----------
    metadata
        What marks the group. `logits` is `none` without features, and `no-monitor` is `none`
        without labelled data.
    repeat_count
        Trials for each model and corruption.
    """
    for index, kind in enumerate(metadata):
        rng, trials = np.random.default_rng([seed, index]), []
        for model, _ in itertools.product(MODELS, range(repeat_count)):
            monitor = (
                None if kind == "no-monitor" else fit_monitor(model, has_features=kind != "logits")
            )
            names = {file.stem for file in get_data_path("outputs", model).glob("shift-*.npz")}
            for name in sorted(names - {"shift-mix"}):
                outputs, is_planted = plant_group(
                    load_outputs(model, "clean"), load_outputs(model, name), row_count, rng
                )
                groups = np.where(is_planted, 0, rng.integers(1, GROUP_COUNT, size=row_count))
                table = create_table(outputs, rng, **{kind: groups})
                if kind not in ("directory", "column"):
                    table = table.select(["logits"] if kind == "logits" else ["logits", "features"])
                run = tipray.score(table, monitor)
                trials.append(run_trial(run, outputs, is_planted, verbose * f"{model} {name}"))
        print_trials(kind, trials)


def infer_images(name: str, rows: pa.Table) -> Arrays:
    """Return ResNet-20's outputs for `rows` after the corruption `name`, cached on disk."""
    from benchmarks.auto.evidence import load_resnet20

    file = get_work_directory("slices") / f"{name}.npz"
    if not file.exists():
        with create_scratch_directory() as directory:
            (directory / "images").mkdir()
            for index, image in enumerate(rows["image"].to_pylist()):
                decoded = Image.open(io.BytesIO(image["bytes"])).convert("RGB")
                IMAGE_CORRUPTIONS.get(name, Image.Image.copy)(decoded).save(
                    directory / "images" / f"{index:05}.png"
                )
            tipray.infer(
                directory / "images", load_resnet20(get_data_path()), out=directory / "outputs"
            )
            batches = open_data(directory / "outputs").iter_batches((FEATURES, PROPERTIES))
            batch = Batch.concat(list(batches))
        np.savez(file, logits=batch.logits, labels=rows["label"].to_numpy(), **batch.evidence)
    return dict(np.load(file))


def create_image_outputs(arrays: Arrays) -> tipray.Outputs:
    outputs = tipray.Outputs(arrays["logits"], labels=arrays["labels"], features=arrays[FEATURES])
    outputs.evidence[PROPERTIES] = arrays[PROPERTIES]
    return outputs


@app.command(name="properties")
def measure_planted_properties(
    *, repeat_count: int = 10, row_count: int = 4000, verbose: bool = False
) -> None:
    """Print how often dark, washed-out, blurred, faded or greyscale CIFAR-10 images are found."""
    rng, trials = np.random.default_rng(0), []
    images = pq.read_table(get_data_path("cifar10", "test.parquet"))
    images = images.take(rng.permutation(len(images)))
    validation = create_image_outputs(infer_images("validation", images[:3000]))
    monitor = tipray.fit(validation=validation, correct_clusters=1, error_clusters=1)
    clean = infer_images("clean", images[3000:8000])
    for name, _ in itertools.product(IMAGE_CORRUPTIONS, range(repeat_count)):
        outputs, is_planted = plant_group(
            clean, infer_images(name, images[8000:9000]), row_count, rng
        )
        run = tipray.score(create_image_outputs(outputs), monitor)
        trials.append(run_trial(run, outputs, is_planted, verbose * name))
    print_trials("image property", trials)


@app.command(name="random")
def measure_false_discoveries(
    *, trial_count: int = 200, row_count: int = 3000, label_count: int = 300
) -> None:
    """Print how often a directory or column is reported when all are assigned at random.

    Trials alternate between the models, and between clean and corrupted pools. Half have labels,
    of which half are the likeliest errors and half a sample.
    """
    rng, reported, drifted = np.random.default_rng(0), [], []
    settings = itertools.product(MODELS, ("clean", "shift-mix"), (0, label_count // 2))
    for model, name, budget in itertools.islice(itertools.cycle(settings), trial_count):
        source = load_outputs(model, name)
        rows = rng.choice(len(source["labels"]), row_count, replace=False)
        outputs = {key: values[rows] for key, values in source.items()}
        run = tipray.score(create_table(outputs, rng), fit_monitor(model))
        for goal in ("errors", "accuracy") if budget else ():
            ids = run.select(budget, goal=goal)
            run.add_labels(
                ids, outputs["labels"][[int(row_id.rpartition("/")[2]) for row_id in ids]]
            )
        analysis = PoolAnalysis(Estimator(run))
        text = " ".join(tabulate_slices(analysis, 20)["description"].to_pylist())
        reported.append(any(word in text for word in ("site", "camera", "operator", "temperature")))
        if name == "clean":
            drifted.append(bool(analysis.drift_groups))
    print(f"A directory or column was reported in {sum(reported)} of {trial_count} trials.")
    print(f"Drift was reported in {sum(drifted)} of {len(drifted)} clean pools.")
