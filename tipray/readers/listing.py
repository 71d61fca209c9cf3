"""Expand paths, globs and URIs to a sorted list of files."""

import glob
import itertools
import os
import posixpath
import re
import stat
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from tipray.core.concurrency import map_with_prefetch
from tipray.core.errors import TiprayError
from tipray.core.logging import get_logger
from tipray.data.columns import format_names
from tipray.filesystem.location import Location, escape_file_name, wrap_read_errors
from tipray.readers.file_kinds import (
    DOCUMENTS,
    IMAGES,
    JSON,
    SUFFIXES_BY_KIND,
    TEXT,
    get_file_kind,
    is_hidden,
)
from tipray.store.manifest import MANIFEST_FILE

logger = get_logger(__name__)

MISSING_TOKEN, _SKIP_TOKEN = "missing", "skip"  # in place of a version token
METADATA_FILE_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet", "_classes.csv")
MAX_BRACE_EXPANSIONS = 100_000
MAX_CONCURRENT_REQUESTS = 16
MIN_FILES_FOR_LISTING = 16
MIN_DOCUMENTS_PER_TABLE = 10  # with fewer, the .txt files of a directory are its documentation
type FileEntry = tuple[str, str]  # a path, and a version token that changes with the file


@dataclass(frozen=True)
class FileListing:
    """The input files, which are all of one `kind`.

    Attributes
    ----------
    files
        ``id`` (the path below what the user gave), ``uri`` and ``version_token``.
    skipped_paths
        The files that are not inputs, as paths like the ids.
    metadata_files
        Tables that describe the images beside them, such as ``metadata.csv``.
    new_file_count
        The number of files that `restrict_to` left out.
    """

    kind: str
    files: pa.Table
    skipped_paths: Sequence[str] = ()
    metadata_files: Sequence[Location] = ()
    new_file_count: int = 0

    @property
    def skipped_count(self) -> int:
        return len(self.skipped_paths)

    def restrict_to(self, earlier: pa.Table) -> FileListing:
        """Return the files of an `earlier` listing, with their current version tokens."""
        indices = pc.index_in(earlier["uri"], self.files["uri"].combine_chunks())
        version_tokens = self.files["version_token"].take(indices).fill_null(MISSING_TOKEN)
        files = earlier.select(["id", "uri"]).append_column("version_token", version_tokens)
        new_file_count = len(self.files) - len(indices) + indices.null_count
        return replace(self, files=files, new_file_count=new_file_count)

    def get_versioned_locations(self) -> list[tuple[Location, str]]:
        rows = self.files.to_pylist()
        return [
            (Location.parse(row["uri"]), f"{row['uri']} {row['version_token']}") for row in rows
        ]

    def log_skipped_files(self) -> None:
        if self.skipped_paths:
            summary = _summarize_paths(self.skipped_paths)
            logger.info(f"Skipped files that are hidden or are not {self.kind}: {summary}.")


def _summarize_paths(paths: Sequence[str]) -> str:
    """Name `paths`, or if there are many, count them by suffix with an example of each."""
    if len(paths) <= 10:
        return format_names(paths)
    suffixes = [posixpath.splitext(path)[1].lower() for path in paths]
    return ", ".join(
        f"{count:,} such as {paths[suffixes.index(suffix)]!r}"
        for suffix, count in Counter(suffixes).most_common(10)
    )


