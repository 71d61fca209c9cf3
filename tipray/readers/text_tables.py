"""Read delimited text and JSON Lines, as spreadsheets and scripts save them."""

import csv
import io
import itertools
import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from tipray.core.errors import TiprayError
from tipray.data.columns import POOL_ROLE_NAMES, normalize_column_name
from tipray.data.output_format import MAX_WIDTH
from tipray.filesystem.location import Location, wrap_read_errors
from tipray.readers.file_kinds import IMAGES, JSON, get_file_kind
from tipray.readers.input_roles import TEXT_COLUMN_NAMES
from tipray.readers.output_columns import CLASS_COLUMN_PATTERN
from tipray.readers.text_cells import is_number, parse_cells

ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252")
SEPARATORS = "\t;|,"  # the comma is last, because it may be a decimal mark or part of a name
MAX_ROWS_BEFORE_HEADER = 20
MAX_COLUMN_COUNT = MAX_WIDTH + 256
POOL_COLUMN_NAMES = frozenset(
    itertools.chain(*POOL_ROLE_NAMES.values(), ("image_id", "imageid", "image_name", "sample_id"))
)
_SAMPLE_ROW_COUNT = 60
_NO_SEPARATOR = "\x1f"
_PATH_LABEL_PATTERN = re.compile(r".+\.[A-Za-z]\w* +\d+\s*")  # as in ImageNet's val.txt
_SPACED_NUMBERS_PATTERN = re.compile(r"[-+.\deE]+( +[-+.\deE]+)+\s*")  # as numpy.savetxt writes
_TOTALS_PATTERN = re.compile(r"(?i)\s*(grand )?(totals?|sum):?\s*")
type Row = list[str]


@dataclass(frozen=True)
class TextTable:
    """A table from a text file. Without a header, its columns are named 0, 1 and so on.

    Attributes
    ----------
    texts
        Every cell as it was written, null where it is empty.
    typed
        The same cells as numbers or lists, in each column where that loses nothing.
    numeric
        As `typed`, but a column that is mostly numbers has null in its other cells.
    line_numbers
        The line of each row in the file, from 1.
    """

    texts: pa.Table
    typed: pa.Table
    numeric: pa.Table
    line_numbers: Sequence[int] | None
    has_header: bool = True

    def rename_columns(self, names: Sequence[str]) -> TextTable:
        tables = (table.rename_columns(names) for table in (self.texts, self.typed, self.numeric))
        return TextTable(*tables, self.line_numbers)  # type: ignore[call-arg]


def read_text(location: Location) -> str:
    """Return the decoded content of a text file."""
    with wrap_read_errors(location, "text"):
        return decode_text(location.read_bytes())


def decode_text(content: bytes) -> str:
    """Decode `content` from whichever of ``ENCODINGS`` it is in."""
    import chardet

    detected = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=ENCODINGS)
    return content.decode(detected["encoding"] or "utf-8")


def read_text_table(location: Location, stated_names: Collection[str] = ()) -> TextTable:
    """Read a delimited or JSON file. `stated_names` are column names that the user gave."""
    text = read_text(location)
    if text.lstrip().startswith("<"):
        raise TiprayError(f"expected a table in {location}, got XML or HTML: save it as CSV")
    if get_file_kind(location.path) == JSON:
        with wrap_read_errors(location, "JSON records"):
            table = convert_records(parse_json_records(text))
        return TextTable(table, table, table, None)
    with wrap_read_errors(location, "CSV"):
        return parse_text_table(
            text, str(location), POOL_COLUMN_NAMES.union(stated_names, TEXT_COLUMN_NAMES)
        )


def parse_json_records(text: str) -> Any:
    """Parse one JSON document, or JSON Lines as a list."""
    if not text.strip():
        return []
    document, end = json.JSONDecoder().raw_decode(text := text.strip())
    if end == len(text):
        return document
    return [json.loads(line) for line in re.split(r"[\r\n]+", text) if line.strip()]


