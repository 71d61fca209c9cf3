"""Find a model's head and the layers to record, by tracing one forward pass."""

from contextlib import ExitStack
from dataclasses import replace

import torch
from torch import Tensor, nn

from tipray.core.errors import TiprayError
from tipray.data.batch import FEATURES, LAYERS
from tipray.data.output_format import LOGITS
from tipray.models.network import HookPoint, Network

MAX_BLOCK_DEPTH = 4


def build_network(
    network: Network,
    probe_inputs: Tensor,
    *,
    use_features: bool,
    feature_layer: str | None,
    layers: str | None,
) -> tuple[Network, Tensor]:
    """Return `network` with hooks for the features and each of the comma-separated `layers`.

    The features are the output of `feature_layer` or, by default, the input of the head. The
    logits for `probe_inputs` are returned too.
    """
    modules = dict(network.module.named_modules())
    called_names, logits = _trace_calls(network, probe_inputs)
    head_names = [
        name
        for name in called_names
        if isinstance(layer := modules[name], nn.Linear | nn.Conv2d)
        and len(layer.weight) == logits.shape[1]
    ]
    head_name = head_names[-1] if head_names else None
    hook_points = {} if head_name is None else {FEATURES: HookPoint(head_name, is_input=True)}
    if feature_layer:
        hook_points[FEATURES] = HookPoint(feature_layer)
    if layers == "auto":
        layer_names = _find_blocks(modules, [name for name in called_names if name != head_name])
    else:
        layer_names = [name.strip() for name in (layers or "").split(",") if name]
    hook_points |= {f"{LAYERS}/{name}": HookPoint(name) for name in layer_names}
    for point in hook_points.values():
        if point.module_name not in called_names:
            raise TiprayError(
                f"the model runs no layer named {point.module_name!r}; it has, for example: "
                + ", ".join(_find_blocks(modules, called_names))
            )
    if not use_features:
        hook_points.pop(FEATURES, None)
    return replace(network, hook_points=hook_points, head_name=head_name), logits


def _trace_calls(network: Network, probe_inputs: Tensor) -> tuple[list[str], Tensor]:
    """Return the names of the submodules in the order that they finish, and the logits."""
    called_names: list[str] = []
    with ExitStack() as hooks:
        for name, layer in network.module.named_modules():
            if not isinstance(layer, torch.jit.ScriptModule):
                hook = layer.register_forward_hook(lambda *_, name=name: called_names.append(name))
                hooks.enter_context(hook)
        return called_names, network(probe_inputs)[LOGITS]


def _find_blocks(modules: dict[str, nn.Module], called_names: list[str]) -> list[str]:
    """Return the shallowest level of the model that has several blocks with weights."""
    block_names = [
        name
        for name in dict.fromkeys(called_names)
        if name and any(parameter.ndim > 1 for parameter in modules[name].parameters())
    ]
    for depth in range(MAX_BLOCK_DEPTH):
        if len(level := [name for name in block_names if name.count(".") == depth]) > 2:
            return level
    return block_names
