"""Folding batch normalisation into the convolution before it, for any architecture."""

from collections import Counter
from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval


def has_foldable_batch_norm(module: nn.Module) -> bool:
    """Return whether `module` has a batch norm with running statistics."""
    return any(map(_is_foldable, module.modules()))


def fold_batch_norms(
    module: nn.Module, run_forward: Callable[[], Any], excluded_names: Collection[str]
) -> None:
    """Fold in place each pair that `run_forward` calls consecutively, found by hooks.

    Convolutions in `excluded_names` are unchanged. The caller must check the result: hooks cannot
    tell whether a convolution's output also has another consumer.
    """
    call_counts: Counter[str] = Counter()
    pairs: list[tuple[str, str]] = []
    last_name, last_output = "", None

    def record_call(name: str, layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        nonlocal last_name, last_output
        call_counts[name] += 1
        if type(layer) is nn.Conv2d:
            last_name, last_output = name, output
        elif inputs and inputs[0] is last_output:
            pairs.append((last_name, name))

    with ExitStack() as hooks:
        for name, layer in module.named_modules():
            if type(layer) is nn.Conv2d or _is_foldable(layer):
                hooks.enter_context(layer.register_forward_hook(partial(record_call, name)))
        run_forward()
    for convolution_name, norm_name in pairs:
        is_called_once = call_counts[convolution_name] == call_counts[norm_name] == 1
        if is_called_once and convolution_name not in excluded_names:
            norm = module.get_submodule(norm_name)
            fused = fuse_conv_bn_eval(module.get_submodule(convolution_name), norm)  # type: ignore[arg-type, type-var]
            module.set_submodule(convolution_name, fused)
            # timm's BatchNormAct2d also applies the activation.
            module.set_submodule(norm_name, getattr(norm, "act", nn.Identity()))


def _is_foldable(layer: nn.Module) -> bool:
    is_plain = type(layer).__name__ in ("BatchNorm2d", "BatchNormAct2d")
    return is_plain and getattr(layer, "running_mean", None) is not None