def convert_records(records: Any) -> pa.Table:
    """Convert a list of records, or a mapping of columns, to a table."""
    if isinstance(records, dict) and records.keys() >= {"columns", "data"}:  # pandas' "split"
        records = [dict(zip(records["columns"], row, strict=True)) for row in records["data"]]
    if isinstance(records, dict) and all(isinstance(v, list | dict) for v in records.values()):
        return pa.table(
            {
                name: _convert_values(list(values.values()) if isinstance(values, dict) else values)
                for name, values in records.items()
            }
        )
    records = [records] if isinstance(records, dict) else records
    if not all(isinstance(record, dict) for record in records):
        raise ValueError("expected one object per row")
    names = dict.fromkeys(name for record in records for name in record)
    return pa.table(
        {str(name): _convert_values([record.get(name) for record in records]) for name in names}
    )


def _convert_values(values: list[Any]) -> pa.Array:
    try:
        return pa.array(values)
    except pa.ArrowException, OverflowError:  # mixed types, such as class indices and "none"
        return pa.array([None if value is None else str(value) for value in values], pa.string())


def parse_text_table(text: str, source: str, known_names: Collection[str]) -> TextTable:
    """Parse delimited `text`, dropping title rows, blank rows, padding and a row of totals."""
    csv.field_size_limit(2**31 - 1)  # a cell may hold a whole document, or an image
    known_names = {normalize_column_name(name) for name in known_names}
    text = text.removeprefix("# ")  # numpy.savetxt writes its header as a comment
    separator = _detect_separator(text, known_names)
    rows, line_numbers = _read_rows(text, separator, source)
    if rows and all(len(row) == 1 and _PATH_LABEL_PATTERN.fullmatch(row[0]) for row in rows):
        rows = [["path", "label"], *(row[0].rsplit(None, 1) for row in rows)]
        line_numbers.insert(0, 0)
    start, has_header = _find_header(rows[:_SAMPLE_ROW_COUNT], known_names)
    names = [str(index) for index in range(max(map(len, rows[start:]), default=0))]
    if has_header:
        names = [name.strip() for name in rows[start]]
    rows, line_numbers = rows[start + has_header :], line_numbers[start + has_header :]
    for row, line_number in zip(rows, line_numbers, strict=True):
        if len(row) > len(names) and "".join(row[len(names) :]).strip():
            raise TiprayError(
                f"line {line_number} of {source} has {len(row)} cells, but its header has "
                f"{len(names)}: put quotes around cells that contain {separator!r}"
            )
    may_end_with_totals = bool(rows) and any(map(_TOTALS_PATTERN.fullmatch, rows[-1]))
    tables = parse_cells(rows, names, separator != ",", may_end_with_totals, source)
    return TextTable(*tables, line_numbers[: len(tables[0])], has_header)


