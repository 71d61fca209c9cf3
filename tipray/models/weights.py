"""Load a state dict strictly, and hash a model's weights."""

import hashlib
from itertools import islice

import torch
from torch import nn

from tipray.core.errors import TiprayError
from tipray.models.checkpoint import StateDict

_AVERAGE_COUNTER = "n_averaged"  # added by torch.optim.swa_utils.AveragedModel


def load_weights(module: nn.Module, checkpoint: StateDict, name: str) -> bool:
    """Load every tensor, resizing the head to the checkpoint's. Return whether it was resized."""
    expected = module.state_dict()
    state = _strip_key_prefix(checkpoint, expected)
    missing = [
        key for key in expected if key not in state and not key.endswith("num_batches_tracked")
    ]
    unexpected = [key for key in state if key not in expected and key != _AVERAGE_COUNTER]
    if missing or unexpected:
        problems = [
            f"{len(keys)} {description}, such as {keys[0]}"
            for description, keys in (("missing", missing), ("unexpected", unexpected))
            if keys
        ]
        raise TiprayError(f"the tensors of {name} do not match the model: {'; '.join(problems)}")
    _resize_stem(module, state)
    is_resized = _resize_heads(module, state)
    for key, tensor in module.state_dict().items():
        if key in state and state[key].shape != tensor.shape:
            raise TiprayError(
                f"{key} has shape {tuple(state[key].shape)} in {name}, but {tuple(tensor.shape)} "
                "in the model"
            )
    module.load_state_dict(
        module.state_dict() | {key: state[key] for key in state.keys() & expected}
    )
    return is_resized


def _strip_key_prefix(checkpoint: StateDict, expected: StateDict) -> StateDict:
    """Remove the prefixes that Lightning, DataParallel and ``torch.compile`` add to keys."""
    state = {key.replace("_orig_mod.", ""): value for key, value in checkpoint.items()}
    first_key = next(iter(expected), "")
    prefixes = [
        key.removesuffix(first_key)
        for key in state
        if key == first_key or key.endswith(f".{first_key}")
    ]
    # On a tie, as with a model beside its moving average, the first saved is the model itself.
    prefix = max(
        prefixes,
        key=lambda candidate: sum(candidate + key in state for key in expected),
        default="",
    )
    return {
        key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)
    }


def _resize_stem(module: nn.Module, state: StateDict) -> None:
    """Make the first convolution take one channel, if the checkpoint's does."""
    layers = (item for item in module.named_modules() if isinstance(item[1], nn.Conv2d))
    for name, layer in islice(layers, 1):
        weight = state.get(f"{name}.weight")
        if weight is not None and (weight.shape[1:2], layer.weight.shape[1]) == ((1,), 3):
            layer.weight, layer.in_channels = nn.Parameter(layer.weight.sum(1, keepdim=True)), 1


def _resize_heads(module: nn.Module, state: StateDict) -> bool:
    """Resize the last layer, and auxiliary heads of its size, to the checkpoint's class count."""
    layers = {
        f"{name}.weight".removeprefix("."): layer
        for name, layer in module.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d)
    }
    sizes = {
        key: (len(layer.weight), len(state[key])) for key, layer in layers.items() if key in state
    }
    old_size, new_size = next(reversed(sizes.values()), (0, 0))
    for key in sizes:
        if old_size != new_size and sizes[key] == (old_size, new_size):
            layer = layers[key]
            layer.weight = nn.Parameter(layer.weight.new_empty(new_size, *layer.weight.shape[1:]))
            if layer.bias is not None:
                layer.bias = nn.Parameter(layer.bias.new_empty(new_size))
            setattr(
                layer, "out_features" if isinstance(layer, nn.Linear) else "out_channels", new_size
            )
    return old_size != new_size


def hash_weights(module: nn.Module) -> str:
    """Hash the values alone, so that the same weights match under any spec or wrapper."""
    digests = sorted(
        hashlib.sha256(tensor.detach().cpu().float().contiguous().numpy().data).digest()
        for tensor in module.state_dict().values()
        if isinstance(tensor, torch.Tensor) and tensor.is_floating_point()
    )
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16]
