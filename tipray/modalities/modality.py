"""What differs between kinds of input. Everything else in the pipeline is shared."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Protocol


class Modality(Protocol):
    """One kind of input. An implementation is a subpackage and a line in `registry`.

    Attributes
    ----------
    plural_name
        The inputs in a message, such as ``images``.
    column_role
        The role in the `columns` parameter that selects these inputs in a table.
    default_second_opinion
        The spec of the encoder that a second opinion uses by default, if there is one.
    batch_sizes
        The default batch size on each device, or None where it follows from the model's input.
    has_variable_length
        Whether an input costs more the longer its encoding is, so that batches are sorted by it.
    """

    plural_name: str
    column_role: str
    default_second_opinion: str | None
    batch_sizes: ClassVar[dict[str, int] | None]
    has_variable_length: bool

    def decode_input(self, content: Any) -> Any:
        """Return what a model's `preprocess` takes, or raise ``InvalidInputError``."""

    def create_probe_inputs(self, example: Any) -> list[Any]:
        """Return decoded inputs to test a model on, of which the last is `example`."""

    def create_signature_input(self) -> Any | None:
        """Return a fixed decoded input whose preprocessing identifies that of a model."""

    def iter_preprocess_variants(self, preprocess: Any) -> Iterator[Any]:
        """Yield `preprocess`, then any adaptations of it to try if the model fails with it."""

    def measure_input(self, decoded: Any) -> tuple[int, ...]:
        """Return the original dimensions of an input."""

    def collate_inputs(self, decoded: Sequence[Any]) -> Any:
        """Return the batch that a function without `preprocess` takes."""