def _read_rows(
    text: str, separator: str, source: str, limit: int | None = None
) -> tuple[list[Row], list[int]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    rows, line_numbers = [], []
    for row in itertools.islice((row for row in reader if "".join(row).strip()), limit):
        if source and len(row) > MAX_COLUMN_COUNT:
            raise TiprayError(
                f"line {reader.line_num} of {source} has {len(row):,} columns, and the limit is "
                f"{MAX_WIDTH:,} classes"
            )
        rows.append(row)
        line_numbers.append(reader.line_num)
    return rows, line_numbers


def _detect_separator(text: str, known_names: Collection[str]) -> str:
    """Return the separator that exposes the most known names, else one that most rows have."""
    scores = {}
    for separator in SEPARATORS:
        rows, _ = _read_rows(text[: 1 << 20], separator, "", _SAMPLE_ROW_COUNT)
        split_rows = [row for row in rows if len(row) > 1]
        known_count = max((_count_known_names(row, known_names) for row in split_rows), default=0)
        # Title rows may lack the separator, but no row below them does.
        body = list(itertools.dropwhile(lambda row: len(row) == 1, rows))
        is_consistent = len(body) == len(split_rows) > len(rows) / 2
        scores[separator] = (known_count, is_consistent)
    best = max(scores, key=scores.__getitem__)
    lines = filter(str.strip, io.StringIO(text[: 1 << 22], newline=""))
    first_lines = list(itertools.islice(lines, 2)) or [""]
    is_single_column = normalize_column_name(first_lines[0].strip('"\r\n')) in known_names
    if scores[best][0] or (scores[best][1] and not is_single_column):
        return best
    is_spaced = any(_SPACED_NUMBERS_PATTERN.fullmatch(line.strip()) for line in first_lines)
    return " " if is_spaced else _NO_SEPARATOR


def _count_known_names(row: Row, known_names: Collection[str]) -> int:
    def is_known(cell: str) -> bool:
        if (match := CLASS_COLUMN_PATTERN.fullmatch(cell)) and not re.search(r"[./]", cell):
            return len(match[1]) > 1  # "p1" could be an id
        return normalize_column_name(cell) in known_names

    return sum(is_known(cell) for cell in row[:200] if len(cell) < 200)


def _find_header(rows: list[Row], known_names: Collection[str]) -> tuple[int, bool]:
    """Return the index of the first row below any titles, and whether that row is a header."""
    if not rows:
        return 0, False
    leading = rows[:MAX_ROWS_BEFORE_HEADER]
    known_counts = [_count_known_names(row, known_names) for row in leading]
    widths = [sum(bool(cell.strip()) for cell in row) for row in rows]
    best = known_counts.index(max(known_counts))
    # One known name may be a value, so it marks a header only below rows that can be titles.
    if known_counts[best] > 1 or (
        known_counts[best] and all(width < max(widths[best], 2) for width in widths[:best])
    ):
        return best, True
    is_title = [
        widths[index] == 1 and bool(row[0].strip()) and not _is_value(row[0])
        for index, row in enumerate(leading)
    ]
    start = is_title.index(False) if False in is_title and max(widths) > 1 else 0
    is_header = _differs_from_body(rows[start], rows[start + 1 :])
    # In an untitled file of ids and labels, a row with one cell is an id without a label.
    return (start if is_header or max(widths) > 2 else 0), is_header


def _is_value(cell: str) -> bool:
    return is_number(cell) or get_file_kind(cell.strip()) == IMAGES or cell.strip()[:1] == "["


def _holds_values(cells: list[str]) -> bool:
    """Return whether a column is numbers, lists or paths. Ids may mix integers and text."""
    cells = [cell.strip() for cell in cells if cell.strip()]
    if all(map(_is_value, cells)):
        return bool(cells)
    return 2 * sum(_is_value(cell) and not cell.isdecimal() for cell in cells) > len(cells)


def _differs_from_body(first: Row, body: list[Row]) -> bool:
    """Return whether `first` names the columns of `body`, judging by the types of the cells."""
    first, body = first[:200], [row[:200] for row in body]
    columns = list(zip(first, *(row for row in body if len(row) >= len(first)), strict=False))
    if any(name in cells for name, *cells in columns if name.strip() and not _is_value(name)):
        return False
    typed = [
        (name.strip(), cells) for name, *cells in columns if name.strip() and _holds_values(cells)
    ]
    if typed and not any(_is_value(name) or "/" in name for name, _ in typed):
        return True
    # Classes may be named by numbers: increasing integers above decimals.
    numbered = [(int(name), cells) for name, cells in typed if re.fullmatch(r"-?\d{1,18}", name)]
    return (
        bool(numbered)
        and not any(_is_value(name) for name, _ in typed if not re.fullmatch(r"-?\d+", name))
        and all(left[0] < right[0] for left, right in itertools.pairwise(numbered))
        and all(any(re.search(r"[.,]\d|\de", cell) for cell in cells) for _, cells in numbered)
        and (len(numbered) > 1 or numbered[0][0] == 0)
    )
