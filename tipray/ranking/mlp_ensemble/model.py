"""The accuracy monitor of Shao, Yang and Ren (2020): dropout MLPs on the softmax vector.

Each member predicts the probability that the prediction is correct. Members are stacked on the
first axis of every array. Only training needs torch.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from tipray.kernels.linear_algebra import sigmoid, softmax
from tipray.kernels.products import TILE_SIZE, as_contiguous_float32, evaluate_networks
from tipray.ranking.mlp_ensemble.options import LAYER_NAMES, EnsembleOptions

CHUNK_ROWS = 16 * TILE_SIZE
PARAMETER_NAMES = tuple(f"{layer}.{kind}" for layer in LAYER_NAMES for kind in ("weight", "bias"))
FOLD_COUNT, MAX_FOLD_ROWS = 5, 2000
TRANSFER_STEP_CANDIDATES = (2, 5, 10, 20, 50)
MAX_TRANSFER_DEVIATION = 0.025
# For the ensembles in format-1 monitors, which were trained on every row.
FORMAT_1_SETTINGS = {"threshold": 0.5, "transfer_steps": 50}

# The members that held out a fold, and the row indices of that fold.
type Split = tuple[Ensemble, np.ndarray]


@dataclass(frozen=True, eq=False)
class Ensemble:
    """An ensemble whose `arrays` hold each layer's ``weight`` (members, in, out) and ``bias``."""

    arrays: dict[str, np.ndarray]
    options: EnsembleOptions

    @classmethod
    def fit(
        cls,
        logits: np.ndarray,
        is_correct: np.ndarray,
        options: EnsembleOptions | None = None,
        *,
        seed: int = 0,
    ) -> Ensemble:
        """Pre-train on `logits` (rows, classes) and the targets `is_correct` (rows,).

        Each member holds out one fold of the rows. The held-out predictions select the threshold
        and the transfer steps, so cross-validation trains no additional network.
        """
        from tipray.ranking.mlp_ensemble.training import train_ensemble

        options = options or EnsembleOptions()
        folds, training_indices = _split_folds(len(logits), seed)
        arrays = train_ensemble(
            initialize_parameters(logits.shape[1], options, seed),
            _compute_probabilities(logits),
            is_correct,
            options,
            seed,
            training_indices=training_indices[np.arange(options.members) % len(folds)],
        )
        splits = [
            (cls(arrays, options)._select_members(slice(index, None, len(folds))), row_indices)
            for index, row_indices in enumerate(folds[: options.members])
        ]
        threshold = _select_threshold(splits, logits, is_correct)
        transfer_steps = _select_transfer_steps(splits, logits, is_correct, threshold)
        selected = {
            "threshold": np.array([threshold]),
            "transfer_steps": np.array([transfer_steps]),
        }
        return cls(arrays | selected, options)

    def get_setting(self, name: str) -> Any:
        """Return ``threshold`` or ``transfer_steps``: the option, else the selected value."""
        if (value := getattr(self.options, name)) is not None:
            return value
        return self.arrays[name].item() if name in self.arrays else FORMAT_1_SETTINGS[name]

    def transfer(self, logits: np.ndarray, is_correct: np.ndarray, *, seed: int = 0) -> Ensemble:
        """Return a copy with only the output layers retrained on these rows of the pool."""
        from tipray.ranking.mlp_ensemble.training import train_ensemble

        options = replace(self.options, steps=self.get_setting("transfer_steps"))
        parameters = {name: self.arrays[name] for name in PARAMETER_NAMES}
        parameters = train_ensemble(
            parameters, _compute_probabilities(logits), is_correct, options, seed, output_only=True
        )
        return replace(self, arrays=self.arrays | parameters)

    def _select_members(self, member_slice: slice) -> Ensemble:
        arrays = {name: self.arrays[name][member_slice] for name in PARAMETER_NAMES}
        return Ensemble(arrays, replace(self.options, members=len(arrays["output.bias"])))

    def predict_error_probability(self, logits: np.ndarray) -> np.ndarray:
        """Return the members' mean error probability with dropout off, of shape (rows,)."""
        return np.concatenate(
            [_average_members(sigmoid(-log_odds)) for log_odds in self._iter_log_odds(logits)]
        )

    def compute_entropy(self, logits: np.ndarray) -> np.ndarray:
        """Return the members' mean entropy in nats. The highest rows are the ones to label."""

        def compute_member_entropy(log_odds: np.ndarray) -> np.ndarray:
            minority_probability = sigmoid(-np.abs(log_odds))
            return minority_probability * np.abs(log_odds) - np.log1p(-minority_probability)

        return np.concatenate(
            [
                _average_members(compute_member_entropy(log_odds))
                for log_odds in self._iter_log_odds(logits)
            ]
        )

    def estimate_member_accuracies(self, logits: np.ndarray, *, seed: int = 0) -> np.ndarray:
        """Return each member's fraction of rows that reach the threshold, with dropout on."""
        chunks = self._iter_log_odds(logits, np.random.default_rng(seed))
        accepted_counts = [
            (sigmoid(log_odds) >= self.get_setting("threshold")).sum(1) for log_odds in chunks
        ]
        return np.sum(accepted_counts, 0) / max(len(logits), 1)

    def _iter_log_odds(
        self, logits: np.ndarray, rng: np.random.Generator | None = None
    ) -> Iterator[np.ndarray]:
        """Yield log-odds of correctness, of shape (members, rows). `rng` enables dropout."""
        tables = tuple(
            as_contiguous_float32(self.arrays[f"{layer}.weight"].mT.copy()) for layer in LAYER_NAMES
        )
        offsets = tuple(
            as_contiguous_float32(self.arrays[f"{layer}.bias"][:, 0].copy())
            for layer in LAYER_NAMES
        )
        dropout = self.options.dropout
        masks: np.ndarray = np.zeros(0, np.float32)
        for start in range(0, max(len(logits), 1), CHUNK_ROWS):
            if rng is not None:
                is_kept = rng.random(2 * offsets[0].size * CHUNK_ROWS, np.float32) >= dropout
                masks = is_kept / np.float32(1 - dropout)
            rows = _compute_probabilities(logits[start : start + CHUNK_ROWS])
            yield evaluate_networks(rows, tables, offsets, masks).astype(np.float64)


