"""Create thumbnails of inputs, to embed in a report or a labelling task."""

import base64
import io
from collections.abc import Mapping

from PIL import Image

from tipray.core.concurrency import get_core_count, map_with_prefetch
from tipray.data.inputs import InvalidInputError
from tipray.modalities.image.decoding import decode_image
from tipray.readers.fetch import read_image_bytes

MAX_LOSSLESS_SIDE = 96  # JPEG artifacts would obscure so small an image
MIN_SIDE = 16
JPEG_QUALITY = 78
SIDE_PER_SQRT_BYTE = 2.1  # most photographs then fit on the first attempt


def create_thumbnails(
    uris: Mapping[int, str], total_bytes: int, longest_side: int
) -> dict[int, dict[str, str]]:
    """Return for each row index either ``image``, a data URI, or ``problem``, a reason."""
    max_bytes = max(total_bytes // max(len(uris), 1), 1)
    side = max(min(longest_side, int(SIDE_PER_SQRT_BYTE * max_bytes**0.5)), MIN_SIDE)

    def create_thumbnail(row_index: int) -> dict[str, str]:
        try:
            image = decode_image(read_image_bytes(uris[row_index]), min_side=side * 2 // 3)
        except InvalidInputError as error:
            return {"problem": str(error)}
        return {"image": _encode_data_uri(image, max_bytes, side)}

    row_indices = sorted(uris)  # storage order, for sequential reads
    return dict(
        zip(
            row_indices,
            map_with_prefetch(create_thumbnail, row_indices, get_core_count()),
            strict=True,
        )
    )


def _encode_data_uri(image: Image.Image, max_bytes: int, longest_side: int) -> str:
    """Return `image` as a data URI, downscaled until it has at most `max_bytes`."""
    side = min(max(image.size), longest_side)
    image_format = "png" if side <= MAX_LOSSLESS_SIDE else "jpeg"
    while True:
        resized, content = image.copy(), io.BytesIO()
        resized.thumbnail((side, side), Image.Resampling.BILINEAR)
        resized.save(
            content,
            image_format,
            quality=JPEG_QUALITY,
            optimize=image_format == "jpeg",
            icc_profile=None,
            comment=b"",
        )
        text = base64.b64encode(content.getvalue()).decode()
        if len(text) <= max_bytes or side <= MIN_SIDE:
            return f"data:image/{image_format};base64,{text}"
        if image_format == "jpeg":
            side = max(int(side * 0.95 * (max_bytes / len(text)) ** 0.55), MIN_SIDE)
        image_format = "jpeg"
