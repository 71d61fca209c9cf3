"""Local paths and object-store URIs behind one type."""

import json
import os
import posixpath
import re
import shutil
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import quote, unquote

import pyarrow as pa

from tipray.core.errors import TiprayError, summarize_error
from tipray.filesystem.credentials import check_no_secret
from tipray.filesystem.object_stores import open_store
from tipray.filesystem.store import RemoteStore

PathLike = str | os.PathLike[str]
WILDCARD_PATTERN = re.compile(r"[*?\[]|\{\d+\.\.\d+\}")
# A question mark is a glob's wildcard unless options follow it.
_URI_PATTERN = re.compile(r"(?s)([a-z][a-z0-9+]+)://([^/?]*)(.*?)(?:\?([\w-]+=.*))?")


@dataclass(frozen=True, order=True)
class Location:
    """An absolute local path or, with a `scheme`, a bucket and key with the URI's options."""

    path: str
    scheme: str = ""
    query: str = ""

    @classmethod
    def parse(cls, path: PathLike | Location) -> Location:
        """Return the location of a local path or URI. A URI with credentials is rejected."""
        if isinstance(path, Location):
            return path
        text = os.fspath(path)
        if not (uri := _URI_PATTERN.fullmatch(text)):
            return cls(os.path.abspath(os.path.expanduser(text)))
        scheme, bucket, key, query = uri.groups("")
        key = unquote(key, errors="surrogateescape").rstrip("/")
        if scheme == "file":
            return cls(key)
        check_no_secret(text)
        return cls(bucket + key, scheme, query)

    def __str__(self) -> str:
        """Return text that `parse` accepts, and that is valid UTF-8 for any file name."""
        if self.scheme:
            path = self.path.replace("%", "%25").replace("?", "%3F")
            return f"{self.scheme}://{path}" + (f"?{self.query}" if self.query else "")
        if self.path.isascii() or escape_file_name(self.path) == self.path:
            return self.path
        return "file://" + quote(os.fsencode(self.path))

    def __truediv__(self, name: str) -> Location:
        return Location(posixpath.join(self.path, name), self.scheme, self.query)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.path)[1].lower()

    @property
    def parent(self) -> Location:
        return replace(self, path=posixpath.dirname(self.path))

    @property
    def is_local(self) -> bool:
        return not self.scheme

    @property
    def filesystem_and_path(self) -> tuple[Any, str]:
        """Return the pyarrow file system of a URI, and this location's path in it."""
        store, (_, _, key) = self._open_store(), self.path.partition("/")
        prefix = store.root and store.root.rstrip("/") + "/"
        return store.filesystem, (prefix + key if key else store.root)

    def _open_store(self) -> RemoteStore:
        return open_store(self.scheme, self.path.partition("/")[0], self.query)

    @contextmanager
    def _wrap_request_errors(self, operation: str) -> Iterator[tuple[RemoteStore, str]]:
        """Yield the store and the path in it, and wrap errors that outlast the client's retries."""
        try:
            yield self._open_store(), self.filesystem_and_path[1]
        except FileNotFoundError:
            raise
        except (OSError, pa.ArrowException) as error:
            raise TiprayError(f"cannot {operation} {self}: {summarize_error(error)}") from error

    def is_file(self) -> bool:
        return os.path.isfile(self.path) if self.is_local else self.get_file_info().is_file

    def is_directory(self) -> bool:
        return (
            os.path.isdir(self.path)
            if self.is_local
            else self.get_file_info().type.name == "Directory"
        )

    def get_file_info(self) -> Any:
        """Return the ``pyarrow.fs.FileInfo`` of this object-store location."""
        with self._wrap_request_errors("read") as (store, path):
            return store.get_file_info(path)

    def list_entries(self, *, recursive: bool = False) -> list[Any]:
        """Return the ``pyarrow.fs.FileInfo`` of each entry of this object-store directory."""
        with self._wrap_request_errors("list") as (store, path):
            return store.list_entries(path, recursive)

    def list_names(self) -> list[str]:
        """Return the sorted names in this directory, or none if it is not a directory."""
        if self.is_local:
            return sorted(os.listdir(self.path)) if self.is_directory() else []
        return sorted(entry.base_name for entry in self.list_entries())

    def open(self, *, memory_map: bool = False) -> pa.NativeFile:
        """Open for random access. With `memory_map`, a local file is read without copying."""
        if self.is_local:
            return (pa.memory_map if memory_map else pa.OSFile)(os.fsencode(self.path))
        with self._wrap_request_errors("read") as (store, path):
            return store.filesystem.open_input_file(path)

    def read_bytes(self) -> bytes:
        if not self.is_local:
            with self._wrap_request_errors("read") as (store, path):
                return store.read(path)
        with self.open() as file:
            return file.read()

    def read_json(self) -> Any:
        return json.loads(self.read_bytes())

    def write_bytes(self, content: bytes | pa.Buffer) -> None:
        """Replace the file atomically with `content`."""
        self.write_chunks([content])

    def write_chunks(self, chunks: list[bytes | memoryview | pa.Buffer]) -> None:
        """Replace the file atomically with `chunks`, which a local write does not copy."""
        if not self.is_local:
            content = chunks[0] if len(chunks) == 1 else b"".join(chunks)
            # Closing a stream commits it, so upload in a thread that Ctrl-C cannot interrupt.
            with ThreadPoolExecutor(1) as executor:
                return executor.submit(self._upload, content).result()
        os.makedirs(self.parent.path, exist_ok=True)
        temporary_file = self.parent / f".{uuid.uuid4().hex}.tmp"
        try:
            with open(temporary_file.path, "wb") as file:
                file.writelines(chunks)
            os.replace(temporary_file.path, self.path)
        except OSError as error:
            raise TiprayError(f"cannot write {self}: {error.strerror}") from error
        finally:
            temporary_file.remove()

    def _upload(self, content: bytes | pa.Buffer) -> None:
        with self._wrap_request_errors("write") as (store, path):
            store.write(path, content)

    @contextmanager
    def open_atomic_writer(self) -> Iterator[pa.NativeFile]:
        """Yield a stream whose content replaces the file atomically if the block succeeds."""
        stream = pa.BufferOutputStream()
        yield stream
        self.write_bytes(stream.getvalue())

    def write_json(self, value: Any) -> None:
        self.write_bytes(json.dumps(value, indent=1).encode())

    def move_to(self, target: Location) -> None:
        """Rename a file, within one file system."""
        if self.is_local:
            os.renames(self.path, target.path)
        else:
            with self._wrap_request_errors("move") as (store, path):
                store.move(path, target.filesystem_and_path[1])

    def remove(self) -> None:
        """Delete a file or a directory tree, if it exists."""
        with suppress(FileNotFoundError):
            if self.is_local:
                (shutil.rmtree if self.is_directory() else os.remove)(self.path)
                return
            with self._wrap_request_errors("delete") as (store, path):
                (store.delete_directory if self.is_directory() else store.delete_file)(path)


def escape_file_name(name: str) -> str:
    """Return `name` with bytes that are not UTF-8 as backslash escapes."""
    return os.fsencode(name).decode(errors="backslashreplace")


@contextmanager
def wrap_read_errors(location: Location, kind: str) -> Iterator[None]:
    """Convert any exception into a `TiprayError` that names `location` and the format `kind`."""
    try:
        yield
    except TiprayError:
        raise
    except FileNotFoundError as error:
        raise TiprayError(f"{location} does not exist") from error
    except Exception as error:
        raise TiprayError(f"cannot read {location} as {kind}: {summarize_error(error)}") from error
