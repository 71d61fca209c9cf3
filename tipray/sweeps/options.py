"""The search space and the search strategy. This module imports no heavy library."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from tipray.core.errors import TiprayError
from tipray.core.options import check_at_least, check_choice

ENSEMBLE_METHOD = "mlp-ensemble"
METHODS = ("deepfpc", "deepabstraction", ENSEMBLE_METHOD)
DEFAULT_TRIALS = 24
MAX_GRID_SIZE = 100_000
type ParameterGrid = dict[str, list[Any]]
type TrialParameters = dict[str, Any]

_DEFAULT_CLUSTER_COUNTS = [1, 2, 3, 5, 8, 12, 20, 32]
_DEFAULT_BOX_GRID: ParameterGrid = {
    "correct_clusters": _DEFAULT_CLUSTER_COUNTS,
    "error_clusters": _DEFAULT_CLUSTER_COUNTS,
}
_DEFAULT_ENSEMBLE_GRID: ParameterGrid = {
    "members": [5, 10, 20],
    "width": [16, 32, 64],
    "dropout": [0.1, 0.25, 0.5],
    "threshold": [0.5, 0.6, 0.7],
    "transfer_percent": [1.0],  # a larger label budget nearly always wins, so it is not searched
}


@dataclass(frozen=True)
class Space:
    """The search space: the values to try for each option. None means the default list.

    Parameters
    ----------
    correct_clusters
        The paper's P, for deepfpc and deepabstraction. By default 1 2 3 5 8 12 20 32.
    error_clusters
        The paper's S, with the same default.
    tau
        Instead of P and S: the minimum relative decrease in inertia for which a class gets
        another cluster.
    members
        The paper's B, for mlp-ensemble. By default 5 10 20.
    width
        The number of units in each hidden layer. By default 16 32 64.
    dropout
        The dropout rate. By default 0.1 0.25 0.5.
    threshold
        The paper's th_s. By default 0.5 0.6 0.7.
    transfer_percent
        The paper's t. By default 1.
    """

    correct_clusters: list[int] | None = None
    error_clusters: list[int] | None = None
    tau: list[float] | None = None
    members: list[int] | None = None
    width: list[int] | None = None
    dropout: list[float] | None = None
    threshold: list[float] | None = None
    transfer_percent: list[float] | None = None

    def build_grid(self, method: str) -> ParameterGrid:
        """Return the sorted values of each option of `method`."""
        import numpy as np

        check_choice(METHODS, method=method)
        user_values = {name: values for name, values in vars(self).items() if values is not None}
        grid = _DEFAULT_ENSEMBLE_GRID if method == ENSEMBLE_METHOD else _DEFAULT_BOX_GRID
        if method != ENSEMBLE_METHOD and "tau" in user_values:
            if user_values.keys() & grid.keys():
                raise TiprayError(
                    "`tau=` chooses the cluster counts, so it cannot be combined with "
                    "`correct_clusters=` or `error_clusters=`"
                )
            grid = {"tau": []}
        for name in user_values.keys() - grid.keys():
            raise TiprayError(f"`{name}=` is not an option of {method}")
        grid = {name: np.unique(values).tolist() for name, values in (grid | user_values).items()}
        if not 0 < (combination_count := math.prod(map(len, grid.values()))) <= MAX_GRID_SIZE:
            raise TiprayError(
                f"`space` needs 1 to {MAX_GRID_SIZE:,} combinations, got {combination_count:,}"
            )
        return grid


@dataclass(frozen=True)
class Strategy:
    """The search algorithm and its budget.

    Parameters
    ----------
    search
        grid tries every combination, random a random subset, and optuna uses the TPE sampler.
    trials
        The number of combinations that random and optuna try. By default 24.
    early_stopping
        For mlp-ensemble: stop poor trials after a fraction of their training steps (ASHA).
    seed
        The seed for the search, the split of the labelled data, and k-means.
    """

    search: Literal["grid", "random", "optuna"] = "grid"
    trials: int | None = None
    early_stopping: bool = True
    seed: int = 0

    def __post_init__(self) -> None:
        check_choice(("grid", "random", "optuna"), search=self.search)
        check_at_least(1, trials=self.trials)
        check_at_least(0, seed=self.seed)
        if self.trials and self.search == "grid":
            raise TiprayError(
                f"`trials={self.trials}` needs `search='random'` or `search='optuna'`, "
                "because a grid search tries every combination"
            )
