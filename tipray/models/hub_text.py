"""Hugging Face text models: sequence classifiers, and encoders for a second opinion."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tipray.data.modality_names import TEXT
from tipray.models.model import Model
from tipray.models.text_network import SentenceEncoder

POOLING_FILE = "1_Pooling/config.json"  # as sentence-transformers saves it


def create_text_model(name: str, module: Any, classes: Sequence[str] | None) -> Model:
    """Return the classifier `module` with the tokenizer of the hub model `name`."""
    return Model(
        module, _load_tokenizer(name), classes=classes, output_kind="logits", modality=TEXT
    )


def create_encoder(name: str, module: Any) -> Model:
    """Return the sentence embeddings of `module`, whose classification head is untrained."""
    from transformers.utils import cached_file

    try:
        pooling = json.loads(Path(cached_file(name, POOLING_FILE)).read_bytes())
    except OSError:  # not a sentence-transformers model
        pooling = {}
    uses_first_token = pooling.get("pooling_mode_cls_token") or pooling.get("pooling_mode") == "cls"
    encoder = SentenceEncoder(module.base_model, bool(uses_first_token))
    return Model(
        encoder,
        _load_tokenizer(name),
        feature_layer="embedding",
        output_kind="logits",
        modality=TEXT,
    )


def _load_tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    # Without its files, transformers creates a tokenizer for which every word is unknown.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise FileNotFoundError("it has no tokenizer: save one beside the model")
    return tokenizer
