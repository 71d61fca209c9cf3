"""Read an image by ``uri``: a file, a row of a Parquet file, or a byte range of a tar file."""

import gzip
import os
import re
import stat
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from tipray.core.concurrency import get_core_count
from tipray.core.errors import TiprayError, summarize_error
from tipray.data.inputs import MAX_FILE_BYTES, InvalidInputError
from tipray.filesystem.location import Location
from tipray.readers.listing import MISSING_TOKEN
from tipray.readers.roles import get_default_image_column
from tipray.readers.tables import open_parquet

RETRY_DELAYS_SECONDS = (0.2, 1.0, 3.0, 10.0)
MAX_NOT_FOUND_RETRIES = 2
ROW_GROUP_CACHE_BYTES = 2 << 30
_PERMANENT_ERRORS = (FileNotFoundError, NotADirectoryError, PermissionError)
_FRAGMENT_URI_PATTERN = re.compile(
    r"(?s)(?P<file>.+)#(?:group=(?P<group>\d+)&row=(?P<row>\d+)(?:&column=(?P<column>[^#]+))?"
    r"|offset=(?P<offset>\d+)&size=(?P<size>\d+))"
)
# Returns the bytes or pixels of one image, or raises ``InvalidInputError``.
type InputFetcher = Callable[[], Any]


@dataclass(frozen=True)
class StoredImage:
    """An ``InputFetcher`` that reads `uri`."""

    uri: str
    version_token: str = ""

    def __call__(self) -> Any:
        return read_image_bytes(self.uri, self.version_token)

    @property
    def is_local_file(self) -> bool:
        return self.uri.startswith(("/", "file:")) and not _FRAGMENT_URI_PATTERN.fullmatch(self.uri)


@dataclass(frozen=True)
class PrefetchedInput:
    """A fetcher that returns `content`, or raises it."""

    content: Any

    def __call__(self) -> Any:
        if isinstance(self.content, InvalidInputError):
            raise self.content
        return self.content


def prefetch_input(fetch: InputFetcher) -> InputFetcher:
    """Fetch now, and return a picklable fetcher that replays the outcome."""
    try:
        return PrefetchedInput(fetch())
    except InvalidInputError as error:
        return PrefetchedInput(error)


def call_with_retry[Result](
    read: Callable[[], Result], description: object, *, is_listed: bool = False
) -> Result:
    """Call `read`, retrying on ``OSError``. A lasting failure stops the command, not the row.

    With `is_listed`, a missing object is retried too: a gateway that is restarting may deny an
    object that it has just listed.
    """
    import tenacity

    def is_transient(state: tenacity.RetryCallState) -> bool:
        error = state.outcome and state.outcome.exception()
        if isinstance(error, FileNotFoundError):
            return is_listed and state.attempt_number <= MAX_NOT_FOUND_RETRIES
        return isinstance(error, OSError) and not isinstance(error, _PERMANENT_ERRORS)

    retrying = tenacity.Retrying(
        retry=is_transient,
        stop=tenacity.stop_after_attempt(len(RETRY_DELAYS_SECONDS) + 1),
        wait=tenacity.wait_chain(*map(tenacity.wait_fixed, (*RETRY_DELAYS_SECONDS, 0))),
        reraise=True,
    )
    try:
        return retrying(read)
    except _PERMANENT_ERRORS:
        raise
    except OSError as error:
        raise TiprayError(f"cannot read {description}: {summarize_error(error)}") from error


def read_image_bytes(uri: str, version_token: str = "") -> Any:
    """Return the encoded image at `uri`, or raise ``InvalidInputError``.

    `version_token` keeps the row groups of a changed file out of the cache.
    """
    if not uri:
        raise InvalidInputError("the row has no path")
    if uri[0] == "/" and "#" not in uri:
        try:
            return _read_local_file(uri)
        except OSError:
            pass  # classified and retried below
    is_listed = not uri.startswith(("/", "file:")) and version_token not in ("", MISSING_TOKEN)
    try:
        return call_with_retry(partial(_read_uri, uri, version_token), uri, is_listed=is_listed)
    except (FileNotFoundError, NotADirectoryError) as error:
        is_link = os.path.islink(uri)
        reason = "the link's target does not exist" if is_link else "the file does not exist"
        raise InvalidInputError(reason) from error
    except PermissionError as error:
        raise InvalidInputError("permission to read the file is denied") from error


