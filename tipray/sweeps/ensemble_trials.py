"""Trials of the accuracy monitor, evaluated by the absolute error of its accuracy estimate.

Pre-training depends on neither th_s nor t, so trials that differ only in those share it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tipray.accuracy.baselines import BASELINES, ValidationOutputs
from tipray.core.fingerprint import compute_fingerprint
from tipray.data.batch import Batch
from tipray.filesystem.location import Location
from tipray.ranking.mlp_ensemble.model import Ensemble
from tipray.ranking.mlp_ensemble.options import EnsembleOptions
from tipray.ranking.mlp_ensemble.scorer import PRETRAINING_OPTIONS
from tipray.store.manifest import read_arrays, write_arrays
from tipray.sweeps.held_out import EvaluationSplit
from tipray.sweeps.options import TrialParameters
from tipray.sweeps.recommendation import BEST_TRIAL_KEY

STAGE_GROWTH = 3
DEFAULT_OPTIONS_KEY = "default"


def get_training_stages(early_stopping: bool) -> tuple[int, ...]:
    """Return each stage's Adam steps. Stages train from scratch, so the last equals `fit`."""
    steps = EnsembleOptions.steps
    first_steps = steps // STAGE_GROWTH**2
    return (first_steps, first_steps * STAGE_GROWTH, steps) if early_stopping else (steps,)


@dataclass(frozen=True)
class EnsembleObjective:
    """Trains ensembles on `training_batch`. Workers share them through `cache_directory`."""

    training_batch: Batch
    selection_splits: Sequence[EvaluationSplit]
    stages: tuple[int, ...]
    cache_directory: Location

    def compute_loss(self, parameters: TrialParameters, stage: int) -> float:
        ensemble = self.load_or_train_ensemble(parameters, stage)
        return _compute_mean_absolute_error(ensemble, self.selection_splits)

    def compute_test_errors(
        self, parameters: TrialParameters, splits: Sequence[EvaluationSplit]
    ) -> dict[str, float]:
        """Return the mean absolute error with `parameters`, with the defaults, and of ATC."""
        best = self.load_or_train_ensemble(parameters, self.stages[-1])
        default = self.load_or_train_ensemble({}, self.stages[-1])
        validation = ValidationOutputs.from_batch(self.training_batch)
        atc_errors = [
            split.compute_absolute_error(BASELINES["atc"](split.batch.logits, validation))
            for split in splits
        ]
        return {
            BEST_TRIAL_KEY: _compute_mean_absolute_error(best, splits),
            DEFAULT_OPTIONS_KEY: _compute_mean_absolute_error(default, splits),
            "atc": float(np.mean(atc_errors)),
        }

    def load_or_train_ensemble(self, parameters: TrialParameters, steps: int) -> Ensemble:
        options = replace(EnsembleOptions.from_settings(parameters), steps=steps)
        key = compute_fingerprint([getattr(options, name) for name in PRETRAINING_OPTIONS])
        if (file := self.cache_directory / f"ensemble-{key}.safetensors").is_file():
            return Ensemble(read_arrays(file), options)
        is_correct = self.training_batch.predictions == self.training_batch.labels
        ensemble = Ensemble.fit(self.training_batch.logits, is_correct, options)
        write_arrays(file, ensemble.arrays)
        return ensemble


def _compute_mean_absolute_error(ensemble: Ensemble, splits: Sequence[EvaluationSplit]) -> float:
    errors = [split.compute_absolute_error(_estimate_accuracy(ensemble, split)) for split in splits]
    return float(np.mean(errors))


def _estimate_accuracy(ensemble: Ensemble, split: EvaluationSplit) -> float:
    """Return the estimate after labelling the rows that ``select(goal="transfer")`` picks."""
    logits = split.batch.logits
    label_count = max(math.ceil(len(logits) * ensemble.options.transfer_percent / 100), 1)
    order = np.argsort(-ensemble.compute_entropy(logits), kind="stable")
    selected, remaining = np.split(order, [label_count])
    is_correct = ~split.is_error[selected]
    transferred = ensemble.transfer(logits[selected], is_correct)
    accuracy = transferred.estimate_member_accuracies(logits[remaining]).mean()
    return float(is_correct.sum() + accuracy * len(remaining)) / len(logits)
