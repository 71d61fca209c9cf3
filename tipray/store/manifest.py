"""The manifest of a stored directory, and the Parquet and safetensors files beside it."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import safetensors.numpy

from tipray.core.errors import TiprayError, summarize_error
from tipray.core.fingerprint import compute_fingerprint
from tipray.filesystem.location import Location, wrap_read_errors
from tipray.store.checksums import (
    CHECKSUM_KEY,
    check_parquet_checksum,
    compute_arrays_checksum,
    create_damaged_file_error,
    finish_parquet_file,
)
from tipray.store.lock import check_lease_held, lock_directory
from tipray.store.schema import BOOLEAN, COUNT, STRING, Key, Schema, tuple_of

MANIFEST_FILE = "_tipray.json"  # the underscore makes Parquet readers ignore it
FORMAT_VERSION = 2
WORK_DIRECTORY = "_work"


@dataclass(frozen=True)
class ManifestHeader:
    """The keys that every manifest has."""

    kind: str
    format_version: int
    is_finished: bool
    replaced_names: tuple[str, ...] | None = None  # not None during a commit


MANIFEST_HEADER = Schema(
    ManifestHeader,
    Key("kind", "kind", STRING),
    Key("format", "format_version", COUNT),
    Key("finished", "is_finished", BOOLEAN),
    Key("committing", "replaced_names", tuple_of(STRING), optional=True),
)


def try_read_manifest(directory: Location) -> dict[str, Any] | None:
    """Return the manifest of `directory` with a validated header, or None if it has none."""
    file = directory / MANIFEST_FILE
    if not file.is_file():
        return None
    with wrap_stored_file_errors(file):
        manifest = file.read_json()
    if not _has_valid_checksum(manifest):
        MANIFEST_HEADER.validate(manifest, file)
    check_format_version(manifest["format"], directory)
    return manifest


def check_format_version(version: int, location: Location) -> None:
    """Raise if `location` was written in a newer format than this release reads."""
    if version > FORMAT_VERSION:
        raise TiprayError(
            f"{location} has format {version}, and this release reads formats up to "
            f"{FORMAT_VERSION}: upgrade tipray"
        )


def read_manifest(directory: Location, kind: str) -> dict[str, Any]:
    """Return the manifest of `directory`, which must be finished and of the given `kind`."""
    manifest = try_read_manifest(directory)
    if manifest is None:
        exists = directory.is_directory() or directory.is_file()
        raise TiprayError(
            f"{directory} " + (f"is not a tipray {kind}" if exists else "does not exist")
        )
    _check_kind(directory, manifest, kind)
    if "committing" in manifest:
        with lock_directory(directory):
            _finish_commit(directory)
        return read_manifest(directory, kind)
    if not manifest["finished"]:
        raise TiprayError(f"{directory} is unfinished: repeat the command that started it")
    return manifest


def load_manifest(directory: Location, kind: str, *schemas: Schema[Any]) -> list[Any]:
    """Read the finished manifest of `directory`, and return the value for each of `schemas`.

    A manifest that matches its checksum is as tipray wrote it. Any other is validated, so that
    the error names the key at fault.
    """
    manifest, file = read_manifest(directory, kind), directory / MANIFEST_FILE
    if _has_valid_checksum(manifest):
        with suppress(KeyError):
            return [schema.construct(manifest) for schema in schemas]
    values = [schema.validate(manifest, file) for schema in schemas]
    if manifest["format"] > 1:
        raise create_damaged_file_error(file, "it does not match its checksum")
    return values


def _has_valid_checksum(manifest: Any) -> bool:
    if not isinstance(manifest, dict) or "checksum" not in manifest:
        return False
    content = {key: value for key, value in manifest.items() if key != "checksum"}
    return manifest["checksum"] == compute_fingerprint(content)


def write_manifest(directory: Location, kind: str, content: dict[str, Any] | None = None) -> None:
    """Mark `directory` as finished with `content`, or as unfinished if `content` is None."""
    _write_manifest(directory, ManifestHeader(kind, FORMAT_VERSION, content is not None), content)


def _write_manifest(
    directory: Location, header: ManifestHeader, content: dict[str, Any] | None
) -> None:
    check_lease_held(directory)
    manifest = json.loads(json.dumps(MANIFEST_HEADER.dump(header) | (content or {})))
    (directory / MANIFEST_FILE).write_json(manifest | {"checksum": compute_fingerprint(manifest)})


def get_staging_directory(directory: Location) -> Location:
    """Return where the files of the next commit to `directory` are written."""
    return directory / WORK_DIRECTORY / "staged"


def commit_staged_files(directory: Location, kind: str, replaced_names: Sequence[str]) -> None:
    """Delete `replaced_names` from the locked `directory`, and move the staged files into it.

    The first write of the manifest is the commit point. If the process ends after it, the next
    command that opens `directory` completes the commit.
    """
    _write_commit_header(directory, kind, replaced_names)
    _finish_commit(directory)


def _write_commit_header(directory: Location, kind: str, replaced_names: Sequence[str]) -> None:
    _write_manifest(
        directory, ManifestHeader(kind, FORMAT_VERSION, False, tuple(replaced_names)), None
    )


def _finish_commit(directory: Location) -> None:
    manifest = try_read_manifest(directory) or {}
    if "committing" not in manifest:
        return
    if manifest["committing"]:
        for name in set(manifest["committing"]).intersection(directory.list_names()):
            (directory / name).remove()
        _write_commit_header(directory, manifest["kind"], ())
    _move_files(get_staging_directory(directory), directory)


def _move_files(source: Location, target: Location) -> None:
    """Move the tree `source` into `target`. Each directory's manifest moves last."""
    for name in sorted(source.list_names(), key=lambda name: name == MANIFEST_FILE):
        if (source / name).is_directory():
            _move_files(source / name, target / name)
        else:
            (source / name).move_to(target / name)


