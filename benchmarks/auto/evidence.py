"""Measure what views and a second opinion add to `auto` on CIFAR-10 images, and their cost.

The work directory caches the model outputs, so that a second call only ranks.
"""

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from safetensors.torch import load_file
from torchvision.transforms import ToTensor

import tipray
from benchmarks.replication import images, networks, shifts
from benchmarks.support.directories import get_data_path, get_work_directory
from benchmarks.support.timing import time_call
from tipray.core.options import DEFAULT_SECOND_OPINION
from tipray.data.batch import ALL_EVIDENCE, FEATURES, SECOND_OPINION, VIEWS, Batch
from tipray.readers.dispatch import open_data

ROW_COUNTS = {"train": 3000, "validation": 3000, "pool": 1500}
EVIDENCE_SETS = {
    "logits": (),
    "features": (FEATURES,),
    "views": (FEATURES, VIEWS),
    "second opinion": (FEATURES, SECOND_OPINION),
    "both": (FEATURES, VIEWS, SECOND_OPINION),
}
ALL_IMAGE_EVIDENCE = tipray.Evidence(views=True, second_opinion=DEFAULT_SECOND_OPINION)
BFLOAT16 = tipray.Compute(precision="bfloat16")


def load_resnet20(data: Path) -> tipray.Model:
    network = networks.build_network("resnet20", 10, 3, 32, 32)
    network.load_state_dict(load_file(data / "cifar10" / "resnet20.safetensors"))
    return tipray.Model(network.eval(), preprocess=ToTensor())


def load_image_splits(data: Path) -> dict[str, images.Images]:
    train, test = images.load_data_set("cifar10", data, 32)
    clean = test.take(slice(-ROW_COUNTS["pool"], None))
    return {
        "train": train.shuffle(0).take(slice(ROW_COUNTS["train"])),
        "validation": test.take(slice(ROW_COUNTS["validation"])),
        "clean": clean,
        "corrupted": shifts.make_corrupted_pool(clean, seed=0),
    }


def infer_or_load(directory: Path, split_images: images.Images, model: tipray.Model) -> Batch:
    image_directory, outputs = directory / "images", directory / "outputs"
    if not (directory / "done").exists():
        if not image_directory.exists():
            image_directory.mkdir(parents=True)
            for row, (image, _) in enumerate(split_images.iter_pil_images()):
                image.save(image_directory / f"{row:05}.png")
        tipray.infer(
            image_directory, model, out=outputs, evidence=ALL_IMAGE_EVIDENCE, compute=BFLOAT16
        )
        (directory / "done").touch()
    batch = Batch.concat(list(open_data(outputs).iter_batches(ALL_EVIDENCE)))
    return batch.with_labels(split_images.labels.numpy())


def print_gains(splits: dict[str, Batch]) -> None:
    for name, kinds in EVIDENCE_SETS.items():
        outputs = {
            split: tipray.Outputs(
                batch.logits, labels=batch.labels, **{kind: batch.evidence[kind] for kind in kinds}
            )
            for split, batch in splits.items()
        }
        monitor = tipray.fit(train=outputs["train"], validation=outputs["validation"])
        for pool in ("clean", "corrupted"):
            labels = splits[pool].labels
            run = tipray.score(outputs[pool], monitor, method="auto")
            auto_atpf = run.evaluate(labels).atpf
            gini = tipray.score(outputs[pool], method="gini").evaluate(labels).atpf
            accuracy = np.mean(splits[pool].logits.argmax(1) == labels)
            ranking = run.ranking()
            suggested = np.mean(ranking["suggested"].to_numpy() == labels[ranking["row"]])
            print(
                f"{name:15} {pool:10} ATPF {auto_atpf:.1f}, {auto_atpf - gini:+.1f} over Gini; "
                f"accuracy {accuracy:.1%}, estimated {run.estimate().accuracy:.1%}, "
                f"of suggested {suggested:.1%}"
            )


def print_costs(image_directory: Path, model: tipray.Model, rows: int = 1000) -> None:
    for name, evidence in {
        "plain": tipray.Evidence(),
        "views": tipray.Evidence(views=True),
        "second opinion": replace(ALL_IMAGE_EVIDENCE, views=False),
    }.items():
        seconds = []
        for limit in (10, 10, rows + 10):  # the first call imports, and the second only loads
            with tempfile.TemporaryDirectory() as directory:
                options = {"out": directory, "evidence": evidence, "limit": limit}
                seconds.append(
                    time_call(partial(tipray.infer, image_directory, model, **options))[1]
                )
        print(f"{name:15} {1000 * (seconds[2] - seconds[1]) / rows:.2f} ms an image")


def measure_evidence(*, cost: bool = False) -> None:
    """Print the ATPF that each kind of evidence adds, or with `cost` its inference time."""
    data, directory = get_data_path("cifar10").parent, get_work_directory("auto-evidence")
    model = load_resnet20(data)
    splits = load_image_splits(data).items()
    outputs = {
        name: infer_or_load(directory / name, split_images, model) for name, split_images in splits
    }
    if cost:
        print_costs(directory / "clean" / "images", model)
    else:
        print_gains(outputs)
