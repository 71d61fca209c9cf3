"""Tiny Hugging Face text models with random weights, and texts of mixed length for them."""

import numpy as np
import torch

WORDS = [f"w{index}" for index in range(40)]
MAX_LENGTH = 48
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


def make_texts(count, seed=0):
    """Return distinct texts of 2 to 60 words, so that some exceed ``MAX_LENGTH``."""
    random = np.random.default_rng(seed)
    return [" ".join(random.choice(WORDS, random.integers(4, 60))) for _ in range(count)]


def write_text_model(directory, model_type="bert", *, has_head=True, seed=0):
    """Save a model and its tokenizer in `directory`, and return its spec."""
    import transformers

    tokens = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    is_bert = model_type == "bert"
    tokenizer_type = transformers.BertTokenizer if is_bert else transformers.DistilBertTokenizer
    tokenizer_type({token: index for index, token in enumerate(tokens)}).save_pretrained(directory)
    config = transformers.AutoConfig.for_model(
        model_type,
        vocab_size=len(tokens),
        max_position_embeddings=MAX_LENGTH + 2 * (model_type == "roberta"),
        pad_token_id=1,
        initializer_range=0.5,
        id2label={0: "bad", 1: "fair", 2: "good"},
        **SIZES,
        **{"hidden_dim" if model_type == "distilbert" else "intermediate_size": 32},
    )
    factory = (
        transformers.AutoModelForSequenceClassification if has_head else transformers.AutoModel
    )
    torch.manual_seed(seed)
    factory.from_config(config).save_pretrained(directory)
    return f"hf:{directory}"


def predict_one_by_one(spec, texts):
    """Return the logits of a plain transformers loop."""
    import transformers

    name = spec.removeprefix("hf:")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    module = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    options = {"truncation": True, "max_length": MAX_LENGTH, "return_tensors": "pt"}
    with torch.inference_mode():
        return torch.cat([module(**tokenizer(text, **options)).logits for text in texts]).numpy()
