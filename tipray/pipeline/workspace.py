"""One command's output directory, with its lock, frozen file listings and executor."""

import tempfile
from contextlib import ExitStack
from functools import partial
from typing import Any

from tipray.core.concurrency import Mapper, map_in_threads
from tipray.core.errors import TiprayError
from tipray.core.fingerprint import compute_fingerprint
from tipray.core.logging import get_logger
from tipray.core.options import Compute
from tipray.data.model_metadata import ModelMetadata
from tipray.data.pool import Pool
from tipray.engine.executor import Executor
from tipray.filesystem.location import Location, PathLike
from tipray.models.model import Model, ModelLike, as_spec
from tipray.readers.class_files import read_class_names
from tipray.readers.dispatch import open_data, parse_locations
from tipray.readers.input_pool import InputPool
from tipray.readers.listing import FileListing
from tipray.store.manifest import (
    WORK_DIRECTORY,
    check_writable,
    is_finished,
    lock_output_directory,
    read_table,
    write_table,
)

logger = get_logger(__name__)

UPDATABLE_KINDS = ("run", "outputs")
MIN_VALUES_FOR_CLUSTER = 1 << 27


class Workspace(ExitStack):
    """The resources of one command.

    Nothing is written before `lock_output_directory`, so a refused command creates no directory.
    Intermediate files go in `work_directory`, which is deleted on success.
    """

    def __init__(
        self,
        out: PathLike | Location | None,
        kind: str,
        overwrite: bool,
        compute: Compute | None,
        *,
        update: bool = False,
    ) -> None:
        super().__init__()
        self.kind, self.overwrite, self.update = kind, overwrite, update
        self.skipped_paths: list[str] = []
        self.output_directory = None if out is None else Location.parse(out)
        self.work_directory = (
            self.output_directory / WORK_DIRECTORY if self.output_directory else None
        )
        self.temporary_directory: tempfile.TemporaryDirectory[str] | None = None
        self.executor = Executor(
            compute or Compute(), self.output_directory and self.output_directory / "_ray.log"
        )
        self._listings: dict[Location, FileListing] = {}
        self._input_locations: list[Location] = []
        self._is_locked = False
        if self.output_directory:
            check_writable(self.output_directory, kind, overwrite or update)
        elif update:
            raise TiprayError("`update=True` needs the directory to update: pass `out=`")

    @property
    def is_finished(self) -> bool:
        """Whether the output directory holds the result of an earlier command."""
        return self.output_directory is not None and is_finished(self.output_directory)

    def open_data(
        self,
        data: Any,
        model: ModelLike = None,
        origin: ModelMetadata | None = None,
        **options: Any,
    ) -> Pool | InputPool:
        """Open `data`, restricted to the files that an interrupted attempt listed.

        `model`, and the `origin` of related outputs, resolve ambiguous columns.
        """
        locations = parse_locations(data)
        self._input_locations += locations

        def freeze_listing(listing: FileListing) -> FileListing:
            self.skipped_paths = list(listing.skipped_paths)
            if self.work_directory is None:
                return listing
            file = (
                self.work_directory
                / f"listing-{compute_fingerprint(list(map(str, locations)))}.parquet"
            )
            if file.is_file() and not (self.overwrite or self.update):
                listing = listing.restrict_to(read_table(file))
            if listing.new_file_count:
                option = "update" if self.kind in UPDATABLE_KINDS else "overwrite"
                logger.warning(
                    f"{listing.new_file_count:,} files arrived after this "
                    f"{self.kind} started, and are not "
                    f"in it. To include them, repeat the command with `{option}=True`."
                )
            self._listings[file] = listing
            return listing

        classes = model.classes if isinstance(model, Model) else as_spec(model).classes
        stored_names = origin.classes if origin else None
        open_with_model = partial(
            open_data,
            data,
            listing_filter=freeze_listing,
            expected_kind=origin.kind if origin else None,
            class_names=stored_names if classes is None else read_class_names(classes),
            **options,
        )
        if isinstance(model, Model) or as_spec(model).model:
            return open_with_model(has_model=True)
        try:
            return open_with_model(has_model=False)
        except TiprayError:
            # A recorded model applies only to data that does not already hold outputs.
            if not (origin and origin.spec.model):
                raise
        return open_with_model(has_model=True)

    def lock_output_directory(self) -> None:
        """Create and lock the output directory, and start the executor, unless already done."""
        if self._is_locked:
            return
        self._is_locked = True
        if self.output_directory:
            self.enter_context(
                lock_output_directory(
                    self.output_directory, self.kind, self.overwrite or self.update
                )
            )
            self.push(self._remove_work_directory)
            for file, listing in self._listings.items():
                write_table(file, listing.files.select(["id", "uri"]))
        self.enter_context(self.executor)
        if self.executor.has_cluster:
            self.executor.check_paths_visible(
                [*self._input_locations, *filter(None, [self.output_directory])]
            )

    def get_mapper(self, pool: Pool) -> Mapper:
        """Return the executor's map if `pool` is large enough to amortize actors, else threads."""
        if pool.row_count * pool.origin.class_count < MIN_VALUES_FOR_CLUSTER:
            return map_in_threads
        self.lock_output_directory()
        return self.executor.map

    def get_writable_directory(self) -> Location:
        """Return the output directory, or else the path of `temporary_directory`."""
        if self.output_directory:
            return self.output_directory
        if not self.executor.is_single_machine:
            raise TiprayError(
                "on a cluster, set `out=` to a directory that every node can write to"
            )
        self.temporary_directory = self.temporary_directory or tempfile.TemporaryDirectory(
            prefix="tipray-"
        )
        return Location(self.temporary_directory.name)

    def _remove_work_directory(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None and self.work_directory:
            self.work_directory.remove()
