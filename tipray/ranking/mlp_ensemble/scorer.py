"""Rank by the mean error probability under the monitors of Shao, Yang and Ren (2020)."""

from dataclasses import dataclass

from tipray.core.errors import TiprayError
from tipray.core.fingerprint import compute_fingerprint
from tipray.data.batch import Batch
from tipray.ranking.method import Scores, require_monitor
from tipray.ranking.mlp_ensemble.model import Ensemble
from tipray.ranking.mlp_ensemble.options import METHOD_NAME, EnsembleOptions
from tipray.store.monitor import Monitor

PRETRAINING_OPTIONS = ("members", "width", "dropout", "steps", "batch_size", "learning_rate")


@dataclass(frozen=True)
class EnsembleScorer:
    ensemble: Ensemble
    evidence_names = ()

    def score(self, batch: Batch) -> Scores:
        return Scores(self.ensemble.predict_error_probability(batch.logits), batch.scan())


def load_or_train_ensemble(monitor: Monitor | None, seed: int = 0) -> Ensemble:
    """Return the ensemble for the monitor's current settings, training it on first use."""
    monitor = require_monitor(monitor, METHOD_NAME)
    options = EnsembleOptions.from_settings(monitor.settings.get(METHOD_NAME, {}))
    if "validation" not in monitor.splits:
        raise TiprayError(
            f"method {METHOD_NAME!r} needs held-out data: pass `validation=` to `fit`"
        )

    def train_arrays() -> dict:
        validation = monitor.validation
        assert validation is not None
        is_correct = validation.predictions == validation.labels
        return Ensemble.fit(validation.logits, is_correct, options, seed=seed).arrays

    key = compute_fingerprint(seed, [getattr(options, name) for name in PRETRAINING_OPTIONS])
    return Ensemble(monitor.cached(f"{METHOD_NAME}-{key}", train_arrays), options)


def fit(monitor: Monitor | None, seed: int) -> EnsembleScorer:
    return EnsembleScorer(load_or_train_ensemble(monitor, seed))
