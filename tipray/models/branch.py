"""One model with its preprocessing, checked on probe inputs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tipray.core.errors import TiprayError, summarize_error
from tipray.core.fingerprint import compute_fingerprint
from tipray.data.output_format import (
    LOGITS,
    MIN_PROBABILITY,
    PERCENT,
    PROBABILITIES,
    SIGMOID,
    OutputFormat,
    detect_output_format,
)
from tipray.modalities.image.preprocessing import Preprocessor
from tipray.modalities.text.tokenization import is_tokenizer
from tipray.models.acceleration import accelerate_network
from tipray.models.hook_points import build_network
from tipray.models.model import Model
from tipray.models.network import NamedTensors, Network
from tipray.models.text_network import TextNetwork, create_text_tokenizer

SIGNATURE_LENGTH = 4
SIGMOID_EPSILON = 2**-24


@dataclass(frozen=True, eq=False)
class Branch:
    """`probe_outputs` are the unmodified model's, on the CPU. Every rewrite must reproduce them."""

    preprocessor: Preprocessor
    network: Network
    probe_inputs: Tensor
    probe_outputs: NamedTensors
    output_format: OutputFormat
    device: str = "cpu"

    @classmethod
    def build(
        cls, model: Model, probes: Sequence[Any], layers: str | None, use_features: bool
    ) -> Branch:
        """Put `model` in eval mode, and check that it runs on `probes` and is deterministic."""
        module, preprocess = model.module.cpu().eval().requires_grad_(False), model.preprocess
        network = Network(module)
        try:
            if is_tokenizer(preprocess):
                preprocess = create_text_tokenizer(preprocess, module)
                network = TextNetwork(module, field_names=preprocess.field_names)
            preprocessor = Preprocessor.from_transform(preprocess, probes[0])
            prepared = list(map(preprocessor.prepare, probes))
            prepared = [array for array in prepared if array.shape == prepared[0].shape]
            inputs = preprocessor.collate_batch(prepared).contiguous()
            network, logits = build_network(
                network,
                inputs,
                use_features=use_features,
                feature_layer=model.feature_layer,
                layers=layers,
            )
            outputs = network(inputs)
        except TiprayError:
            raise
        except Exception as error:
            message = f"the model fails on a test input: {summarize_error(error)}"
            raise TiprayError(message) from error
        if not torch.allclose(logits, outputs[LOGITS], rtol=1e-3, atol=1e-4, equal_nan=True):
            raise TiprayError("the model's output is random: is dropout on, as in training mode?")
        output_format = _detect_format(network, inputs, logits, model.output_kind)
        return cls(preprocessor, network, inputs, outputs, output_format)

    @property
    def is_black_box(self) -> bool:
        """Whether the model runs outside torch, so that it cannot be rewritten or moved."""
        return getattr(self.network.module, "is_black_box", False)

    @property
    def takes_image_tensors(self) -> bool:
        """Whether the model's input is a tensor of images, which can be measured and altered."""
        return self.probe_inputs.ndim == 4

    @property
    def pixel_count(self) -> int:
        """The height times the width of the model's input."""
        return int(np.prod(self.probe_inputs.shape[-2:]))

    @property
    def class_count(self) -> int:
        """The number of logits. A single output scores two classes."""
        return max(self.probe_outputs[LOGITS].shape[1], 2)

    def predict(self, inputs: Tensor) -> NamedTensors:
        """Return the logits and the hooked activations for normalised `inputs`."""
        outputs = self.network(inputs)
        return outputs | {LOGITS: self.to_logits(outputs[LOGITS])}

    def to_logits(self, outputs: Tensor) -> Tensor:
        """Convert the model's output, in whichever format, to logits of at least two classes."""
        if self.output_format.transform == SIGMOID:
            return torch.logit(outputs, SIGMOID_EPSILON)
        if self.output_format.transform == PERCENT:
            outputs = outputs / 100
        needs_log = self.output_format.needs_log
        if outputs.shape[1] == 1:
            columns = [1 - outputs, outputs] if needs_log else [-outputs / 2, outputs / 2]
            outputs = torch.cat(columns, 1)
        return outputs.clamp(min=MIN_PROBABILITY).log() if needs_log else outputs

    def preprocess(self, decoded: Any) -> Tensor:
        """Return the model's input for one decoded input."""
        return self.preprocessor.collate_batch([self.preprocessor.prepare(decoded)], self.device)[0]

    def compute_preprocessing_fingerprint(self, signature_input: Any) -> str:
        """Return a digest of what the preprocessing does to the fixed `signature_input`.

        It hashes a few rounded projections, so that last digits may differ between machines.
        """
        try:
            values = self.preprocess(signature_input).numpy().astype(np.float64)
        except Exception:  # a user's preprocessing may accept only the pool's own inputs
            return compute_fingerprint(None)
        random = np.random.RandomState(1)  # its stream is frozen, unlike default_rng's
        signs = 2 * random.randint(0, 2, (SIGNATURE_LENGTH, values.size), dtype=np.int8) - 1
        signature = np.append(signs @ values.ravel() / values.size**0.5, values.mean())
        return compute_fingerprint(values.shape, np.rint(100 * signature).astype(int).tolist())

    def optimize(self) -> Branch:
        """Return the branch with the rewrites that keep its float32 outputs."""
        if self.is_black_box:
            return self
        return replace(self, network=self.network.optimize(self.probe_inputs, self.probe_outputs))

    def to(self, device: str) -> Branch:
        """Move the weights to `device` in place, and return the branch that runs there."""
        # On a GPU, only tensor cores gain from channels-last, and float32 does not use them.
        memory_format = self.network.memory_format if device == "cpu" else torch.contiguous_format
        network = self.network.to(device, memory_format)
        return replace(
            self, preprocessor=self.preprocessor.to(device), network=network, device=device
        )

    def accelerate(self, dtype: torch.dtype) -> Branch | None:
        """Return a faster, inexact copy in `dtype`."""
        if self.is_black_box:
            return None
        inputs = self.probe_inputs.to(self.device)
        network = accelerate_network(self.network, dtype, inputs, self.probe_outputs)
        return None if network is None else replace(self, network=network)


def _detect_format(
    network: Network, inputs: Tensor, outputs: Tensor, declared_kind: str | None
) -> OutputFormat:
    if declared_kind == LOGITS:
        return OutputFormat(LOGITS)
    values = outputs.numpy()
    output_format = detect_output_format(
        values, declared_kind or LOGITS, "the model", PROBABILITIES
    )
    if declared_kind or not inputs.is_floating_point():
        return output_format
    if outputs.shape[1] > 1 and not (output_format.kind == LOGITS and _is_in_unit_range(outputs)):
        return output_format
    # Two rows cannot tell a sigmoid from small logits, so saturate the model.
    saturated = network(50 * inputs)[LOGITS]
    if outputs.shape[1] == 1:
        return detect_output_format(saturated.numpy(), LOGITS, "the model", output_format.kind)
    is_sigmoid = _is_in_unit_range(saturated) and (saturated - 0.5).abs().max() > 0.49
    return OutputFormat(LOGITS, transform=SIGMOID) if is_sigmoid else output_format


def _is_in_unit_range(values: Tensor) -> bool:
    return bool(((values >= 0) & (values <= 1)).all())
