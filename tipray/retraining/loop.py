"""Cross-entropy training with early stopping."""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import nn

from tipray.core.errors import TiprayError
from tipray.retraining.options import Training


class LabelledDataset(Protocol):
    """Labelled inputs, read a batch at a time. A ``TensorDataset`` is one."""

    def __len__(self) -> int: ...

    def __getitem__(self, indices: torch.Tensor, /) -> tuple[torch.Tensor, ...]:
        """Return the model's inputs and their labels."""


@dataclass(frozen=True)
class TrainingHistory:
    """The monitored loss after each epoch, and the epoch (from 1) whose weights were kept."""

    losses: list[float]
    kept_epoch: int


def fine_tune(
    module: nn.Module,
    train: LabelledDataset,
    validation: LabelledDataset | None,
    training: Training,
    on_epoch: Callable[[int, float], None] = lambda epoch, loss: None,
) -> TrainingHistory:
    """Train `module` in place, and leave it in eval mode with the weights of its best epoch.

    The monitored loss is that of `validation`, or without one the mean training loss.
    """
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    optimizer = (
        torch.optim.SGD(parameters, training.learning_rate, momentum=0.9)
        if training.optimizer == "sgd"
        else torch.optim.Adam(parameters, training.learning_rate)
    )
    losses: list[float] = []
    best_loss, best_state, kept_epoch = math.inf, None, 0
    with torch.random.fork_rng():
        torch.manual_seed(training.seed)
        for epoch in range(1, training.epochs + 1):
            loss = _train_epoch(module, train, optimizer, training.batch_size)
            if validation is not None:
                loss, _ = evaluate_module(module, validation, training.batch_size)
            if not math.isfinite(loss):
                break
            losses.append(loss)
            on_epoch(epoch, loss)
            if loss < best_loss:
                best_loss, best_state, kept_epoch = loss, copy.deepcopy(module.state_dict()), epoch
            elif epoch - kept_epoch >= training.patience:
                break
    if best_state is None:
        raise TiprayError("the loss was not finite after one epoch: lower the learning rate")
    module.load_state_dict(best_state)
    module.eval()
    return TrainingHistory(losses, kept_epoch)


@torch.no_grad()
def evaluate_module(
    module: nn.Module, examples: LabelledDataset, batch_size: int
) -> tuple[float, torch.Tensor]:
    """Return the mean loss, and whether each example is predicted correctly."""
    module.eval()
    total_loss, is_correct = 0.0, []
    for logits, labels in _iter_batch_logits(
        module, examples, torch.arange(len(examples)), batch_size
    ):
        total_loss += nn.functional.cross_entropy(logits, labels, reduction="sum").item()
        is_correct.append((logits.argmax(1) == labels).cpu())
    return total_loss / len(examples), torch.cat(is_correct)


def _train_epoch(
    module: nn.Module, examples: LabelledDataset, optimizer: torch.optim.Optimizer, batch_size: int
) -> float:
    module.train()
    total_loss = 0.0
    for logits, labels in _iter_batch_logits(
        module, examples, torch.randperm(len(examples)), batch_size
    ):
        loss = nn.functional.cross_entropy(logits, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total_loss += loss.item() * len(labels)
    return total_loss / len(examples)


def _iter_batch_logits(
    module: nn.Module, examples: LabelledDataset, order: torch.Tensor, batch_size: int
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    device = next(module.parameters()).device
    # Near-equal batches: a small last one would skew the batch-norm statistics that are kept.
    for indices in order.tensor_split(max(1, len(order) // batch_size)):
        inputs, labels = examples[indices]
        yield module(inputs.to(device)), labels.to(device)
