"""Write tasks for Label Studio, and read the annotations that it exports."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any
from xml.etree import ElementTree

import pyarrow as pa

from tipray.core.errors import TiprayError
from tipray.core.logging import get_logger
from tipray.data.classes import NO_CLASS, ClassVocabulary
from tipray.data.columns import TIPRAY_ID_COLUMN, find_text_column
from tipray.filesystem.location import Location, wrap_read_errors
from tipray.labelling.label_index import LabelIndex
from tipray.modalities.image.thumbnails import create_thumbnails
from tipray.readers.text_tables import convert_records, parse_json_records, read_text
from tipray.runs.stored_run import StoredRun

logger = get_logger(__name__)

FILE_SUFFIX = ".json"
MAX_TOTAL_IMAGE_BYTES = 150_000_000  # Label Studio imports files of up to 200 MB
MAX_IMAGE_SIDE = 1024
MAX_INLINE_CHOICES = 30
_EXPORT_COLUMNS = frozenset(("annotation_id", "annotator", "lead_time"))
_NON_XML_PATTERN = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def write_tasks(run: StoredRun, ids: pa.ChunkedArray, target: Location) -> None:
    """Write one task per id, with its image and no prediction, and the interface beside them."""
    label_index = LabelIndex.from_run(run, extra_ids=ids, columns=run.columns)
    table = label_index.table.take(label_index.find_ids(ids))
    rows, text = table.to_pylist(), find_text_column(table)
    uris = {row["row"]: row["uri"] for row in rows if row.get("uri")}
    thumbnails = create_thumbnails(uris, MAX_TOTAL_IMAGE_BYTES, MAX_IMAGE_SIDE)
    # Ids are text, because JavaScript would round a 19-digit number.
    tasks = [{TIPRAY_ID_COLUMN: str(row["id"])} for row in rows]
    for task, row in zip(tasks, rows, strict=True):
        if uris:
            task["image"] = thumbnails.get(row["row"], {}).get("image", "")
        if text or not uris:
            task["text"] = (text and row[text]) or task[TIPRAY_ID_COLUMN]
    if missing_count := sum(task.get("image") == "" for task in tasks):
        logger.warning(f"{missing_count:,} of the tasks have no image, as it could not be read.")
    origin = run.facts.origin
    interface = _build_interface_xml(ClassVocabulary(origin.class_count, origin.classes), tasks[0])
    get_interface_location(target).write_bytes(interface.encode())
    target.write_bytes(json.dumps([{"data": task} for task in tasks]).encode())


def get_interface_location(tasks: Location) -> Location:
    return tasks.parent / f"{tasks.name}.xml"


def _build_interface_xml(classes: ClassVocabulary, task: dict[str, str]) -> str:
    view = ElementTree.Element("View")
    field_names = [name for name in ("image", "text") if name in task]
    for name in field_names:
        ElementTree.SubElement(view, name.title(), name=name, value=f"${name}")
    layout = "inline" if classes.class_count <= MAX_INLINE_CHOICES else "select"
    choices = ElementTree.SubElement(
        view, "Choices", name="label", toName=field_names[0], choice="single", layout=layout
    )
    for index in (*range(classes.class_count), NO_CLASS):
        ElementTree.SubElement(choices, "Choice", value=_format_choice(classes, index))
    ElementTree.indent(view)
    return ElementTree.tostring(view, "unicode") + "\n"


def _format_choice(classes: ClassVocabulary, index: int) -> str:
    """Return a label for `index` that is valid in XML, and encodes back to `index`."""
    label = classes.format_label(index)
    # Label Studio reads a dollar sign as a field of the task.
    return str(index) if _NON_XML_PATTERN.search(label) else label.replace("$", "\uff04")


def has_task_ids(column_names: Sequence[str]) -> bool:
    """Return whether these are the columns of an export whose only id is the task counter."""
    return len(_EXPORT_COLUMNS.intersection(column_names)) > 1 and (
        TIPRAY_ID_COLUMN not in column_names
    )


def read_annotations(location: Location) -> pa.Table:
    """Read ``id`` and ``label`` from an export in the format JSON or JSON-MIN.

    Other JSON records are returned as they are, if they have no ``id`` to mistake for a task's.
    """
    text = read_text(location)
    with wrap_read_errors(location, "an export from Label Studio"):
        tasks = parse_json_records(text)
        if not any(task.keys() & {"id", "data", TIPRAY_ID_COLUMN} for task in tasks):
            return convert_records(tasks)
        ids, labels = [], []
        for number, task in enumerate(tasks, 1):
            # A task's own `id` is Label Studio's counter, which could pass for a row number.
            if (task_id := task.get("data", task).get(TIPRAY_ID_COLUMN)) is None:
                raise TiprayError(
                    f"task {number} of {location} has no {TIPRAY_ID_COLUMN}. If the file is not "
                    "from Label Studio, set `columns={'id': 'id'}`"
                )
            task_labels = list(_iter_task_labels(task)) or [""]
            ids += [str(task_id)] * len(task_labels)
            labels += task_labels
        return pa.table({"id": pa.array(ids, pa.string()), "label": pa.array(labels, pa.string())})


def _iter_task_labels(task: dict[str, Any]) -> Iterator[str]:
    if "data" not in task and (label := task.get("label")) is not None:
        yield from label["choices"] if isinstance(label, dict) else [str(label)]
    for annotation in task.get("annotations", ()):
        for result in () if annotation.get("was_cancelled") else annotation["result"]:
            if result["from_name"] == "label":
                yield from result["value"]["choices"]