def list_files(locations: Sequence[Location]) -> FileListing:
    """List the files in `locations`, and keep those of the kind with the highest precedence."""
    name = ", ".join(map(str, locations[:3]))
    if len({(location.scheme, location.query) for location in locations}) > 1:
        raise TiprayError(f"expected all paths to be in the same store, got {name}")
    entries: list[FileEntry] = []
    roots, named_kinds = [], set()
    for location in locations:
        with wrap_read_errors(location, "a directory"):
            root, files = _expand_location(location)
        roots.append(root)
        entries += sorted(files)
        if files and files[0][0] == location.path and not is_hidden(location.name):
            named_kinds.add(get_file_kind(location.path))
    start = len(posixpath.commonpath(roots).rstrip("/")) + 1
    has_directory = len(named_kinds) != 1 and any(map(Location.is_directory, locations))
    for kind, suffixes in SUFFIXES_BY_KIND.items():  # noqa: B007
        suffixes = tuple(suffix for suffix in suffixes if suffix != ".txt" or not has_directory)
        is_input = [
            token != _SKIP_TOKEN and path[-8:].lower().endswith(suffixes) for path, token in entries
        ]
        if any(is_input):
            break
    if has_directory and kind in (TEXT, JSON):
        is_document = [
            token != _SKIP_TOKEN and path[-4:].lower() == ".txt" for path, token in entries
        ]
        names = (posixpath.basename(path) for path, _ in itertools.compress(entries, is_input))
        table_count = sum(name not in METADATA_FILE_NAMES for name in names)
        if sum(is_document) > max(MIN_DOCUMENTS_PER_TABLE * table_count, 1):
            kind, is_input = DOCUMENTS, is_document
    if not any(is_input):
        summary = _summarize_paths([escape_file_name(path[start:]) for path, _ in entries])
        raise TiprayError(
            f"{name} has no images or saved outputs"
            + (
                f", only {len(entries):,} files of other kinds: {summary}"
                if entries
                else ": it is empty"
            )
        )
    if len(named_kinds - {None}) > 1 and kind != IMAGES:
        raise TiprayError(f"{name} mixes {' and '.join(sorted(filter(None, named_kinds)))}")
    inputs = [entry for entry, flag in zip(entries, is_input, strict=True) if flag]
    others = [path for (path, _), flag in zip(entries, is_input, strict=True) if not flag]
    metadata_paths = {
        path
        for path in others
        if kind in (IMAGES, DOCUMENTS) and posixpath.basename(path) in METADATA_FILE_NAMES
    }
    return FileListing(
        kind,
        _create_file_table(inputs, start, locations[0]),
        [escape_file_name(path[start:]) for path in others if path not in metadata_paths],
        [replace(locations[0], path=path) for path in sorted(metadata_paths)],
    )


def _create_file_table(entries: Sequence[FileEntry], start: int, store: Location) -> pa.Table:
    paths = [path for path, _ in entries]
    version_tokens = pa.array([token for _, token in entries], pa.string())
    if store.is_local:
        with suppress(UnicodeEncodeError):  # a name that is not UTF-8 needs escaping, below
            uris = pa.array(paths, pa.string())
            ids = pc.utf8_slice_codeunits(uris, start)
            return pa.table({"id": ids, "uri": uris, "version_token": version_tokens})
    return pa.table(
        {
            "id": [escape_file_name(path[start:]) for path in paths],
            "uri": [str(Location(path, store.scheme, store.query)) for path in paths],
            "version_token": version_tokens,
        }
    )


def _expand_location(location: Location) -> tuple[str, list[FileEntry]]:
    """Return the directory that ids are relative to, and the files that `location` denotes."""
    if location.is_directory():
        return location.path, _walk(location)
    if location.is_file():
        token = _SKIP_TOKEN if is_hidden(location.name) else get_version_tokens([location])[0]
        return location.parent.path, [(location.path, token)]
    patterns = _expand_braces(location)
    if patterns == [location.path] and not glob.has_magic(location.path):
        raise TiprayError(f"{location} does not exist")
    root = replace(location, path=posixpath.dirname(re.split(r"[*?\[{]", location.path)[0]))
    if patterns != [location.path]:
        expanded = (replace(location, path=pattern) for pattern in patterns)
        results = map_with_prefetch(_expand_location, expanded, MAX_CONCURRENT_REQUESTS)
        files = [file for _, part in results for file in part]
    elif location.is_local:
        matches = glob.glob(location.path, recursive=True)
        files = [file for match in matches for file in _expand_location(Location(match))[1]]
    elif not root.path:
        raise TiprayError(f"the bucket name in {location} cannot be a pattern")
    else:
        files = _glob_objects(root, location.path[len(root.path) + 1 :].split("/"))
    if not files:
        raise TiprayError(f"nothing matches {location}")
    return root.path, list(dict.fromkeys(files))


def _expand_braces(location: Location) -> list[str]:
    """Expand ``shard-{000..146}.tar`` and ``{train,val}`` as a shell does."""
    import bracex

    try:
        return bracex.expand(location.path, keep_escapes=True, limit=MAX_BRACE_EXPANSIONS)
    except bracex.ExpansionLimitException:
        raise TiprayError(
            f"the braces in {location} expand to more than {MAX_BRACE_EXPANSIONS:,} paths"
        ) from None


