"""Load a model from its spec, and apply the options that adjust it."""

import copy
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from tipray.core.errors import TiprayError, summarize_error
from tipray.core.options import ModelSpec
from tipray.modalities.image.adjustment import adjust_preprocess
from tipray.models import hubs, retrained
from tipray.models.checkpoint import StateDict, read_checkpoint
from tipray.models.exported import load_exported
from tipray.models.function import wrap_function
from tipray.models.model import Model, ModelLike, as_spec
from tipray.models.weights import load_weights
from tipray.readers.class_files import read_class_names

_HUB_LOADERS = {
    "timm": hubs.load_timm_model,
    "torchvision": hubs.load_torchvision_model,
    "hf": hubs.load_hugging_face_model,
}


def load_model(model: ModelLike, *, needs_head: bool = True) -> Model:
    """Return a model that the caller may modify. Without `needs_head`, accept a backbone."""
    spec = retrained.resolve_spec(as_spec(model))
    if isinstance(model, Model):
        names = None if model.classes is None else read_class_names(model.classes)
        return _prepare_model(replace(model, classes=names))
    if spec.model is None:
        raise TiprayError("inputs need a model: pass `model=`, such as timm:NAME or hf:NAME")
    checkpoint = None
    if spec.weights:
        checkpoint = read_checkpoint(spec.weights, is_timm_model=spec.model.startswith("timm:"))
    try:
        loaded = _load_by_name(spec.model, spec, checkpoint, needs_head)
    except TiprayError:
        raise
    except Exception as error:
        raise TiprayError(
            f"cannot load {spec.model}: {type(error).__name__}: {summarize_error(error)}"
        ) from error
    if checkpoint is not None and loaded.is_black_box:
        raise TiprayError(f"got `weights=`, but {spec.model} is not a torch model")
    if checkpoint is not None and load_weights(loaded.module, checkpoint, str(spec.weights)):
        loaded = replace(loaded, classes=None)  # the published names describe another head
    classes = loaded.classes if spec.classes is None else spec.classes
    return replace(
        loaded,
        preprocess=adjust_preprocess(loaded.preprocess, spec),
        classes=None if classes is None else read_class_names(classes),
        feature_layer=(not loaded.is_black_box and spec.feature_layer) or loaded.feature_layer,
    )


def _load_by_name(
    name: str, spec: ModelSpec, checkpoint: StateDict | None, needs_head: bool
) -> Model:
    if name.endswith(".pt2"):
        return load_exported(name, spec)
    if name.lower().endswith(".onnx"):
        from tipray.models.onnx_model import load_onnx_model

        return load_onnx_model(name, spec)
    hub, _, rest = name.partition(":")
    if hub in _HUB_LOADERS:
        return _HUB_LOADERS[hub](rest, spec, checkpoint, needs_head)
    source, _, function = name.rpartition(":")
    if source and function.isidentifier():
        create_model = partial(_call_model_factory, source, function)
        return _prepare_model(create_model(), create_model)
    if name.endswith((".pt", ".pth", ".ckpt", ".safetensors", ".bin")):
        raise TiprayError(
            f"{name} looks like weights: pass it as `weights=`, with its architecture as `model=` "
            "(a torch.export file must end in .pt2)"
        )
    raise TiprayError(
        f"unknown model spec {name!r}: expected timm:NAME, torchvision:NAME, hf:NAME, "
        "a .pt2 or .onnx file, file.py:function or package.module:function"
    )


def _call_model_factory(source: str, function: str) -> Model:
    module = _import_source(source)
    if not callable(getattr(module, function, None)):
        raise TiprayError(f"{source} has no function {function!r}")
    model = getattr(module, function)()
    if not isinstance(model, Model):
        raise TiprayError(
            f"expected {source}:{function} to return tipray.Model(module, preprocess), "
            f"got {type(model).__name__}"
        )
    return model


def _prepare_model(model: Model, create_model: Callable[[], Model] | None = None) -> Model:
    """Return a user's `model` with a torch module that the caller may modify.

    Each worker rebuilds a function with `create_model`, if there is one.
    """
    if not isinstance(model.module, nn.Module):
        return wrap_function(model, create_model)
    if model.preprocess is None:
        raise TiprayError(
            "a torch module needs `preprocess`: pass tipray.Model(module, preprocess)"
        )
    return replace(model, module=copy.deepcopy(model.module))


def _import_source(source: str) -> Any:
    """Import `source` with its directory, or the working directory, on ``sys.path``."""
    is_file = source.endswith(".py")
    path = Path(source).expanduser().resolve()
    directory = str(path.parent) if is_file else os.getcwd()
    if directory not in sys.path:
        sys.path.insert(0, directory)
    if not is_file:
        return importlib.import_module(source)
    if not path.is_file():
        raise TiprayError(f"{source} does not exist")
    module_spec = importlib.util.spec_from_file_location(f"tipray_model_{path.stem}", path)
    assert module_spec is not None
    module = sys.modules[module_spec.name] = importlib.util.module_from_spec(module_spec)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))  # never a stale .pyc
    return module


def read_model_source(spec: ModelSpec) -> str:
    """Return the source code behind a function spec, so that an edit changes fingerprints."""
    source = (spec.model or "").rpartition(":")[0]
    path = source if source.endswith(".py") else getattr(sys.modules.get(source), "__file__", None)
    return (
        Path(path).expanduser().read_text(errors="replace")
        if path and source not in _HUB_LOADERS
        else ""
    )
