"""ONNX files, run by ONNX Runtime on a CPU."""

import hashlib
import json
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tipray.core.errors import TiprayError
from tipray.core.options import ModelSpec
from tipray.core.overrides import override_environment
from tipray.core.process_local import ProcessLocal
from tipray.data.columns import format_names
from tipray.data.modality_names import IMAGE
from tipray.filesystem.location import Location, wrap_read_errors
from tipray.models.file_settings import SETTINGS_FILE, create_file_preprocess
from tipray.models.model import Model

CHANNEL_COUNTS = (1, 3)
HEAD_OPERATORS = ("Gemm", "MatMul", "Conv")
# What may lie between the head and the output.
TAIL_OPERATORS = (
    *("Softmax", "LogSoftmax", "Sigmoid", "Add", "Cast", "Identity", "Dropout"),
    *("Reshape", "Flatten", "Squeeze", "QuantizeLinear", "DequantizeLinear"),
)


class OnnxModule(nn.Module):
    """Takes channels-first images, and passes the file's features through the module `features`.

    Attributes
    ----------
    output_names
        The scores, then any features.
    fixed_batch_size
        The only batch size that the file takes, or None.
    """

    is_black_box = True

    def __init__(
        self,
        create_session: Callable[[], Any],
        output_names: list[str],
        input_dtype: np.dtype,
        is_channels_last: bool,
        fixed_batch_size: int | None,
    ) -> None:
        super().__init__()
        self.session, self.output_names = ProcessLocal(create_session), output_names
        self.input_dtype, self.is_channels_last = input_dtype, is_channels_last
        self.fixed_batch_size, self.features = fixed_batch_size, nn.Identity()

    def forward(self, images: Tensor) -> Tensor:
        if self.input_dtype == np.uint8:
            images = (images * 255).round().clamp(0, 255)
        images = images.permute(0, 2, 3, 1) if self.is_channels_last else images
        session = self.session.get()
        feed = {session.get_inputs()[0].name: np.ascontiguousarray(images, self.input_dtype)}
        scores, *features = map(torch.from_numpy, session.run(self.output_names, feed))
        for values in features:
            is_transposed = values.ndim == 4 and self.is_channels_last and values.shape[1] > 1
            is_transposed = is_transposed and values.shape[1] == values.shape[2] != values.shape[3]
            self.features(values.permute(0, 3, 1, 2) if is_transposed else values)
        return scores


def load_onnx_model(path: str, spec: ModelSpec) -> Model:
    """Load the image classifier at `path`, with the preprocessing that `spec` or it states."""
    try:
        import onnx

        _import_runtime()
    except ImportError as error:
        raise TiprayError("ONNX models need the `onnx` extra: install tipray[onnx]") from error
    location = Location.parse(path)
    with wrap_read_errors(location, "an ONNX file"):
        content = location.read_bytes()
        proto = onnx.load_model_from_string(content)
    graph, external_files = proto.graph, _read_external_files(proto, location)
    digest = hashlib.sha256(content)
    for data in external_files.values():
        digest.update(data)

    input_type = _get_image_input(graph, path).type.tensor_type
    input_dtype = onnx.helper.tensor_dtype_to_np_dtype(input_type.elem_type)
    batch_size, *shape = (max(size.dim_value, 0) or None for size in input_type.shape.dim)
    is_channels_last = shape[-1] in CHANNEL_COUNTS and shape[0] not in CHANNEL_COUNTS
    channel_count, height, width = (shape[2], *shape[:2]) if is_channels_last else shape
    metadata = {entry.key: entry.value for entry in proto.metadata_props}
    settings = json.loads(metadata.get(SETTINGS_FILE, "{}"))
    if input_dtype == np.uint8:
        if spec.mean or spec.std:
            raise TiprayError(f"got `mean=` or `std=`, but {path} takes bytes and normalises them")
        settings |= {"mean": 0, "std": 1}
    preprocess = create_file_preprocess(path, spec, settings, channel_count, height, width)

    output_names = [_get_score_output(graph, path)]
    if feature_name := _find_features(graph, output_names[0], spec.feature_layer, path):
        output_names.append(feature_name)
        if all(output.name != feature_name for output in graph.output):
            graph.output.add(name=feature_name)
    create_session = partial(_create_session, proto.SerializeToString(), external_files)
    module = OnnxModule(create_session, output_names, input_dtype, is_channels_last, batch_size)
    return Model(
        module,
        preprocess,
        classes=settings.get("classes"),
        feature_layer="features" if feature_name else None,
        version=digest.hexdigest(),
        modality=IMAGE,
    )


def _import_runtime() -> Any:
    with override_environment({"ORT_DISABLE_TELEMETRY": "1"}):
        import onnxruntime

        onnxruntime.disable_telemetry_events()  # also creates the environment, which reads it
    return onnxruntime


def _create_session(content: bytes, external_files: Mapping[str, bytes]) -> Any:
    runtime = _import_runtime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1  # each core has a worker
    options.log_severity_level = 4  # errors are raised too
    if external_files:
        buffers = list(external_files.values())
        options.add_external_initializers_from_files_in_memory(
            list(external_files), buffers, list(map(len, buffers))
        )
    return runtime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def _read_external_files(proto: Any, location: Location) -> dict[str, bytes]:
    """Read the files beside `location` that hold its weights, as torch's exporter writes them."""
    entries = (entry for tensor in proto.graph.initializer for entry in tensor.external_data)
    files = {}
    for name in sorted({entry.value for entry in entries if entry.key == "location"}):
        if name.startswith("/") or ".." in PurePosixPath(name).parts:
            raise TiprayError(f"{location} refers to weights outside its directory: {name!r}")
        with wrap_read_errors(location.parent / name, f"the weights of {location.name}"):
            files[name] = (location.parent / name).read_bytes()
    return files


def _get_image_input(graph: Any, path: str) -> Any:
    constant_names = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in constant_names]
    if len(inputs) != 1 or len(inputs[0].type.tensor_type.shape.dim) != 4:
        raise TiprayError(
            f"expected {path} to take one batch of images, with four dimensions, but its inputs "
            f"are {format_names(value.name for value in inputs)}: call it from a function in "
            "tipray.Model"
        )
    return inputs[0]


def _get_score_output(graph: Any, path: str) -> str:
    """Return the only floating-point output, or the first with the name of scores."""
    from onnx import TensorProto

    float_types = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)
    names = [item.name for item in graph.output if item.type.tensor_type.elem_type in float_types]
    if not names:
        raise TiprayError(f"expected {path} to output logits or probabilities as floats")
    by_name = (name for key in ("logit", "prob", "score") for name in names if key in name.lower())
    return next(by_name, names[0])


def _find_features(graph: Any, score_name: str, feature_name: str | None, path: str) -> str | None:
    """Return the tensor named `feature_name`, or by default the input of the head."""
    producers = {name: node for node in graph.node for name in node.output}
    if feature_name and feature_name not in producers:
        raise TiprayError(
            f"got `feature_layer={feature_name!r}`, but {path} computes no tensor of that name. "
            f"Its last are {format_names(reversed(producers))}"
        )
    node = producers.get(score_name)
    while node and node.op_type in TAIL_OPERATORS:
        node = next((producers[name] for name in node.input if name in producers), None)
    is_head = node and node.op_type in HEAD_OPERATORS and node.input[0] in producers
    return feature_name or (node.input[0] if node and is_head else None)
