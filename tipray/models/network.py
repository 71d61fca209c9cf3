"""A torch module as a function from a batch to its logits and hooked activations."""

import copy
import itertools
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tipray.core.errors import TiprayError
from tipray.data.output_format import LOGITS
from tipray.models.batch_norm_folding import fold_batch_norms, has_foldable_batch_norm

FLOAT32_TOLERANCE = 1e-4  # relative to an output's largest magnitude
type NamedTensors = dict[str, Tensor]


class HookPoint(NamedTuple):
    """The input or the output of the submodule `module_name`."""

    module_name: str
    is_input: bool = False


@dataclass(frozen=True, eq=False)
class Network:
    """A module and how to call it. One thread at a time may call it.

    Attributes
    ----------
    hook_points
        The activations to return beside the logits, by evidence name.
    head_name
        The submodule that computes the logits, if there is one.
    input_dtype
        The type that floating-point inputs are cast to, where the weights are not float32.
    autocast_dtype
        The type for ``torch.autocast``, or None to disable it.
    """

    module: nn.Module
    hook_points: Mapping[str, HookPoint] = field(default_factory=dict)
    head_name: str | None = None
    memory_format: torch.memory_format = torch.contiguous_format
    input_dtype: torch.dtype | None = None
    autocast_dtype: torch.dtype | None = None

    @torch.inference_mode()
    def __call__(self, inputs: Tensor) -> NamedTensors:
        """Return float32 logits and activations, each of shape (rows, width)."""
        fixed_size, row_count = getattr(self.module, "fixed_batch_size", None), len(inputs)
        if fixed_size and row_count != fixed_size:
            indices = torch.arange(row_count + -row_count % fixed_size, device=inputs.device)
            parts = [self(part) for part in inputs[indices % row_count].split(fixed_size)]
            return {
                name: torch.cat([part[name] for part in parts])[:row_count] for name in parts[0]
            }
        if self.input_dtype and inputs.is_floating_point():
            inputs = inputs.to(self.input_dtype)
        activations: NamedTensors = {}

        def record_activation(name: str, _: nn.Module, arguments: Any, output: Any) -> None:
            is_input = self.hook_points[name].is_input
            activations[name] = self.pool_activation(arguments if is_input else output, inputs)

        with ExitStack() as stack:
            for name, point in self.hook_points.items():
                layer = self.module.get_submodule(point.module_name)
                stack.enter_context(layer.register_forward_hook(partial(record_activation, name)))
            dtype = self.autocast_dtype
            stack.enter_context(
                torch.autocast(inputs.device.type, dtype, dtype is not None, cache_enabled=False)
            )
            output = self.call_module(inputs)
        return activations | {LOGITS: _as_logit_matrix(get_first_tensor(output), row_count)}

    def call_module(self, inputs: Tensor) -> Any:
        """Return the module's own output."""
        return self.module(inputs.contiguous(memory_format=self.memory_format))

    def pool_activation(self, activation: Any, inputs: Tensor) -> Tensor:
        """Average over spatial positions or tokens, to shape (rows, channels)."""
        activation = get_first_tensor(activation).float()
        if activation.ndim == 3:
            return activation.mean(1)
        return activation.flatten(2).mean(2) if activation.ndim > 3 else activation.clone()

    def reproduces(self, inputs: Tensor, expected: NamedTensors, tolerance: float) -> bool:
        """Return whether the outputs for `inputs` are close to `expected`."""
        outputs = self(inputs)
        return all(
            (outputs[name].cpu() - values).abs().max() <= tolerance * values.abs().max()
            for name, values in expected.items()
        )

    def optimize(self, inputs: Tensor, expected: NamedTensors) -> Network:
        """Fold batch norms and use channels-last, each only if the outputs stay `expected`."""
        network = self
        with suppress(Exception):  # a model that cannot be rewritten still runs unchanged
            if has_foldable_batch_norm(self.module):
                folded = replace(self, module=copy_with_shared_weights(self.module))
                hooked_names = [point.module_name for point in self.hook_points.values()]
                fold_batch_norms(folded.module, partial(folded, inputs), hooked_names)
                network = folded if folded.reproduces(inputs, expected, FLOAT32_TOLERANCE) else self
        with suppress(Exception):
            channels_last = network.to(memory_format=torch.channels_last)
            if channels_last.reproduces(inputs, expected, FLOAT32_TOLERANCE):
                return channels_last
        return network.to()

    def to(
        self,
        device: str = "cpu",
        memory_format: torch.memory_format = torch.contiguous_format,
    ) -> Network:
        """Move the module in place, and return the network that calls it in `memory_format`."""
        self.module.to(device)
        for parameter in self.module.parameters():
            if parameter.ndim == 4:
                parameter.data = parameter.data.contiguous(memory_format=memory_format)
        return replace(self, memory_format=memory_format)


def get_first_tensor(output: Any) -> Tensor:
    """Return the logits, or else the first tensor, of a module's possibly nested output."""
    if isinstance(output, Mapping):
        output = output[LOGITS] if LOGITS in output else next(iter(output.values()))
    return get_first_tensor(output[0]) if isinstance(output, tuple | list) else output


def copy_with_shared_weights(module: nn.Module) -> nn.Module:
    """Return a copy of the structure of `module` that has the same parameters and buffers."""
    tensors = itertools.chain(module.parameters(), module.buffers())
    return copy.deepcopy(module, {id(tensor): tensor for tensor in tensors})


def _as_logit_matrix(logits: Any, row_count: int) -> Tensor:
    shape = tuple(getattr(logits, "shape", ()))
    if not isinstance(logits, Tensor) or logits.numel() != row_count * max(shape[1:], default=1):
        raise TiprayError(f"expected the model to return (inputs, classes), got shape {shape}")
    return logits.reshape(row_count, -1).float()
