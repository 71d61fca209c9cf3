"""The manifest of a run directory."""

from dataclasses import dataclass, field, replace
from typing import Any

from tipray.data.model_metadata import ModelMetadata
from tipray.filesystem.location import Location
from tipray.store.manifest import (
    FORMAT_VERSION,
    load_manifest,
    write_manifest,
)
from tipray.store.ranking_files import RankingFiles
from tipray.store.relocation import Relocation
from tipray.store.schema import (
    ANY,
    BOOLEAN,
    COUNT,
    INTEGER,
    MODEL_METADATA,
    STRING,
    Key,
    Schema,
    mapping_of,
    tuple_of,
)

MANIFEST_KIND = "run"
RANKING_FILE = "ranking.parquet"
FAILED_FILE = "failed.parquet"
SKIPPED_FILE = "skipped.parquet"
LINEAGE_FILE = "_lineage.safetensors"
OUTPUTS_DIRECTORY = "outputs"
MONITOR_DIRECTORY = "monitor"


@dataclass(frozen=True)
class RunMetadata:
    """The summary of a run, available as ``run.facts``.

    Attributes
    ----------
    method, seed
        The arguments of `score`.
    origin
        The model's class count, class names, weights hash and kind of output.
    ranked, failed
        Row counts. Their sum is the size of the pool.
    skipped
        The number of files that are not inputs.
    findings
        What the method reported about the pool.
    """

    method: str
    seed: int
    origin: ModelMetadata
    ranked: int
    failed: int
    skipped: int
    findings: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class PoolReference:
    """The outputs that a run was scored from. `paths` is empty if they are inside the run."""

    paths: tuple[str, ...]
    row_count: int
    fingerprint: str
    columns: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class MonitorReference:
    """The monitor that a run was scored with. `path` is None if it is inside the run."""

    path: str | None
    fingerprint: str
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)


@dataclass(frozen=True)
class RunFiles:
    """The files that a run consists of or refers to.

    Attributes
    ----------
    location
        Where the run was written, from which the paths are resolved after a move.
    pool_version
        The number of rescorings in which inputs arrived.
    has_lineage
        Whether ``LINEAGE_FILE`` overrides the rows' default input keys or pool versions.
    format_1_identity
        The digests of the run's last ranking in format 1, which its older records refer to.
    """

    pool: PoolReference
    monitor: MonitorReference | None
    ranking_files: tuple[str, ...]
    format_version: int = FORMAT_VERSION
    location: str | None = None
    run_id: str | None = None
    pool_version: int = 0
    has_lineage: bool = False
    format_1_identity: dict[str, Any] | None = None

    def find_relocation(self, directory: Location) -> Relocation:
        """Return how the run has moved, now that it is in `directory`."""
        if self.format_version > 1:
            return Relocation.create(self.location, directory)
        paths = [*self.pool.paths, self.monitor and self.monitor.path]
        if not any(paths):
            table = next(self.open_ranking(directory).iter_tables(["uri"]))
            paths = table["uri"][:1].cast("string").to_pylist() if table.num_columns else []
        return Relocation.infer(directory, next(filter(None, paths), None))  # type: ignore[arg-type]

    def open_ranking(self, directory: Location) -> RankingFiles:
        """Return the ranking of the run in `directory`."""
        files = [directory / name for name in self.ranking_files]
        return RankingFiles(files, has_checksums=self.format_version > 1)


RUN_METADATA = Schema(
    RunMetadata,
    Key("method", "method", STRING),
    Key("seed", "seed", INTEGER),
    Key("origin", "origin", MODEL_METADATA),
    Key("ranked", "ranked", COUNT),
    Key("failed", "failed", COUNT),
    Key("skipped", "skipped", COUNT),
    Key("findings", "findings", mapping_of(ANY)),
)
POOL_REFERENCE = Schema(
    PoolReference,
    Key("paths", "paths", tuple_of(STRING)),
    Key("rows", "row_count", COUNT),
    Key("columns", "columns", mapping_of(STRING), optional=True),
    Key("fingerprint", "fingerprint", STRING),
)
MONITOR_REFERENCE = Schema(
    MonitorReference,
    Key("path", "path", STRING, nullable=True),
    Key("settings", "settings", mapping_of(mapping_of(ANY)), optional=True),
    Key("fingerprint", "fingerprint", STRING),
)
RUN_FILES = Schema(
    RunFiles,
    Key("data", "pool", POOL_REFERENCE),
    Key("monitor", "monitor", MONITOR_REFERENCE, nullable=True),
    Key("ranking_files", "ranking_files", tuple_of(STRING) | {"min_length": 1}),
    Key("format", "format_version", COUNT),
    Key("location", "location", STRING, optional=True),
    Key("run_id", "run_id", STRING, optional=True),
    Key("pool_version", "pool_version", COUNT, optional=True),
    Key("lineage", "has_lineage", BOOLEAN, optional=True),
    Key("format_1_pool", "format_1_identity", mapping_of(ANY), optional=True),
)


def read_run_manifest(directory: Location) -> tuple[RunMetadata, RunFiles]:
    """Read and validate the manifest of the finished run in `directory`."""
    facts, files = load_manifest(directory, MANIFEST_KIND, RUN_METADATA, RUN_FILES)
    origin = Relocation.create(files.location, directory).resolve_metadata(facts.origin)
    return replace(facts, origin=origin), files


def write_run_manifest(directory: Location, facts: RunMetadata, files: RunFiles) -> None:
    """Mark the run in `directory` as finished."""
    write_manifest(directory, MANIFEST_KIND, RUN_METADATA.dump(facts) | RUN_FILES.dump(files))
