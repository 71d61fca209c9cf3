"""The monitor: the state that `fit` learns from labelled data."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from tipray.core.errors import TiprayError
from tipray.core.fingerprint import compute_fingerprint
from tipray.core.options import BoxOptions, ModelSpec
from tipray.data.batch import Batch
from tipray.data.model_metadata import ModelMetadata
from tipray.filesystem.location import Location, PathLike
from tipray.kernels import BoxTables
from tipray.kernels.row_hash import hash_rows
from tipray.store.manifest import (
    load_manifest,
    lock_output_directory,
    read_arrays,
    remove_stale_files,
    write_arrays,
    write_manifest,
)
from tipray.store.relocation import Relocation
from tipray.store.schema import (
    ANY,
    BOOLEAN,
    BOX_OPTIONS,
    COUNT,
    MODEL_METADATA,
    STRING,
    Key,
    Schema,
    mapping_of,
)

MANIFEST_KIND = "monitor"
SPLITS = ("train", "validation")
CONTENT_HASHES_GROUP = "content-hashes"
type Arrays = dict[str, np.ndarray]


@dataclass(eq=False, repr=False)
class Monitor:
    """Boxes fitted on every labelled row, and reference samples from which other methods fit.

    Attributes
    ----------
    origin
        The model's class count, class names, weights hash and kind of output.
    splits
        For ``train`` and ``validation``, where given: the counts of ``rows`` and ``errors``.
    settings
        A method's tuned options, by method name.
    """

    origin: ModelMetadata
    box_options: BoxOptions
    splits: dict[str, dict[str, int]]
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)
    data_id: str = ""
    location: Location | None = None
    has_content_hashes: bool = False
    _written_location: str | None = None
    _array_groups: dict[str, Arrays] = field(default_factory=dict)

    @classmethod
    def build(
        cls,
        origin: ModelMetadata,
        box_options: BoxOptions,
        boxes: BoxTables,
        samples: dict[str, Batch],
        splits: dict[str, dict[str, int]],
        content_hashes: Arrays | None = None,
    ) -> Monitor:
        """Create a monitor in memory from its boxes and each split's reference sample.

        `content_hashes` identifies every row of each split, whether sampled or not.
        """
        array_groups = {"boxes": boxes.to_arrays()}
        for split, sample in samples.items():
            assert sample.labels is not None
            array_groups[split] = {
                "logits": sample.logits,
                "labels": sample.labels,
                **sample.evidence,
            }
            if sample.has_deployed_predictions:
                array_groups[split]["predictions"] = sample.predictions
        if content_hashes:
            array_groups[CONTENT_HASHES_GROUP] = content_hashes
        arrays = (
            np.ascontiguousarray(array)
            for group in array_groups.values()
            for array in group.values()
        )
        return cls(
            origin,
            box_options,
            splits,
            data_id=compute_fingerprint(list(array_groups), *arrays),
            has_content_hashes=bool(content_hashes),
            _array_groups=array_groups,
        )

    @classmethod
    def open(cls, path: PathLike | Location) -> Monitor:
        """Open a monitor directory. Its arrays are read on first use.

        Parameters
        ----------
        path
            The `out` of `fit`, or the `path` of `save`.

        Returns
        -------
        Monitor
        """
        location = Location.parse(path)
        [monitor] = load_manifest(location, MANIFEST_KIND, MONITOR)
        relocation = Relocation.create(monitor._written_location, location)
        monitor.location, monitor.origin = location, relocation.resolve_metadata(monitor.origin)
        return monitor

    @property
    def fingerprint(self) -> str:
        """A digest of all that affects scores. Format-1 runs store it."""
        return compute_fingerprint(MONITOR.dump(replace(self, _written_location=None)))

    @property
    def fit_fingerprint(self) -> str:
        """A digest of what `fit` learned, which excludes `settings` and the model's paths."""
        origin = replace(self.origin, spec=ModelSpec())
        return replace(self, origin=origin, settings={}).fingerprint

    def get_content_hashes(self, split: str) -> np.ndarray:
        """Return the content hashes of the rows of `split` that the monitor was fitted on."""
        if split not in self.splits:
            return np.zeros(0, np.uint64)
        if self.has_content_hashes:
            return self._load_array_group(CONTENT_HASHES_GROUP)[split]
        return hash_rows(self._load_array_group(split)["logits"])  # format 1 has only its sample

    @cached_property
    def boxes(self) -> BoxTables:
        return BoxTables.from_arrays(self._load_array_group("boxes"))

    @cached_property
    def train(self) -> Batch | None:
        """A labelled sample of the model's training data, with its classes in proportion."""
        return self._load_sample("train")

    @cached_property
    def validation(self) -> Batch | None:
        """A labelled sample of the held-out data, with its classes in proportion."""
        return self._load_sample("validation")

    def cached(self, name: str, compute: Callable[[], Arrays]) -> Arrays:
        """Return a method's fitted arrays, calling `compute` and storing its result on first use.

        Parameters
        ----------
        name
            The cache key. It must change with the method's settings and its fitting algorithm.
        compute
            Fits the method.

        Returns
        -------
        dict of str to numpy.ndarray
        """
        if name not in self._array_groups and not (
            self.location and self._get_array_file(name).is_file()
        ):
            self._array_groups[name] = compute()
            if self.location:
                with suppress(OSError, TiprayError):  # a read-only monitor still scores
                    write_arrays(self._get_array_file(name), self._array_groups[name])
        return self._load_array_group(name)

    def save(self, path: PathLike | Location, *, overwrite: bool = False) -> None:
        """Write the monitor, with its current `settings`, to a directory.

        Parameters
        ----------
        path
            The output directory.
        overwrite
            Replace a finished monitor at `path`.
        """
        location = Location.parse(path)
        with lock_output_directory(location, MANIFEST_KIND, overwrite):
            self.write(location)

    def write(self, location: Location, final_location: Location | None = None) -> None:
        """Write to the locked `location`, from which the caller may move it to `final_location`."""
        for name in ("boxes", *self.splits, *[CONTENT_HASHES_GROUP] * self.has_content_hashes):
            self._load_array_group(name)
        self.location, self._written_location = location, str(final_location or location)
        for name, arrays in self._array_groups.items():
            write_arrays(self._get_array_file(name), arrays)
        write_manifest(location, MANIFEST_KIND, MONITOR.dump(self))
        remove_stale_files(location, "arrays-", [f"arrays-{self.data_id}"])

    def _get_array_file(self, name: str) -> Location:
        assert self.location is not None
        return self.location / f"arrays-{self.data_id}" / f"{name}.safetensors"

    def _load_array_group(self, name: str) -> Arrays:
        if name not in self._array_groups:
            self._array_groups[name] = read_arrays(self._get_array_file(name))
        return self._array_groups[name]

    def _load_sample(self, split: str) -> Batch | None:
        return Batch.from_arrays(**self._load_array_group(split)) if split in self.splits else None

    def __repr__(self) -> str:
        summary = "; ".join(
            f"{split} {counts['rows']:,} rows, {1 - counts['errors'] / counts['rows']:.1%} right"
            for split, counts in self.splits.items()
        )
        return f"Monitor({self.origin.class_count:,} classes from {self.origin.kind}; {summary})"


MONITOR = Schema(
    Monitor,
    Key("origin", "origin", MODEL_METADATA),
    Key("box_options", "box_options", BOX_OPTIONS),
    Key("splits", "splits", mapping_of(mapping_of(COUNT))),
    Key("settings", "settings", mapping_of(mapping_of(ANY))),
    Key("data_id", "data_id", STRING),
    Key("content_hashes", "has_content_hashes", BOOLEAN, optional=True),
    Key("location", "_written_location", STRING, optional=True),
)
