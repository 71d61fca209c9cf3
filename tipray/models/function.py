"""Any function from a batch to logits or probabilities, in the place of a torch module."""

import os
import socket
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from tipray.core.errors import TiprayError
from tipray.core.process_local import ProcessLocal
from tipray.data.modality_names import TABLE
from tipray.models.model import Model

# The runtimes whose threads a forked child lacks, and waits for forever.
FORK_UNSAFE_MODULES = ("tensorflow", "jaxlib")


class FunctionModule(nn.Module):
    """Calls the function or estimator that `target` holds for the current process."""

    is_black_box = True

    def __init__(self, target: ProcessLocal[Any]) -> None:
        super().__init__()
        self.target = target

    def forward(self, batch: Any) -> Any:
        target = self.target.get()
        estimator = _get_estimator(target)
        # A scikit-learn estimator takes what it was fitted on: those columns, or a plain array.
        if hasattr(estimator, "feature_names_in_"):
            batch = batch[list(estimator.feature_names_in_)]
        elif hasattr(estimator, "n_features_in_") and hasattr(batch, "to_numpy"):
            batch = batch.to_numpy()
        return getattr(target, "predict_proba", target)(batch)


def wrap_function(model: Model, create_model: Callable[[], Model] | None) -> Model:
    """Return `model` with a ``FunctionModule``. A worker calls any `create_model` for its own."""
    if isinstance(model.module, ProcessLocal):
        local = ProcessLocal(model.module.create)
    else:
        local = ProcessLocal(partial(_get_function, create_model or (lambda: model)))
        local.set(model.module)
    target = local.get()
    if not callable(getattr(target, "predict_proba", target)):
        raise TiprayError(
            "expected `module` to be a torch module, a function or an estimator with "
            f"predict_proba, got {type(target).__name__}"
        )
    estimator = _get_estimator(target)
    names = list(map(str, getattr(estimator, "classes_", ())))
    if model.classes is None and names != list(map(str, range(len(names)))):
        model = replace(model, classes=names)
    if hasattr(estimator, "feature_names_in_"):
        model = replace(model, modality=TABLE)
    return replace(model, module=FunctionModule(local))


def _get_estimator(target: Any) -> Any:
    """Return the object that `target` is a method of, or else `target`."""
    return getattr(target, "__self__", target)


def _get_function(create_model: Callable[[], Model]) -> Any:
    return create_model().module


def can_fork_function() -> bool:
    """Return whether a function that has run in this process can run in a forked child."""
    is_loaded = any(name in sys.modules for name in FORK_UNSAFE_MODULES)
    may_use_cupy = "cupy" in sys.modules and torch.cuda.is_available()
    uses_cuda = may_use_cupy or torch.cuda.is_initialized()
    return sys.platform == "linux" and not (is_loaded or uses_cuda)


def isolate_forked_worker() -> None:
    """Stop a forked worker's function from sharing its parent's connections and thread pools."""
    import psutil
    from threadpoolctl import threadpool_limits

    threadpool_limits(1)
    # Workers on one kept-alive connection would read each other's replies. Each connection now
    # looks as if its server had closed it, so that a client opens its own.
    closed, peer = socket.socketpair()
    peer.close()
    with closed:
        for connection in psutil.Process().net_connections("tcp"):
            if connection.raddr:
                os.dup2(closed.fileno(), connection.fd, inheritable=False)


def stack_inputs(inputs: Sequence[Any]) -> Any:
    """Stack preprocessed tensors or arrays of one shape. Return other `inputs` as a list."""
    if len({getattr(item, "shape", None) for item in inputs}) == 1:
        if isinstance(inputs[0], torch.Tensor):
            return torch.stack(list(inputs))
        if isinstance(inputs[0], np.ndarray):
            return np.stack(inputs)
    return list(inputs)


def parse_outputs(result: Any, row_count: int) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the scores and any features in a function's `result`, as float32 matrices."""
    features = None
    if isinstance(result, Mapping):
        features = result.get("features")
        names = [name for name in ("logits", "probabilities") if name in result]
        if not names:
            raise ValueError(f"expected the key 'logits' or 'probabilities', got {list(result)}")
        result = result[names[0]]
    scores = _as_array(result)
    if scores.dtype.kind in "biuU" and scores.size == row_count:
        raise TypeError("expected a score for each class, as from predict_proba, got classes")
    if scores.ndim == 0 or len(scores) != row_count or scores.squeeze().ndim > 1 + (row_count > 1):
        raise ValueError(f"expected outputs of shape ({row_count}, classes), got {scores.shape}")
    return (
        scores.reshape(row_count, -1).astype(np.float32),
        None if features is None else _as_array(features).reshape(row_count, -1).astype(np.float32),
    )


def _as_array(values: Any) -> np.ndarray:
    return np.asarray(values.detach().cpu() if isinstance(values, torch.Tensor) else values)
