"""Stopping early when most rows are failing."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from tipray.core.errors import TiprayError

PROBE_SHARD_COUNT = 8
MIN_FAILURES_TO_ABORT = 20


class FailureThresholdError(TiprayError):
    """So many rows failed that the cause is unlikely to be the rows themselves."""


def order_probe_shards_first[Item](items: Sequence[Item]) -> list[Item]:
    """Return a few evenly spaced shards, then the rest, so that one bad directory stops no run."""
    probe_indices = set(np.linspace(0, len(items) - 1, PROBE_SHARD_COUNT).round().astype(int))
    order = sorted(range(len(items)), key=lambda index: index not in probe_indices)
    return [items[index] for index in order]


@dataclass
class FailureCounter:
    """Counts the failures of the pool `name`, in the order of ``order_probe_shards_first``."""

    name: str
    pool_row_count: int
    shard_count: int = 0
    row_count: int = 0
    reasons: Counter[str] = field(default_factory=Counter)

    def add(self, row_count: int, reasons: Iterable[str] | Counter[str]) -> None:
        """Count one shard, and raise ``FailureThresholdError`` if most rows are failing."""
        self.shard_count += 1
        self.row_count += row_count
        self.reasons.update(reasons)
        failed_count = self.reasons.total()
        is_probe_failing = (
            self.shard_count == PROBE_SHARD_COUNT and failed_count > self.row_count * 2 / 3
        )
        is_pool_failing = failed_count > max(self.pool_row_count, self.row_count) / 2
        is_failing = failed_count >= MIN_FAILURES_TO_ABORT and (is_probe_failing or is_pool_failing)
        if is_failing or failed_count == self.pool_row_count:
            raise self.create_error()

    def create_error(self) -> FailureThresholdError:
        """Return the error that names the most common reason."""
        return FailureThresholdError(
            f"stopped, because {self.reasons.total():,} of the {self.row_count:,} rows read from "
            f"{self.name} failed; the most common reason: {self.reasons.most_common(1)[0][0]}"
        )
