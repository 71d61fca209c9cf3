import copy

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from tipray.core.errors import TiprayError
from tipray.retraining.loop import evaluate_module, fine_tune
from tipray.retraining.options import Training

POINTS = torch.tensor([[1.0], [-1.0]]).repeat(8, 1)
SIGNS = TensorDataset(POINTS, torch.tensor([0, 1]).repeat(8))
FLIPPED = TensorDataset(POINTS, torch.tensor([1, 0]).repeat(8))


def make_zero_module():
    module = nn.Linear(1, 2, bias=False)
    nn.init.zeros_(module.weight)
    return module


def test_sgd_step_matches_hand_computed_value():
    module = make_zero_module()
    history = fine_tune(module, SIGNS, None, Training(learning_rate=0.1, epochs=1))
    # Both probabilities are 1/2, so the gradient is (-1/2, 1/2).
    assert module.weight.flatten().tolist() == pytest.approx([0.05, -0.05])
    assert history.losses == pytest.approx([0.693147])


def test_stops_after_patience_and_keeps_the_best_epoch():
    module = make_zero_module()
    history = fine_tune(module, SIGNS, FLIPPED, Training(learning_rate=0.1, patience=3))
    assert (len(history.losses), history.kept_epoch) == (4, 1)
    assert evaluate_module(module, FLIPPED, 4)[0] == pytest.approx(history.losses[0])
    assert not module.training


def test_training_is_seeded_and_preserves_global_generator():
    module = nn.Sequential(nn.Linear(1, 8), nn.Dropout(), nn.Linear(8, 2))
    state = torch.get_rng_state()
    losses = [
        fine_tune(copy.deepcopy(module), SIGNS, None, Training(epochs=2, seed=seed)).losses
        for seed in (0, 0, 1)
    ]
    assert losses[0] == losses[1] != losses[2]
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("batch_size", [2, 3, 4])
def test_batch_norm_never_gets_a_batch_of_one(batch_size):
    module = nn.Sequential(nn.BatchNorm1d(1), nn.Linear(1, 2))
    dataset = TensorDataset(*SIGNS[:7])
    assert (
        fine_tune(module, dataset, None, Training(batch_size=batch_size, epochs=1)).kept_epoch == 1
    )


def test_divergence_is_an_error():
    overflowing_dataset = TensorDataset(POINTS * 1e30, SIGNS.tensors[1])
    with pytest.raises(TiprayError, match="lower the learning rate"):
        fine_tune(
            make_zero_module(),
            overflowing_dataset,
            overflowing_dataset,
            Training(learning_rate=1e30),
        )


@pytest.mark.parametrize(
    "options", [{"learning_rate": 0}, {"epochs": 0}, {"batch_size": 1}, {"optimizer": "lion"}]
)
def test_invalid_options_are_rejected(options):
    with pytest.raises(TiprayError, match="must be"):
        Training(**options)