def _split_folds(row_count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the held-out and the training row indices, each with one row per fold."""
    order = np.random.default_rng(seed).permutation(row_count)
    fold_size = min(row_count // FOLD_COUNT, MAX_FOLD_ROWS)
    if not fold_size:
        return order[None], order[None]
    rotations = np.stack([np.roll(order, -index * fold_size) for index in range(FOLD_COUNT)])
    return rotations[:, :fold_size], rotations[:, fold_size:]


def _select_threshold(splits: list[Split], logits: np.ndarray, is_correct: np.ndarray) -> float:
    """Return the threshold at which the estimate on held-out rows equals the accuracy."""
    log_odds = [
        chunk.ravel()
        for ensemble, row_indices in splits
        for chunk in ensemble._iter_log_odds(logits[row_indices], np.random.default_rng(0))
    ]
    quantile = np.quantile(np.concatenate(log_odds), 1 - np.mean(is_correct))
    return float(np.clip(sigmoid(quantile), 1e-12, 1 - 1e-12))


def _select_transfer_steps(
    splits: list[Split], logits: np.ndarray, is_correct: np.ndarray, threshold: float
) -> int:
    """Return the most steps that leave the estimate on held-out folds nearly unchanged.

    The transfer rows all lie near the decision boundary, so long retraining biases the estimate
    even when the pool has not shifted.
    """

    def compute_change(ensemble: Ensemble, row_indices: np.ndarray, steps: int) -> float:
        options = replace(ensemble.options, threshold=threshold, transfer_steps=steps)
        ensemble, fold_logits = replace(ensemble, options=options), logits[row_indices]
        label_count = max(len(row_indices) // 100, 10)
        selected = np.argsort(-ensemble.compute_entropy(fold_logits), kind="stable")[:label_count]
        transferred = ensemble.transfer(fold_logits[selected], is_correct[row_indices[selected]])
        before, after = (
            members.estimate_member_accuracies(fold_logits) for members in (ensemble, transferred)
        )
        return float(np.mean(after - before))

    for accepted_steps, steps in pairwise(TRANSFER_STEP_CANDIDATES):
        changes = [compute_change(*split, steps) for split in splits]
        if np.mean(np.abs(changes)) > MAX_TRANSFER_DEVIATION:
            return accepted_steps
    return TRANSFER_STEP_CANDIDATES[-1]


def _average_members(member_values: np.ndarray) -> np.ndarray:
    """Average over members in a fixed order. `mean` sums a single column in another order."""
    return np.add.accumulate(member_values)[-1] / len(member_values)


def initialize_parameters(
    class_count: int, options: EnsembleOptions, seed: int
) -> dict[str, np.ndarray]:
    """Return He-initialized weights. A softmax vector has about one active input at any length."""
    rng, width, arrays = np.random.default_rng(seed), options.width, {}
    shapes = ((class_count, width), (width, width), (width, 1))
    for layer, shape, active_input_count in zip(
        LAYER_NAMES, shapes, (2, width, width), strict=True
    ):
        weight = rng.standard_normal((options.members, *shape), np.float32)
        arrays[f"{layer}.weight"] = weight * np.float32(np.sqrt(2 / active_input_count))
        arrays[f"{layer}.bias"] = np.zeros((options.members, 1, shape[1]), np.float32)
    return arrays


def _compute_probabilities(logits: np.ndarray) -> np.ndarray:
    # The floor keeps squared gradients out of the subnormal range.
    return softmax(as_contiguous_float32(logits), floor=-30)
