from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import softmax

from tipray.core.errors import TiprayError
from tipray.ranking.mlp_ensemble.model import Ensemble, initialize_parameters
from tipray.ranking.mlp_ensemble.options import LAYER_NAMES, EnsembleOptions
from tipray.ranking.mlp_ensemble.training import backpropagate, train_ensemble

SMALL_OPTIONS = EnsembleOptions(members=3, width=16, steps=300, transfer_steps=50)
LOGITS = 2 * np.random.default_rng(0).standard_normal((1500, 3), np.float32)
IS_CORRECT = softmax(LOGITS, 1).max(1) > 0.7


@pytest.fixture(scope="module")
def ensemble():
    return Ensemble.fit(LOGITS, IS_CORRECT, SMALL_OPTIONS)


def compute_autograd_loss(weights, values, targets, masks):
    for layer, mask in zip(LAYER_NAMES[:-1], masks, strict=True):
        values = (values @ weights[f"{layer}.weight"] + weights[f"{layer}.bias"]).relu() * mask
    log_odds = values @ weights["output.weight"] + weights["output.bias"]
    losses = torch.nn.functional.binary_cross_entropy_with_logits(
        log_odds, targets, reduction="none"
    )
    return losses.mean(1).sum()


def to_leaf_tensors(arrays):
    return {name: torch.tensor(array, requires_grad=True) for name, array in arrays.items()}


def test_explicit_gradient_equals_autograd():
    torch.manual_seed(0)
    weights = to_leaf_tensors(initialize_parameters(5, SMALL_OPTIONS, seed=0))
    batch = torch.rand(3, 8, 5), torch.rand(3, 8, 1).round(), 2 * torch.rand(2, 3, 8, 16).round()
    compute_autograd_loss(weights, *batch).backward()
    gradients = {name: torch.zeros_like(weight) for name, weight in weights.items()}
    with torch.no_grad():
        backpropagate(weights, gradients, *batch)
    for name, weight in weights.items():
        torch.testing.assert_close(gradients[name], weight.grad)


def test_training_follows_torch_adam():
    options = EnsembleOptions(members=2, width=4, dropout=0, steps=10, batch_size=1)
    start, row = initialize_parameters(2, options, seed=1), np.float32([[0.3, 0.7]])
    weights = to_leaf_tensors(start)
    adam = torch.optim.Adam(weights.values(), options.learning_rate)
    for _ in range(options.steps):
        adam.zero_grad()
        compute_autograd_loss(weights, torch.tensor(row), torch.ones(2, 1, 1), (1, 1)).backward()
        adam.step()
    for name, array in train_ensemble(start, row, np.ones(1), options, seed=0).items():
        np.testing.assert_allclose(array, weights[name].detach(), atol=1e-5)


def test_scores_match_hand_computed_values():
    # Both members forward the probability of class 0. Their log-odds are 0, and 4 ln 3 (p - 1/2).
    arrays = {
        "first.weight": [[[1], [0]]] * 2,
        "first.bias": [[[0]]] * 2,
        "second.weight": [[[1]]] * 2,
        "second.bias": [[[0]]] * 2,
        "output.weight": [[[0]], [[4 * np.log(3)]]],
        "output.bias": [[[0]], [[-2 * np.log(3)]]],
    }
    options = EnsembleOptions(members=2, width=1, dropout=0, threshold=0.6)
    ensemble = Ensemble({name: np.float32(array) for name, array in arrays.items()}, options)
    logits = np.log(np.float32([[0.75, 0.25], [0.5, 0.5]]))
    assert ensemble.predict_error_probability(logits) == pytest.approx([(0.5 + 0.25) / 2, 0.5])
    assert ensemble.compute_entropy(logits) == pytest.approx(
        [(0.693147 + 0.562335) / 2, 0.693147], 1e-5
    )
    assert ensemble.estimate_member_accuracies(logits).tolist() == [0, 0.5]

    # Both units survive a quarter of the time. Doubled twice, 0.2 then passes.
    with_dropout = replace(ensemble, options=replace(options, dropout=0.5))
    repeated_logits = np.log(np.float32([[0.2, 0.8]] * 20_000))
    assert with_dropout.estimate_member_accuracies(repeated_logits) == pytest.approx(
        [0, 0.25], abs=0.01
    )


def test_ensemble_learns_threshold_rule_with_distinct_members(ensemble):
    assert np.mean((ensemble.predict_error_probability(LOGITS) < 0.5) == IS_CORRECT) > 0.95
    accuracies = ensemble.estimate_member_accuracies(LOGITS)
    assert accuracies.mean() == pytest.approx(IS_CORRECT.mean(), abs=0.03)
    assert accuracies.std() > 0
    assert not np.array_equal(accuracies, ensemble.estimate_member_accuracies(LOGITS, seed=1))


def test_transfer_updates_only_output_layer(ensemble):
    selected_indices = np.argsort(-ensemble.compute_entropy(LOGITS))[:30]
    transferred = ensemble.transfer(LOGITS[selected_indices], np.zeros(30, bool))
    for name, array in ensemble.arrays.items():
        assert np.array_equal(array, transferred.arrays[name]) != name.startswith("output")
    assert (
        transferred.estimate_member_accuracies(LOGITS).mean()
        < ensemble.estimate_member_accuracies(LOGITS).mean() - 0.03
    )


def test_a_score_does_not_depend_on_its_batch(ensemble):
    parts = [ensemble.predict_error_probability(part) for part in np.split(LOGITS, [1, 8, 700])]
    assert np.array_equal(np.concatenate(parts), ensemble.predict_error_probability(LOGITS))


@pytest.mark.parametrize("settings", [{"dropout": 1}, {"members": 0}, {"B": 20}])
def test_invalid_setting_is_named_in_error(settings):
    with pytest.raises(TiprayError, match=next(iter(settings))):
        EnsembleOptions.from_settings(settings)


def test_selected_threshold_is_unbiased_with_noisy_targets():
    rng = np.random.default_rng(1)
    probabilities = softmax(LOGITS, 1).max(1)
    is_correct = rng.random(len(LOGITS)) < probabilities
    ensemble = Ensemble.fit(LOGITS, is_correct, SMALL_OPTIONS)
    assert ensemble.estimate_member_accuracies(LOGITS).mean() == pytest.approx(
        is_correct.mean(), abs=0.03
    )
    fixed = replace(ensemble, options=replace(SMALL_OPTIONS, threshold=0.5))
    assert fixed.estimate_member_accuracies(LOGITS).mean() > is_correct.mean() + 0.08
