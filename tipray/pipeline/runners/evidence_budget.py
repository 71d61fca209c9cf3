"""Giving costly evidence to the fraction of the rows where it matters."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tipray.data.batch import HAS_COSTLY_EVIDENCE
from tipray.kernels import scan_logits
from tipray.pipeline.runners.base import Mode, Runner
from tipray.pipeline.runners.predictions import Predictions
from tipray.readers.fetch import InputFetcher

# Of the budget. Covariate shift in another network's outputs is measured on these rows.
RANDOM_FRACTION = 0.2


def add_costly_evidence(
    runner: Runner, fetchers: Sequence[InputFetcher], predictions: Predictions, mode: Mode
) -> Predictions:
    """Return `predictions` with the outputs of any costly stage, which are zero for other rows."""
    if (stage := runner.predictor.costly_predictor) is None:
        return predictions
    evidence = Predictions.allocate(len(predictions), stage.output_shapes)
    has_evidence = np.zeros(len(predictions), bool)
    options = stage.config.evidence
    random_fraction = RANDOM_FRACTION if options.second_opinion or options.adapt_batch_norm else 0
    indices = select_rows(predictions, options.budget or 0, random_fraction)
    if len(indices):
        inferred = runner.infer([fetchers[index] for index in indices], mode, stage=1)
        is_usable = inferred.is_finite
        outputs = {name: values[is_usable] for name, values in inferred.outputs.items()}
        evidence.set_outputs(indices[is_usable], outputs)
        has_evidence[indices[is_usable]] = True
    outputs = predictions.outputs | evidence.outputs | {HAS_COSTLY_EVIDENCE: has_evidence}
    return replace(predictions, outputs=outputs)


def select_rows(predictions: Predictions, budget: float, random_fraction: float) -> np.ndarray:
    """Return `budget` of the valid rows: `random_fraction` of them by hash, the rest by Gini."""
    valid_indices = np.flatnonzero(predictions.is_valid)
    uniform = predictions.content_hashes[valid_indices] / 2.0**64
    gini = scan_logits(predictions.logits).uncertainty["gini"][valid_indices]
    priorities = gini + (uniform < random_fraction * budget)
    order = np.argsort(-priorities, kind="stable")
    return np.sort(valid_indices[order[: round(budget * len(valid_indices))]])
