"""Match the keys of a label table to the ids of a run."""

import re
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tipray.core.errors import TiprayError
from tipray.data.columns import POOL_ROLE_NAMES, is_text_type, normalize_column_name
from tipray.data.ids import as_ids, cast_ids
from tipray.labelling.label_files import QUOTE, LabelTable, list_unescaped_candidates
from tipray.readers.file_kinds import IMAGES, SUFFIXES_BY_KIND
from tipray.runs.stored_run import StoredRun

_SUFFIX_PATTERN = "(?i)(" + "|".join(map(re.escape, SUFFIXES_BY_KIND[IMAGES])) + ")$"
_LABEL_STUDIO_UPLOAD_PATTERN = r"^/data/upload/\d+/[0-9a-f]{8}-"


def expand_id_candidates(ids: pa.Array, *, from_text: bool) -> tuple[pa.Array, np.ndarray]:
    """Return the ids that each cell may denote, likeliest first, and the cell index of each."""
    needs_unescaping = from_text and is_text_type(ids.type)
    if not (
        needs_unescaping and pc.any(pc.match_substring_regex(ids, f"^{QUOTE}|[^[:ascii:]]")).as_py()
    ):
        return ids, np.arange(len(ids))
    candidates = list(map(list_unescaped_candidates, ids.to_pylist()))
    cell_indices = np.repeat(np.arange(len(ids)), list(map(len, candidates)))
    return pa.array([text for texts in candidates for text in texts]), cell_indices


def has_row_number_ids(run: StoredRun) -> bool:
    """Return whether the ids of `run` are just its row numbers."""
    head = run.ranking(1000, columns=["id", "row"])
    return head["id"].type == pa.int64() and head["id"].equals(head["row"].cast(pa.int64()))


def align_label_ids(run: StoredRun, table: LabelTable) -> LabelTable:
    """Return `table` with the run's ids, if its keys are file names or another of its columns.

    Keys that match nothing are left as they are, unless they could be taken for row numbers.
    """
    if table.id_column is None or table.ids.null_count == len(table.ids):
        return table
    key_name = normalize_column_name(table.id_column)
    is_row_numbered = has_row_number_ids(run)
    if key_name not in ("id", "uri") and is_row_numbered:
        for column in run.columns:
            if normalize_column_name(column) == key_name and key_name not in ("row", "rank"):
                return _match_column(run, table, column)
    if not is_row_numbered:
        if _has_direct_match(run, table):
            return table
        return _match_file_names(run, table, table.ids) or table
    is_own_id = key_name in POOL_ROLE_NAMES["id"] or key_name == "row" or table.is_id_stated
    numbers = cast_ids(table.ids.drop_null(), pa.int64()) if _is_id_type(table.ids) else None
    if not is_own_id or numbers is None or numbers.null_count == len(numbers):
        if matched := _match_file_names(run, table, table.ids):
            return matched
        if is_own_id:
            return table
        raise TiprayError(
            f"{table.source} identifies its rows by {table.id_column!r}, but the run's ids are row "
            f"numbers from 0. Score a table that has that column or, if it holds those row "
            f"numbers, set `columns={ {'id': table.id_column} }`"
        )
    if table.paths is not None and (matched := _match_file_names(run, table, table.paths, True)):
        return matched
    row_count = run.facts.ranked + run.facts.failed
    first, last = pc.min(numbers).as_py(), pc.max(numbers).as_py()
    is_counter = last - first + 1 == len(numbers) and (first == 1 or len(numbers) == row_count)
    # Ids beyond the last row are otherwise legitimate: the run may have been limited.
    if first > 0 and (last == row_count or (last > row_count and is_counter)):
        raise TiprayError(
            f"the ids in {table.source} are {first:,} to {last:,}, but the run's ids are row "
            f"numbers from 0 to {row_count - 1:,}: do they count from 1? Score a table with an "
            "`id` column"
        )
    return table


def _is_id_type(ids: pa.Array) -> bool:
    return is_text_type(ids.type) or pa.types.is_integer(ids.type) or pa.types.is_floating(ids.type)


