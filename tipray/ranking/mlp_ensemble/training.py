"""Train all members in one batched computation, on a GPU if one is available.

The networks are so small that autograd and random number generation would dominate. The
backward pass is therefore explicit, and dropout masks are slices of one long random sequence.
"""

import numpy as np
import torch

from tipray.ranking.mlp_ensemble.options import LAYER_NAMES, EnsembleOptions

type Tensors = dict[str, torch.Tensor]
MASK_OFFSET_COUNT = 1 << 18


def train_ensemble(
    arrays: dict[str, np.ndarray],
    probabilities: np.ndarray,
    is_correct: np.ndarray,
    options: EnsembleOptions,
    seed: int,
    *,
    output_only: bool = False,
    training_indices: np.ndarray | None = None,
) -> dict[str, np.ndarray]:
    """Return new arrays after ``options.steps`` Adam steps on the binary cross-entropy.

    Each member has its own batches and masks. `probabilities` has shape (rows, classes).
    `training_indices`, of shape (members, indices), restricts the rows that each member samples.
    """
    device = "cuda" if torch.cuda.is_available() else "cpu"
    rng = np.random.default_rng(seed)
    inputs = torch.from_numpy(probabilities).to(device)
    targets = torch.from_numpy(is_correct.astype(np.float32)).to(device)
    parameters = torch.from_numpy(np.concatenate([array.ravel() for array in arrays.values()])).to(
        device
    )
    parameters.grad = torch.zeros_like(parameters)
    weights, gradients = (
        _create_parameter_views(parameters, arrays),
        _create_parameter_views(parameters.grad, arrays),
    )
    first_moment, second_moment = torch.zeros_like(parameters), torch.zeros_like(parameters)

    if training_indices is None:
        training_indices = np.arange(len(inputs))[None]
    shape = (options.members, options.batch_size)
    mask_size = 2 * options.members * options.batch_size * options.width
    is_kept = rng.random(mask_size + MASK_OFFSET_COUNT, np.float32) >= options.dropout
    masks = torch.from_numpy(is_kept / np.float32(1 - options.dropout)).to(device)
    for step in range(1, options.steps + 1):
        positions = rng.integers(training_indices.shape[1], size=shape)
        row_indices = np.take_along_axis(training_indices, positions, 1)
        rows = torch.from_numpy(row_indices.ravel()).to(device)
        start = int(rng.integers(MASK_OFFSET_COUNT))
        backpropagate(
            weights,
            gradients,
            inputs.index_select(0, rows).view(*shape, -1),
            targets.index_select(0, rows).view(*shape, 1),
            masks[start : start + mask_size].view(2, *shape, -1),
            output_only=output_only,
        )
        # Explicit Adam: the imports that torch.optim triggers take longer than training.
        first_moment.lerp_(parameters.grad, 0.1)
        second_moment.mul_(0.999).addcmul_(parameters.grad, parameters.grad, value=0.001)
        scale = second_moment.div(1 - 0.999**step).sqrt_().add_(1e-8)
        parameters.addcdiv_(first_moment, scale, value=-options.learning_rate / (1 - 0.9**step))
        if step % 100 == 0:  # a dead unit's mean would decay into slow subnormal numbers
            first_moment.masked_fill_(first_moment.abs() < 1e-20, 0)
    return {name: tensor.cpu().numpy().copy() for name, tensor in weights.items()}


def backpropagate(
    weights: Tensors,
    gradients: Tensors,
    inputs: torch.Tensor,
    targets: torch.Tensor,
    masks: torch.Tensor,
    *,
    output_only: bool = False,
) -> None:
    """Write the gradient of each member's mean loss into `gradients`.

    Shapes: `inputs` (members, rows, classes), `targets` (members, rows, 1) and `masks`
    (2, members, rows, width).
    """
    layer_inputs = [inputs]
    for layer, mask in zip(LAYER_NAMES, masks, strict=False):
        hidden = torch.bmm(layer_inputs[-1], weights[f"{layer}.weight"]).add_(
            weights[f"{layer}.bias"]
        )
        layer_inputs.append(hidden.relu_().mul_(mask))
    log_odds = torch.bmm(weights["output.weight"].mT, layer_inputs[-1].mT).mT.add_(
        weights["output.bias"]
    )
    gradient = log_odds.sigmoid_().sub_(targets).div_(inputs.shape[1])
    for depth in reversed(range(len(LAYER_NAMES))):
        layer = LAYER_NAMES[depth]
        torch.bmm(layer_inputs[depth].mT, gradient, out=gradients[f"{layer}.weight"])
        torch.sum(gradient, 1, keepdim=True, out=gradients[f"{layer}.bias"])
        if output_only or depth == 0:
            return
        weight = weights[f"{layer}.weight"].mT
        gradient = gradient * weight if layer == "output" else torch.bmm(gradient, weight)
        gradient.mul_(masks[depth - 1]).mul_(layer_inputs[depth].sign())


def _create_parameter_views(parameters: torch.Tensor, arrays: dict[str, np.ndarray]) -> Tensors:
    parts = parameters.split([array.size for array in arrays.values()])
    return {name: part.view(arrays[name].shape) for name, part in zip(arrays, parts, strict=True)}
