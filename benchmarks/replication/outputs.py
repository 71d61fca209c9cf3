"""Saved outputs with their labels, in memory."""

from pathlib import Path

import tipray
from tipray.data.batch import ALL_EVIDENCE, Batch
from tipray.pipeline.labelled_pool import LabelledPool
from tipray.readers.dispatch import open_data


def read_outputs(path: Path | str) -> Batch:
    """Read every row, with -1 as the label where no class fits."""
    pool = open_data(str(path))
    batch = Batch.concat(list(pool.iter_batches(ALL_EVIDENCE)))
    return batch.with_labels(
        LabelledPool.from_pool(pool, check_accuracy=False).labels[batch.row_indices]
    )


def as_outputs(batch: Batch, *, labelled: bool = False, layers: bool = False) -> tipray.Outputs:
    return tipray.Outputs(
        batch.logits,
        labels=batch.labels if labelled else None,
        features=batch.features,
        layers=batch.layers if layers else None,
    )
