"""A subject is one model under one seed, with its training, validation and pool outputs."""

import copy
import io
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any, get_args

import numpy as np
import pyarrow as pa
import safetensors.torch
import torch
from torchvision import transforms

import tipray
from benchmarks.replication import images, networks, shifts
from benchmarks.replication.images import NO_CLASS, Images
from benchmarks.replication.outputs import as_outputs, read_outputs
from benchmarks.replication.papers import SIGN_POOLS
from benchmarks.replication.settings import Experiment, Settings
from tipray.data.batch import Batch
from tipray.filesystem.location import Location
from tipray.retraining.loop import fine_tune
from tipray.store.manifest import try_read_manifest

COVERAGE_METHODS = ("nbc", "nbc-greedy", "nlc", "fd+")
USER_SETS = ("A", "B")
load_images = cache(images.load_data_set)


@dataclass(eq=False)
class Subject:
    """One directory of saved outputs. Seeds vary the methods, but not the model or its pools."""

    name: str
    seed: int
    settings: Settings
    _outputs: dict[str, Batch | None] = field(default_factory=dict)
    experiments = ("ranking", "estimation")
    estimation_table = "miss"
    data_subdirectory = "outputs"

    @property
    def directory(self) -> Path:
        return self.settings.work / f"{self.data_subdirectory}-{self.name}" / f"seed-{self.seed}"

    @property
    def ranking_pools(self) -> list[str]:
        shifted = sorted(path.stem for path in self._outputs_directory.glob("shift-*.npz"))
        shifted = ["shift-mix"] if "shift-mix" in shifted else shifted
        return ["clean"] * (self._outputs_directory / "clean.npz").is_file() + shifted

    @property
    def accuracy_pools(self) -> list[str]:
        return self.ranking_pools

    @property
    def _outputs_directory(self) -> Path:
        return self.settings.data / self.data_subdirectory / self.name

    def _read_outputs(self, part: str) -> Batch | None:
        path = self._outputs_directory / f"{part}.npz"
        return read_outputs(path) if path.is_file() else None

    def get_outputs(self, part: str) -> Any:
        """Return the batch for ``train``, ``validation`` or a pool, or None if it is missing."""
        if part not in self._outputs:
            self._outputs[part] = self._read_outputs(part)
        return self._outputs[part]

    def _fit_monitor(self, layers: bool) -> tipray.Monitor:
        train, validation = (
            batch and as_outputs(batch, labelled=True, layers=layers)
            for batch in map(self.get_outputs, ("train", "validation"))
        )
        clusters = 1 if layers else self.settings.clusters  # the coverage methods use no boxes
        return tipray.fit(
            train, validation, correct_clusters=clusters, error_clusters=clusters, seed=self.seed
        )

    @cached_property
    def monitor(self) -> tipray.Monitor:
        return self._fit_monitor(layers=False)

    @cached_property
    def layer_monitor(self) -> tipray.Monitor:
        return self._fit_monitor(layers=True)

    def score(self, pool: str, method: str, rows: np.ndarray | None = None) -> tipray.Run:
        """Score a pool. Coverage methods read every block, and surprise methods the last layer."""
        batch = self.get_outputs(pool) if rows is None else self.get_outputs(pool).take(rows)
        layers = method in COVERAGE_METHODS and bool(batch.layers)
        monitor = self.layer_monitor if layers else self.monitor
        return tipray.score(
            as_outputs(batch, layers=layers), monitor, method=method, seed=self.seed
        )

    def get_error_mask(self, pool: str) -> np.ndarray:
        return self.get_outputs(pool).logits.argmax(axis=1) != self.get_outputs(pool).labels

    def load_or_compute(self, key: str, compute: Callable[[], Any]) -> Any:
        """Return a JSON value that is cached on disk, unless `--redo` names a part of `key`."""
        file = Location.parse(self.directory / "results" / f"{key.replace('*', '-star')}.json")
        is_stale = bool(set(self.settings.redo) & set(key.split("/")))
        if is_stale or not file.is_file():
            print(f"{self.name}, seed {self.seed}: {key}", flush=True)
            file.write_json(compute())
        return file.read_json()


class ImageNetSubject(Subject):
    """Shao et al.'s ImageNet experiment. Each seed splits the clean pool into user sets A and B."""

    experiments = ("estimation",)
    estimation_table = "miss-imagenet"
    data_subdirectory = "imagenet-outputs"

    @property
    def accuracy_pools(self) -> list[str]:
        shifted = sorted(path.stem for path in self._outputs_directory.glob("shift-*.npz"))
        return [*USER_SETS, *shifted]

    def _read_outputs(self, part: str) -> Batch | None:
        if part not in USER_SETS:
            return super()._read_outputs(part)
        clean = self.get_outputs("clean")
        indices = np.random.default_rng(self.seed).permutation(len(clean))
        return clean.take(np.array_split(indices, len(USER_SETS))[USER_SETS.index(part)])


