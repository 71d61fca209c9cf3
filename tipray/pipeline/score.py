"""The stages of `score`: obtaining a pool's outputs, and scoring them."""

from contextlib import suppress
from dataclasses import dataclass, replace

from tipray.core.concurrency import Mapper, map_in_threads
from tipray.core.errors import TiprayError
from tipray.core.fingerprint import compute_fingerprint
from tipray.core.logging import get_logger
from tipray.core.options import Evidence, ModelSpec
from tipray.data.model_metadata import ModelMetadata
from tipray.data.pool import Pool
from tipray.kernels.devices import has_cupy
from tipray.models.model import Model, ModelLike, as_spec, with_class_names
from tipray.pipeline.device_scoring import choose_device_mapper
from tipray.pipeline.evidence_options import resolve_pool_evidence
from tipray.pipeline.inline_scoring import InlineScoring
from tipray.pipeline.rank import ScoredShard, ScoringTask, score_shards
from tipray.pipeline.stored_opinion import check_no_opinion_directory
from tipray.pipeline.workspace import Workspace
from tipray.ranking.method import AdaptiveScorer, Scorer, adapt_scorer
from tipray.readers.input_pool import InputPool
from tipray.store.monitor import Monitor
from tipray.store.outputs import read_outputs_manifest
from tipray.store.outputs_writer import PendingOutputs, save_pool
from tipray.store.run_manifest import OUTPUTS_DIRECTORY

logger = get_logger(__name__)


@dataclass(frozen=True)
class ScoredPool:
    """The `results` of `scorer` on `pool`, with the `mapper` that suits the pool's size.

    `outputs` holds the pool if it must be stored in the run.
    """

    pool: Pool
    scorer: Scorer
    results: list[ScoredShard]
    mapper: Mapper
    outputs: PendingOutputs | None


def score_saved_outputs(
    workspace: Workspace, pool: Pool, task: ScoringTask, monitor: Monitor | None, model: ModelLike
) -> ScoredPool:
    """Score `pool`, and save it if it is in memory and the run is not."""
    origin = _merge_monitor_metadata(with_class_names(pool.origin, model), monitor, pool.name)
    pool.check_unique_ids()
    workspace.lock_output_directory()
    mapper = workspace.executor.map
    device_mapper = choose_device_mapper(pool, task.scorer, workspace.executor)
    scored = _score_pool(replace(pool, origin=origin), task, mapper, device_mapper)
    if workspace.output_directory is None or pool.paths:
        return scored
    return replace(scored, outputs=save_pool(pool, workspace.output_directory / OUTPUTS_DIRECTORY))


def score_inputs(
    workspace: Workspace,
    inputs: InputPool,
    task: ScoringTask,
    monitor: Monitor | None,
    model: ModelLike,
    evidence: Evidence | None,
) -> ScoredPool:
    """Run `model` on `inputs`, and score its outputs."""
    from tipray.modalities.registry import resolve_second_opinion  # loads torch
    from tipray.pipeline.infer import Inference
    from tipray.pipeline.update import infer_or_update

    if monitor:
        model = resolve_model(model, monitor.origin.spec, "the monitor")
    check_no_opinion_directory(evidence or Evidence())
    evidence = evidence and resolve_second_opinion(evidence, inputs.modality)
    evidence = resolve_pool_evidence(
        evidence, monitor, task.scorer, _read_stored_evidence(workspace), is_update=workspace.update
    )
    inference = Inference(model, evidence, workspace.executor, inputs)
    origin = _merge_monitor_metadata(inference.origin, monitor, "the model")
    workspace.lock_output_directory()
    scoring = InlineScoring(task, inference.origin) if workspace.output_directory else None
    directory = workspace.get_writable_directory() / OUTPUTS_DIRECTORY
    outputs = infer_or_update(workspace, inference, inputs, directory, scoring)
    pool = replace(outputs.open_pool(), origin=origin, name=inputs.name, paths=())
    device_mapper = map_in_threads if inference.is_on_local_gpu and has_cupy() else None
    adapted_task = scoring.get_task(device_mapper is not None) if scoring else None
    mapper = workspace.get_mapper(pool)
    scored = _score_pool(pool, adapted_task or task, mapper, device_mapper, bool(adapted_task))
    return replace(scored, outputs=outputs)


def resolve_model(model: ModelLike, recorded_spec: ModelSpec, source_name: str) -> ModelLike:
    """Return `model` if it names a model, or else `recorded_spec` with the options of `model`."""
    if isinstance(model, Model) or as_spec(model).model or not recorded_spec.model:
        return model
    logger.info(f"Using the model of {source_name}, {recorded_spec.model}.")
    options = {name: value for name, value in vars(as_spec(model)).items() if value is not None}
    return replace(recorded_spec, **options)


def _score_pool(
    pool: Pool,
    task: ScoringTask,
    mapper: Mapper,
    device_mapper: Mapper | None,
    is_adapted: bool = False,
) -> ScoredPool:
    if not is_adapted and isinstance(task.scorer, AdaptiveScorer):
        task = replace(
            task,
            scorer=adapt_scorer(task.scorer, pool, on_device=device_mapper is map_in_threads),
            fingerprint=compute_fingerprint(task.fingerprint, pool.fingerprint),
        )
    task = replace(task, on_device=device_mapper is not None)
    results = score_shards(pool, task, device_mapper or mapper)
    return ScoredPool(pool, task.scorer, results, mapper, None)


def _merge_monitor_metadata(
    origin: ModelMetadata, monitor: Monitor | None, name: str
) -> ModelMetadata:
    return origin if monitor is None else origin.merge(monitor.origin, name, "the monitor")


def _read_stored_evidence(workspace: Workspace) -> Evidence | None:
    """Return the evidence options of the finished outputs in the run, if it has any."""
    if workspace.output_directory:
        with suppress(TiprayError):
            directory = workspace.output_directory / OUTPUTS_DIRECTORY
            return read_outputs_manifest(directory).origin.evidence
    return None
