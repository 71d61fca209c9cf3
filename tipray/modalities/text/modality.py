"""Text as a ``Modality``. A decoded input is a string."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from tipray.data.inputs import InvalidInputError

# Case, accents, digits and punctuation, on each of which tokenizers differ.
SIGNATURE_TEXT = "The Café's 2 naïve reviewers didn't agree: UNBELIEVABLY good, or not?"
SHORT_TEXT = "It was fine."


class TextModality:
    plural_name = "texts"
    column_role = "text"
    default_second_opinion: str | None = "hf:intfloat/e5-small-v2"
    batch_sizes: ClassVar[dict[str, int] | None] = {"cpu": 64, "cuda": 256}
    has_variable_length = True

    def decode_input(self, content: str) -> str:
        if not content or content.isspace():
            raise InvalidInputError("the text is empty")
        return content

    def create_probe_inputs(self, example: str) -> list[str]:
        return [SIGNATURE_TEXT, SHORT_TEXT, example]

    def create_signature_input(self) -> str:
        return SIGNATURE_TEXT

    def iter_preprocess_variants(self, preprocess: Any) -> Iterator[Any]:
        yield preprocess

    def measure_input(self, decoded: str) -> tuple[int, ...]:
        return (len(decoded),)

    def collate_inputs(self, decoded: Sequence[str]) -> list[str]:
        return list(decoded)
