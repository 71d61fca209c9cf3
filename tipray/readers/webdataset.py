"""Read WebDataset tar files, each once as a stream.

As in that library, a member's key is its path up to the first dot of its base name, the rest is
its extension, and the members with one key are a sample. A row's id is the name of its image.
"""

import io
import itertools
import json
import posixpath
import tarfile
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import pyarrow as pa

from tipray.core.concurrency import map_with_prefetch
from tipray.core.errors import TiprayError
from tipray.core.fingerprint import compute_fingerprint
from tipray.data.columns import format_names
from tipray.data.inputs import MAX_FILE_BYTES, InvalidInputError
from tipray.filesystem.location import Location, escape_file_name, wrap_read_errors
from tipray.readers.fetch import InputFetcher, StoredImage, call_with_retry, check_file_size
from tipray.readers.file_kinds import IMAGES, get_file_kind, is_hidden
from tipray.readers.listing import MAX_CONCURRENT_REQUESTS, MISSING_TOKEN

READ_BLOCK_BYTES = 1 << 22
# Up to these total sizes every member is indexed before inference. Beyond, only the first are.
MAX_INDEXED_LOCAL_BYTES = 8 << 30
MAX_INDEXED_STREAMED_BYTES = 1 << 28
SAMPLED_MEMBER_COUNT = 64
_INDEX_BLOCK_BYTES = 1 << 20
_LABEL_EXTENSIONS = ("cls", "cls2", "class", "json")
_SCHEMA = pa.schema({"id": pa.string(), "uri": pa.string(), "label": pa.string()})


