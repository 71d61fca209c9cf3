"""Suggest parameters to try. Each result is stored as a file, so that a search can resume."""

import itertools
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tipray.core.concurrency import map_with_prefetch
from tipray.core.fingerprint import compute_fingerprint
from tipray.filesystem.location import Location
from tipray.sweeps.options import DEFAULT_TRIALS, ParameterGrid, Strategy, TrialParameters

MAX_SAMPLING_ATTEMPTS = 30


@dataclass(frozen=True)
class Trial:
    """An evaluated combination. `loss` is from the last stage that it reached."""

    parameters: TrialParameters
    loss: float
    stopped_early: bool


class Search:
    """An ask-and-tell search that tries `budget` of `candidates`, and none twice."""

    def __init__(self, grid: ParameterGrid, strategy: Strategy, directory: Location) -> None:
        self.grid, self.strategy, self.directory = grid, strategy, directory
        # The first option changes fastest, so trials that run together seldom need the same fit.
        combinations = itertools.product(*reversed(grid.values()))
        self.candidates = [dict(zip(grid, values[::-1], strict=True)) for values in combinations]
        self.budget = len(self.candidates)
        if strategy.search != "grid":
            self.budget = min(strategy.trials or DEFAULT_TRIALS, self.budget)
            order = np.random.default_rng(strategy.seed).permutation(len(self.candidates))
            indices = order[: self.budget] if strategy.search == "random" else order
            self.candidates = [self.candidates[index] for index in indices]
        files = [directory / name for name in directory.list_names() if name.endswith(".json")]
        self.trials = [
            Trial(**stored) for stored in map_with_prefetch(Location.read_json, files, 16)
        ]
        self.on_trial: Callable[[], None] = lambda: None
        self._suggested_fingerprints = {
            compute_fingerprint(trial.parameters) for trial in self.trials
        }
        self._candidate_iterator = iter(self.candidates)
        self._reported_count = 0

    @property
    def remaining_count(self) -> int:
        return max(self.budget - len(self._suggested_fingerprints), 0)

    def ask(self) -> TrialParameters | None:
        """Return a combination that was not suggested before, or None once the budget is spent."""
        if not self.remaining_count:
            return None
        attempt_count = MAX_SAMPLING_ATTEMPTS if self.strategy.search == "optuna" else 0
        suggestions = itertools.chain(
            (self._ask_optuna() for _ in range(attempt_count)), self._candidate_iterator
        )
        parameters = next(
            parameters
            for parameters in suggestions
            if compute_fingerprint(parameters) not in self._suggested_fingerprints
        )
        self._suggested_fingerprints.add(compute_fingerprint(parameters))
        return parameters

    def tell(self, trial: Trial) -> None:
        (self.directory / f"{compute_fingerprint(trial.parameters)}.json").write_json(asdict(trial))
        self.trials.append(trial)
        self.on_trial()

    def rank_trials(self) -> list[Trial]:
        """Return the trials, best first. Stopped trials come last, and ties favor small values."""
        return sorted(
            self.trials,
            key=lambda trial: (
                trial.stopped_early,
                trial.loss,
                *map(trial.parameters.get, self.grid),
            ),
        )

    @cached_property
    def _study(self) -> Any:
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        startup_count = min(max(self.budget // 4, 2), 10)
        sampler = optuna.samplers.TPESampler(
            seed=self.strategy.seed, n_startup_trials=startup_count
        )
        return optuna.create_study(sampler=sampler)

    def _ask_optuna(self) -> TrialParameters:
        """Sample each value's index in its sorted list, so that TPE treats them as ordinal."""
        import optuna

        distributions: dict[str, Any] = {
            name: optuna.distributions.IntDistribution(0, len(values) - 1)
            for name, values in self.grid.items()
        }
        for trial in self.trials[self._reported_count :]:
            indices = {
                name: self.grid[name].index(value) for name, value in trial.parameters.items()
            }
            self._study.add_trial(
                optuna.create_trial(params=indices, distributions=distributions, value=trial.loss)
            )
        self._reported_count = len(self.trials)
        optuna_trial = self._study.ask(distributions)
        # New and stored results both enter through `add_trial`, so this trial is discarded.
        self._study.tell(optuna_trial, state=optuna.trial.TrialState.FAIL)
        return {name: values[optuna_trial.params[name]] for name, values in self.grid.items()}
