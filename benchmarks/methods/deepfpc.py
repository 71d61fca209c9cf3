"""Compare DeepFPC and DeepAbstraction with Gini on saved outputs."""

import numpy as np

import tipray
from benchmarks.support.directories import get_data_path


def measure_atpf(
    *, models: tuple[str, ...] = ("fashion-cnn", "cifar10-resnet20"), seed_count: int = 5
) -> None:
    """Print the mean and range of each method's ATPF at P = S = 10.

    Parameters
    ----------
    models
        Subdirectories of DATA/outputs.
    seed_count
        The number of k-means seeds.
    """
    for model in models:
        directory = get_data_path("outputs", model)
        monitors = [
            tipray.fit(directory / "train.npz", correct_clusters=10, error_clusters=10, seed=seed)
            for seed in range(seed_count)
        ]
        for pool_name in ("clean", "shift-mix"):
            pool = directory / f"{pool_name}.npz"
            for method in ("gini", "deepabstraction", "deepfpc"):
                atpfs = [
                    tipray.score(pool, monitor, method=method).evaluate(pool).atpf
                    for monitor in monitors
                ]
                print(
                    f"{model} {pool_name} {method}: {np.mean(atpfs):.1f} "
                    f"({min(atpfs):.1f} to {max(atpfs):.1f})"
                )
