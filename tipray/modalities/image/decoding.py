"""Decode an image file to 8-bit RGB."""

import io
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from tipray.core.errors import summarize_error
from tipray.data.inputs import InvalidInputError
from tipray.modalities.image.intensity import scale_to_uint8
from tipray.modalities.image.metadata import strip_metadata

MAX_PIXELS = 89_478_485  # Pillow's own limit
MAX_ASPECT_RATIO = 1_000  # resizing the short side of a thinner strip would exhaust memory
# Listed explicitly, because some of Pillow's other formats start external programs.
IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "JPEG2000")
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode_image(content: bytes | np.ndarray, *, min_side: int | None = None) -> Image.Image:
    """Decode `content`, apply its EXIF orientation, scale it to 8 bits and composite it on white.

    Parameters
    ----------
    content
        An encoded file, or an array of pixels.
    min_side
        If given, a large JPEG is decoded at a reduced size of at least this, which is faster.

    Returns
    -------
    PIL.Image.Image
        In mode RGB. An unusable input raises ``InvalidInputError``.
    """
    if not len(content):
        raise InvalidInputError("the file is empty")
    try:
        if isinstance(content, np.ndarray):
            return _convert_to_rgb(_convert_array(content))
        try:
            return _decode_with_pillow(content, min_side)
        except InvalidInputError, MemoryError, Image.DecompressionBombError:
            raise
        except Exception:
            if content[:4] in _TIFF_SIGNATURES:
                return _decode_with_tifffile(content)
            if (stripped := strip_metadata(bytes(content))) == content:
                raise
            return _decode_with_pillow(stripped, min_side)
    except InvalidInputError, MemoryError:
        raise
    except UnidentifiedImageError as error:
        if _is_heif(content):
            raise InvalidInputError("cannot be decoded as HEIC or AVIF") from error
        raise InvalidInputError("not an image in a format that tipray reads") from error
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise InvalidInputError(f"too large: over the limit of {MAX_PIXELS:,} pixels") from error
    except Exception as error:
        raise InvalidInputError(f"cannot be decoded: {summarize_error(error)}") from error


def _is_heif(content: bytes | np.ndarray) -> bool:
    return bytes(content[4:8]) == b"ftyp"


@cache
def _register_heif() -> str:
    import pi_heif

    pi_heif.register_heif_opener()
    return "HEIF"


def _open_image(content: bytes) -> Image.Image:
    formats = (*IMAGE_FORMATS, _register_heif()) if _is_heif(content) else IMAGE_FORMATS
    image = Image.open(io.BytesIO(content), formats=formats)
    _check_size(*image.size)
    return image


def _decode_with_pillow(content: bytes, min_side: int | None) -> Image.Image:
    image = _open_image(content)
    if min_side:
        image.draft(None, (min_side, min_side))
    has_deep_channels = image.mode in ("RGB", "RGBA") and _has_16_bit_channels(image)
    max_value = _get_stated_max_value(image)
    image.load()
    transpose = None
    with suppress(Exception):  # invalid metadata does not invalidate the pixels
        transpose = _TRANSPOSE_BY_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    if has_deep_channels:
        image = _convert_array(_read_16_bit_channels(content, image), max_value)
    elif image.mode.startswith(("I", "F")):
        image = _convert_array(np.asarray(image), max_value)
    return _convert_to_rgb(image if transpose is None else image.transpose(transpose))


def _get_raw_mode(arguments: Any) -> str:
    return str(next(iter(arguments), "") if isinstance(arguments, tuple) else arguments)


def _has_16_bit_channels(image: Image.Image) -> bool:
    tiles = getattr(image, "tile", ())
    return any(_get_raw_mode(tile.args).endswith((";16B", ";16L", ";16N")) for tile in tiles[:1])


def _read_16_bit_channels(content: bytes, high_bytes: Image.Image) -> np.ndarray:
    """Pillow keeps each channel's high byte. Decoding in the other byte order gives the low."""
    low_bytes = _open_image(content)
    for index, tile in enumerate(tiles := getattr(low_bytes, "tile", [])):
        raw_mode = _get_raw_mode(tile.args)
        swapped = raw_mode[:-1] + ("L" if raw_mode.endswith("B") else "B")
        arguments = (swapped, *list(tile.args)[1:]) if isinstance(tile.args, tuple) else swapped
        tiles[index] = tile._replace(args=arguments)
    high = np.asarray(high_bytes).astype(np.uint16) << 8
    with suppress(ValueError, OSError):  # a raw mode that has no counterpart
        return high | np.asarray(low_bytes)
    return high


def _get_stated_max_value(image: Image.Image) -> int | None:
    """Return the value of white, if the file states it."""
    if image.format == "PPM" and image.mode != "F":
        return 65_535  # Pillow rescales to this
    bit_depths = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, ())
    return 4_095 if bit_depths == (12,) else None


def _decode_with_tifffile(content: bytes) -> Image.Image:
    """Decode the sample types that Pillow lacks, such as floating-point RGB."""
    import tifffile

    try:
        with tifffile.TiffFile(io.BytesIO(content)) as file:
            page = file.pages.first
            _check_size(page.imagewidth, page.imagelength)
            is_gray = (
                page.samplesperpixel == 1 and page.photometric == tifffile.PHOTOMETRIC.MINISBLACK
            )
            is_rgb = page.samplesperpixel in (3, 4) and page.photometric == tifffile.PHOTOMETRIC.RGB
            if page.imagedepth > 1 or not (is_gray or is_rgb):
                raise ValueError(f"{page.samplesperpixel} channels that are neither gray nor RGB")
            pixels = page.asarray()
    except InvalidInputError, MemoryError:
        raise
    except Exception as error:
        raise InvalidInputError(f"cannot be decoded as TIFF: {summarize_error(error)}") from error
    pixels = np.moveaxis(pixels, 0, -1) if page.axes.startswith("S") else pixels
    return _convert_to_rgb(_convert_array(pixels))


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise InvalidInputError(
            f"too large: {width} x {height} is over the limit of {MAX_PIXELS:,} pixels"
        )
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise InvalidInputError(f"too thin: {width} x {height} is beyond {MAX_ASPECT_RATIO:,} to 1")


def _convert_array(pixels: np.ndarray, max_value: int | None = None) -> Image.Image:
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    if pixels.dtype in (np.uint8, np.bool_):
        return Image.fromarray(pixels)
    if pixels.ndim == 3 and pixels.shape[2] == 4:  # alpha has its own range
        alpha = scale_to_uint8(pixels[..., 3], max(float(np.nanmax(pixels[..., 3])), 1))
        return Image.fromarray(np.dstack([scale_to_uint8(pixels[..., :3], max_value), alpha]))
    return Image.fromarray(scale_to_uint8(pixels, max_value))


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
