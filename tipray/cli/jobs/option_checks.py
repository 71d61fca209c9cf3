"""Checks of a step's option values that need neither its data nor a cluster.

The parser checks types and choices, and option groups check themselves. A command checks the rest
only when it runs, which in a job may be hours after the first step.
"""

from collections.abc import Mapping
from typing import Any

from tipray.core.errors import TiprayError
from tipray.core.options import BoxOptions, ModelSpec, check_at_least, check_choice
from tipray.data.columns import parse_columns

_MINIMUMS = {"budget": 1, "limit": 1, "per_class": 1, "train_rows": 1, "seed": 0, "suspects": 0}
_CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".bin")


def check_option_values(command: str, options: Mapping[str, Any]) -> None:
    """Raise `TiprayError` if `command` would reject one of its parsed keyword `options`."""
    for name, minimum in _MINIMUMS.items():
        check_at_least(minimum, **{name: options.get(name)})
    _check_fractions(options)
    parse_columns(options.get("columns"))
    if options.get("metric") is not None:
        from tipray.accuracy.metric import METRIC_KINDS

        check_choice(METRIC_KINDS, metric=options["metric"].partition(":")[0].lower())
    if options.get("spec"):
        _check_model_spec(options["spec"])
    if command == "score" and "method" in options:
        from tipray.ranking.registry import check_method

        check_method(options["method"])
    if command == "estimate" and options.get("method", "all") != "all":
        from tipray.accuracy.estimation import METHODS

        check_choice(METHODS, method=options["method"])
    if command == "sweep":
        _check_sweep(options)


def _check_fractions(options: Mapping[str, Any]) -> None:
    for name in ("width", "precision"):
        if (value := options.get(name)) is not None and not 0 < value < 1:
            raise TiprayError(f"`{name}=` must be between 0 and 1, got {value}")
    if (value := options.get("require")) is not None and not 0 <= value <= 1:
        raise TiprayError(f"`require=` must be from 0 to 1, got {value}")


def _check_sweep(options: Mapping[str, Any]) -> None:
    from tipray.ranking.mlp_ensemble.options import EnsembleOptions
    from tipray.sweeps.options import ENSEMBLE_METHOD, METHODS, Space, Strategy

    Strategy(**{name: options[name] for name in ("search", "trials") if name in options})
    method = options.get("method", METHODS[0])
    create_options = EnsembleOptions if method == ENSEMBLE_METHOD else BoxOptions
    for name, values in (options.get("space") or Space()).build_grid(method).items():
        for value in values:
            create_options(**{name: value})


def _check_model_spec(spec: ModelSpec) -> None:
    check_at_least(1, image_size=spec.image_size)
    if spec.mean or spec.std:
        from tipray.modalities.image.adjustment import parse_channel_values

        parse_channel_values(spec.mean, "mean")
        parse_channel_values(spec.std, "std")
    hub, _, name = (spec.model or "").partition(":")
    if (spec.model or "").endswith(_CHECKPOINT_SUFFIXES):
        raise TiprayError(
            f"`model={spec.model!r}` looks like weights: pass it as `weights=`, with its "
            "architecture as `model=`"
        )
    if not _is_known_architecture(hub, name):
        raise TiprayError(f"`model={spec.model!r}`: the installed {hub} has no such architecture")


def _is_known_architecture(hub: str, name: str) -> bool:
    architecture = name.partition(".")[0]
    if hub == "timm" and ":" not in name:  # timm:hf-hub:NAME is looked up online
        import timm

        return timm.is_model(architecture)
    if hub == "torchvision":
        from torchvision.models import list_models

        return architecture.lower() in list_models()
    return True
