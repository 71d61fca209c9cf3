import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin

from tipray.data.inputs import InvalidInputError
from tipray.modalities.image import decoding
from tipray.modalities.image.decoding import decode_image

ORANGE = (200, 100, 50)


def encode_image(image, image_format="PNG", **options):
    image.save(file := io.BytesIO(), image_format, **options)
    return file.getvalue()


def make_image(mode="RGB", size=(8, 6)):
    return Image.new("RGB", size, ORANGE).convert(mode, palette=Image.Palette.ADAPTIVE)


@pytest.mark.parametrize(
    ("content", "colour"),
    [
        *(
            (encode_image(make_image(), image_format), ORANGE)
            for image_format in ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF")
        ),
        (encode_image(make_image("CMYK"), "JPEG"), ORANGE),
        (encode_image(make_image("P")), ORANGE),
        (encode_image(Image.new("L", (8, 6), 77)), (77,) * 3),
        (encode_image(Image.new("1", (8, 6), 1)), (255,) * 3),
        (encode_image(Image.new("RGBA", (8, 6), (0, 0, 0, 0))), (255,) * 3),
        (encode_image(Image.new("LA", (8, 6), (0, 128))), (127,) * 3),
        (encode_image(make_image("P"), transparency=0), (255,) * 3),
        (encode_image(Image.new("I;16", (8, 6), 257 * 90)), (90,) * 3),
        (encode_image(Image.new("I;16B", (8, 6), 257 * 90), "TIFF"), (90,) * 3),
        (encode_image(Image.new("F", (8, 6), 0.5), "TIFF"), (128,) * 3),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_every_mode_decodes_to_rgb(content, colour):
    image = decode_image(content)
    assert (image.mode, image.size) == ("RGB", (8, 6))
    np.testing.assert_allclose(image.getpixel((3, 3)), colour, atol=3)


def test_exif_rotation_is_applied():
    image, exif = make_image(), Image.Exif()
    image.putpixel((0, 0), (0, 0, 0))
    exif[0x0112] = 6
    upright = decode_image(encode_image(image, exif=exif))
    assert (upright.size, upright.getpixel((5, 0))) == ((6, 8), (0, 0, 0))


NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8))


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "empty"),
        (b"<html>not found</html>", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "not an image"),
        (encode_image(NOISE, "JPEG")[:1500], "truncated"),
        (encode_image(NOISE)[:1500], "truncated"),
        (encode_image(make_image(size=(1, 2000))), "too thin"),
        (encode_image(make_image(size=(200, 200))), "too large"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_invalid_image_reports_its_reason(content, reason, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_PIXELS", 10_000)
    with pytest.raises(InvalidInputError, match=reason):
        decode_image(content)


@pytest.mark.filterwarnings("ignore")
@given(
    st.sampled_from(["JPEG", "PNG", "TIFF", "WEBP", "BMP"]), st.integers(0, 60), st.integers(0, 255)
)
def test_corrupted_file_decodes_or_raises_invalid_input(image_format, offset, value):
    content = bytearray(encode_image(make_image(), image_format))
    content[offset % len(content)] = value
    try:
        outcome = decode_image(bytes(content)).mode
    except InvalidInputError:
        outcome = "bad"
    assert outcome in ("RGB", "bad")


def encode_tiff(pixels, **options):
    tifffile.imwrite(file := io.BytesIO(), pixels, **options)
    return file.getvalue()


def encode_16_bit_png(pixels):
    def format_chunk(kind, body):
        return len(body).to_bytes(4) + kind + body + zlib.crc32(kind + body).to_bytes(4)

    header = struct.pack(">IIBBBBB", *pixels.shape[1::-1], 16, 2, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    chunks = [(b"IHDR", header), (b"IDAT", zlib.compress(rows)), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(format_chunk(*chunk) for chunk in chunks)


RAMP = np.tile(np.linspace(0, 1, 64), (4, 1))
RGB_RAMP = np.dstack([RAMP] * 3)
DEEP_IMAGES = {
    "8 bits in 16": encode_tiff((RAMP * 255).astype("u2")),
    "12 bits in 16": encode_tiff((RAMP * 4095).astype("u2")),
    "12-bit RGB TIFF": encode_tiff((RGB_RAMP * 4095).astype("u2")),
    "12-bit RGB TIFF, deflated": encode_tiff((RGB_RAMP * 4095).astype("u2"), compression="zlib"),
    "12-bit RGB PNG": encode_16_bit_png(RGB_RAMP * 4095),
    "16-bit RGB PNG": encode_16_bit_png(RGB_RAMP * 65535),
    "PGM": b"P5 64 4 1000\n" + (RAMP * 1000).astype(">u2").tobytes(),
    "NaN": encode_tiff(np.where(RAMP == 0, np.nan, RAMP).astype("f4")),
    "overshoot": encode_tiff(np.where(RAMP == 1, 1.02, RAMP).astype("f4")),
    "float64": encode_tiff(RAMP),
    "float RGB": encode_tiff(RGB_RAMP.astype("f4"), photometric="rgb"),
    "array": RGB_RAMP.astype("f4"),
}


@pytest.mark.parametrize("name", DEEP_IMAGES)
def test_deep_images_keep_their_contrast(name):
    np.testing.assert_allclose(decode_image(DEEP_IMAGES[name]), RGB_RAMP * 255, atol=1.01)


@pytest.mark.parametrize(
    ("pixels", "reason"),
    [(RAMP - 0.5, "negative"), (RAMP * 3, "too narrow"), (RAMP * np.nan, "NaN")],
)
def test_image_that_would_lose_its_contrast_fails(pixels, reason):
    with pytest.raises(InvalidInputError, match=reason):
        decode_image(encode_tiff(pixels.astype("f4")))


def test_invalid_metadata_does_not_fail_an_image():
    text = PngImagePlugin.PngInfo()
    text.add_text("notes", "x" * 2_000_000, zip=True)
    jpeg = encode_image(make_image(), "JPEG")
    for content in (
        encode_image(make_image(), pnginfo=text),
        encode_image(make_image(), "JPEG", exif=b"Exif\0\0not a TIFF header"),
        jpeg[:2] + b"\xff\xe2\0\x0eICC_PROFILE\0" + jpeg[2:],
    ):
        np.testing.assert_allclose(decode_image(content).getpixel((3, 3)), ORANGE, atol=3)


def test_heic():
    image = decode_image((Path(__file__).parent / "orange.heic").read_bytes())
    assert image.size == (24, 16)
    np.testing.assert_allclose(image.getpixel((3, 3)), ORANGE, atol=4)