def _has_direct_match(run: StoredRun, table: LabelTable) -> bool:
    ids = as_ids(table.ids.drop_null())
    candidates, _ = expand_id_candidates(ids, from_text=table.line_numbers is not None)
    candidates = cast_ids(candidates, run.ranking(1, columns=["id"])["id"].type)
    return any(
        pc.any(pc.is_in(part["id"], candidates)).as_py() for part in run.iter_ranking_tables(["id"])
    )


def _replace_ids(table: LabelTable, matches: dict[int, object]) -> LabelTable:
    """Set the id of each row in `matches`. Other keys get a suffix, so that they match no id."""
    keys = table.ids.cast(pa.string()).to_pylist()
    ids = [
        str(matches[row]) if row in matches else key and f"{key} (in {table.id_column})"
        for row, key in enumerate(keys)
    ]
    return replace(table, ids=pa.array(ids, pa.string()))


def _match_column(run: StoredRun, table: LabelTable, column: str) -> LabelTable:
    ranking = run.ranking(columns=["id", column])
    values = ranking[column].cast(pa.string()).combine_chunks()
    if pc.count_distinct(values).as_py() < len(values) - values.null_count:
        raise TiprayError(f"cannot join {table.source} on {column!r}: it is not unique in the run")
    indices = pc.index_in(table.ids.cast(pa.string()), values, skip_nulls=True)
    ids = ranking["id"].take(indices).to_pylist()
    return _replace_ids(table, {row: value for row, value in enumerate(ids) if value is not None})


def _normalize_paths(paths: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    paths = pc.replace_substring(pc.utf8_normalize(paths.cast(pa.string()), "NFC"), "\\", "/")
    return pc.replace_substring_regex(paths, rf"{_LABEL_STUDIO_UPLOAD_PATTERN}|^(\./)+", "")


def _get_stems(paths: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    names = pc.replace_substring_regex(paths, "^.*/", "")
    return pc.replace_substring_regex(names, _SUFFIX_PATTERN, "")


def _score_path_match(key: str, path: str) -> int:
    """Return the number of equal trailing parts if one path ends with the other, else 0."""
    key_parts, path_parts = key.split("/")[::-1], path.split("/")[::-1]
    has_suffixes = re.search(_SUFFIX_PATTERN, key) and re.search(_SUFFIX_PATTERN, path)
    if has_suffixes and key_parts[0].casefold() != path_parts[0].casefold():
        return 0
    length = min(len(key_parts), len(path_parts))
    return length if key_parts[1:length] == path_parts[1:length] else 0


def _match_file_names(
    run: StoredRun, table: LabelTable, keys: pa.Array, is_optional: bool = False
) -> LabelTable | None:
    """Match `keys` to the run's ids and uris by trailing path, ignoring a missing suffix."""
    keys = _normalize_paths(keys)
    stems = _get_stems(keys)
    paths_by_stem = defaultdict(list)
    names = [name for name in ("id", "uri") if name in run.columns]
    for part in (*run.iter_ranking_tables(names), run.failed()):
        for name in names:
            if name in part.column_names and is_text_type(part[name].type):
                paths = _normalize_paths(part[name])
                rows = pa.table([part["id"], paths, _get_stems(paths)], ["id", "path", "stem"])
                for row in rows.filter(pc.is_in(rows["stem"], stems, skip_nulls=True)).to_pylist():
                    paths_by_stem[row["stem"]].append((row["id"], row["path"]))
    matches, best_scores = {}, defaultdict(int)  # type: ignore[var-annotated]
    for row, (key, stem) in enumerate(zip(keys.to_pylist(), stems.to_pylist(), strict=True)):
        scored = [
            (_score_path_match(key, path), run_id) for run_id, path in paths_by_stem.get(stem, ())
        ]
        if not (score := max((score for score, _ in scored), default=0)):
            continue
        ids = sorted({run_id for candidate_score, run_id in scored if candidate_score == score})
        if len(ids) > 1 and is_optional:
            return None
        if len(ids) > 1:
            raise table.create_row_error(row, f"{key!r} matches both {ids[0]!r} and {ids[1]!r}")
        matches[row] = (score, ids[0])
        best_scores[ids[0]] = max(best_scores[ids[0]], score)
    # Of train/1.jpg and val/1.jpg, only the closer match is the run's 1.jpg.
    closest = {
        row: run_id for row, (score, run_id) in matches.items() if score == best_scores[run_id]
    }
    return _replace_ids(table, closest) if closest else None
