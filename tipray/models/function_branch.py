"""A model function as a ``Branch``, whose batches are arrays of Python objects."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from tipray.core.errors import TiprayError, summarize_error
from tipray.core.fingerprint import compute_fingerprint
from tipray.data.batch import FEATURES
from tipray.data.output_format import (
    LOGITS,
    NOT_FINITE_REASON,
    PROBABILITIES,
    OutputFormat,
    detect_output_format,
)
from tipray.modalities.image.preprocessing import Preprocessor
from tipray.modalities.modality import Modality
from tipray.models.branch import Branch
from tipray.models.function import parse_outputs, stack_inputs
from tipray.models.model import Model
from tipray.models.network import NamedTensors, Network
from tipray.models.retrying import ModelCallError, call_with_backoff

SIGNATURE_MARGIN_STEP = 0.05  # in logits: above a service's noise, and below a retraining's effect


@dataclass(frozen=True, eq=False)
class FunctionNetwork(Network):
    """Raises ``ModelCallError`` if the function fails, or returns something unexpected.

    Attributes
    ----------
    collate
        Converts a list of prepared inputs to the function's argument.
    widths, output_format
        What the first call returned, which every later one must match.
    """

    collate: Callable[[Sequence[Any]], Any] = list
    use_features: bool = True
    widths: dict[str, int] = field(default_factory=dict)
    output_format: OutputFormat = field(default=OutputFormat(LOGITS))

    def __call__(self, inputs: Any) -> NamedTensors:
        try:
            scores, features = parse_outputs(self.module(self.collate(list(inputs))), len(inputs))
            outputs = {LOGITS: scores}
            if features is not None and self.use_features:
                outputs[FEATURES] = features
            self._check_outputs(outputs)
        except Exception as error:
            raise ModelCallError.from_error(error) from error
        return {name: torch.from_numpy(values) for name, values in outputs.items()}

    def _check_outputs(self, outputs: dict[str, np.ndarray]) -> None:
        widths = {name: values.shape[1] for name, values in outputs.items()}
        if self.widths and widths != self.widths:
            raise ValueError(f"expected outputs of widths {self.widths}, got {widths}")
        # A row of NaN is the function's own statement that its input is unusable.
        scores = outputs[LOGITS][~np.isnan(outputs[LOGITS]).any(1)]
        reasons = self.output_format.to_logits(scores)[1].values() if len(scores) else ()
        for reason in set(reasons) - {NOT_FINITE_REASON}:
            raise ValueError(f"{reason}. If they are logits, set Model(output_kind='logits')")


@dataclass(frozen=True, eq=False)
class FunctionBranch(Branch):
    """A batch is tried up to `max_attempts` times, by whoever calls `predict`."""

    max_attempts: int = 1

    @classmethod
    def from_function(
        cls, model: Model, modality: Modality, probes: Sequence[Any], use_features: bool
    ) -> FunctionBranch:
        """Call the function on the decoded inputs `probes`, and detect its output format."""
        preprocessor = Preprocessor([*filter(None, [model.preprocess]), _wrap_object])
        inputs = _prepare_probes(preprocessor, probes)
        collate = stack_inputs if model.preprocess else modality.collate_inputs
        network = FunctionNetwork(model.module, collate=collate, use_features=use_features)
        outputs = call_with_backoff(
            partial(network, inputs), model.max_attempts, is_first_call=True
        )
        output_format = _detect_format(outputs[LOGITS].numpy(), model.output_kind)
        widths = {name: values.shape[1] for name, values in outputs.items()}
        network = replace(network, widths=widths, output_format=output_format)
        return cls(preprocessor, network, inputs, outputs, output_format, "cpu", model.max_attempts)

    def compute_preprocessing_fingerprint(self, signature_input: Any) -> str:
        return compute_fingerprint(None)  # a function's `preprocess` may return anything

    def compute_output_fingerprint(self) -> str:
        """Return a digest of the rounded margins for the probes, which changes with the model."""
        logits = self.to_logits(self.probe_outputs[LOGITS]).nan_to_num(0, 1e6, -1e6)
        top_two = logits.topk(2).values
        margins = ((top_two[:, 0] - top_two[:, 1]) / SIGNATURE_MARGIN_STEP).round()
        return compute_fingerprint(margins.tolist(), (logits.argmax(1) * (margins > 0)).tolist())


def _wrap_object(item: Any) -> np.ndarray:
    """Return `item` in an array with no dimensions, so that all inputs have the same shape."""
    array = np.empty((), object)
    array[()] = item
    return array


def _prepare_probes(preprocessor: Preprocessor, probes: Sequence[Any]) -> Any:
    """Stack the `probes` that can be preprocessed. The others are recorded as failed later."""
    prepared = []
    for probe in probes:
        try:
            prepared.append(preprocessor.prepare(probe))
        except Exception as error:
            if probe is probes[0]:
                raise TiprayError(
                    f"`preprocess` fails on the first input: {summarize_error(error)}"
                ) from error
    return np.stack(prepared)


def _detect_format(scores: np.ndarray, declared_kind: str | None) -> OutputFormat:
    if declared_kind == LOGITS:
        return OutputFormat(LOGITS)
    if declared_kind is None and np.isnan(scores).any(1).all():
        raise TiprayError("the model function returns NaN for each of the first inputs")
    return detect_output_format(scores, declared_kind or LOGITS, "the model", PROBABILITIES)
