"""Compare the best trial with `auto` and with simple baselines, on the test splits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tipray.ranking.method import AdaptiveScorer, Scorer, Scores
from tipray.ranking.registry import DEFAULT_METHOD, fit_method
from tipray.store.monitor import Monitor
from tipray.sweeps.held_out import EvaluationSplit

BEST_TRIAL_KEY = "best"


@dataclass(frozen=True)
class RankingComparison:
    """The mean ATPF of each method, and the mean absolute error of `auto`'s accuracy estimate."""

    atpf: dict[str, float]
    auto_absolute_error: float


def compare_rankings(
    best_scorer: Scorer, monitor: Monitor, splits: Sequence[EvaluationSplit], seed: int
) -> RankingComparison:
    """Evaluate `best_scorer`, `auto` and Gini on `splits`, whose rows `monitor` must not hold."""
    scorers = {BEST_TRIAL_KEY: best_scorer}
    scorers |= {method: fit_method(method, monitor, seed) for method in (DEFAULT_METHOD, "gini")}
    atpfs: dict[str, list[float]] = {name: [] for name in scorers}
    absolute_errors = []
    for split in splits:
        for name, scorer in scorers.items():
            scores = _adapt_and_score(scorer, split, seed)
            atpfs[name].append(split.compute_atpf(scores))
            if name == DEFAULT_METHOD:
                absolute_errors.append(split.compute_absolute_error(1 - scores.score.mean()))
    return RankingComparison(
        {name: float(np.mean(values)) for name, values in atpfs.items()},
        float(np.mean(absolute_errors)),
    )


def choose_method(losses: Mapping[str, float], swept_method: str) -> str:
    """Return the method with the lowest of `losses`. A tie goes to the default method."""
    best_name = min(losses, key=lambda name: (losses[name], name != DEFAULT_METHOD))
    return swept_method if best_name == BEST_TRIAL_KEY else best_name


def _adapt_and_score(scorer: Scorer, split: EvaluationSplit, seed: int) -> Scores:
    if isinstance(scorer, AdaptiveScorer):
        # The rows are in the pool's order, which may be sorted by class.
        indices = np.random.default_rng(seed).permutation(len(split.batch))[: scorer.sample_size]
        scorer = scorer.adapt(split.batch.take(indices))
    return scorer.score(split.batch)
