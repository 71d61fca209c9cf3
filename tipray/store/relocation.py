"""Resolution of the absolute paths in a manifest after its project directory was moved."""

import os
import posixpath
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import product
from pathlib import PurePosixPath

import pyarrow as pa
import pyarrow.compute as pc

from tipray.core.options import ModelSpec
from tipray.data.model_metadata import ModelMetadata
from tipray.filesystem.location import Location

URI_SAMPLE_ROWS = 16
type PrefixChange = tuple[str, str]


@dataclass(frozen=True)
class Relocation:
    """A stored directory that was written at `original`, and is now at `current`.

    A path that the directory refers to has moved with it if it exists at the same position
    relative to `current`. Otherwise it is still where it was.
    """

    original: Location
    current: Location

    @classmethod
    def create(cls, original: str | None, current: Location) -> Relocation:
        """Create the relocation from a manifest's ``location``, which format 1 lacks."""
        return cls(current if original is None else Location.parse(original), current)

    @classmethod
    def infer(cls, current: Location, path: str | None) -> Relocation:
        """Infer the relocation of a format-1 directory from one `path` that it refers to.

        If `path` is gone, its longest suffix that exists in a directory above `current` shows
        which directory was moved.
        """
        if current.is_local and path and path.startswith("/") and not os.path.exists(path):
            missing, directory = PurePosixPath(path), PurePosixPath(current.path)
            for old_root, new_root in product(reversed(missing.parents), directory.parents):
                if os.path.exists(new_root / missing.relative_to(old_root)):
                    return cls(Location(str(old_root / directory.relative_to(new_root))), current)
        return cls(current, current)

    @property
    def has_moved(self) -> bool:
        return self.original != self.current

    def get_moved_path(self, path: str) -> str:
        """Return where the absolute `path` is if it moved with the directory."""
        location = Location.parse(path)
        if (roots := self._find_common_roots(location)) is None:
            return path
        return str(roots[1] / location.path.removeprefix(roots[0].path).lstrip("/"))

    def resolve_path(self, path: str) -> str:
        """Return the moved `path` if that exists, and otherwise `path`."""
        if not self.has_moved or not (path.startswith("/") or "://" in path):
            return path
        moved = Location.parse(self.get_moved_path(path))
        return str(moved) if moved.is_file() or moved.is_directory() else path

    def resolve_metadata(self, origin: ModelMetadata) -> ModelMetadata:
        """Return `origin` with the files of its model spec resolved."""
        return replace(origin, spec=map_spec_paths(origin.spec, self.resolve_path))

    def find_uri_change(self, sample_uris: Iterable[str | None]) -> PrefixChange | None:
        """Return the old and new prefix of a pool's URIs, if any of `sample_uris` has moved."""
        for uri in filter(None, sample_uris):
            # An image inside a Parquet or tar file has its position after a "#".
            for path in dict.fromkeys([uri, uri.rpartition("#")[0]]):
                if self.resolve_path(path) != path:
                    old, new = self._find_common_roots(Location.parse(path)) or (None, None)
                    if old and new and old.query == new.query:
                        return _format_prefix(old), _format_prefix(new)
        return None

    def _find_common_roots(self, location: Location) -> tuple[Location, Location] | None:
        """Return the deepest directory above both `location` and `original`, then and now."""
        if (location.scheme, location.query) != (self.original.scheme, self.original.query):
            return None
        common_path = posixpath.commonpath([location.path, self.original.path])
        old, new = self.original, self.current
        while old.path != common_path:
            old, new = old.parent, new.parent
        return (old, new) if old.path and new.path else None


def _format_prefix(directory: Location) -> str:
    return str(replace(directory, query="")).rstrip("/") + "/"


def replace_uri_prefix(table: pa.Table, change: PrefixChange | None) -> pa.Table:
    """Return `table` with `change` applied to its ``uri`` column, if it has one."""
    if change is None or "uri" not in table.column_names:
        return table
    (old, new), uris = change, table["uri"].cast(pa.string())
    moved = pc.utf8_replace_slice(uris, 0, len(old), new)
    index = table.column_names.index("uri")
    return table.set_column(index, "uri", pc.if_else(pc.starts_with(uris, old), moved, uris))


def map_spec_paths(spec: ModelSpec, convert: Callable[[str], str]) -> ModelSpec:
    """Return `spec` with `convert` applied to each text in it that may be a path."""

    def convert_model(name: str) -> str:
        source, _, function = name.rpartition(":")
        if source.endswith(".py"):
            return f"{convert(source)}:{function}"
        return f"hf:{convert(function)}" if source == "hf" else convert(name)

    converters = {"model": convert_model, "weights": convert, "classes": convert}
    paths = {
        name: converter(os.fspath(value))
        for name, converter in converters.items()
        if isinstance(value := getattr(spec, name), str | os.PathLike)
    }
    return replace(spec, **paths)  # type: ignore[arg-type]


def make_spec_absolute(spec: ModelSpec) -> ModelSpec:
    """Return `spec` with absolute paths, so that it loads from any working directory."""
    return map_spec_paths(
        spec, lambda path: os.path.abspath(path) if os.path.exists(path) else path
    )