def _glob_objects(directory: Location, pattern: list[str]) -> list[FileEntry]:
    """Match `pattern`, which has one part per level, listing only the directories it can enter."""
    if not pattern:
        return _walk(directory)
    if pattern[0] == "**":
        text, start = "/".join(pattern), len(directory.path) + 1
        return [
            (path, token)
            for path, token in _walk(directory)
            if (relative := PurePosixPath(path[start:])).full_match(f"{text}/**")
            or (relative.full_match(text) and token != _SKIP_TOKEN)
        ]

    def expand_entry(entry: Any) -> list[FileEntry]:
        child = directory / entry.base_name
        if not entry.is_file:
            return _glob_objects(child, pattern[1:])
        return [] if pattern[1:] else [(child.path, _get_object_version_token(entry))]

    matches = [
        entry
        for entry in directory.list_entries()
        if PurePosixPath(entry.base_name).full_match(pattern[0]) and not is_hidden(entry.base_name)
    ]
    # Only the last level uses threads, so that their number does not multiply.
    results = map_with_prefetch(
        expand_entry, matches, 1 if pattern[2:] else MAX_CONCURRENT_REQUESTS
    )
    return [file for files in results for file in files]


def _walk(directory: Location) -> list[FileEntry]:
    """List the files below `directory`, except in hidden directories and tipray's own."""
    files: list[FileEntry] = []
    if directory.is_local:
        _walk_local(directory.path, frozenset(), files)
        return files
    start = len(directory.filesystem_and_path[1]) + 1
    entries = [entry for entry in directory.list_entries(recursive=True) if entry.is_file]
    stored_directories = tuple(
        entry.path.removesuffix(MANIFEST_FILE)
        for entry in entries
        if entry.base_name == MANIFEST_FILE
    )
    for entry in entries:
        *parents, name = entry.path[start:].split("/")
        if not entry.path.startswith(stored_directories) and not any(map(is_hidden, parents)):
            token = _SKIP_TOKEN if is_hidden(name) else _get_object_version_token(entry)
            files.append((f"{directory.path}/{entry.path[start:]}", token))
    return files


def _walk_local(path: str, ancestors: frozenset[tuple[int, int]], files: list[FileEntry]) -> None:
    """Append to `files`, following links except those to an ancestor.

    Each file costs one ``fstatat`` call, relative to the open directory.
    """
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    prefix, subdirectories = path.rstrip("/") + "/", []
    try:
        status = os.fstat(descriptor)
        identity, names = (status.st_dev, status.st_ino), os.listdir(descriptor)
        if identity in ancestors or MANIFEST_FILE in names:
            return
        for name in names:
            try:
                status = os.stat(name, dir_fd=descriptor)
            except OSError:
                files.append((prefix + name, _SKIP_TOKEN if is_hidden(name) else MISSING_TOKEN))
                continue
            if stat.S_ISREG(status.st_mode) and name[0] != ".":
                files.append((prefix + name, _format_status(status)))
            elif not stat.S_ISDIR(status.st_mode):
                files.append((prefix + name, _SKIP_TOKEN))
            elif not is_hidden(name):
                subdirectories.append(prefix + name)
    finally:
        os.close(descriptor)
    for subdirectory in sorted(subdirectories):
        _walk_local(subdirectory, ancestors | {identity}, files)


def _format_status(status: os.stat_result) -> str:
    # The change time reveals a replacement that preserved the size and the modification time.
    return f"{status.st_size} {status.st_mtime_ns}:{status.st_ctime_ns}"


def _get_local_version_token(path: str) -> str:
    with suppress(OSError, ValueError):
        status = os.stat(path)
        is_file = stat.S_ISREG(status.st_mode)
        return _format_status(status) if is_file else _SKIP_TOKEN
    return MISSING_TOKEN


def _get_object_version_token(entry: Any) -> str:
    # Listings and single requests report the time with different precisions.
    return f"{entry.size} {(entry.mtime_ns or 0) // 10**9}"


def get_version_tokens(locations: Sequence[Location]) -> list[str]:
    """Return each file's size and modification time. Objects in one directory share a listing."""
    remote = [location for location in locations if not location.is_local]
    counts = Counter(location.parent for location in remote)
    directories = [parent for parent, count in counts.items() if count >= MIN_FILES_FOR_LISTING]
    isolated = [location for location in remote if counts[location.parent] < MIN_FILES_FOR_LISTING]
    infos = map_with_prefetch(Location.get_file_info, isolated, MAX_CONCURRENT_REQUESTS)
    entries = dict(zip(isolated, infos, strict=True))
    listings = map_with_prefetch(Location.list_entries, directories, MAX_CONCURRENT_REQUESTS)
    for directory, listing in zip(directories, listings, strict=True):
        entries |= {directory / entry.base_name: entry for entry in listing}
    tokens = {
        location: _get_object_version_token(entry)
        for location, entry in entries.items()
        if entry.is_file
    }
    return [
        _get_local_version_token(location.path)
        if location.is_local
        else tokens.get(location, MISSING_TOKEN)
        for location in locations
    ]
