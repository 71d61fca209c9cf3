"""A small image classifier as a torch module and as an ONNX file with the same weights."""

import json

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

SIDE = 16


def build_module(channel_count=3):
    torch.manual_seed(0)
    layers = nn.Conv2d(channel_count, 6, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(6, 3)).requires_grad_(False)


def write_onnx_model(
    path,
    *,
    batch_size="batch",
    channel_count=3,
    is_channels_last=False,
    takes_bytes=False,
    has_softmax=False,
    has_external_data=False,
    settings=None,
):
    weights = {
        name: values.numpy() for name, values in build_module(channel_count).state_dict().items()
    }
    steps = [("Cast", [], {"to": TensorProto.FLOAT}), ("Div", ["scale"], {})] * takes_bytes
    steps += [("Transpose", [], {"perm": [0, 3, 1, 2]})] * is_channels_last
    steps += [("Conv", ["0.weight", "0.bias"], {}), ("Relu", [], {}), ("GlobalAveragePool", [], {})]
    steps += [("Flatten", [], {}), ("Gemm", ["4.weight", "4.bias"], {"transB": 1})]
    steps += [("Softmax", [], {})] * has_softmax
    names = ["images", *(operator.lower() for operator, _, _ in steps)]
    nodes = [
        helper.make_node(operator, [names[index], *constants], [names[index + 1]], **attributes)
        for index, (operator, constants, attributes) in enumerate(steps)
    ]
    shape = [SIDE, SIDE, channel_count] if is_channels_last else [channel_count, SIDE, SIDE]
    input_type = TensorProto.UINT8 if takes_bytes else TensorProto.FLOAT
    weights |= {"scale": np.array(255, np.float32)} if takes_bytes else {}
    graph = helper.make_graph(
        nodes,
        "classifier",
        [helper.make_tensor_value_info("images", input_type, [batch_size, *shape])],
        [helper.make_tensor_value_info(names[-1], TensorProto.FLOAT, [batch_size, 3])],
        [numpy_helper.from_array(values, name) for name, values in weights.items()],
    )
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])
    if settings:
        helper.set_model_props(model, {"tipray.json": json.dumps(settings)})
    location = f"{path.name}.data"
    onnx.save(
        model, path, save_as_external_data=has_external_data, location=location, size_threshold=64
    )
    return str(path)
