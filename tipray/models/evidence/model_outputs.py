"""The model's own forward pass: logits, features, layers and image properties."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from tipray.data.batch import FEATURES, PROPERTIES
from tipray.modalities.image.properties import PropertyMeter
from tipray.models.branch import Branch
from tipray.models.network import NamedTensors


@dataclass(frozen=True)
class ModelOutputs:
    """Features wider than `feature_dims` are projected down to it."""

    feature_dims: int | None
    property_meter: PropertyMeter | None

    def compute(self, branch: Branch, inputs: Tensor, original_sizes: Tensor) -> NamedTensors:
        outputs = {}
        if self.property_meter:  # first, because a model may overwrite its input
            outputs[PROPERTIES] = self.property_meter.measure(inputs, original_sizes)
        outputs |= branch.predict(inputs)
        if FEATURES in outputs and 0 < (self.feature_dims or 0) < outputs[FEATURES].shape[1]:
            shape = (outputs[FEATURES].shape[1], self.feature_dims)
            outputs[FEATURES] = outputs[FEATURES] @ _get_projection_matrix(shape, branch.device)
        return outputs


@cache
def _get_projection_matrix(shape: tuple[int, int], device: str) -> Tensor:
    """Return a fixed random sign matrix, which approximately preserves distances."""
    signs = np.random.RandomState(0).choice(np.array([-1, 1], np.float32), shape)
    return torch.from_numpy(signs / np.float32(shape[1] ** 0.5)).to(device)
