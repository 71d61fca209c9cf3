"""The layers of a BERT-like encoder, run on a CPU without computing anything for padding.

All of a batch's tokens are rows of one matrix. Only attention needs to know where a text ends.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

type Projection = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class _LayerParts:
    """`finish` maps the attention's result and the layer's input to the layer's output."""

    query: Projection
    key: Projection
    value: Projection
    head_count: int
    finish: Callable[[Tensor, Tensor], Tensor]


def _get_bert_parts(layer: Any) -> _LayerParts:
    def finish(context: Tensor, states: Tensor) -> Tensor:
        return layer.feed_forward_chunk(layer.attention.output(context, states))

    heads = layer.attention.self
    return _LayerParts(heads.query, heads.key, heads.value, heads.num_attention_heads, finish)


def _get_distilbert_parts(layer: Any) -> _LayerParts:
    def finish(context: Tensor, states: Tensor) -> Tensor:
        states = layer.sa_layer_norm(layer.attention.out_lin(context) + states)
        return layer.output_layer_norm(layer.ffn.ff_chunk(states) + states)

    heads = layer.attention
    return _LayerParts(heads.q_lin, heads.k_lin, heads.v_lin, heads.n_heads, finish)


# Only layers with full attention: a short test text would not reveal a sliding window.
_PART_GETTERS = {"TransformerBlock": _get_distilbert_parts} | dict.fromkeys(
    ("BertLayer", "RobertaLayer", "XLMRobertaLayer", "CamembertLayer", "ElectraLayer"),
    _get_bert_parts,
)


class PackedEncoder(nn.Module):
    """Replaces `encoder`, which it still calls on a GPU.

    With `is_first_token_only`, the last layer computes only what a classification head reads.
    """

    def __init__(self, encoder: Any, is_first_token_only: bool) -> None:
        super().__init__()
        self.encoder, self.is_first_token_only = encoder, is_first_token_only
        self.layer = encoder.layer  # under its own name, for hooks
        self.attention_mask: Tensor | None = None

    def record_attention_mask(self, _: nn.Module, __: Any, fields: dict[str, Tensor]) -> None:
        """Keep the model's argument. The encoder's own is in a form that varies by version."""
        self.attention_mask = fields["attention_mask"]

    def forward(self, hidden_states: Tensor, *arguments: Any, **options: Any) -> Any:
        from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions

        if hidden_states.is_cuda or self.attention_mask is None:
            return self.encoder(hidden_states, *arguments, **options)
        is_token = self.attention_mask.bool()
        lengths = is_token.sum(1)
        states = hidden_states[is_token]
        for index, layer in enumerate(self.layer, 1):
            is_partial = self.is_first_token_only and index == len(self.layer)
            parts = _PART_GETTERS[type(layer).__name__](layer)
            states = _run_layer(parts, states, lengths, is_partial)
        if self.is_first_token_only:
            padded = states[:, None]
        else:
            padded = torch.zeros_like(hidden_states).masked_scatter_(is_token[..., None], states)
        return BaseModelOutputWithPastAndCrossAttentions(last_hidden_state=padded)


def pack_encoder(module: nn.Module, is_first_token_only: bool) -> bool:
    """Replace the encoder inside `module` by a ``PackedEncoder``. Return whether it has one."""
    for name, encoder in module.named_modules():
        layers = getattr(encoder, "layer", None)
        if isinstance(layers, nn.ModuleList) and type(layers[0]).__name__ in _PART_GETTERS:
            packed = PackedEncoder(encoder, is_first_token_only)
            module.set_submodule(name, packed)
            module.register_forward_pre_hook(packed.record_attention_mask, with_kwargs=True)
            return True
    return False


def _run_layer(parts: _LayerParts, states: Tensor, lengths: Tensor, is_partial: bool) -> Tensor:
    """Return the output for every row of `states`, or if `is_partial` for each text's first."""
    keys, values = parts.key(states), parts.value(states)
    if is_partial:
        states = states[lengths.cumsum(0) - lengths]
    queries = parts.query(states)
    run_lengths, text_counts = lengths.unique_consecutive(return_counts=True)
    key_sizes = (run_lengths * text_counts).tolist()
    query_sizes = text_counts.tolist() if is_partial else key_sizes
    runs = queries.split(query_sizes), keys.split(key_sizes), values.split(key_sizes)
    contexts = []
    for text_count, *projections in zip(text_counts.tolist(), *runs, strict=True):
        heads = [
            rows.unflatten(0, (text_count, -1)).unflatten(2, (parts.head_count, -1)).transpose(1, 2)
            for rows in projections
        ]
        context = functional.scaled_dot_product_attention(*heads)
        contexts.append(context.transpose(1, 2).reshape(-1, queries.shape[1]))
    return parts.finish(torch.cat(contexts), states)
