"""The options and layer names of the MLP ensemble."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from tipray.core.errors import TiprayError
from tipray.core.options import check_at_least

METHOD_NAME = "mlp-ensemble"
LAYER_NAMES = ("first", "second", "output")


@dataclass(frozen=True)
class EnsembleOptions:
    """The options in ``monitor.settings["mlp-ensemble"]``.

    Parameters
    ----------
    members
        The paper's B.
    width
        The number of units in each of the two hidden layers.
    dropout
        The fraction of hidden units dropped, in training and in the estimate.
    threshold
        The paper's th_s: the minimum score that counts as correct. None selects it by
        cross-validation.
    transfer_percent
        The paper's t: the default budget of ``select --goal transfer``, in percent of the pool.
    steps, transfer_steps
        The number of Adam steps in pre-training and in retraining the output layers. With
        `transfer_steps` None, it is selected by cross-validation.
    """

    members: int = 20
    width: int = 32
    dropout: float = 0.25
    threshold: float | None = None
    transfer_percent: float = 1.0
    steps: int = 1500
    transfer_steps: int | None = None
    batch_size: int = 64
    learning_rate: float = 0.005

    def __post_init__(self) -> None:
        check_at_least(1, members=self.members, width=self.width, batch_size=self.batch_size)
        check_at_least(0, steps=self.steps, transfer_steps=self.transfer_steps or 0)
        check_at_least(0, learning_rate=self.learning_rate)
        for name, upper_bound in (("dropout", 1), ("threshold", 1), ("transfer_percent", 100)):
            if not 0 <= (getattr(self, name) or 0) < upper_bound:
                raise TiprayError(
                    f"`{name}` must be in [0, {upper_bound}), got {getattr(self, name)}"
                )

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> EnsembleOptions:
        option_names = [field.name for field in fields(cls)]
        if unknown_names := sorted(set(settings).difference(option_names)):
            raise TiprayError(
                f"{METHOD_NAME} has no option {unknown_names[0]!r}: "
                f"expected one of {', '.join(option_names)}"
            )
        return cls(**settings)
