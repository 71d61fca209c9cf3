"""The published estimators applied to a run: the baselines, and the MLP ensemble."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tipray.accuracy import baselines
from tipray.accuracy.forecast import get_sample_size
from tipray.accuracy.result import Estimate
from tipray.core.errors import TiprayError
from tipray.data.batch import Batch
from tipray.labelling.label_index import LabelIndex
from tipray.ranking.mlp_ensemble.options import METHOD_NAME as ENSEMBLE_METHOD
from tipray.ranking.mlp_ensemble.scorer import load_or_train_ensemble
from tipray.runs.stored_run import StoredRun

REFERENCE_METHODS = (ENSEMBLE_METHOD, *baselines.BASELINES)
TRANSFER_HINT = "The ensemble is not yet retrained: label `select --goal transfer`."


class MethodUnavailableError(TiprayError):
    """The run lacks the data that an estimation method needs."""


@dataclass(eq=False)
class ReferenceEstimator:
    """Runs the methods in `REFERENCE_METHODS` on one sample of the pool."""

    run: StoredRun
    label_index: LabelIndex

    def estimate(self, method: str) -> Estimate:
        if method == ENSEMBLE_METHOD:
            return self._estimate_by_ensemble()
        if method == "mp*":
            return Estimate(baselines.compute_mean_confidence(self._sample.logits), method=method)
        validation = self._validation_outputs
        return Estimate(baselines.BASELINES[method](self._sample.logits, validation), method=method)

    @cached_property
    def _sample(self) -> Batch:
        return self.run.pool.sample(get_sample_size(self.run), ())

    @cached_property
    def _validation_outputs(self) -> baselines.ValidationOutputs:
        return baselines.ValidationOutputs.from_batch(self._require_validation())

    def _require_validation(self) -> Batch:
        validation = self.run.monitor.validation if self.run.monitor else None
        if validation is None:
            raise MethodUnavailableError("this method needs a monitor fitted with `validation=`")
        return validation

    def _estimate_by_ensemble(self) -> Estimate:
        self._require_validation()
        ensemble, label_index = load_or_train_ensemble(self.run.monitor), self.label_index
        row_indices, correctness = label_index.table["row"].to_numpy(), label_index.correctness
        is_transfer_row = label_index.get_selected_mask("transfer") & label_index.is_labelled
        if is_transfer_row.any():
            outputs = self.run.pool.take(row_indices[is_transfer_row], ())
            ensemble = ensemble.transfer(outputs.logits, correctness[is_transfer_row])
        is_unlabelled = ~np.isin(self._sample.row_indices, row_indices[label_index.is_labelled])
        accuracies = ensemble.estimate_member_accuracies(self._sample.logits[is_unlabelled])
        unlabelled_count = self.run.facts.ranked - label_index.is_labelled.sum()
        members = (np.nansum(correctness) + accuracies * unlabelled_count) / self.run.facts.ranked
        return Estimate(
            float(members.mean()),
            method=ENSEMBLE_METHOD,
            spread=float(members.std()),
            notes=() if is_transfer_row.any() else (TRANSFER_HINT,),
        )