def _read_local_file(path: str) -> bytes:
    """Read a file with four system calls. Opening does not block, in case it is a pipe."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise InvalidInputError("not a file")
        check_file_size(status.st_size)
        content = os.read(descriptor, status.st_size)
        while len(content) < status.st_size and (rest := os.read(descriptor, status.st_size)):
            content += rest
        return content
    finally:
        os.close(descriptor)


def _read_uri(uri: str, version_token: str) -> Any:
    fragment = _FRAGMENT_URI_PATTERN.fullmatch(uri)
    location = Location.parse(fragment["file"] if fragment else uri)
    if fragment and fragment["group"]:
        column = fragment["column"] and unquote(fragment["column"])
        images = _row_group_cache.read(location, int(fragment["group"]), column, version_token)
        return read_image_cell(images, int(fragment["row"]), location.parent)
    if location.is_local and not fragment:
        return _read_local_file(location.path)
    with location.open() as file:
        if not fragment:
            check_file_size(file.size())
            return file.read()
        check_file_size(int(fragment["size"]))
        stream: Any = file if location.suffix == ".tar" else gzip.GzipFile(fileobj=file)
        stream.seek(int(fragment["offset"]))
        return stream.read(int(fragment["size"]))


def check_file_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise InvalidInputError(f"too large: over the limit of {MAX_FILE_BYTES:,} bytes")


@dataclass
class _RowGroup:
    images: pa.ChunkedArray | None = None
    size: int = 0
    loading: threading.Lock = field(default_factory=threading.Lock)


class _RowGroupCache:
    """Recently read row groups, each loaded once under its own lock."""

    def __init__(self) -> None:
        self._recent: dict[tuple[Location, int, str | None, str], _RowGroup] = {}
        self._lock = threading.Lock()

    def read(
        self, location: Location, index: int, column: str | None, version_token: str
    ) -> pa.ChunkedArray:
        key, recent = (location, index, column, version_token), self._recent
        with self._lock:
            group = recent[key] = recent.pop(key, _RowGroup())
            while len(recent) > 2 and (
                len(recent) > 4 * get_core_count()
                or sum(cached.size for cached in recent.values()) > ROW_GROUP_CACHE_BYTES
            ):
                del recent[next(iter(recent))]
        with group.loading:
            if group.images is None:
                with location.open() as file:
                    parquet = open_parquet(file)
                    column = column or get_default_image_column(parquet.schema_arrow)
                    group.images = parquet.read_row_group(index, [column]).column(0)
                group.size = group.images.nbytes
            return group.images


_row_group_cache = _RowGroupCache()


def read_image_cell(images: pa.ChunkedArray, row: int, directory: Location) -> bytes | np.ndarray:
    cell = images[row].as_py()
    if isinstance(cell, dict):
        if cell.get("bytes") is None and cell.get("path"):
            return read_image_bytes(str(resolve_path(cell["path"], directory)))
        cell = cell.get("bytes")
    if cell is None:
        raise InvalidInputError("the row has no image")
    return cell


def resolve_path(path: str, directory: Location) -> Location:
    if "://" in path or path.startswith(("/", "~")):
        location = Location.parse(path)
        # Without its manifest's endpoint, a bare s3:// path would be sent to Amazon.
        inherits_options = location.scheme == directory.scheme and not location.query
        return replace(location, query=directory.query) if inherits_options else location
    return Location(os.path.normpath(f"{directory.path}/{path}"), directory.scheme, directory.query)
