"""What an evidence source is."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from tipray.core.options import Evidence
from tipray.models.branch import Branch
from tipray.models.model import Model
from tipray.models.network import NamedTensors


class EvidenceSource(Protocol):
    """A function from a batch to named outputs, through one branch."""

    def compute(self, branch: Branch, inputs: Tensor, original_sizes: Tensor) -> NamedTensors:
        """Return float32 tensors with a row per input. `inputs` are normalised for `branch`."""


@dataclass(frozen=True)
class SourceContext:
    """What a source is built from.

    Attributes
    ----------
    model, branch
        The classifier as it was loaded, and as it runs.
    modality, probes
        The kind of the inputs, and decoded inputs to test a model on.
    batch_norm_statistics
        What ``estimate_batch_norm_statistics`` returned for the pool, if it was requested.
    """

    evidence: Evidence
    model: Model
    branch: Branch
    modality: str
    probes: Sequence[Any]
    batch_norm_statistics: dict[str, Any] | None


# Returns the source and the branch that it runs, or None if the options do not request it.
type SourceFactory = Callable[[SourceContext], tuple[EvidenceSource, Branch] | None]
