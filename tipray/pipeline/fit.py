"""The stages that `fit` and `sweep` share: reading labelled data and building a monitor."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tipray.core.options import BoxOptions, Evidence
from tipray.data.model_metadata import ModelMetadata
from tipray.data.pool import Pool
from tipray.kernels import BoxTables
from tipray.models.model import ModelLike, with_class_names
from tipray.pipeline.evidence_options import resolve_split_evidence
from tipray.pipeline.labelled_pool import LabelledPool
from tipray.pipeline.stored_opinion import join_stored_opinion
from tipray.pipeline.workspace import Workspace
from tipray.readers.class_files import resolve_spec_classes
from tipray.readers.ground_truth import create_missing_labels_error, iter_directory_names
from tipray.readers.input_pool import InputPool
from tipray.store.monitor import Monitor


def read_labelled_splits(
    workspace: Workspace,
    sources: dict[str, Any],
    model: ModelLike,
    evidence: Evidence | None,
    limit: int | None,
    check_accuracy: bool,
    columns: Mapping[str, str] | None = None,
) -> tuple[ModelMetadata, dict[str, LabelledPool]]:
    """Read the `sources` that are not None. Return their common model metadata and the splits."""
    model = resolve_spec_classes(model, columns)
    pools = _load_split_outputs(workspace, sources, model, evidence or Evidence(), limit, columns)
    splits, class_names = {}, None
    for split, pool in pools.items():
        # Class names inferred from one split apply to the next, which may lack some classes.
        if class_names and not pool.origin.classes and len(class_names) == pool.origin.class_count:
            pool = replace(pool, origin=replace(pool.origin, classes=class_names))
        splits[split] = LabelledPool.from_pool(pool, check_accuracy, workspace.get_mapper(pool))
        class_names = splits[split].pool.origin.classes
    first_split = next(iter(splits))
    origin = splits[first_split].pool.origin
    for split, data in splits.items():
        first_name = "the training data" if first_split == "train" else f"the {first_split} data"
        origin = origin.merge(data.pool.origin, first_name, f"the {split} data")
    if {"train", "validation"} <= splits.keys():
        splits["validation"] = splits["validation"].exclude_rows_of(splits["train"])
    return origin, splits


def build_monitor(
    origin: ModelMetadata, options: BoxOptions, boxes: BoxTables, splits: dict[str, LabelledPool]
) -> Monitor:
    """Create a monitor from `boxes` and a reference sample of each of `splits`."""
    samples = {split: data.draw_reference_sample(options.seed) for split, data in splits.items()}
    counts = {split: data.count_rows_and_errors() for split, data in splits.items()}
    hashes = {split: data.get_labelled_hashes() for split, data in splits.items()}
    return Monitor.build(origin, options, boxes, samples, counts, hashes)


def _load_split_outputs(
    workspace: Workspace,
    sources: dict[str, Any],
    model: ModelLike,
    evidence: Evidence,
    limit: int | None,
    columns: Mapping[str, str] | None,
) -> dict[str, Pool]:
    """Return each split's outputs. All sources are opened and validated before any inference."""
    opened_pools: dict[str, Pool | InputPool] = {}
    origin = None
    for split, data in sources.items():
        if data is not None:
            pool = opened_pools[split] = workspace.open_data(
                data, model, origin, columns=columns, limit=limit
            )
            if isinstance(pool, Pool):
                origin = pool.origin
            else:
                _check_has_labels(pool)
    pools, inference = {}, None
    for split, pool in opened_pools.items():
        if isinstance(pool, InputPool):
            from tipray.pipeline.infer import Inference

            options = resolve_split_evidence(evidence, split)
            # Batch-norm statistics are estimated on each split, as they are on each pool.
            if not inference or inference.origin.evidence != options or options.adapt_batch_norm:
                inference = Inference(model, options, workspace.executor, pool)
            workspace.lock_output_directory()
            outputs = inference.run(pool, workspace.get_writable_directory() / split).commit()
            origin = replace(outputs.origin, evidence=evidence)
            pools[split] = replace(outputs, origin=origin, name=pool.name)
        else:
            name = pool.name if pool.paths else f"the {split} data"
            pool = replace(pool, origin=with_class_names(pool.origin, model), name=name)
            pools[split] = join_stored_opinion(pool, evidence) if split == "validation" else pool
    return pools


def _check_has_labels(pool: InputPool) -> None:
    listing = pool.listing
    if (
        listing is not None
        and "label" not in listing.column_names
        and not list(iter_directory_names(listing["id"]))
    ):
        raise create_missing_labels_error(pool.name)
