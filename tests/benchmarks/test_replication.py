import re

import numpy as np
import pytest
import torch
from PIL import Image

import tipray
from benchmarks.replication import experiments, networks, subjects, true_label
from benchmarks.replication.settings import Settings

CLASSES = 3


def make_noisy_logits(row_count, seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(CLASSES, size=row_count)
    return (2 * np.eye(CLASSES)[labels] + rng.normal(size=(row_count, CLASSES))).astype(
        "f4"
    ), labels


@pytest.mark.parametrize("method", ["deepfpc", "deepabstraction"])
def test_true_label_diagnostic_equals_method_given_predictions(method):
    (train, labels), (pool, _) = make_noisy_logits(400, 0), make_noisy_logits(200, 1)
    monitor = tipray.fit(tipray.Outputs(train, labels=labels), correct_clusters=3, error_clusters=3)
    expected = tipray.score(tipray.Outputs(pool), monitor, method=method).ranking()["id"]
    order = true_label.compute_rank_orders(pool, pool.argmax(axis=1), monitor.boxes)[method]
    assert order.tolist() == expected.to_pylist()


@pytest.mark.parametrize("architecture", ["small-cnn", "resnet18", "mobilenet_v2"])
def test_architecture_accepts_grayscale_and_has_monitored_layers(architecture):
    network = networks.build_network(architecture, 7, 1, 28, 32).eval()
    assert network(torch.rand(2, 1, 28, 28)).shape == (2, 7)
    assert len(networks.get_monitored_layers(network)) > 1


def test_replication_writes_page_from_image_directory_and_resumes(tmp_path, monkeypatch):
    from benchmarks.replication.run import replicate

    rng = np.random.default_rng(0)
    for split, count in {"train": 60, "test": 40}.items():
        for label in range(2):
            (directory := tmp_path / "shades" / split / str(label)).mkdir(parents=True)
            for index in range(count):
                shade = 100 * label + rng.integers(120) + rng.integers(30, size=(16, 16, 3))
                Image.fromarray(shade.astype(np.uint8)).save(directory / f"{index}.png")
    shades = str(tmp_path / "shades")
    monkeypatch.setattr(experiments, "METHODS", ("gini", "deepfpc", "deepabstraction", "random"))
    monkeypatch.setattr(subjects.ImageSubject, "accuracy_pools", ["half foreign"])
    settings = Settings(
        subjects=(f"{shades}:small-cnn",),
        data=tmp_path,
        work=tmp_path / "work",
        out=tmp_path / "page",
        seeds=1,
        foreign=shades,
        epochs=30,
        image_size=16,
        retrain_subjects=(shades,),
        retrain_epochs=1,
    )
    replicate(settings=settings)
    page = (tmp_path / "page/replication.md").read_text(encoding="utf-8")
    assert re.search(r"\| ATPF \| shades clean \| shades corrupted \|\n", page)
    assert re.search(r"\| shades half foreign \| [\d.]+ \|", page)
    assert (tmp_path / "page/replication/errors-found.png").is_file()

    for module, name in [
        (subjects, "fine_tune"),
        (experiments, "fine_tune"),
        (subjects.Subject, "score"),
    ]:
        monkeypatch.delattr(module, name)
    replicate(settings=settings)
    assert (tmp_path / "page/replication.md").read_text(encoding="utf-8") == page


def test_imagenet_experiment_halves_the_clean_pool_and_fills_its_table(tmp_path, monkeypatch):
    from benchmarks.replication.run import replicate

    (directory := tmp_path / "imagenet-outputs" / "model").mkdir(parents=True)
    for seed, name in enumerate(("validation", "clean")):
        logits, labels = make_noisy_logits(400, seed)
        np.savez(directory / name, logits=logits, labels=labels)
    monkeypatch.setattr(experiments, "SAMPLE_DRAWS", 2)
    paths = {"data": tmp_path, "work": tmp_path / "work", "out": tmp_path / "page"}
    settings = Settings(experiments=("estimation",), subjects=(), seeds=1, **paths)
    (subject,) = subjects.iter_subjects(settings)
    row_indices = [subject.get_outputs(pool).row_indices for pool in subject.accuracy_pools]
    assert sorted(np.concatenate(row_indices)) == list(range(400))

    replicate(settings=settings)
    page = (tmp_path / "page/replication.md").read_text(encoding="utf-8")
    accuracy = 100 * (1 - subject.get_error_mask("B").mean())
    assert f"| model B | {accuracy:.1f} |" in page
    assert "| ResNet-50 B | 67.3 | 0.1 |" in page
    assert "<!-- ranking -->\nNot run." in page
