"""What the page's script needs to match the browser's stored labels with the run's."""

from typing import Any

import numpy as np

from tipray.core.fingerprint import compute_fingerprint
from tipray.data.classes import NO_CLASS, ClassVocabulary
from tipray.labelling.label_files import escape_cell
from tipray.report.galleries import SAMPLE, GalleryRows, format_input_key
from tipray.runs.lineage import INPUT_KEY_COLUMN
from tipray.store.records import LABELS_DIRECTORY

MAX_HISTORY_ROWS = 30_000  # 700 kB


def build_label_state(rows: GalleryRows, vocabulary: ClassVocabulary) -> dict[str, Any]:
    """Return JSON values for ``labels.js``.

    ``revision`` counts the run's label records. ``history`` has the keys and labels of the latest
    records, as many as fit in ``MAX_HISTORY_ROWS``. From it the script can tell whether a stored
    label was imported, and whether the run has a newer one.
    """
    run, label_index = rows.run, rows.label_index
    omitted_sample = np.isin(label_index.rank_indices, rows.blind_ranks[len(rows.tables[SAMPLE]) :])
    records = run.records.read(LABELS_DIRECTORY)
    history, row_count = [], 0
    for record in reversed(records):
        if (row_count := row_count + len(record.table)) > MAX_HISTORY_ROWS:
            break
        keys = list(map(format_input_key, record.table[INPUT_KEY_COLUMN].to_pylist()))
        history.append({"keys": keys, "labels": record.table["label"].to_pylist()})
    indices = (*range(vocabulary.class_count), NO_CLASS)
    return {
        "runId": run.run_id,
        "inputs": label_index.pool_identity["inputs"],
        "classes": [
            vocabulary.class_count,
            vocabulary.names and compute_fingerprint(vocabulary.names),
        ],
        "cells": [escape_cell(vocabulary.format_label(index)) for index in indices],
        "omittedSampleKeys": list(
            map(
                format_input_key, label_index.input_keys[omitted_sample][:MAX_HISTORY_ROWS].tolist()
            )
        ),
        "revision": len(records),
        "history": history[::-1],
    }
