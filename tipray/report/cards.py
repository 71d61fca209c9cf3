"""Build the galleries' cards and their images, within the page's size limit."""

import math
import os
from itertools import chain, zip_longest
from typing import Any
from urllib.parse import quote

import pyarrow as pa

from tipray.data.columns import RESERVED_COLUMNS
from tipray.filesystem.location import Location
from tipray.labelling.label_files import escape_cell
from tipray.modalities.image.thumbnails import create_thumbnails
from tipray.report.galleries import (
    DUPLICATE_OF,
    EXAMPLES,
    FOUND,
    SAMPLE,
    SUSPECTS,
    format_input_key,
)
from tipray.report.rendering import measure_json_bytes
from tipray.runs.lineage import INPUT_KEY_COLUMN

type Card = dict[str, Any]

MAX_TEXT_LENGTH, MIN_TEXT_LENGTH = 2_000, 120
MAX_DETAIL_COLUMNS = 8
MAX_DETAIL_LENGTH = 80
FULL_FOUND_CARD_COUNT = 400  # later ones have no details, and shorter texts
MAX_THUMBNAIL_SIDE, MAX_SECONDARY_SIDE = 448, 224
MAX_SECONDARY_THUMBNAILS = 500
SECONDARY_BYTE_WEIGHT = 0.4
PROBED_IMAGE_COUNT = 5
_SHOWN_RESERVED_COLUMNS = {"verdict", "dist_fpc", "unknown_score", DUPLICATE_OF}


def build_cards(
    tables: dict[str, pa.Table],
    text_column: str | None,
    output_directory: Location | None,
    max_bytes: int,
) -> dict[str, list[Card]]:
    """Return JSON for the rows of each gallery, in about `max_bytes` or less.

    Texts are shortened first, and then the errors found are cut off. With an `output_directory`,
    a card links to its local file.
    """
    max_length, found_count = MAX_TEXT_LENGTH, len(tables[FOUND])
    while True:
        galleries = {
            name: _build_gallery(
                name,
                table[:found_count] if name == FOUND else table,
                text_column,
                max_length,
                output_directory,
            )
            for name, table in tables.items()
        }
        fitting_fraction = 0.9 * max_bytes / measure_json_bytes(galleries)
        if fitting_fraction >= 0.9:
            return galleries
        if text_column and max_length > MIN_TEXT_LENGTH:
            max_length = max(int(max_length * min(fitting_fraction, 0.5)), MIN_TEXT_LENGTH)
        elif found_count:
            found_count = int(found_count * fitting_fraction)
        else:
            return galleries


def _build_gallery(
    name: str,
    table: pa.Table,
    text_column: str | None,
    max_length: int,
    output_directory: Location | None,
) -> list[Card]:
    """Return one gallery's cards. Ids are strings, because JavaScript rounds large numbers."""
    hidden = (RESERVED_COLUMNS - _SHOWN_RESERVED_COLUMNS) | {text_column, INPUT_KEY_COLUMN}
    details = [column for column in table.column_names if column not in hidden][:MAX_DETAIL_COLUMNS]
    # As strings, because Python has no type for some values, such as nanosecond times.
    for column in details:
        if pa.types.is_temporal(table[column].type):
            table = table.set_column(
                table.column_names.index(column), column, table[column].cast(pa.string())
            )
    cards = []
    for index, row in enumerate(table.to_pylist()):
        is_full = name != FOUND or index < FULL_FOUND_CARD_COUNT
        card: Card = {"id": str(row["id"]), "key": format_input_key(row[INPUT_KEY_COLUMN])}
        if (cell := str(escape_cell(row["id"]))) != card["id"]:
            card["cell"] = cell
        if text_column and row[text_column]:
            card["text"] = _truncate_text(
                row[text_column], max_length if is_full else min(max_length, 2 * MIN_TEXT_LENGTH)
            )
        if output_directory and output_directory.is_local and os.path.isfile(row.get("uri") or ""):
            card["link"] = "./" + quote(
                os.fsencode(os.path.relpath(row["uri"], output_directory.path))
            )
        if name != SAMPLE:
            card |= {key: row[key] for key in ("rank", "prediction", "label") if key in row}
            card["score"] = float(f"{row['score']:.4g}")
        if name != SAMPLE and is_full:
            card["details"] = [
                [key, _truncate_text(row[key], MAX_DETAIL_LENGTH)]
                for key in details
                if row[key] is not None
            ]
        cards.append(card)
    return cards


def _truncate_text(value: object, max_length: int) -> str:
    text = f"{value:.6g}" if isinstance(value, float) else str(value)
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def has_images(table: pa.Table, text_column: str | None) -> bool:
    """Return whether the URIs of `table` name images, and not the files that its texts are from."""
    if "uri" not in table.column_names or not text_column:
        return "uri" in table.column_names
    uris = dict(enumerate(table["uri"].drop_null()[:PROBED_IMAGE_COUNT].to_pylist()))
    return any("image" in result for result in create_thumbnails(uris, 1, 1).values())


def add_thumbnails(
    galleries: dict[str, list[Card]], tables: dict[str, pa.Table], max_bytes: int
) -> None:
    """Embed an ``image``, or the ``problem`` with it, in at most `max_bytes` in all.

    Every suspect and sampled input gets one. The first examples and errors found get smaller
    ones, and the page loads the originals of the rest if they are local.
    """

    def list_sources(name: str) -> list[tuple[int, str, Card]]:
        table = tables[name][
            : min(
                len(galleries[name]),
                MAX_SECONDARY_THUMBNAILS if name in (FOUND, EXAMPLES) else math.inf,
            )
        ]
        triples = zip(
            table["row"].to_pylist(), table["uri"].to_pylist(), galleries[name], strict=False
        )
        return [triple for triple in triples if triple[1]]

    primary = list_sources(SUSPECTS) + list_sources(SAMPLE)
    interleaved = chain.from_iterable(zip_longest(list_sources(EXAMPLES), list_sources(FOUND)))
    secondary = list(filter(None, interleaved))[:MAX_SECONDARY_THUMBNAILS]
    total_weight = max(len(primary) + SECONDARY_BYTE_WEIGHT * len(secondary), 1)
    primary_bytes = int(max_bytes * len(primary) / total_weight)
    for sources, byte_count, side in (
        (primary, primary_bytes, MAX_THUMBNAIL_SIDE),
        (secondary, max_bytes - primary_bytes, MAX_SECONDARY_SIDE),
    ):
        thumbnails = create_thumbnails({row: uri for row, uri, _ in sources}, byte_count, side)
        for row, _, card in sources:
            card |= thumbnails[row]
