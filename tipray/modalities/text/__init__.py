"""Text: validation and tokenization."""
