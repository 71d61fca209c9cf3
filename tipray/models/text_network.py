"""A transformer as a ``Network`` over the arrays of a ``TextTokenizer``."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from tipray.data.modality_names import TRUNCATED_COLUMN
from tipray.data.output_format import LOGITS
from tipray.modalities.text.modality import SHORT_TEXT
from tipray.modalities.text.tokenization import TextTokenizer
from tipray.models.network import (
    FLOAT32_TOLERANCE,
    NamedTensors,
    Network,
    copy_with_shared_weights,
    get_first_tensor,
)
from tipray.models.packed_encoder import pack_encoder

# Enough rows for a matrix product to reach a core's peak, and few enough to stay in its cache.
TOKENS_PER_CPU_FORWARD = 1024
MASK_ROW, TRUNCATED_ROW = -2, -1


@dataclass(frozen=True, eq=False)
class TextNetwork(Network):
    """Takes tokens of shape (texts, fields, length), where `field_names` are the first fields."""

    field_names: tuple[str, ...] = ()

    def __call__(self, inputs: Tensor) -> NamedTensors:
        """Return the outputs, and whether each text was truncated."""
        is_truncated = {TRUNCATED_COLUMN: inputs[:, TRUNCATED_ROW, :1].float()}
        if inputs.is_cuda:  # where reading the lengths would cost more than the padding
            return super().__call__(inputs) | is_truncated
        lengths, order = inputs[:, MASK_ROW].sum(1).sort(stable=True)
        parts = []
        for rows in _split_by_token_count(lengths.tolist()):
            tokens = inputs[order[rows]]
            parts.append(super().__call__(tokens[..., tokens[:, MASK_ROW].any(0)]))
        inverse = order.argsort()
        outputs = {name: torch.cat([part[name] for part in parts])[inverse] for name in parts[0]}
        return outputs | is_truncated

    def call_module(self, inputs: Tensor) -> Any:
        return self.module(**dict(zip(self.field_names, inputs.unbind(1), strict=False)))

    def pool_activation(self, activation: Any, inputs: Tensor) -> Tensor:
        """Average over the tokens that are not padding."""
        values = get_first_tensor(activation)
        if values.ndim == 3 and values.shape[1] == inputs.shape[2]:
            return average_tokens(values, inputs[:, MASK_ROW])
        return super().pool_activation(values, inputs)

    def optimize(self, inputs: Tensor, expected: NamedTensors) -> Network:
        """Skip the padding and most of the last layer, each only if the outputs stay the same."""
        for is_first_token_only in (True, False):
            with suppress(Exception):  # a model that cannot be rewritten still runs unchanged
                module = copy_with_shared_weights(self.module)
                if pack_encoder(module, is_first_token_only):
                    packed = replace(self, module=module)
                    if packed.reproduces(inputs, expected, FLOAT32_TOLERANCE):
                        return packed
        return self


class SentenceEncoder(nn.Module):
    """A transformer's unit-length embedding: of its first token, or averaged over its tokens."""

    def __init__(self, transformer: nn.Module, uses_first_token: bool) -> None:
        super().__init__()
        self.transformer, self.uses_first_token = transformer, uses_first_token
        self.config, self.embedding = transformer.config, nn.Identity()

    def forward(self, **fields: Tensor) -> Tensor:
        states = get_first_tensor(self.transformer(**fields))
        mask = fields["attention_mask"]
        pooled = states[:, 0] if self.uses_first_token else average_tokens(states, mask)
        return self.embedding(nn.functional.normalize(pooled.float()))


def average_tokens(states: Tensor, mask: Tensor) -> Tensor:
    """Return the mean of `states`, of shape (texts, length, width), where `mask` is 1."""
    return states.float().masked_fill(mask[..., None] == 0, 0).sum(1) / mask.sum(1, keepdim=True)


def create_text_tokenizer(tokenizer: Any, module: nn.Module) -> TextTokenizer:
    """Wrap a Hugging Face `tokenizer`, padding on the side that keeps the outputs of `module`."""
    unpadded = replace(TextTokenizer.for_model(tokenizer, module), padding_side=None)
    network = TextNetwork(module, field_names=unpadded.field_names)

    def predict(text_tokenizer: TextTokenizer) -> Tensor:
        tokens = torch.from_numpy(text_tokenizer(SHORT_TEXT))
        return Network.__call__(network, tokens.expand(2, -1, -1))[LOGITS]

    expected = predict(unpadded)
    for side in ("right", "left"):
        padded = replace(unpadded, padding_side=side)
        if (predict(padded) - expected).abs().max() <= FLOAT32_TOLERANCE * expected.abs().max():
            return padded
    return unpadded


def _split_by_token_count(lengths: Sequence[int]) -> Iterator[slice]:
    """Split ascending `lengths` into runs of about ``TOKENS_PER_CPU_FORWARD`` padded tokens."""
    start = 0
    for index, length in enumerate(lengths):
        if (index + 1 - start) * length >= TOKENS_PER_CPU_FORWARD or index + 1 == len(lengths):
            yield slice(start, index + 1)
            start = index + 1