class ImageSubject(Subject):
    """`name` is DATA_SET:ARCHITECTURE. Weights at DATA/DATA_SET/ARCHITECTURE.safetensors are used
    as they are. Otherwise each seed trains its own model.
    """

    experiments = get_args(Experiment)

    @property
    def data_set(self) -> str:
        return self.name.rpartition(":")[0]

    @property
    def architecture(self) -> str:
        return self.name.rpartition(":")[2]

    @cached_property
    def directory(self) -> Path:
        settings = self.settings
        directory = settings.work / f"{Path(self.data_set).name}-{self.architecture}"
        model_settings = {
            "data_set": self.data_set,
            "pretrained": self._pretrained_weights.is_file(),
            "published": str(settings.published.get(self.data_set)),
            **{name: getattr(settings, name) for name in ("epochs", "image_size")},
        }
        if not (file := directory / "settings.json").is_file():
            Location.parse(file).write_json(model_settings)
        if json.loads(file.read_text()) != model_settings:
            raise SystemExit(f"{directory} was created with other settings: pass another --work")
        return directory / f"seed-{self.seed}"

    @property
    def ranking_pools(self) -> list[str]:
        return ["clean", "corrupted"]

    @property
    def accuracy_pools(self) -> list[str]:
        extra_pools = (name.rpartition("/") for name in self.settings.pools)
        pool_names = [name for data_set, _, name in extra_pools if data_set == self.data_set]
        return ["clean", "corrupted", *SIGN_POOLS[1:], *pool_names]

    @property
    def _pretrained_weights(self) -> Path:
        return self.settings.data / self.data_set / f"{self.architecture}.safetensors"

    @cached_property
    def _splits(self) -> dict[str, Images]:
        train, test = load_images(self.data_set, self.settings.data, self.settings.image_size)
        if self._pretrained_weights.is_file():  # the training images cannot serve for validation
            test, validation_count = test.shuffle(self.seed), len(test) * 2 // 5
            return {
                "train": train,
                "validation": test.take(slice(validation_count)),
                "clean": test.take(slice(validation_count, None)),
            }
        train, validation_count = train.shuffle(self.seed), len(train) // 6
        return {
            "train": train.take(slice(validation_count, None)),
            "validation": train.take(slice(validation_count)),
            "clean": test,
        }

    def build_images(self, part: str) -> Images:
        settings, clean = self.settings, self._splits["clean"]
        if part in self._splits:
            return self._splits[part]
        if part == "corrupted" and self.data_set in settings.published:
            return images.read_published_corruptions(
                settings.published[self.data_set], len(clean), self.seed
            )
        if part == "corrupted":
            return shifts.make_corrupted_pool(clean, self.seed)
        if part == "spatial":
            return shifts.make_spatial_pool(clean, self.seed)
        if part == "half adversarial":
            return shifts.make_half_adversarial_pool(clean, self.network, self.seed)
        if part == "half foreign":
            default_foreign = "cifar10" if self.data_set == "fashion-mnist" else "fashion-mnist"
            foreign = load_images(
                settings.foreign or default_foreign, settings.data, settings.image_size
            )[1]
            return shifts.make_half_foreign_pool(clean, foreign, self.seed)
        return images.read_image_directory(settings.pools[f"{self.data_set}/{part}"], clean)

    @cached_property
    def network(self) -> torch.nn.Module:
        train, settings = self._splits["train"], self.settings
        torch.manual_seed(self.seed)
        shape = (int(train.labels.max()) + 1, train.channels, train.side, settings.image_size)
        network = networks.build_network(self.architecture, *shape)
        network.to("cuda" if torch.cuda.is_available() else "cpu")
        weights = (
            self._pretrained_weights
            if self._pretrained_weights.is_file()
            else self.directory / "model.safetensors"
        )
        if not weights.is_file():
            print(f"{self.name}, seed {self.seed}: training", flush=True)
            training = tipray.Training("adam", 1e-3, epochs=settings.epochs, seed=self.seed)
            fine_tune(network, train, None, training)
            state = {name: value.cpu().contiguous() for name, value in network.state_dict().items()}
            Location.parse(weights).write_bytes(safetensors.torch.save(state))
        network.load_state_dict(safetensors.torch.load_file(weights))
        return network.eval()

    def _read_outputs(self, part: str) -> Batch:
        is_shared = part == "train" and self._pretrained_weights.is_file()
        directory = (self.directory.parent if is_shared else self.directory) / part
        if not (try_read_manifest(Location.parse(directory)) or {}).get("finished"):
            print(f"{self.name}, seed {self.seed}: predicting on {part}", flush=True)
            pool = self.build_images(part)
            steps = [transforms.Grayscale()] * (pool.channels == 1) + [transforms.ToTensor()]
            model = tipray.Model(copy.deepcopy(self.network), transforms.Compose(steps))
            layers = ",".join(networks.get_monitored_layers(self.network))
            tipray.infer(
                _as_table(pool), model, out=directory, evidence=tipray.Evidence(layers=layers)
            )
        return read_outputs(directory)


def _as_table(pool: Images) -> pa.Table:
    encoded, labels = [], []
    for image, label in pool.iter_pil_images():
        image.save(stream := io.BytesIO(), "PPM")
        encoded.append(stream.getvalue())
        labels.append("none" if label == NO_CLASS else str(label))
    return pa.table({"image": encoded, "label": labels})


def iter_subjects(settings: Settings) -> Iterator[Subject]:
    """Yield each model of `settings` under each seed."""
    models: list[tuple[type[Subject], str]] = [(ImageSubject, name) for name in settings.subjects]
    for kind in (Subject, ImageNetSubject) if settings.saved else ():
        files = settings.data.glob(f"{kind.data_subdirectory}/*/validation.npz")
        models += [(kind, file.parent.name) for file in sorted(files)]
    for kind, name in models:
        yield from (kind(name, seed, settings) for seed in range(settings.seeds))
