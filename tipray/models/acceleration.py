"""Faster, inexact variants of a float32 network: half precision, or Winograd convolutions."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tipray.core.errors import summarize_error
from tipray.core.logging import get_logger
from tipray.models.convolution_fusion import fuse_convolutions
from tipray.models.network import FLOAT32_TOLERANCE, NamedTensors, Network

logger = get_logger(__name__)

# This only rejects a rewrite that changed the function. Rounding is measured on the pool.
HALF_TOLERANCE = 0.1


def accelerate_network(
    network: Network, dtype: torch.dtype, probe_inputs: Tensor, expected: NamedTensors
) -> Network | None:
    """Return the fastest variant of `network` in `dtype` that reproduces `expected`, or None.

    `network` is unchanged. `probe_inputs`, on its device, yield `expected`.
    """
    tolerance = FLOAT32_TOLERANCE if dtype == torch.float32 else HALF_TOLERANCE
    for create_variant in _iter_variant_factories(network, dtype):
        try:
            variant = create_variant()
            if variant and variant.reproduces(probe_inputs, expected, tolerance):
                return variant
        except Exception as error:  # a user's model may not trace, or may fix its own types
            logger.debug("A %s variant of the model failed: %s", dtype, summarize_error(error))
    return None


def _iter_variant_factories(
    network: Network, dtype: torch.dtype
) -> Iterator[Callable[[], Network | None]]:
    if dtype == torch.float32:
        yield partial(_fuse, network)
        return
    for memory_format in (torch.channels_last, torch.contiguous_format):
        yield partial(_cast_weights, network, dtype, memory_format)
    yield partial(replace, network, autocast_dtype=dtype)


def _fuse(network: Network) -> Network | None:
    hooked_names = {point.module_name for point in network.hook_points.values()}
    fused = fuse_convolutions(network.module, hooked_names)
    if fused is None or getattr(network.module, "fixed_batch_size", None):
        return None
    return replace(network, module=fused)


def _cast_weights(
    network: Network, dtype: torch.dtype, memory_format: torch.memory_format
) -> Network:
    """Copy `network` into `dtype`, except its head: half-precision logits would often tie."""
    module = copy.deepcopy(network.module).to(dtype, memory_format=memory_format)  # type: ignore[call-overload]
    if network.head_name:
        head = copy.deepcopy(network.module.get_submodule(network.head_name))
        head.register_forward_pre_hook(_cast_to_float32)
        module.set_submodule(network.head_name, head)
    return replace(network, module=module, memory_format=memory_format, input_dtype=dtype)


def _cast_to_float32(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return (inputs[0].float(), *inputs[1:])
