"""The outputs directory: the results of inference, as one immutable Parquet part per shard.

A part's name is a fingerprint of its inputs and model. Resuming therefore skips the names that
exist, and the results of different files or models cannot mix.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from tipray.core.logging import get_logger
from tipray.data.batch import (
    ADAPTED_LOGITS,
    ALL_EVIDENCE,
    HAS_COSTLY_EVIDENCE,
    SECOND_LOGITS,
    SECOND_OPINION,
    VIEWS,
)
from tipray.data.model_metadata import ModelMetadata
from tipray.data.output_format import OutputFormat
from tipray.data.outputs import column_to_matrix
from tipray.data.pool import FAILURE_COLUMN, Chunk, Pool, Shard, is_evidence_requested
from tipray.filesystem.location import Location
from tipray.store.checksums import DamagedFileError
from tipray.store.manifest import (
    FORMAT_VERSION,
    load_manifest,
    read_arrays,
    read_table,
    write_arrays,
    write_table,
)
from tipray.store.relocation import URI_SAMPLE_ROWS, PrefixChange, Relocation, replace_uri_prefix
from tipray.store.schema import COUNT, MODEL_METADATA, STRING, Key, Schema, mapping_of, tuple_of

logger = get_logger(__name__)

MANIFEST_KIND = "outputs"
EVIDENCE_DIRECTORY = "_evidence"
FILE_VERSIONS_KEY = "file_versions"
# Under an evidence budget, these arrays are stored only for the rows that have them.
COSTLY_EVIDENCE = (VIEWS, SECOND_OPINION, SECOND_LOGITS, ADAPTED_LOGITS)


@dataclass(frozen=True)
class OutputsManifest:
    """The manifest of an outputs directory.

    Attributes
    ----------
    part_sizes
        The row count of each part by its name, in the order of the pool.
    model_fingerprint
        The fingerprint of the model and options that inferred the parts.
    file_versions_name
        The file with a hash of each row's URI and version token.
    """

    origin: ModelMetadata
    part_sizes: dict[str, int]
    evidence_names: tuple[str, ...]
    skipped_count: int = 0
    failed_count: int = 0
    label_names: tuple[str, ...] | None = None
    format_version: int = FORMAT_VERSION
    location: str | None = None
    model_fingerprint: str | None = None
    file_versions_name: str | None = None

    def get_parts(self, directory: Location) -> list[OutputPart]:
        """Return the parts in `directory`, in the order of the pool."""
        return [
            OutputPart(directory, name, size, self.evidence_names, self.format_version > 1)
            for name, size in self.part_sizes.items()
        ]


OUTPUTS_MANIFEST = Schema(
    OutputsManifest,
    Key("origin", "origin", MODEL_METADATA),
    Key("parts", "part_sizes", mapping_of(COUNT)),
    Key("evidence", "evidence_names", tuple_of(STRING)),
    Key("skipped", "skipped_count", COUNT, optional=True),
    Key("failed", "failed_count", COUNT, optional=True),
    Key("label_names", "label_names", tuple_of(STRING), optional=True, nullable=True),
    Key("format", "format_version", COUNT),
    Key("location", "location", STRING, optional=True),
    Key("model", "model_fingerprint", STRING, optional=True),
    Key("file_versions", "file_versions_name", STRING, optional=True),
)


@dataclass(frozen=True)
class OutputPart:
    """One shard's outputs, named `version_token`, with the arrays `evidence_names`."""

    directory: Location
    version_token: str
    row_count: int = 0
    evidence_names: tuple[str, ...] = ()
    has_checksum: bool = True
    uri_change: PrefixChange | None = None

    @property
    def table_file(self) -> Location:
        return self.directory / f"{self.version_token}.parquet"

    @property
    def evidence_file(self) -> Location:
        return self.directory / EVIDENCE_DIRECTORY / f"{self.version_token}.safetensors"

    def read_column(self, name: str) -> pa.ChunkedArray | None:
        table = read_table(self.table_file, [name])
        return table[name] if name in table.column_names else None

    def iter_chunks(self, evidence_names: Sequence[str], max_row_count: int) -> Iterator[Chunk]:
        table = read_table(self.table_file, has_checksum=self.has_checksum)
        table = replace_uri_prefix(table, self.uri_change)
        requested_names = [
            name for name in self.evidence_names if is_evidence_requested(name, evidence_names)
        ]
        arrays = read_arrays(self.evidence_file) if requested_names else {}
        columns = {
            name: table[name] for name in table.column_names if name not in ("logits", "label")
        }
        yield Chunk(
            column_to_matrix(table["logits"]),
            columns,
            {name: _expand_rows(arrays, name) for name in requested_names},
        )

    def remove_if_damaged(self) -> None:
        """Delete the part if it cannot be read or does not match its checksums."""
        try:
            next(self.iter_chunks(ALL_EVIDENCE, self.row_count))
        except DamagedFileError as error:
            logger.warning(f"Inferring a shard again, because {error}")
            self.table_file.remove()

    def write(self, chunk: Chunk, labels: pa.ChunkedArray | None = None) -> None:
        """Write the part. The Parquet file is last, so that its presence marks completion."""
        if chunk.evidence:
            write_arrays(self.evidence_file, _drop_empty_rows(chunk.evidence))
        is_valid = chunk.columns[FAILURE_COLUMN].is_null().to_numpy(zero_copy_only=False)
        logits = np.where(is_valid[:, None], chunk.values, np.float32("nan"))
        logit_column = pa.FixedSizeListArray.from_arrays(logits.reshape(-1), logits.shape[1])
        columns = (
            chunk.columns | {"logits": logit_column} | ({} if labels is None else {"label": labels})
        )
        table = pa.table(columns, metadata={"tipray": MANIFEST_KIND})
        compression = dict.fromkeys(chunk.columns, "zstd")
        write_table(self.table_file, table, use_dictionary=False, compression=compression)


