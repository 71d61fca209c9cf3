"""``torch.export`` files. Preprocessing comes from the options, or from ``tipray.json`` inside."""

import io
import json
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn

from tipray.core.options import ModelSpec
from tipray.data.modality_names import IMAGE
from tipray.filesystem.location import Location, wrap_read_errors
from tipray.models.file_settings import SETTINGS_FILE, create_file_preprocess
from tipray.models.model import Model

FEATURE_MODULE_NAME = "tipray_features"


class ExportedModule(nn.Module):
    """An exported graph. `fixed_batch_size` is the only batch size that it takes, or None."""

    def __init__(self, graph: Any, fixed_batch_size: int | None) -> None:
        super().__init__()
        self.graph, self.fixed_batch_size = graph, fixed_batch_size

    def train(self, mode: bool = True) -> ExportedModule:
        return self  # the export fixed the mode

    def forward(self, images: torch.Tensor) -> Any:
        return self.graph(images)

    def _apply(self, convert: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """Make ``to`` also convert the constants and the devices that the export recorded.

        torch's ``move_to_device_pass`` takes only the program, before `weights` are loaded.
        """
        device = convert(torch.empty(0)).device
        for module in self.graph.modules():
            for name, value in vars(module).items():
                if isinstance(value, torch.Tensor):
                    setattr(module, name, convert(value))
            if isinstance(module, fx.GraphModule):
                _retarget_graph(module, device)
        return super()._apply(convert, recurse)


def _retarget_graph(module: fx.GraphModule, device: torch.device) -> None:
    for node in list(module.graph.nodes):
        if node.target == torch.ops.aten._assert_tensor_metadata.default:
            module.graph.erase_node(node)  # it asserts the device and the type at export
        else:
            node.args, node.kwargs = fx.node.map_aggregate(
                (node.args, node.kwargs),
                lambda value: device if isinstance(value, torch.device) else value,
            )
    module.recompile()


def load_exported(path: str, spec: ModelSpec) -> Model:
    """Load the ``torch.export`` file at `path`, with the preprocessing that `spec` or it states."""
    location, extra_files = Location.parse(path), {SETTINGS_FILE: ""}
    with wrap_read_errors(location, "a torch.export file"):
        program = torch.export.load(io.BytesIO(location.read_bytes()), extra_files=extra_files)
    settings = json.loads(extra_files[SETTINGS_FILE] or "{}")
    input_name = program.graph_signature.user_inputs[0]
    input_node = next(node for node in program.graph.nodes if node.name == input_name)
    batch_size, channel_count, height, width = (
        size if isinstance(size, int) else None for size in input_node.meta["val"].shape
    )
    preprocess = create_file_preprocess(path, spec, settings, channel_count, height, width)
    graph = program.module()
    feature_layer = f"graph.{FEATURE_MODULE_NAME}" if _insert_feature_module(graph) else None
    module, classes = ExportedModule(graph, batch_size), settings.get("classes")
    return Model(module, preprocess, classes=classes, feature_layer=feature_layer, modality=IMAGE)


def _insert_feature_module(graph: Any) -> bool:
    """Pass the last linear layer's input through a module, where a hook can record it."""
    heads = [node for node in graph.graph.nodes if node.target == torch.ops.aten.linear.default]
    if heads:
        graph.add_submodule(FEATURE_MODULE_NAME, nn.Identity())
        with graph.graph.inserting_before(heads[-1]):
            features = graph.graph.call_module(FEATURE_MODULE_NAME, (heads[-1].args[0],))
            heads[-1].update_arg(0, features)
        graph.recompile()
    return bool(heads)
