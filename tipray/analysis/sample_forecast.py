"""Serve the estimators' forecasts from a `PoolSample`, so that a large pool is read once."""

from functools import cached_property

import numpy as np
import pyarrow as pa

from tipray.accuracy.forecast import Confusions, Forecaster
from tipray.analysis.pool_sample import PoolSample
from tipray.analysis.rows import ALTERNATIVE_CLASS
from tipray.labelling.label_index import LabelIndex
from tipray.ranking.registry import DEFAULT_METHOD


class SampleForecaster(Forecaster):
    """A `Forecaster` whose rows are the random rows of `sample`."""

    def __init__(self, sample: PoolSample) -> None:
        super().__init__(sample.run)
        self._sample = sample

    @cached_property
    def rows(self) -> tuple[np.ndarray, np.ndarray, pa.Table]:
        sample, is_random = self._sample, self._sample.is_random
        if self.run.facts.method == DEFAULT_METHOD:
            return super().rows
        table = sample.rows.table.filter(is_random)
        return sample.rank_indices[is_random], sample.error_probabilities[is_random], table

    def forecast_confusions(self, label_index: LabelIndex) -> Confusions:
        sample, is_labelled = self._sample, label_index.is_labelled
        is_used = sample.is_random & ~sample.is_labelled
        weight = (self.run.facts.ranked - is_labelled.sum()) / max(is_used.sum(), 1)
        predictions, errors = sample.predictions[is_used], sample.error_probabilities[is_used]
        alternatives = sample.rows.table[ALTERNATIVE_CLASS].to_numpy()[is_used]
        return (
            np.concatenate([label_index.predictions[is_labelled], predictions, predictions]),
            np.concatenate([label_index.labels[is_labelled], predictions, alternatives]),
            np.concatenate([np.ones(is_labelled.sum()), weight * (1 - errors), weight * errors]),
        )