def _drop_empty_rows(evidence: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    if HAS_COSTLY_EVIDENCE not in evidence:
        return evidence
    row_indices = np.flatnonzero(evidence[HAS_COSTLY_EVIDENCE])
    return evidence | {
        name: evidence[name][row_indices] for name in COSTLY_EVIDENCE if name in evidence
    }


def _expand_rows(arrays: dict[str, np.ndarray], name: str) -> np.ndarray:
    """Return the stored array `name`, with zeros for the rows that were dropped from it."""
    if name not in COSTLY_EVIDENCE or HAS_COSTLY_EVIDENCE not in arrays:
        return arrays[name]
    mask, stored = arrays[HAS_COSTLY_EVIDENCE], arrays[name]
    expanded = np.zeros((len(mask), *stored.shape[1:]), stored.dtype)
    expanded[np.flatnonzero(mask)] = stored
    return expanded


def read_outputs_manifest(directory: Location) -> OutputsManifest:
    """Read and validate the manifest of the finished outputs in `directory`."""
    return load_manifest(directory, MANIFEST_KIND, OUTPUTS_MANIFEST)[0]


def open_outputs(directory: Location, manifest: OutputsManifest | None = None) -> Pool:
    """Open the outputs in `directory`, as listed by `manifest` or else by the stored manifest."""
    manifest = manifest or read_outputs_manifest(directory)
    parts = manifest.get_parts(directory)
    relocation = Relocation.create(manifest.location, directory)
    may_have_moved = relocation.has_moved or manifest.format_version == 1
    if may_have_moved and (uris := parts[0].read_column("uri")):
        uris = uris.cast(pa.string())
        if manifest.format_version == 1:
            relocation = Relocation.infer(directory, uris[0].as_py())
        uri_change = relocation.find_uri_change(uris[:URI_SAMPLE_ROWS].to_pylist())
        parts = [replace(part, uri_change=uri_change) for part in parts]
    origin = relocation.resolve_metadata(manifest.origin)
    return create_pool(directory, replace(manifest, origin=origin), parts)


def create_pool(
    directory: Location, manifest: OutputsManifest, parts: Sequence[OutputPart]
) -> Pool:
    """Return the pool of `parts`, which `manifest` describes."""
    shards, start, origin, name = [], 0, manifest.origin, str(directory)
    for part in parts:
        shards.append(Shard(part, start, part.row_count, OutputFormat(origin.kind)))
        start += part.row_count
    return Pool(tuple(shards), origin, name, (name,), manifest.skipped_count, manifest.label_names)
