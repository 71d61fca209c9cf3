"""The model with batch-norm statistics re-estimated on the pool (Schneider et al., 2020)."""

import copy
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from tipray.core.errors import TiprayError
from tipray.data.batch import ADAPTED_LOGITS
from tipray.data.output_format import LOGITS
from tipray.models.branch import Branch
from tipray.models.branch_factory import build_branch
from tipray.models.evidence.source import SourceContext
from tipray.models.network import NamedTensors, Network

STATISTIC_NAMES = ("running_mean", "running_var")


class AdaptedLogits:
    def compute(self, branch: Branch, inputs: Tensor, original_sizes: Tensor) -> NamedTensors:
        return {ADAPTED_LOGITS: branch.predict(inputs)[LOGITS]}


def estimate_batch_norm_statistics(
    module: nn.Module, batches: Iterable[Tensor]
) -> dict[str, np.ndarray]:
    """Return the state of each batch norm of `module`, averaged over `batches`."""
    module = copy.deepcopy(module)
    layers = [
        layer for layer in module.modules() if getattr(layer, "running_mean", None) is not None
    ]
    if not layers:
        raise TiprayError("got `adapt_batch_norm=True`, but the model has no batch-norm layer")
    for layer in layers:
        layer.reset_running_stats()  # type: ignore[operator]
        layer.momentum, layer.training = None, True  # type: ignore[assignment]
    for batch in batches:
        Network(module)(batch)
    buffers = module.named_buffers()
    return {name: values.numpy() for name, values in buffers if name.endswith(STATISTIC_NAMES)}


def create_source(context: SourceContext) -> tuple[AdaptedLogits, Branch] | None:
    """Return the model with the statistics in `context`."""
    if context.batch_norm_statistics is None:
        return None
    module = copy.deepcopy(context.model.module)
    state = {name: torch.tensor(values) for name, values in context.batch_norm_statistics.items()}
    module.load_state_dict(state, strict=False)
    branch = build_branch(
        replace(context.model, module=module), context.modality, context.probes, None, False
    )
    return AdaptedLogits(), branch.optimize()
