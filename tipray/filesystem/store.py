"""The operations that differ between remote file systems."""

import posixpath
import uuid
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import pyarrow as pa

CONNECT_TIMEOUT_SECONDS, REQUEST_TIMEOUT_SECONDS = 10, 30


@dataclass(frozen=True)
class RemoteStore:
    """A pyarrow file system, such as HDFS, whose files are visible while they are written.

    `root` is the path, in `filesystem`, of the URI's authority: a bucket, a container or "".
    """

    filesystem: Any
    root: str

    def get_file_info(self, path: str) -> Any:
        """Return the ``pyarrow.fs.FileInfo`` of `path`."""
        return self.filesystem.get_file_info(path)

    def list_entries(self, path: str, recursive: bool) -> list[Any]:
        """Return the ``pyarrow.fs.FileInfo`` of each entry of the directory `path`."""
        from pyarrow.fs import FileSelector

        return self.filesystem.get_file_info(FileSelector(path, True, recursive))

    def read(self, path: str) -> bytes:
        """Return the content of the file `path`."""
        with self.filesystem.open_input_file(path) as file:
            return file.read()

    def write(self, path: str, content: bytes | pa.Buffer) -> None:
        """Replace the file `path` atomically with `content`."""
        directory = posixpath.dirname(path)
        temporary_path = f"{directory}/.{uuid.uuid4().hex}.tmp"
        self.filesystem.create_dir(directory)
        self._write_stream(temporary_path, content)
        self.filesystem.move(temporary_path, path)

    def move(self, source: str, target: str) -> None:
        """Move the file `source` to `target`, which appears atomically."""
        self.filesystem.create_dir(posixpath.dirname(target))
        self.filesystem.move(source, target)

    def delete_file(self, path: str) -> None:
        """Delete the file `path`."""
        self.filesystem.delete_file(path)

    def delete_directory(self, path: str) -> None:
        """Delete the directory `path` and everything below it."""
        self.filesystem.delete_dir(path)

    def _write_stream(self, path: str, content: bytes | pa.Buffer) -> None:
        with self.filesystem.open_output_stream(path, compression=None) as stream:
            stream.write(content)


class ObjectStore(RemoteStore):
    """A store without directories, in which an object appears when its upload completes."""

    def write(self, path: str, content: bytes | pa.Buffer) -> None:
        self._write_stream(path, content)

    def move(self, source: str, target: str) -> None:
        self.filesystem.move(source, target)


def check_uri_options(options: Mapping[str, str], expected: Collection[str]) -> None:
    """Raise `ValueError` if `options` has a name that is not in `expected`."""
    if unknown_options := sorted(set(options).difference(expected)):
        raise ValueError(f"expected the options {', '.join(expected)}, got {unknown_options[0]}")


def is_in_domains(endpoint: str, *domains: str) -> bool:
    """Return whether the host of `endpoint`, a URL or ``HOST:PORT``, is below one of `domains`."""
    host = urlsplit(endpoint if "://" in endpoint else f"//{endpoint}").hostname or ""
    return host.endswith(tuple(f".{domain}" for domain in domains))
