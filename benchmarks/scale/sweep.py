"""Compare a sweep of P and S with a plain Tune sweep that refits in each trial.

The plain sweep reuses its actors, shares its data through ``with_parameters``, and calls tipray's
own kernels. Both select on the same rows.
"""

import json
import sys
from pathlib import Path
from typing import Annotated

import numpy as np
from cyclopts import Parameter

import tipray
from benchmarks.support.directories import create_scratch_directory, get_data_path
from benchmarks.support.timing import time_command, time_tipray

CLUSTER_COUNTS = [1, 2, 3, 5, 8, 12, 20, 32]
BEST_CONFIG_FILE = "best-config.json"


def run_plain_sweep(outputs: Path, directory: Path, reuse_actors: bool) -> None:
    """Sweep with Tune alone, and write the best configuration to `directory`."""
    from tipray.engine.executor import Executor
    from tipray.pipeline.labelled_pool import LabelledPool
    from tipray.readers.dispatch import open_data
    from tipray.sweeps.held_out import create_evaluation_splits

    def run_trial(config, logits, labels, split):
        from tipray.engine.actors import prepare_worker
        from tipray.ranking.registry import fit_method

        prepare_worker(".", 1)
        monitor = tipray.fit(tipray.Outputs(logits, labels=labels), **config)
        return {"atpf": split.compute_atpf(fit_method("deepfpc", monitor).score(split.batch))}

    train = np.load(outputs / "train.npz")
    validation = LabelledPool.from_pool(open_data(outputs / "validation.npz"))
    split = create_evaluation_splits(validation, seed=0)[0]
    with Executor(tipray.Compute(address="local")) as executor:
        executor.connect()
        from ray import tune

        grid = tune.grid_search(CLUSTER_COUNTS)
        results = tune.Tuner(
            tune.with_parameters(
                run_trial, logits=train["logits"], labels=train["labels"], split=split
            ),
            param_space={"correct_clusters": grid, "error_clusters": dict(grid)},
            tune_config=tune.TuneConfig(metric="atpf", mode="max", reuse_actors=reuse_actors),
            run_config=tune.RunConfig("plain", storage_path=str(directory), verbose=0),
        ).fit()
        (directory / BEST_CONFIG_FILE).write_text(json.dumps(results.get_best_result().config))


def time_sweep(
    *,
    model: str = "outputs/fashion-cnn",
    reuse_actors: bool = True,
    plain_sweep_directory: Annotated[Path | None, Parameter(show=False)] = None,
) -> None:
    """Time an 8 x 8 grid, each implementation as a whole process.

    Parameters
    ----------
    model
        A directory in the data directory, with train.npz and validation.npz.
    reuse_actors
        Whether the plain sweep reuses its actors. Tune's default is not to.
    """
    outputs = get_data_path(model)
    if plain_sweep_directory:  # this is the plain sweep's own process
        return run_plain_sweep(outputs, plain_sweep_directory, reuse_actors)
    with create_scratch_directory() as directory:
        plain_seconds = time_command(
            *(sys.executable, "-m", "benchmarks", "scale", "sweep", "--model", model),
            *(f"--reuse-actors={reuse_actors}", "--plain-sweep-directory", directory),
        ).seconds
        expected = json.loads((directory / BEST_CONFIG_FILE).read_text())
        print(f"plain Tune: {plain_seconds:.1f} s, best {expected}")
        arguments = ["sweep", "--out", directory / "sweep", "--overwrite"]
        arguments += ["--train", outputs / "train.npz", "--validation", outputs / "validation.npz"]
        arguments += ["--correct-clusters", *CLUSTER_COUNTS, "--error-clusters", *CLUSTER_COUNTS]
        for name, options in {"tipray": [], "tipray on Ray": ["--address", "local"]}.items():
            seconds = time_tipray(*arguments, *options).seconds
            best = json.loads((directory / "sweep" / "_tipray.json").read_text())["best"]
            agreement = "the same best trial" if best == expected else f"best {best}"
            print(f"{name}: {seconds:.1f} s, {plain_seconds / seconds:.1f}x, {agreement}")
