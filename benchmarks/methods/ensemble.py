"""Train twenty accuracy monitors as one batch, and as a loop over twenty torch models.

Both start from the same weights and take the same steps of Adam, on batches of the same size.
"""

from functools import partial

import numpy as np
import torch
from torch import nn

from benchmarks.support.directories import get_data_path
from benchmarks.support.timing import time_call
from tipray.ranking.mlp_ensemble.model import Ensemble, initialize_parameters
from tipray.ranking.mlp_ensemble.options import LAYER_NAMES, EnsembleOptions


def build_torch_member(arrays, member, dropout):
    modules = []
    for layer in LAYER_NAMES:
        weight = torch.tensor(arrays[f"{layer}.weight"][member])
        linear = nn.Linear(*weight.shape)
        linear.weight.data = weight.T.contiguous()
        linear.bias.data = torch.tensor(arrays[f"{layer}.bias"][member, 0])
        modules += [linear, nn.ReLU(), nn.Dropout(dropout)]
    return nn.Sequential(*modules[:-2], nn.Flatten(0))


def train_sequentially(inputs, is_correct, options):
    start = initialize_parameters(inputs.shape[1], options, seed=0)
    models = [
        build_torch_member(start, member, options.dropout) for member in range(options.members)
    ]
    for model in models:
        model.to(inputs.device)
        optimizer = torch.optim.Adam(model.parameters(), options.learning_rate, fused=True)
        for rows in torch.randint(len(inputs), (options.steps, options.batch_size)):
            optimizer.zero_grad()
            loss = nn.functional.binary_cross_entropy_with_logits(
                model(inputs[rows]), is_correct[rows]
            )
            loss.backward()
            optimizer.step()
    return [model.cpu() for model in models]


@torch.no_grad()
def compute_mean_loss(models, inputs, is_correct):
    loss = nn.functional.binary_cross_entropy_with_logits
    return np.mean([loss(model.eval()(inputs), is_correct).item() for model in models])


def load_outputs(path):
    with np.load(path) as file:
        logits = file["logits"].astype(np.float32)
        is_correct = logits.argmax(1) == file["labels"]
    return logits, is_correct, (torch.tensor(logits).softmax(1), torch.tensor(is_correct).float())


def time_training(*, models: tuple[str, ...] = ("cifar10-resnet20", "cifar100-resnet50")) -> None:
    """Time both implementations on the validation outputs of `models`, in DATA/outputs."""
    options, warm_up = EnsembleOptions(), EnsembleOptions(steps=5)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    for name in models:
        logits, is_correct, validation = load_outputs(
            get_data_path("outputs", name) / "validation.npz"
        )
        held_out = load_outputs(get_data_path("outputs", name) / "clean.npz")[2]
        on_device = [tensor.to(device) for tensor in validation]
        Ensemble.fit(logits, is_correct, warm_up)
        train_sequentially(*on_device, warm_up)

        ensemble, batched_seconds = time_call(partial(Ensemble.fit, logits, is_correct, options))
        looped, loop_seconds = time_call(partial(train_sequentially, *on_device, options))

        batched = [
            build_torch_member(ensemble.arrays, member, 0) for member in range(options.members)
        ]
        print(f"{name} on {device}: {loop_seconds / batched_seconds:.1f} times faster")
        for implementation, models, seconds in (
            ("batched", batched, batched_seconds),
            ("loop", looped, loop_seconds),
        ):
            print(
                f"  {implementation:8}{seconds:6.2f} s"
                f"  training loss {compute_mean_loss(models, *validation):.4f}"
                f"  held-out loss {compute_mean_loss(models, *held_out):.4f}"
            )
