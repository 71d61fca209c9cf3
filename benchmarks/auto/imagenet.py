"""Measure what a second model's saved outputs add to `auto` with 1,000 classes."""

import numpy as np

import tipray
from benchmarks.support.directories import get_data_path

SAVED_NAMES = {"second_logits": "convnext_logits", "second_opinion": "dinov2_features"}


def load_outputs(split: str, kind: str) -> tuple[tipray.Outputs, np.ndarray]:
    with np.load(get_data_path("imagenet-outputs", "resnet18") / f"{split}.npz") as arrays:
        evidence = {"features": arrays["features"], kind: arrays[SAVED_NAMES[kind]]}
        labels = arrays["labels"]
        return tipray.Outputs(arrays["logits"], labels=labels, **evidence), labels


def measure_evidence() -> None:
    """Print the ATPF over Gini and the estimate's signed error, for each kind of evidence."""
    for kind in SAVED_NAMES:
        monitor = tipray.fit(validation=load_outputs("validation", kind)[0])
        for split in ("clean", "shift-mix"):
            pool, labels = load_outputs(split, kind)
            run, gini_run = tipray.score(pool, monitor), tipray.score(pool, method="gini")
            evaluation = run.evaluate(labels)
            gain = evaluation.atpf - gini_run.evaluate(labels).atpf
            error = 100 * (run.estimate().accuracy - evaluation.accuracy)
            print(f"{kind:15} {split:10} ATPF {gain:+.1f}, estimate {error:+.1f}")
