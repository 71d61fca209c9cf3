"""What `engine.tuning` requires of a search. Importing this module does not load Ray."""

from collections.abc import Callable, Sized
from typing import Any, Protocol

# Receives the point, the loss and whether the trial was stopped early.
type ResultCallback = Callable[[dict[str, Any], float, bool], None]


class Objective(Protocol):
    """The loss to minimize. `stages` are increasing budgets, and the last is a full trial."""

    @property
    def stages(self) -> tuple[int, ...]: ...

    def compute_loss(self, point: dict[str, Any], stage: int) -> float: ...


class TrialSource(Protocol):
    """A search that suggests up to `budget` points. `trials` holds the completed ones."""

    @property
    def budget(self) -> int: ...

    @property
    def remaining_count(self) -> int: ...

    @property
    def trials(self) -> Sized: ...

    def ask(self) -> dict[str, Any] | None: ...
