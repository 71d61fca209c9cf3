"""A pool of text files, each of which is one input."""

import codecs
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from tipray.core.concurrency import map_with_prefetch
from tipray.data.inputs import InvalidInputError
from tipray.data.modality_names import TEXT, TEXT_COLUMN
from tipray.readers.fetch import InputFetcher, PrefetchedInput, StoredImage
from tipray.readers.file_kinds import IMAGES, get_file_kind
from tipray.readers.input_pool import InputPool, ListedImages
from tipray.readers.listing import MAX_CONCURRENT_REQUESTS, FileListing
from tipray.readers.text_tables import decode_text

MAX_STORED_TEXT_LENGTH = 2000
MAX_TEXT_FILE_BYTES = 16 << 20  # a shard's texts are in memory together


@dataclass(frozen=True, eq=False)
class TextFileShard:
    """The texts of `files`. Its rows have no ``uri``, which would be taken for an image's."""

    files: ListedImages
    is_remote = False  # `open` does all the reading

    @property
    def row_count(self) -> int:
        return self.files.row_count

    @property
    def fingerprint(self) -> str:
        return self.files.fingerprint

    def open(self) -> tuple[Iterable[InputFetcher], Callable[[], pa.Table]]:
        fetchers, read_rows = self.files.open()
        if self.files.is_remote:
            contents = list(map_with_prefetch(_read_text, fetchers, MAX_CONCURRENT_REQUESTS))
        else:
            contents = list(map(_read_text, fetchers))
        texts = [
            content[:MAX_STORED_TEXT_LENGTH] if isinstance(content, str) else None
            for content in contents
        ]
        rows = read_rows().drop_columns("uri")
        if TEXT_COLUMN in rows.column_names:
            rows = rows.rename_columns({TEXT_COLUMN: f"input_{TEXT_COLUMN}"})
        get_rows = partial(append_text_column, rows, pa.array(texts, pa.string()))
        return list(map(PrefetchedInput, contents)), get_rows


def lists_documents(listing: FileListing) -> bool:
    """Return whether `listing` is several .txt files, and they are not manifests of images."""
    ids = listing.files["id"]
    if len(ids) < 2 or not pc.all(pc.ends_with(ids, ".txt", ignore_case=True)).as_py():
        return False
    text = _read_text(StoredImage(listing.files["uri"][0].as_py()))
    words = re.split(r"[\s,;\"]+", text[:MAX_STORED_TEXT_LENGTH]) if isinstance(text, str) else []
    return IMAGES not in map(get_file_kind, words)


def read_files_as_text(pool: InputPool) -> InputPool:
    """Return `pool`, which lists files, with the text of each file as its input."""
    shards = [TextFileShard(shard) for shard in pool.shards if isinstance(shard, ListedImages)]
    return replace(pool, shards=shards, modality=TEXT)


def append_text_column(rows: pa.Table, texts: pa.Array | pa.ChunkedArray) -> pa.Table:
    """Return `rows` with the start of each of `texts`, for label files and reports."""
    return rows.append_column(
        TEXT_COLUMN, pc.utf8_slice_codeunits(texts, 0, MAX_STORED_TEXT_LENGTH)
    )


def _read_text(fetch: InputFetcher) -> str | InvalidInputError:
    try:
        content = bytes(fetch())
    except InvalidInputError as error:
        return error
    if len(content) > MAX_TEXT_FILE_BYTES:
        return InvalidInputError(f"too large: over the limit of {MAX_TEXT_FILE_BYTES:,} bytes")
    if b"\0" in content and not content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return InvalidInputError("not a text file")
    try:
        # Detection is slow, and unreliable on a short text.
        is_utf8 = "\ufffd" not in (text := content.decode("utf-8-sig", errors="replace"))
        return text if is_utf8 else decode_text(content)
    except UnicodeError:
        return InvalidInputError("not text in UTF-8, UTF-16 or Windows-1252")
