"""Export of a run's labels, for another run or for `fit`."""

import io

import numpy as np
import pyarrow as pa

from tipray.core.errors import TiprayError
from tipray.core.logging import get_logger
from tipray.data.classes import NO_CLASS, ClassVocabulary
from tipray.filesystem.location import Location, PathLike
from tipray.labelling import label_files
from tipray.labelling.label_index import LabelIndex
from tipray.runs.stored_run import StoredRun

logger = get_logger(__name__)


def read_run_labels(run: StoredRun) -> pa.Table:
    """Return ``id``, any ``uri``, ``row``, ``prediction`` and ``label``, in rank order."""
    label_index = LabelIndex.from_run(run, columns=label_files.get_template_columns(run))
    return label_index.table.append_column("label", pa.array(label_index.labels)).filter(
        label_index.is_labelled
    )


def export_labels(run: StoredRun, out: PathLike, *, overwrite: bool = False) -> int:
    """Write the labels to `out`, with their outputs if it is an ``.npz``. Return the row count."""
    target = label_files.check_output_file(out, overwrite)
    assert target is not None
    if target.suffix == ".json":
        raise TiprayError(
            f"expected a CSV, Parquet or .npz file for the labels, got {target}: "
            ".json is for Label Studio tasks"
        )
    table = read_run_labels(run)
    if not len(table):
        raise TiprayError("this run has no labels yet")
    if target.suffix == ".npz":
        return _export_outputs(run, table.filter(table["label"].to_numpy() != NO_CLASS), target)
    classes = ClassVocabulary(run.facts.origin.class_count, run.facts.origin.classes)
    labels = table["label"].to_pylist()
    label_texts = {label: classes.format_label(label) for label in set(labels)}
    label_files.write_label_template(target, table, [label_texts[label] for label in labels])
    return len(table)


def _export_outputs(run: StoredRun, table: pa.Table, target: Location) -> int:
    if not len(table):
        raise TiprayError(f"cannot write {target}: every label is 'none', and `fit` needs classes")
    outputs = run.pool.take(table["row"].to_numpy())
    kind, ids = run.facts.origin.kind, np.array(table["id"].to_pylist())
    values = outputs.logits if kind == "logits" else np.exp(outputs.logits)
    arrays = {kind: values, "labels": table["label"].to_numpy(), "ids": ids, **outputs.evidence}
    content = io.BytesIO()
    np.savez(content, **arrays)
    target.write_bytes(content.getvalue())
    logger.info(
        "These rows are not a uniform sample, so errors are overrepresented in them. Pass them to "
        "`fit` as `train=`: as `validation=` they would inflate its error rate."
    )
    return len(table)
