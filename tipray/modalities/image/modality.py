"""Images as a ``Modality``. A decoded input is an RGB PIL image."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from tipray.core.options import DEFAULT_SECOND_OPINION
from tipray.modalities.image.decoding import decode_image
from tipray.modalities.image.grayscale import convert_to_single_channel

SIGNATURE_IMAGE_SHAPE = (289, 347, 3)  # not square, so that the resize and the crop both matter


class ImageModality:
    plural_name = "images"
    column_role = "path"
    default_second_opinion: str | None = DEFAULT_SECOND_OPINION
    batch_sizes: ClassVar[dict[str, int] | None] = None
    has_variable_length = False

    def decode_input(self, content: Any) -> Image.Image:
        return decode_image(content)

    def create_probe_inputs(self, example: Image.Image) -> list[Image.Image]:
        noise = np.random.default_rng(0).integers(0, 256, (*example.size[::-1], 3), np.uint8)
        return [Image.fromarray(noise), example]

    def create_signature_input(self) -> Image.Image:
        random = np.random.RandomState(0)  # its stream is frozen, unlike default_rng's
        return Image.fromarray(random.randint(0, 256, SIGNATURE_IMAGE_SHAPE, dtype=np.uint8))

    def iter_preprocess_variants(self, preprocess: Any) -> Iterator[Any]:
        yield preprocess
        yield convert_to_single_channel(preprocess)

    def measure_input(self, decoded: Image.Image) -> tuple[int, ...]:
        return decoded.size

    def collate_inputs(self, decoded: Sequence[Image.Image]) -> list[Image.Image]:
        return list(decoded)