def _check_kind(directory: Location, manifest: dict[str, Any], kind: str) -> None:
    if manifest["kind"] != kind:
        raise TiprayError(f"expected a tipray {kind} at {directory}, got a {manifest['kind']}")


def is_finished(directory: Location) -> bool:
    """Return whether `directory` holds a finished result, or one whose commit was interrupted."""
    manifest = try_read_manifest(directory) or {}
    return bool(manifest.get("finished")) or "committing" in manifest


def check_writable(directory: Location, kind: str, overwrite: bool) -> None:
    """Raise if `directory` is finished and `overwrite` is false, or if it holds other files."""
    manifest = try_read_manifest(directory)
    if manifest is not None:
        _check_kind(directory, manifest, kind)
        if is_finished(directory) and not overwrite:
            advice = ", or `update=True` to add inputs to it" if kind in ("run", "outputs") else ""
            raise TiprayError(
                f"{directory} holds a finished {kind}: pass `overwrite=True` to replace it{advice}"
            )
    elif directory.is_file() or any(not name.startswith(".") for name in directory.list_names()):
        raise TiprayError(f"{directory} exists and is not a tipray {kind}: choose a new directory")


@contextmanager
def lock_output_directory(directory: Location, kind: str, overwrite: bool) -> Iterator[None]:
    """Lock `directory` for writing. Its content stays readable until a new manifest is written."""
    check_writable(directory, kind, overwrite)
    with lock_directory(directory):
        check_writable(directory, kind, overwrite)
        if not (directory / MANIFEST_FILE).is_file():
            write_manifest(directory, kind)
        _finish_commit(directory)
        get_staging_directory(directory).remove()
        yield


def remove_stale_files(directory: Location, prefix: str, current_names: Iterable[str]) -> None:
    """Delete the entries of `directory` that start with `prefix`, except `current_names`."""
    for name in set(directory.list_names()).difference(current_names):
        if name.startswith(prefix):
            (directory / name).remove()


@contextmanager
def wrap_stored_file_errors(location: Location) -> Iterator[None]:
    """Report a failure to parse the stored file `location` as damage."""
    with wrap_read_errors(location, "a stored file"):
        try:
            yield
        except TiprayError, MemoryError:
            raise
        except Exception as error:
            if isinstance(error, OSError) and (error.errno or isinstance(error, FileNotFoundError)):
                raise
            raise create_damaged_file_error(location, summarize_error(error)) from error


def write_arrays(location: Location, arrays: dict[str, np.ndarray]) -> None:
    """Write `arrays` atomically as a safetensors file with a checksum."""
    contiguous = {
        name: np.require(array, array.dtype.newbyteorder("="), "C")
        for name, array in arrays.items()
    }
    # `safetensors.numpy.save` holds two more copies of the arrays, so the file is streamed.
    header: dict[str, Any] = {"__metadata__": {CHECKSUM_KEY: compute_arrays_checksum(contiguous)}}
    names, offset = sorted(contiguous, key=lambda name: -contiguous[name].itemsize), 0
    for name in names:
        array = contiguous[name]
        dtype = "BOOL" if array.dtype == bool else f"{array.dtype.kind.upper()}{8 * array.itemsize}"
        offsets = [offset, offset := offset + array.nbytes]
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": offsets}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    buffers = [contiguous[name].reshape(-1).view(np.uint8).data for name in names]
    location.write_chunks([len(encoded).to_bytes(8, "little"), encoded, *buffers])


def read_arrays(location: Location) -> dict[str, np.ndarray]:
    """Read the arrays of a safetensors file, and verify its checksum. Format 1 has none."""
    with wrap_stored_file_errors(location):
        if location.is_local:
            with safetensors.safe_open(location.path, "numpy") as file:
                arrays = {name: file.get_tensor(name) for name in file.offset_keys()}
                metadata = file.metadata()
        else:
            content = location.read_bytes()
            header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
            arrays, metadata = safetensors.numpy.load(content), header.get("__metadata__")
    if metadata and metadata.get(CHECKSUM_KEY) != compute_arrays_checksum(arrays):
        raise create_damaged_file_error(location, "it does not match its checksum")
    return arrays


def write_table(location: Location, table: pa.Table, **options: Any) -> None:
    """Write `table` atomically as Parquet with a checksum. `options` go to ``pq.write_table``."""
    import pyarrow.parquet as pq

    stream = pa.BufferOutputStream()
    pq.write_table(table, stream, **options)
    location.write_bytes(finish_parquet_file(stream))


def read_table(
    location: Location, columns: list[str] | None = None, *, has_checksum: bool = False
) -> pa.Table:
    """Read a Parquet file and verify its checksum, which is required if `has_checksum`.

    With `columns`, only those are read, and nothing is verified.
    """
    import pyarrow.parquet as pq

    with wrap_stored_file_errors(location), location.open() as file:
        if columns is not None:
            return pq.ParquetFile(file, pre_buffer=not location.is_local).read(columns)
        content = file.read_buffer()
        check_parquet_checksum(content, location, is_required=has_checksum)
        return pq.ParquetFile(content).read()
