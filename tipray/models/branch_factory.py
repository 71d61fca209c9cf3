"""Choose and build the ``Branch`` that runs a model on one kind of input."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tipray.core.errors import TiprayError
from tipray.modalities.registry import MODALITIES
from tipray.models.branch import Branch
from tipray.models.function import FunctionModule
from tipray.models.function_branch import FunctionBranch
from tipray.models.model import Model


def build_branch(
    model: Model, modality_name: str, probes: Sequence[Any], layers: str | None, use_features: bool
) -> Branch:
    """Return `model` as a branch that has run on `probes`, which are decoded inputs."""
    modality = MODALITIES[modality_name]
    if model.modality and model.modality != modality_name:
        expected = MODALITIES[model.modality]
        raise TiprayError(
            f"the model takes {expected.plural_name}, but the data was read as "
            f"{modality.plural_name}: if its columns hold the inputs, set "
            f"`columns={ {expected.column_role: 'NAME'} }`"
        )
    if layers and model.is_black_box:
        raise TiprayError(f"got `layers={layers!r}`, which needs a torch model")
    if isinstance(model.module, FunctionModule):
        return FunctionBranch.from_function(model, modality, probes, use_features)
    errors = []
    for preprocess in modality.iter_preprocess_variants(model.preprocess):
        try:
            return Branch.build(replace(model, preprocess=preprocess), probes, layers, use_features)
        except TiprayError as error:
            errors.append(error)
    raise errors[0]
