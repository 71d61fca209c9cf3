"""Read label files, and write the templates that annotators fill in."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from unicodedata import normalize
from xml.etree import ElementTree

import pyarrow as pa

from tipray.core.errors import TiprayError
from tipray.data.classes import normalize_class_name
from tipray.data.columns import (
    LABEL_SYNONYMS,
    TIPRAY_ID_COLUMN,
    is_scalar_type,
    is_text_type,
    normalize_column_name,
)
from tipray.data.content_hash import HASH_OF_INPUTS
from tipray.data.ids import as_arrow_array, as_arrow_table
from tipray.data.modality_names import TEXT_COLUMN
from tipray.data.outputs import as_labels
from tipray.filesystem.location import Location, PathLike, wrap_read_errors
from tipray.labelling import label_studio
from tipray.readers import file_kinds
from tipray.readers.arrays import read_full_array, read_named_arrays, resolve_array_roles
from tipray.readers.roles import (
    ColumnRoles,
    ReadOptions,
    extract_labels,
    infer_one_hot_labels,
    infer_path_role,
    mask_unlabelled,
    read_label_names,
    resolve_roles,
)
from tipray.readers.table_files import get_stated_names, select_text_columns
from tipray.readers.tables import open_parquet
from tipray.readers.text_tables import read_text_table
from tipray.runs.stored_run import StoredRun
from tipray.store.manifest import write_table

QUOTE = "'"
FORMULA_PREFIXES = ("=", "+", "-", "@")
WORKBOOK_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers")
_KEY_NAME_PATTERN = re.compile(r"(image|img|sample|example|file|photo)_?(id|name)|id_code|u?uid")


@dataclass(frozen=True)
class LabelTable:
    """Ids and labels as they were given.

    Attributes
    ----------
    line_numbers
        The line of each row, if the source is a text file.
    id_column, is_id_stated
        The table's column that `ids` came from, and whether the `columns` parameter named it.
    paths
        The file names, if the table has them beside its ids.
    label_names
        The name of each integer label, for a Hugging Face ``ClassLabel``.
    """

    ids: pa.Array
    labels: pa.Array
    source: str
    line_numbers: Sequence[int] | None = None
    id_column: str | None = None
    is_id_stated: bool = False
    paths: pa.Array | None = None
    label_names: tuple[str, ...] | None = None

    @classmethod
    def from_table(
        cls, table: pa.Table, roles: ColumnRoles, line_numbers: Sequence[int] | None = None
    ) -> LabelTable:
        id_column = roles.get("id") or roles.get("path")
        if id_column is None or "label" not in roles:
            missing_roles = ["id"] * (id_column is None) + ["label"] * ("label" not in roles)
            problem = "needs columns with the roles id and label"
            raise roles.create_error(problem, **dict.fromkeys(missing_roles, "NAME"))
        label_names = read_label_names(table.schema, roles["label"])
        has_paths = "id" in roles and "path" in roles and is_text_type(table[roles["path"]].type)
        return cls(
            as_arrow_array(table[id_column], "ids"),
            mask_unlabelled(extract_labels(table, roles.columns["label"]), label_names),
            roles.source,
            line_numbers,
            id_column,
            "id" in roles.stated,
            as_arrow_array(table[roles["path"]], "paths") if has_paths else None,
            label_names,
        )

    def format_position(self, row: int) -> str:
        return f"line {self.line_numbers[row]}" if self.line_numbers else f"row {row + 1}"

    def create_row_error(self, row: int, problem: object) -> TiprayError:
        return TiprayError(f"{self.source}, {self.format_position(row)}: {problem}")


def resolve_label_roles(table: pa.Table, source: str, options: ReadOptions) -> ColumnRoles:
    """Find the key and the label columns of `table`."""
    roles = resolve_roles(table.column_names, source, options.columns)
    if "id" not in roles.stated and label_studio.has_task_ids(table.column_names):
        roles.columns.pop("id", None)
        infer_path_role(roles, table, is_required=True)
        if "path" not in roles:
            problem = f"is a Label Studio export without {TIPRAY_ID_COLUMN}, whose id counts tasks"
            raise roles.create_error(problem, id="NAME")
    if "path" in roles and not is_scalar_type(table[roles["path"]].type):
        del roles.columns["path"]
    if roles.is_open("label"):
        synonyms = [name for name in roles.names if normalize_column_name(name) in LABEL_SYNONYMS]
        # `class_id` beside `class_name` is one label, but `target` beside `category` is two.
        if len({normalize_column_name(name).partition("_")[0] for name in synonyms}) == 1:
            roles.columns["label"] = (max(synonyms, key=lambda name: "name" in name.lower()),)
    if roles.is_open("id"):
        names = roles.get_unassigned_names()
        keys = [name for name in names if _KEY_NAME_PATTERN.fullmatch(normalize_column_name(name))]
        if len(keys) == 1 and "path" not in roles:
            roles.columns["id"] = (keys[0],)
    infer_path_role(roles, table, is_required="id" not in roles)
    infer_one_hot_labels(roles, table, options.class_names)
    names = roles.get_unassigned_names()
    if len(names) == 1 and "label" in roles and roles.is_open("id") and "path" not in roles:
        column_type = table[names[0]].type
        if is_text_type(column_type) or pa.types.is_integer(column_type):
            roles.columns["id"] = (names[0],)
    elif len(names) == 1 and roles.is_open("label") and is_text_type(table[names[0]].type):
        values = set(map(normalize_class_name, table[names[0]].unique().drop_null().to_pylist()))
        if values and values <= set(map(normalize_class_name, options.class_names or ())):
            roles.columns["label"] = (names[0],)
    return roles


def read_label_frame(frame: Any, options: ReadOptions) -> tuple[pa.Table, ColumnRoles]:
    """Return a data frame of labels as a table, and its roles."""
    table = as_arrow_table(frame)
    roles = resolve_label_roles(table, "the labels", options)
    index_name = getattr(getattr(frame, "index", None), "name", None)
    if index_name is not None and roles.get("id") == "id" and "id" not in frame.columns:
        roles.columns["id"] = (str(index_name),)  # its own name decides what it is joined to
    return table, roles


def read_label_file(path: PathLike | Location, options: ReadOptions) -> LabelTable:
    """Read a file with a key column and a label column."""
    return LabelTable.from_table(*read_label_columns(Location.parse(path), options))


def read_label_columns(
    location: Location, options: ReadOptions
) -> tuple[pa.Table, ColumnRoles, Sequence[int] | None]:
    """Return the table in a label file, its roles and, for a text file, its line numbers."""
    source, kind = str(location), file_kinds.get_file_kind(location.path)
    if location.suffix in WORKBOOK_SUFFIXES:
        raise TiprayError(f"{location} is a workbook: save it as CSV")
    if kind == file_kinds.PARQUET:
        with wrap_read_errors(location, "Parquet"), location.open() as file:
            table = open_parquet(file).read()
        return table, resolve_label_roles(table, source, options), None
    if kind == file_kinds.ARRAYS:
        table = _read_label_arrays(location, options.columns)
    elif location.suffix == ".xml":
        table = _read_cvat_tags(location)
    elif location.suffix == label_studio.FILE_SUFFIX and not options.columns:
        table = label_studio.read_annotations(location)
    else:
        text = read_text_table(location, [*get_stated_names(options), *LABEL_SYNONYMS])
        if not text.has_header and not options.columns and text.texts.num_columns in (1, 2):
            text = text.rename_columns(["id", "label"][-text.texts.num_columns :])
        roles = resolve_label_roles(text.typed, source, options)
        return select_text_columns(text, roles), roles, text.line_numbers
    return table, resolve_label_roles(table, source, ReadOptions()), None


def _read_label_arrays(location: Location, columns: Mapping[str, str]) -> pa.Table:
    arrays = read_named_arrays(location)
    roles = resolve_array_roles(arrays, str(location), columns)
    names = {role: roles[role] for role in ("id", "label") if role in roles}
    if not roles.columns and len(arrays) == 1:
        names = {"label": next(iter(arrays))}
    with wrap_read_errors(location, "labels"):
        return pa.table(
            {role: as_labels(read_full_array(arrays[name])) for role, name in names.items()}
        )


def _read_cvat_tags(location: Location) -> pa.Table:
    with wrap_read_errors(location, "a CVAT XML export"):
        images = ElementTree.fromstring(location.read_bytes()).findall("image")
        rows = [
            {"path": image.attrib["name"], "label": tag.attrib["label"]}
            for image in images
            for tag in image.findall("tag")
        ]
    if not rows:
        raise TiprayError(f"expected images with tags in {location}, as in a CVAT XML export")
    return pa.Table.from_pylist(rows)


def escape_cell(value: Any) -> Any:
    """Return text that a spreadsheet will neither run as a formula nor trim."""
    if not isinstance(value, str):
        return value
    if value != value.strip() or not value:
        return QUOTE + value + QUOTE
    if not value.startswith((*FORMULA_PREFIXES, QUOTE)):
        return value
    # A trailing quote is always an escape, so that no two values share a cell.
    return QUOTE + value + QUOTE * value.endswith(QUOTE)


def list_unescaped_candidates(cell: str) -> list[str]:
    """Return the ids that a cell may denote, likeliest first."""
    texts = [cell]
    if cell.startswith(QUOTE):
        texts = [cell[1:-1]] * (escape_cell(cell[1:-1]) == cell) + [cell[1:], cell]
    # macOS file names are in Unicode form NFD, and editors convert them to NFC.
    return texts + [normalize(form, text) for text in texts for form in ("NFC", "NFD")]


def check_output_file(out: PathLike | None, overwrite: bool) -> Location | None:
    target = None if out is None else Location.parse(out)
    if target and target.is_directory():
        raise TiprayError(f"{target} is a directory: name a CSV file")
    if target and target.suffix in WORKBOOK_SUFFIXES:
        raise TiprayError(f"tipray writes CSV or Parquet, not {target.suffix}")
    if target and target.is_file() and not overwrite:
        raise TiprayError(
            f"{target} exists, and may hold labels: pass `overwrite=True` to replace it"
        )
    return target


def get_template_columns(run: StoredRun) -> list[str]:
    """Return the columns that show an annotator the input. A caption is not an image's input."""
    names = [name for name in ("uri", TEXT_COLUMN) if name in run.columns]
    return ["id", *(names[:1] if run.facts.origin.hash_source == HASH_OF_INPUTS else names)]


def write_label_template(target: Location | None, batch: pa.Table, labels: Any = None) -> None:
    """Write ``id``, ``uri`` or ``text``, and ``label``: nothing that could bias the annotator."""
    if target is None:
        return
    empty = pa.nulls(len(batch), pa.string())
    inputs = {name: batch[name] for name in ("uri", TEXT_COLUMN) if name in batch.column_names}
    labels = empty if labels is None else labels
    table = pa.table({"id": batch["id"], **(inputs or {"uri": empty}), "label": labels})
    if target.suffix == ".parquet":
        write_table(target, table)
        return
    rows = zip(*(map(escape_cell, column.to_pylist()) for column in table.columns), strict=True)
    write_csv(target, [table.column_names, *rows])


def write_csv(target: Location, rows: Iterable[Sequence[Any]]) -> None:
    text = io.StringIO()
    separator = "\t" if target.suffix == ".tsv" else ","
    csv.writer(text, delimiter=separator).writerows(rows)
    content = text.getvalue()
    # Excel needs a byte-order mark to read UTF-8. It breaks some scripts, so ASCII has none.
    target.write_bytes(content.encode("ascii" if content.isascii() else "utf-8-sig"))
