"""Time `tipray report` on a large run of synthetic logits."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import tipray
from benchmarks.support.directories import create_scratch_directory, get_data_path
from benchmarks.support.synthetic_data import make_synthetic_logits
from benchmarks.support.timing import time_tipray

ROW_GROUP_SIZE = 10_000
ID_PREFIX = "image-"


def write_pool(path: Path, row_count: int, class_count: int, image_paths: list[str]) -> np.ndarray:
    """Write logits whose rows each point to one of `image_paths`, and return their labels."""
    rng, label_chunks = np.random.default_rng(1), []
    logits_type = pa.list_(pa.float32(), class_count)
    schema = pa.schema({"id": pa.string(), "path": pa.string(), "logits": logits_type})
    with pq.ParquetWriter(path, schema, use_dictionary=False, compression=None) as writer:
        for start in range(0, row_count, ROW_GROUP_SIZE):
            rows = range(start, min(start + ROW_GROUP_SIZE, row_count))
            logits, labels = make_synthetic_logits(len(rows), class_count, start + 1)
            columns = {
                "id": [f"{ID_PREFIX}{row:08}" for row in rows],
                "path": rng.choice(image_paths, len(rows)),
                "logits": pa.FixedSizeListArray.from_arrays(logits.ravel(), class_count),
            }
            writer.write_table(pa.table(columns, schema))
            label_chunks.append(labels)
    return np.concatenate(label_chunks)


def time_report(*, rows: int = 1_000_000, classes: int = 10, method: str = "auto") -> None:
    """Print the time and the size of a report, for a run with 500 labels and 300 pending.

    Parameters
    ----------
    rows
        The size of the pool. Each row points to an image in DATA/imagenet.
    classes
        The number of classes.
    method
        The method to score with.
    """
    image_paths = sorted(map(str, get_data_path("imagenet").rglob("*.JPEG")))
    with create_scratch_directory() as directory:
        logits, labels = make_synthetic_logits(20_000, classes)
        validation = tipray.Outputs(logits, labels=labels)
        # The report reads no boxes, and one a class is the quickest to fit.
        monitor = tipray.fit(validation=validation, correct_clusters=1, error_clusters=1)
        labels = write_pool(directory / "pool.parquet", rows, classes, image_paths)
        run = tipray.score(
            directory / "pool.parquet", monitor, method=method, out=directory / "run"
        )
        ids = run.select(500, goal="accuracy")
        run.add_labels(ids, labels[[int(row_id.removeprefix(ID_PREFIX)) for row_id in ids]])
        run.select(300, goal="accuracy")
        seconds = time_tipray("report", directory / "run").seconds
        size = (directory / "run" / "report.html").stat().st_size
    print(f"{rows:,} x {classes:,}, {method}: {seconds:.1f} s, {size / 1e6:.1f} MB")
