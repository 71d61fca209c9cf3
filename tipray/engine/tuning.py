"""Run a search's trials on Ray Tune, with reused actors and ASHA early stopping."""

import os
import tempfile
from typing import Any

from ray import tune
from ray.tune.schedulers import ASHAScheduler

from tipray.core.errors import TiprayError
from tipray.core.overrides import override_environment
from tipray.engine.actors import prepare_worker
from tipray.engine.tuning_protocols import Objective, ResultCallback, TrialSource

MAX_TRIAL_RESTARTS = 3  # of a trial whose worker or node is lost
# The search stores its own results, so Tune's logs and pickled state are disabled.
_TUNE_ENVIRONMENT = {
    "RAY_AIR_NEW_OUTPUT": "0",  # the new reporter prints even with verbose=0
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "86400",
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": "86400",
}


class _TrialTrainable(tune.Trainable):
    def setup(self, config: dict[str, Any], objective: Objective, directory: str) -> None:
        prepare_worker(directory, 1)
        self.objective = objective
        self.reset_config(config)

    def reset_config(self, config: dict[str, Any]) -> bool:
        self.point, self.stages = config["point"], list(self.objective.stages)
        return True

    def step(self) -> dict[str, Any]:
        stage = self.stages.pop(0)
        loss = self.objective.compute_loss(self.point, stage)
        return {"loss": loss, "stage": stage, "done": not self.stages}


class _Searcher(tune.search.Searcher):
    def __init__(self, search: TrialSource, last_stage: int, report_result: ResultCallback) -> None:
        super().__init__("loss", "min")
        self.search, self.last_stage = search, last_stage
        self.report_result = report_result
        self.points: dict[str, Any] = {}
        self.has_failed = False

    def suggest(self, trial_id: str) -> Any:
        point = self.points[trial_id] = None if self.has_failed else self.search.ask()
        return self.FINISHED if point is None else {"point": point}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        self.has_failed |= error
        if result and not error:
            is_stopped_early = result["stage"] < self.last_stage
            self.report_result(self.points[trial_id], result["loss"], is_stopped_early)

    def save(self, checkpoint_path: str) -> None:
        open(checkpoint_path, "w").close()

    def __getstate__(self) -> dict[str, Any]:
        return {}


def run_on_tune(
    search: TrialSource, objective: Objective, workers: int, report_result: ResultCallback
) -> None:
    """Run the remaining trials of `search`, `workers` at a time. Ray must be connected."""
    stages = objective.stages
    scheduler = None
    if len(stages) > 1:
        scheduler = ASHAScheduler(
            "stage",
            max_t=stages[-1],
            grace_period=stages[0],
            reduction_factor=stages[1] // stages[0],
        )
    settings = _TUNE_ENVIRONMENT | {"TUNE_MAX_PENDING_TRIALS_PG": str(workers)}
    with tempfile.TemporaryDirectory(prefix="tipray-") as directory, override_environment(settings):
        results = tune.Tuner(
            tune.with_parameters(_TrialTrainable, objective=objective, directory=os.getcwd()),
            tune_config=tune.TuneConfig(
                metric="loss",
                mode="min",
                search_alg=_Searcher(search, stages[-1], report_result),
                scheduler=scheduler,
                num_samples=search.remaining_count,
                max_concurrent_trials=workers,
                reuse_actors=True,
            ),
            run_config=tune.RunConfig(
                storage_path=directory,
                verbose=0,
                failure_config=tune.FailureConfig(MAX_TRIAL_RESTARTS),
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        ).fit()
        for error in results.errors:
            raise TiprayError(f"a trial failed: {str(error).strip().splitlines()[-1]}") from error
    if len(search.trials) < search.budget:  # Tune returns normally when it is interrupted
        raise KeyboardInterrupt
