"""The blocks of a ``ray.data.Dataset``, as references into Ray's object store."""

from typing import Any

import pyarrow as pa
import ray


def materialize_blocks(dataset: Any) -> list[tuple[Any, int]]:
    """Execute `dataset` in order, and return each non-empty block's reference and row count."""
    ordered = ray.data.Dataset.copy(dataset, _deep_copy=True)
    ordered.context.execution_options.preserve_order = True
    return [
        (reference, metadata.num_rows)
        for bundle in ordered.materialize().iter_internal_ref_bundles()
        for reference, metadata in zip(bundle.block_refs, bundle.metadata, strict=True)
        if metadata.num_rows
    ]


def fetch_block_table(reference: Any) -> pa.Table:
    return ray.data.block.BlockAccessor.for_block(ray.get(reference)).to_arrow()
