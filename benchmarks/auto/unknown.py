"""Measure `unknown_score` on saved outputs, by removing some classes from a model's logits."""

import numpy as np
from scipy.special import logsumexp
from sklearn.metrics import roc_auc_score

import tipray
from benchmarks.support.directories import get_data_path

UNKNOWN_FRACTION = 0.15


def measure_detection(directory: str = "outputs/cifar10-resnet20", /, *, seed: int = 0) -> None:
    """Print the AUROC of `unknown_score` and of energy, and the estimate's signed error.

    Parameters
    ----------
    directory
        One model's validation.npz and clean.npz: absolute, or relative to the data directory.
    seed
        Selects the held-out classes.
    """
    rng, path = np.random.default_rng(seed), get_data_path(directory)
    validation, pool = (dict(np.load(path / f"{split}.npz")) for split in ("validation", "clean"))
    class_count = pool["logits"].shape[1]
    known_classes = rng.permutation(class_count)[int(np.ceil(UNKNOWN_FRACTION * class_count)) :]
    new_labels = np.full(class_count, -1)
    new_labels[known_classes] = np.arange(len(known_classes))

    def select_rows(
        arrays: dict[str, np.ndarray], unknown_fraction: float
    ) -> dict[str, np.ndarray]:
        labels = new_labels[arrays["labels"]]
        rate = (
            np.mean(labels >= 0) / np.mean(labels < 0) * unknown_fraction / (1 - unknown_fraction)
        )
        mask = (labels >= 0) | (rng.random(len(labels)) < rate)
        logits = arrays["logits"][mask][:, known_classes].astype(np.float32)
        return {"logits": logits, "features": arrays["features"][mask], "labels": labels[mask]}

    monitor = tipray.fit(validation=tipray.Outputs(**select_rows(validation, 0)))
    pool = select_rows(pool, UNKNOWN_FRACTION)
    run = tipray.score(tipray.Outputs(pool["logits"], features=pool["features"]), monitor)
    scores = run.ranking().sort_by("row")["unknown_score"].to_numpy()
    auroc, energy_auroc = (
        roc_auc_score(pool["labels"] < 0, values)
        for values in (scores, -logsumexp(pool["logits"], 1))
    )
    error = 100 * (run.estimate().accuracy - np.mean(pool["logits"].argmax(1) == pool["labels"]))
    print(f"AUROC {auroc:.3f}, energy {energy_auroc:.3f}; estimate {error:+.1f}")
