"""Read the state dict of a checkpoint without running any of its code."""

import io
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch

from tipray.core.errors import TiprayError
from tipray.core.logging import get_logger
from tipray.filesystem.location import Location, wrap_read_errors

logger = get_logger(__name__)

type StateDict = dict[str, torch.Tensor]
_STATE_KEYS = ("state_dict", "model_state_dict", "model", "net", "module", "model_state")


class _Placeholder:
    """Stands in for a class or function that a checkpoint names, such as its hyperparameters."""

    container: type | None = None

    def __new__(cls, *arguments: Any, **options: Any) -> Any:
        # torch's restricted unpickler adds items to built-in containers only.
        return super().__new__(cls) if cls.container is None else cls.container()

    def __setstate__(self, state: Any) -> None:
        pass


class _Recorder:
    """Stands in for every global in a dry run, and records how its instances are filled."""

    container: type | None = None

    def __init__(self, *arguments: Any, **options: Any) -> None:
        pass

    def __call__(self, *arguments: Any) -> _Recorder:
        return self

    def __setstate__(self, state: Any) -> None:
        pass

    def __setitem__(self, key: Any, value: Any) -> None:
        type(self).container = OrderedDict

    def append(self, item: Any) -> None:
        type(self).container = list


class _DryRunUnpickler(pickle.Unpickler):
    """Lists the globals of a pickle. It imports nothing, and calls only ``_Recorder``."""

    def __init__(self, file: Any) -> None:
        super().__init__(file, encoding="latin1")
        self.recorders: dict[str, type[_Recorder]] = {}

    def find_class(self, module: str, name: str) -> type[_Recorder]:
        full_name = f"{module.replace('__builtin__', 'builtins')}.{name}"
        return self.recorders.setdefault(full_name, type("Recorder", (_Recorder,), {}))

    def persistent_load(self, persistent_id: Any) -> None:
        return None


def _create_placeholders(content: bytes) -> list[Any]:
    """Return a placeholder for each global in the checkpoint. torch's own take precedence."""
    if not content.startswith(b"PK"):
        return []
    archive = zipfile.ZipFile(io.BytesIO(content))
    member = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
    (unpickler := _DryRunUnpickler(io.BytesIO(archive.read(member)))).load()
    return [
        (type("Placeholder", (_Placeholder,), {"container": recorder.container}), name)
        for name, recorder in unpickler.recorders.items()
    ]


def read_checkpoint(path: str, *, is_timm_model: bool = False) -> StateDict:
    """Return the state dict in the file at `path`.

    As timm's loader does, prefer the exponential moving average: ``state_dict_ema``, which only
    timm writes, and with `is_timm_model` also ``model_ema``.
    """
    location = Location.parse(path)
    with wrap_read_errors(location, "weights"):
        content = location.read_bytes()
        if location.suffix == ".safetensors":
            return safetensors.torch.load(content)
        with torch.serialization.safe_globals(_create_placeholders(content)):
            saved = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    ema_keys = ("state_dict_ema", "model_ema") if is_timm_model else ("state_dict_ema",)
    while isinstance(saved, Mapping):
        keys = [key for key in (*ema_keys, *_STATE_KEYS) if isinstance(saved.get(key), Mapping)]
        if not (keys := [key for key in keys if saved[key]]):
            break
        if keys[0] in ema_keys:
            logger.info(f"Loaded the moving average {keys[0]!r} of {path}, as timm does.")
        saved = saved[keys[0]]
    items = saved.items() if isinstance(saved, Mapping) else ()
    if not (state := {key: value for key, value in items if isinstance(value, torch.Tensor)}):
        raise TiprayError(
            f"{path} holds no state dict: save `model.state_dict()`, not the model itself"
        )
    return state
