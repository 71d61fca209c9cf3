"""The options of `retrain`. Importing them loads no torch."""

from dataclasses import dataclass
from typing import Literal

from tipray.core.errors import TiprayError
from tipray.core.options import check_at_least, check_choice


@dataclass(frozen=True)
class Training:
    """Options of fine-tuning. The defaults follow DeepFPC's active-learning experiment.

    Parameters
    ----------
    optimizer
        SGD with momentum 0.9, or Adam.
    learning_rate
        The optimizer's step size.
    batch_size
        The number of images in one step.
    epochs
        The maximum number of passes over the data.
    patience
        Stop after this many epochs without a lower loss.
    seed
        The seed of shuffling and dropout.
    """

    optimizer: Literal["sgd", "adam"] = "sgd"
    learning_rate: float = 1e-4
    batch_size: int = 128
    epochs: int = 50
    patience: int = 5
    seed: int = 0

    def __post_init__(self) -> None:
        check_choice(("sgd", "adam"), optimizer=self.optimizer)
        check_at_least(1, epochs=self.epochs, patience=self.patience)
        check_at_least(2, batch_size=self.batch_size)
        check_at_least(0, seed=self.seed)
        if not 0 < self.learning_rate < float("inf"):
            raise TiprayError(f"learning_rate must be above 0, got {self.learning_rate}")
