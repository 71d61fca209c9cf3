"""The protocols that a ranking method implements.

A method is a function ``fit(monitor, seed) -> Scorer``, listed in `registry.METHODS`. The
scorer is pickled to workers and called from several threads, so it is immutable and holds plain
arrays.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import numpy as np

from tipray.core.errors import TiprayError
from tipray.data.batch import Batch
from tipray.data.pool import Pool
from tipray.kernels import ScanResult
from tipray.store.monitor import Monitor


@dataclass(frozen=True)
class Scores:
    """A batch's result. `score` is finite, and higher where an error is more likely.

    `scan` supplies the prediction and Gini, which breaks ties. `columns` are NumPy or Arrow
    arrays that join the ranking.
    """

    score: np.ndarray
    scan: ScanResult
    columns: Mapping[str, Any] = field(default_factory=dict)


class Scorer(Protocol):
    @property
    def evidence_names(self) -> tuple[str, ...]:
        """Return the kinds of evidence to load with the logits, if the pool has them."""

    def score(self, batch: Batch) -> Scores:
        """Score `batch`. A row's result must not depend on the other rows."""


@runtime_checkable
class AdaptiveScorer(Protocol):
    """A scorer that is fitted to a sample of the pool before it scores the pool."""

    @property
    def sample_size(self) -> int: ...

    def adapt(self, sample: Batch) -> Scorer:
        """Return a scorer adapted to `sample`: up to `sample_size` rows, in id hash order."""


@runtime_checkable
class ReportingScorer(Protocol):
    """A scorer that reports findings about the pool, which the run stores."""

    @property
    def findings(self) -> dict[str, Any]:
        """Return JSON values. The sentence under ``summary`` is shown to the user."""


@runtime_checkable
class LabelFeedbackScorer(Protocol):
    """A scorer that reranks the pool using the labels collected so far."""

    def rank_candidates(self, candidates: Batch, labelled: Batch, budget: int) -> np.ndarray:
        """Return the indices of all `candidates` in labelling order, for a batch of `budget`.

        `labelled` may be empty. A label of -1 means that no class applies.
        """


def supports_device(scorer: Scorer) -> bool:
    """Return whether `scorer` takes batches of CuPy arrays, which it declares by an attribute."""
    return getattr(scorer, "supports_device", False)


def reports_duplicates(scorer: Scorer) -> bool:
    """Return whether the ranking gets a ``duplicate_of`` column, which an attribute declares."""
    return getattr(scorer, "reports_duplicates", False)


def adapt_scorer(scorer: Scorer, pool: Pool, on_device: bool = False) -> Scorer:
    """Adapt `scorer` to a sample of `pool`, on the GPU if `on_device` and the scorer allows it."""
    if not isinstance(scorer, AdaptiveScorer):
        return scorer
    sample = pool.sample(
        scorer.sample_size, scorer.evidence_names, on_device and supports_device(scorer)
    )
    return scorer.adapt(sample) if len(sample) else scorer


def require_monitor(monitor: Monitor | None, method: str) -> Monitor:
    if monitor is None:
        raise TiprayError(
            f"method {method!r} needs a monitor: create one with `tipray fit` and pass `monitor=`"
        )
    return monitor