class _BlockStream:
    """A file-like view of blocks, so that a failed request is retried without losing the offset."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self.blocks, self.block = blocks, io.BytesIO()

    def read(self, size: int) -> bytes:
        if not (content := self.block.read(size)):
            self.block = io.BytesIO(next(self.blocks, b""))
        return content or self.block.read(size)


def _iter_blocks(location: Location, block_bytes: int, thread_count: int) -> Generator[bytes]:
    with call_with_retry(location.open, location) as file:
        size = file.size()

        def read_block(start: int) -> bytes:
            read = partial(file.read_at, min(block_bytes, size - start), start)
            return call_with_retry(read, location)

        starts = range(0, size, block_bytes)
        if thread_count:
            yield from map_with_prefetch(read_block, starts, thread_count)
        else:
            yield from map(read_block, starts)


def _iter_members(
    location: Location, *, headers_only: bool = False
) -> Iterator[tuple[tarfile.TarInfo, bytes]]:
    """Yield the files and links of an archive, with normalized names, and their content."""
    thread_count = 0 if headers_only else 1 if location.is_local else 3
    block_bytes = min(_INDEX_BLOCK_BYTES, READ_BLOCK_BYTES) if headers_only else READ_BLOCK_BYTES
    blocks = _iter_blocks(location, block_bytes, thread_count)
    with (
        wrap_read_errors(location, "a tar file"),
        closing(blocks),
        tarfile.open(location.path)
        if headers_only and _is_seekable(location)
        else tarfile.open(fileobj=cast(Any, _BlockStream(blocks)), mode="r|*") as archive,
    ):
        for member in archive:
            member.name = posixpath.normpath(member.name)
            parts = member.name.split("/")
            is_metadata = parts[0].startswith("__") and parts[0].endswith("__")
            if member.isdir() or member.isdev() or is_metadata or any(map(is_hidden, parts)):
                continue
            is_read = member.isfile() and member.size <= MAX_FILE_BYTES and not headers_only
            file = archive.extractfile(member) if is_read else None
            yield member, file.read() if file else b""


def _is_seekable(location: Location) -> bool:
    return location.is_local and location.suffix == ".tar"


def _split_name(name: str) -> tuple[str, str]:
    """Return the sample key and the lowercase extension of a member."""
    directory, base_name = posixpath.split(name)
    stem, _, extension = base_name.partition(".")
    return posixpath.join(directory, stem), extension.lower()


def _is_image(name: str, image_extension: str | None) -> bool:
    if image_extension is None:
        return get_file_kind(name) == IMAGES
    return _split_name(name)[1] == image_extension.lower().lstrip(".")


def _get_link_target(member: tarfile.TarInfo) -> str:
    directory = posixpath.dirname(member.name) if member.issym() else ""
    return posixpath.normpath(posixpath.join(directory, member.linkname))


def _validate_content(size: int, content: bytes) -> bytes:
    check_file_size(size)
    return content


def _raise_broken_link() -> None:
    raise InvalidInputError("the link's target is not in the tar file")


@dataclass(frozen=True)
class TarImages:
    """One tar file as a shard. `label_field` is an extension, or ``json.KEY``."""

    location: Location
    fingerprint: str
    row_count: int
    limit: int | None = None
    id_prefix: str = ""
    image_extension: str | None = None
    label_field: str | None = None

    @property
    def is_remote(self) -> bool:
        return not self.location.is_local

    def open(self) -> tuple[Iterable[InputFetcher], Callable[[], pa.Table]]:
        images: list[tuple[str, str | None]] = []
        labels: dict[str, str] = {}

        def iter_fetchers() -> Iterator[InputFetcher]:
            uris, links, image_count = {}, {}, 0
            for member, content in _iter_members(self.location):
                is_image = _is_image(member.name, self.image_extension)
                if is_image and (image_count := image_count + 1) > (self.limit or image_count):
                    break
                if not member.isfile():
                    links[member.name] = _get_link_target(member)
                    continue
                uri = f"{self.location}#offset={member.offset_data}&size={member.size}"
                uris[member.name] = uri
                if is_image:
                    images.append((member.name, uri))
                    yield partial(_validate_content, member.size, content)
                elif (label := self._parse_label(member.name, content)) is not None:
                    labels.setdefault(posixpath.splitext(member.name)[0], label)
            # Links come last, because a stream has passed their targets or not yet reached them.
            for name, target in links.items():
                target = links.get(target, target)
                if _is_image(name, self.image_extension):
                    images.append((name, uris.get(target)))
                    yield StoredImage(uris[target]) if target in uris else _raise_broken_link
                elif (label := labels.get(posixpath.splitext(target)[0])) is not None:
                    labels.setdefault(posixpath.splitext(name)[0], label)

        def get_rows() -> pa.Table:
            rows = [
                {
                    "id": escape_file_name(self.id_prefix + name),
                    "uri": uri,
                    "label": labels.get(
                        posixpath.splitext(name)[0], labels.get(_split_name(name)[0])
                    ),
                }
                for name, uri in images
            ]
            return pa.Table.from_pylist(rows, _SCHEMA)

        return iter_fetchers(), get_rows

    def _parse_label(self, name: str, content: bytes) -> str | None:
        extension = posixpath.splitext(name)[1][1:].lower()
        field, _, key = (self.label_field or "").partition(".")
        if extension not in ((field,) if field else _LABEL_EXTENSIONS):
            return None
        if extension != "json":
            return content.decode(errors="replace").strip()
        with suppress(ValueError, LookupError, TypeError):
            label = json.loads(content)[key or "label"]
            return None if label is None else str(label)
        return None


def _index_members(location: Location, member_count: int | None) -> list[tuple[str, int]]:
    """Return the name and end offset of the first `member_count` members, or of all."""
    with closing(cast(Generator, _iter_members(location, headers_only=True))) as members:
        return [
            (member.name, member.offset_data + member.size)
            for member, _ in itertools.islice(members, member_count)
        ]


def _select_images(location: Location, names: list[str], image_extension: str | None) -> list[str]:
    """Return the images among `names`, refusing duplicates and samples with several images."""
    images = [name for name in names if _is_image(name, image_extension)]
    for name, count in Counter(images).most_common(1):
        if count > 1:
            raise TiprayError(f"{location} has duplicate ids: {name!r} appears {count} times")
    extensions = defaultdict(list)
    for key, extension in map(_split_name, images):
        extensions[key].append(extension)
    for key, extension in map(_split_name, names):
        if extension in _LABEL_EXTENSIONS and len(extensions.get(key, ())) > 1:
            suggestion = {"image": extensions[key][0]}
            raise TiprayError(
                f"the sample {key!r} of {location} has several images "
                f"({format_names(extensions[key])}): set `columns={suggestion}`"
            )
    return images


def create_tar_shards(
    files: Sequence[tuple[Location, str]], limit: int | None, columns: Mapping[str, str]
) -> list[TarImages]:
    """Create one shard per file. If names repeat across files, ids get the file as a prefix."""
    for location, version_token in files:
        if version_token.endswith(MISSING_TOKEN):
            raise TiprayError(f"{location} does not exist")
    locations = [location for location, _ in files]
    sizes = [int(version_token.split()[-2]) for _, version_token in files]
    is_seekable = all(map(_is_seekable, locations))
    max_bytes = MAX_INDEXED_LOCAL_BYTES if is_seekable else MAX_INDEXED_STREAMED_BYTES
    member_count = None if sum(sizes) <= max_bytes else SAMPLED_MEMBER_COUNT
    fields = columns.get("image"), columns.get("label")
    if limit is not None:
        member_count = None if member_count is None else 8 * limit
    thread_count = 1 if is_seekable or limit else MAX_CONCURRENT_REQUESTS
    read_index = partial(_index_members, member_count=member_count)
    indexes = (
        map(read_index, locations)
        if thread_count == 1
        else map_with_prefetch(read_index, locations, thread_count)
    )
    row_counts: list[int] = []
    seen_names: set[str] = set()
    has_repeats = False
    for location, size, index in zip(locations, sizes, indexes, strict=True):
        images = _select_images(location, [name for name, _ in index], fields[0])
        has_repeats = has_repeats or not seen_names.isdisjoint(images)
        seen_names.update(images)
        if limit is not None:
            row_counts.append(min(len(images), limit - sum(row_counts)))
            if sum(row_counts) == limit:
                break
        elif len(index) == member_count:
            row_counts.append(max(round(len(images) * size / index[-1][1]), 1))
        else:
            row_counts.append(len(images))
    root = posixpath.commonpath([location.parent.path for location in locations])
    shards = []
    for (location, version_token), row_count in zip(files, row_counts, strict=False):
        prefix = posixpath.relpath(location.path, root) + "/" if has_repeats else ""
        shard_limit = row_count if limit else None
        fingerprint = compute_fingerprint(version_token, shard_limit, prefix, fields)
        shards.append(TarImages(location, fingerprint, row_count, shard_limit, prefix, *fields))
    return [shard for shard in shards if shard.row_count]
