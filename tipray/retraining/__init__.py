"""Fine-tuning a model on the labels that came back."""
