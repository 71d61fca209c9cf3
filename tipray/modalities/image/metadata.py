"""Remove the metadata of a PNG or JPEG file, for a file whose metadata Pillow rejects."""

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"IDAT", b"IEND", b"tRNS", b"eXIf")
_JPEG_START_OF_SCAN = 0xDA
# APP1 to APP13, APP15 and comments. APP0 and APP14 state the color space.
_JPEG_METADATA_MARKERS = frozenset((*range(0xE1, 0xEE), 0xEF, 0xFE))


def strip_metadata(content: bytes) -> bytes:
    """Return `content` without profiles and text. Other formats are returned unchanged."""
    if content.startswith(_PNG_SIGNATURE):
        return _strip_png(content)
    return _strip_jpeg(content) if content.startswith(b"\xff\xd8") else content


def _strip_png(content: bytes) -> bytes:
    parts, offset = [_PNG_SIGNATURE], len(_PNG_SIGNATURE)
    while offset < len(content):
        end = offset + 12 + int.from_bytes(content[offset : offset + 4])
        if content[offset + 4 : offset + 8] in _PNG_PIXEL_CHUNKS:
            parts.append(content[offset:end])
        offset = end
    return b"".join(parts)


def _strip_jpeg(content: bytes) -> bytes:
    parts, offset = [content[:2]], 2
    while len(header := content[offset : offset + 4]) == 4 and header[0] == 0xFF:
        if header[1] == _JPEG_START_OF_SCAN:
            break
        end = offset + 2 + int.from_bytes(header[2:])
        if header[1] not in _JPEG_METADATA_MARKERS:
            parts.append(content[offset:end])
        offset = end
    return b"".join([*parts, content[offset:]])
