"""Tokenizing one text into an array whose length is one of a few buckets."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tipray.core.overrides import override_environment

ATTENTION_MASK = "attention_mask"
DEFAULT_MAX_LENGTH = 512
MIN_BUCKET_LENGTH = 32
CHARACTERS_PER_TOKEN_BOUND = 16  # so many characters nearly always hold more than one token
_UNLIMITED_LENGTH = 1 << 20  # transformers states no limit as a huge number


def is_tokenizer(preprocess: Any) -> bool:
    """Return whether `preprocess` is a Hugging Face tokenizer, without importing transformers."""
    return any(base.__name__ == "PreTrainedTokenizerBase" for base in type(preprocess).__mro__)


@dataclass(frozen=True, eq=False)
class TextTokenizer:
    """A Hugging Face tokenizer as a transform.

    Attributes
    ----------
    max_length
        Longer texts are truncated to this many tokens.
    padding_side
        ``right``, ``left``, or None for a model whose outputs change with any padding.
    """

    tokenizer: Any
    max_length: int
    padding_side: str | None = "right"

    @classmethod
    def for_model(cls, tokenizer: Any, module: Any) -> TextTokenizer:
        """Truncate to the lower of the tokenizer's limit and the model's count of positions."""
        position_count = getattr(getattr(module, "config", None), "max_position_embeddings", 0) or 0
        for name, layer in module.named_modules():
            # RoBERTa counts positions from the one after its padding index.
            if name.endswith("position_embeddings") and getattr(layer, "padding_idx", None):
                position_count -= layer.padding_idx + 1
        limits = [tokenizer.model_max_length, position_count]
        limits = [limit for limit in limits if 0 < limit < _UNLIMITED_LENGTH]
        return cls(tokenizer, min(limits, default=DEFAULT_MAX_LENGTH))

    @property
    def field_names(self) -> tuple[str, ...]:
        """The model's arguments, of which the last is the attention mask."""
        names = [name for name in self.tokenizer.model_input_names if name != ATTENTION_MASK]
        return (*names, ATTENTION_MASK)

    def __call__(self, text: str) -> np.ndarray:
        """Return a row for each of `field_names`, then one of 1 if `text` was truncated, else 0."""
        fields, is_truncated = self._encode(text)
        length = len(fields[ATTENTION_MASK])
        tokens = np.zeros((len(self.field_names) + 1, self._get_bucket_length(length)), np.int64)
        tokens[0], tokens[-1] = self.tokenizer.pad_token_id or 0, is_truncated
        start = tokens.shape[1] - length if self.padding_side == "left" else 0
        tokens[:-1, start : start + length] = [fields[name] for name in self.field_names]
        return tokens

    def _get_bucket_length(self, length: int) -> int:
        if not length:
            raise ValueError("the text has no tokens")
        if self.padding_side is None:
            return length
        return min(max(1 << (length - 1).bit_length(), MIN_BUCKET_LENGTH), self.max_length)

    def _encode(self, text: str) -> tuple[Any, bool]:
        # Tokenizing all of a book would take longer than the model takes on its start.
        size = CHARACTERS_PER_TOKEN_BOUND * self.max_length
        excerpt = text[-size:] if self.tokenizer.truncation_side == "left" else text[:size]
        if len(text) > size and len(self._tokenize(excerpt)[ATTENTION_MASK]) > 2 * self.max_length:
            return self._tokenize(excerpt, self.max_length), True
        fields = self._tokenize(text)
        if len(fields[ATTENTION_MASK]) <= self.max_length:
            return fields, False
        return self._tokenize(text, self.max_length), True

    def _tokenize(self, text: str, max_length: int | None = None) -> Any:
        # A thread pool that starts in this process would deadlock its forked workers.
        with override_environment({"TOKENIZERS_PARALLELISM": "false"}):
            return self.tokenizer(
                text,
                truncation=max_length is not None,
                max_length=max_length,
                return_attention_mask=True,
                verbose=False,
            )
