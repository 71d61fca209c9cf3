"""Replacing a convolution, its residual addition and its ReLU by one Winograd kernel."""

import operator
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from tipray.kernels.arrays import as_read_only

CHANNEL_MULTIPLE = 16


class WinogradConvolution(nn.Module):
    """A float32 3 x 3 convolution on a CPU, with its residual addition and optional ReLU."""

    def __init__(self, convolution: nn.Conv2d, has_relu: bool) -> None:
        from tipray.kernels.winograd import transform_filters

        super().__init__()
        self.filters = transform_filters(convolution.weight.detach().numpy())
        self.bias = np.zeros(convolution.out_channels, np.float32)
        if convolution.bias is not None:
            self.bias[:] = convolution.bias.detach().numpy()
        self.minimum = np.float32(0 if has_relu else -np.inf)

    def forward(self, inputs: Tensor, residual: Tensor | None = None) -> Tensor:
        from tipray.kernels.winograd import convolve

        image_count, channel_count, height, width = inputs.shape
        if channel_count != self.filters.shape[2]:
            raise ValueError(f"expected {self.filters.shape[2]} channels, got {channel_count}")
        pixels = torch.empty(image_count, height, width, len(self.bias), dtype=torch.float32)
        outputs = pixels.permute(0, 3, 1, 2)
        addends = np.empty(0) if residual is None else _as_pixels(residual.expand_as(outputs))
        arguments = (self.filters, self.bias, as_read_only(addends).reshape(-1), self.minimum)
        convolve(_as_pixels(inputs), *arguments, pixels.numpy())
        return outputs


def _as_pixels(images: Tensor) -> np.ndarray:
    return as_read_only(images.permute(0, 2, 3, 1).numpy())


def _is_supported(layer: nn.Module) -> bool:
    """Return whether `layer` is a dense 3 x 3 convolution that keeps the image size."""
    if type(layer) is not nn.Conv2d or layer.groups != 1 or layer.padding_mode != "zeros":
        return False
    is_aligned = not any(count % CHANNEL_MULTIPLE for count in layer.weight.shape[:2])
    geometry = {layer.stride, layer.padding, layer.dilation}
    return is_aligned and layer.kernel_size == (3, 3) and geometry == {(1, 1)}


class _Tracer(fx.Tracer):
    def __init__(self, hooked_names: Collection[str]) -> None:
        super().__init__()
        self.hooked_names = hooked_names

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return name in self.hooked_names or super().is_leaf_module(module, name)


def fuse_convolutions(module: nn.Module, hooked_names: Collection[str]) -> nn.Module | None:
    """Return `module` traced and with fused convolutions, or None if it has none to fuse.

    The submodules in `hooked_names` stay whole, so that hooks on them still run. Raises whatever
    ``torch.fx`` raises for a module that it cannot trace. The caller must check the result.
    """
    if not any(map(_is_supported, module.modules())):
        return None
    traced = fx.GraphModule(module, _Tracer(hooked_names).trace(module))
    graph = traced.graph

    def calls_layer(node: fx.Node, layer_type: type) -> bool:
        if node.op != "call_module" or node.target in hooked_names or len(node.args) != 1:
            return False
        return type(traced.get_submodule(str(node.target))) is layer_type

    def is_relu(node: fx.Node) -> bool:
        return calls_layer(node, nn.ReLU) or node.target in (functional.relu, torch.relu)

    for node in [node for node in graph.nodes if calls_layer(node, nn.Identity)]:
        node.replace_all_uses_with(node.all_input_nodes[0])
        graph.erase_node(node)
    for node in [node for node in graph.nodes if calls_layer(node, nn.Conv2d)]:
        chain, arguments = [node], list(node.args)
        if addition := _find_sole_user(node, _is_addition):
            chain.append(addition)
            arguments += [operand for operand in addition.all_input_nodes if operand is not node]
        if relu := _find_sole_user(chain[-1], is_relu):
            chain.append(relu)
        convolution: Any = traced.get_submodule(str(node.target))
        if _is_supported(convolution):
            fused = WinogradConvolution(convolution, has_relu=relu is not None)
            traced.add_submodule(name := f"fused_{node.name}", fused)
            with graph.inserting_after(chain[-1]):
                chain[-1].replace_all_uses_with(graph.call_module(name, tuple(arguments)))
            for replaced in reversed(chain):
                graph.erase_node(replaced)
    traced.recompile()
    return traced


def _find_sole_user(node: fx.Node, predicate: Callable[[fx.Node], bool]) -> fx.Node | None:
    return next(filter(predicate, node.users), None) if len(node.users) == 1 else None


def _is_addition(node: fx.Node) -> bool:
    is_binary = len(node.all_input_nodes) == 2 and not node.kwargs
    return is_binary and node.target in (operator.add, operator.iadd, torch.add)
