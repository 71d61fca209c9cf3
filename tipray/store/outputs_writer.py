"""Writing an outputs directory, whose finished content stays whole until the commit."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tipray.core.errors import TiprayError
from tipray.core.fingerprint import compute_fingerprint
from tipray.data.batch import ALL_EVIDENCE
from tipray.data.model_metadata import ModelMetadata
from tipray.data.pool import Pool
from tipray.filesystem.location import Location
from tipray.store.manifest import (
    WORK_DIRECTORY,
    remove_stale_files,
    try_read_manifest,
    write_arrays,
    write_manifest,
)
from tipray.store.outputs import (
    EVIDENCE_DIRECTORY,
    FILE_VERSIONS_KEY,
    MANIFEST_KIND,
    OUTPUTS_MANIFEST,
    OutputPart,
    OutputsManifest,
    create_pool,
    open_outputs,
)

PART_PREFIX = "part-"
FILE_VERSIONS_PREFIX = "_versions-"


class OutputsWriter:
    """Names the parts for `directory`. Beside finished outputs, new parts wait in ``_work``."""

    def __init__(self, directory: Location) -> None:
        self.directory = self._new_part_directory = directory
        self._committed_names: dict[str, str] = {}
        manifest = try_read_manifest(directory)
        if manifest is None:
            write_manifest(directory, MANIFEST_KIND)
        elif manifest["finished"]:
            self._new_part_directory = directory / WORK_DIRECTORY / "parts"
            stems = (name.removesuffix(".parquet") for name in directory.list_names())
            self._committed_names = {stem.rpartition("-")[2]: stem for stem in stems}

    def get_part(self, index: int, fingerprint: str, evidence_names: Sequence[str]) -> OutputPart:
        """Return the part for the shard at `index`, whose inputs and model have `fingerprint`."""
        if name := self._committed_names.get(fingerprint):
            return OutputPart(self.directory, name, evidence_names=tuple(evidence_names))
        name = f"{PART_PREFIX}{index:06}-{fingerprint}"
        return OutputPart(self._new_part_directory, name, evidence_names=tuple(evidence_names))

    def is_committed(self, part: OutputPart) -> bool:
        """Return whether `part` belongs to the finished outputs that are being replaced."""
        return part.directory != self._new_part_directory

    def check_disk_space(self, logit_bytes: int, evidence_bytes: int) -> None:
        """Raise if the file system of a local directory cannot hold that many more bytes."""
        required_bytes = logit_bytes + evidence_bytes
        if not self.directory.is_local:
            return
        if required_bytes > (free_bytes := shutil.disk_usage(self.directory.path).free):
            advice = ": reduce them with `feature_dims=`" if evidence_bytes > logit_bytes else ""
            raise TiprayError(
                f"the outputs need {required_bytes / 1e9:,.1f} GB, but {self.directory} has "
                f"{free_bytes / 1e9:,.1f} GB free{advice}"
            )


@dataclass(frozen=True, eq=False)
class PendingOutputs:
    """Written `parts` that the manifest of `directory` does not list yet.

    `file_versions` is a hash of each row's URI and version token, where the inputs are files.
    """

    directory: Location
    parts: Sequence[OutputPart]
    manifest: OutputsManifest
    file_versions: np.ndarray | None = None

    @classmethod
    def create(
        cls, directory: Location, parts: Sequence[OutputPart], origin: ModelMetadata
    ) -> PendingOutputs:
        """Describe `parts`, in the order of the pool, of which the empty ones are omitted."""
        parts = [part for part in parts if part.row_count]
        sizes = {part.version_token: part.row_count for part in parts}
        manifest = OutputsManifest(origin, sizes, parts[0].evidence_names, location=str(directory))
        return cls(directory, parts, manifest)

    def with_file_versions(self, file_versions: np.ndarray) -> PendingOutputs:
        """Return these outputs with `file_versions`, which are stored under a name of their own."""
        name = f"{FILE_VERSIONS_PREFIX}{compute_fingerprint(file_versions)}.safetensors"
        manifest = replace(self.manifest, file_versions_name=name)
        return replace(self, manifest=manifest, file_versions=file_versions)

    def open_pool(self) -> Pool:
        """Return the pool of the parts, which is valid until `publish`."""
        return create_pool(self.directory, self.manifest, self.parts)

    def publish(self, manifest_directory: Location) -> None:
        """Move the parts into `directory`, and write their manifest to `manifest_directory`."""
        for part in self.parts:
            if part.directory != self.directory:
                target = replace(part, directory=self.directory)
                if part.evidence_names:
                    part.evidence_file.move_to(target.evidence_file)
                part.table_file.move_to(target.table_file)
        if self.file_versions is not None and self.manifest.file_versions_name:
            file = self.directory / self.manifest.file_versions_name
            write_arrays(file, {FILE_VERSIONS_KEY: self.file_versions})
        write_manifest(manifest_directory, MANIFEST_KIND, OUTPUTS_MANIFEST.dump(self.manifest))

    def finish(self) -> Pool:
        """Delete the files that the published manifest does not list, and return the pool."""
        directory, parts = self.directory, self.parts
        remove_stale_files(directory, PART_PREFIX, [part.table_file.name for part in parts])
        evidence_names = [part.evidence_file.name for part in parts]
        remove_stale_files(directory / EVIDENCE_DIRECTORY, "", evidence_names)
        remove_stale_files(
            directory, FILE_VERSIONS_PREFIX, [self.manifest.file_versions_name or ""]
        )
        (directory / WORK_DIRECTORY).remove()
        return open_outputs(directory, self.manifest)

    def commit(self) -> Pool:
        """Replace the content of `directory` with the parts, and return their pool."""
        self.publish(self.directory)
        return self.finish()


def save_pool(pool: Pool, directory: Location) -> PendingOutputs:
    """Write an in-memory `pool` without its labels, so that its run can be reopened."""
    writer, parts = OutputsWriter(directory), list[OutputPart]()
    for shard in pool.shards:
        for chunk in shard.iter_logit_chunks(ALL_EVIDENCE):
            fingerprint = f"{pool.fingerprint}{len(parts):x}"
            part = writer.get_part(len(parts), fingerprint, list(chunk.evidence))
            parts.append(replace(part, row_count=len(chunk.values)))
            parts[-1].write(chunk)
    return PendingOutputs.create(directory, parts, pool.origin)
