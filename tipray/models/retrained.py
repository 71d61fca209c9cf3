"""The directory that `retrain` writes: new weights, and the spec of their architecture."""

import os
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pyarrow as pa
import safetensors.torch
from torch import nn

from tipray.core.errors import TiprayError
from tipray.core.options import ModelSpec
from tipray.filesystem.location import Location
from tipray.models.model import Model, ModelLike, as_spec
from tipray.store.manifest import read_manifest, read_table, write_manifest, write_table
from tipray.store.relocation import make_spec_absolute

MANIFEST_KIND = "model"
WEIGHTS_FILE = "weights.safetensors"
TRAINING_HASHES_FILE = "trained_on.parquet"


def merge_specs(spec: ModelSpec, defaults: ModelSpec) -> ModelSpec:
    """Return `defaults` overridden by the fields of `spec` that are not None."""
    return replace(
        defaults, **{name: value for name, value in vars(spec).items() if value is not None}
    )


def resolve_spec(spec: ModelSpec) -> ModelSpec:
    """Return the spec stored in a retrained model's directory, or any other `spec` unchanged."""
    if spec.model is None or ("://" not in spec.model and not os.path.isdir(spec.model)):
        return spec
    directory = Location.parse(spec.model)
    if not directory.is_directory():
        return spec
    stored_spec = ModelSpec(**read_manifest(directory, MANIFEST_KIND)["spec"])
    if stored_spec.model is None:
        raise TiprayError(
            f"{directory} was retrained from a model in memory: name that model with `model=`, and "
            f"pass {directory / WEIGHTS_FILE} as `weights=`"
        )
    return merge_specs(
        replace(spec, model=None), replace(stored_spec, weights=str(directory / WEIGHTS_FILE))
    )


def read_training_hashes(model: ModelLike) -> tuple[int, ...]:
    """Return the content hashes of the pool inputs that `retrain` trained `model` on, if any."""
    weights = None if isinstance(model, Model) else resolve_spec(as_spec(model)).weights
    if not weights or not str(weights).endswith(WEIGHTS_FILE):
        return ()
    file = Location.parse(str(weights).removesuffix(WEIGHTS_FILE) + TRAINING_HASHES_FILE)
    return tuple(read_table(file)["content_hash"].to_pylist()) if file.is_file() else ()


def write_model(
    directory: Location,
    module: nn.Module,
    spec: ModelSpec,
    classes: tuple[str, ...] | None,
    report: dict[str, Any],
    training_hashes: np.ndarray,
) -> None:
    """Write a model that loads from any working directory. The caller locks `directory`."""
    state = {name: value.cpu().contiguous().clone() for name, value in module.state_dict().items()}
    stored_spec = asdict(spec) | {
        "model": make_spec_absolute(spec).model,
        "weights": None,
        "classes": classes,
    }
    (directory / WEIGHTS_FILE).write_bytes(safetensors.torch.save(state))
    write_table(directory / TRAINING_HASHES_FILE, pa.table({"content_hash": training_hashes}))
    write_manifest(directory, MANIFEST_KIND, {"spec": stored_spec, "report": report})
