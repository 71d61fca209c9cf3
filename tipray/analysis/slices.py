"""The slices of a run: the groups of inputs with the most excess errors."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tipray.accuracy.estimation import Estimator
from tipray.analysis import descriptions, membership, search
from tipray.analysis.conditions import parse_condition, serialize_condition
from tipray.analysis.pool_analysis import PoolAnalysis
from tipray.analysis.search import Candidate
from tipray.core.errors import TiprayError
from tipray.core.fingerprint import compute_fingerprint
from tipray.core.logging import get_logger
from tipray.core.options import check_at_least
from tipray.data.ids import hash_ids
from tipray.labelling.label_index import iter_ranking_batches
from tipray.labelling.selection import RowSubset
from tipray.runs.stored_run import StoredRun

logger = get_logger(__name__)

DEFAULT_LIMIT = 10
MIN_MEASURED_ROWS = 20  # with fewer sampled labels, the guess is the better point estimate
EXAMPLE_COUNT = 10
MIN_RETAINED_FRACTION = 0.9
# A class, a confusion or a familiar cluster is hard by construction, and says less about a cause.
OUTPUT_SLICE_WEIGHT = 0.25


@dataclass(frozen=True, eq=False)
class Slice:
    """A group of inputs. See `Run.find_slices` for the public fields.

    `example_indices` has all of its rows in the `PoolSample`, the best example first.
    """

    description: str
    kind: str
    row_count: int
    is_row_count_exact: bool
    error_rate: float
    low: float | None
    high: float | None
    sampled_count: int
    excess_error_count: float
    candidate: Candidate
    example_indices: np.ndarray


def compute_slices(analysis: PoolAnalysis) -> list[Slice]:
    """Return the slices of `analysis`, worst first. One that was drawn from is always included."""
    sample = analysis.sample
    drawn = list(_iter_drawn_candidates(analysis))
    candidates = analysis.find_candidates(drawn)
    is_complete = len(sample.rows) == sample.run.facts.ranked
    has_all_records = np.isin(sample.label_index.rank_indices, sample.rank_indices).all()
    exact = [
        candidate
        for index, candidate in enumerate(candidates)
        if is_complete
        or index < len(drawn)
        or not has_all_records
        or membership.is_cheap_to_evaluate(sample, candidate.conditions)
    ]
    masks = membership.compute_rank_masks(sample, [candidate.conditions for candidate in exact])
    rank_masks = dict(zip(exact, masks, strict=True))
    keys = {
        candidate: _create_subset(sample.run, candidate, rank_masks[candidate]).key
        for candidate in candidates[: len(drawn)]
    }
    slices = [
        _estimate_slice(analysis, candidate, rank_masks.get(candidate), keys.get(candidate))
        for candidate in candidates
    ]
    return sorted(slices, key=_get_severity, reverse=True)


def _iter_drawn_candidates(analysis: PoolAnalysis) -> Iterator[Candidate]:
    """Yield the slices that draws recorded, which later labels must not redefine or drop."""
    sample, label_index = analysis.sample, analysis.sample.label_index
    selections = {
        compute_fingerprint(selection.header["subset"]["definition"]): selection
        for selection in label_index.selections
        if "subset" in selection.header
    }
    for selection in selections.values():
        definition = selection.header["subset"]["definition"]
        conditions = tuple(map(parse_condition, definition.get("conditions", ())))
        if conditions and all(condition.is_defined_on(sample.rows) for condition in conditions):
            candidate = search.create_candidate(
                definition["kind"], conditions, sample, analysis.evidence
            )
            # After rescoring with another model, a cluster's definition selects unrelated rows.
            is_drawn = np.isin(sample.rank_indices, label_index.rank_indices[selection.row_indices])
            if candidate.mask[is_drawn].sum() > MIN_RETAINED_FRACTION * is_drawn.sum():
                yield candidate


def _estimate_slice(
    analysis: PoolAnalysis, candidate: Candidate, rank_mask: np.ndarray | None, key: str | None
) -> Slice:
    """Without a `rank_mask`, the row count is estimated from the sample."""
    sample, evidence, is_exact = analysis.sample, analysis.evidence, rank_mask is not None
    if rank_mask is None:
        rank_mask = membership.expand_to_ranks(sample, candidate.mask)
        row_count = round(candidate.mask[sample.is_random].mean() * sample.run.facts.ranked)
    else:
        row_count = int(rank_mask.sum())
    error_rate, low, high, sampled_count = candidate.error_rate, None, None, 0
    if sample.label_index.is_labelled.any():
        estimate = analysis.estimator.estimate_subset(
            rank_mask, row_count=row_count, subset_key=key
        )
        sampled_count = estimate.drawn - estimate.missing
        is_census = estimate.method == "census"
        if estimate.low is not None and estimate.high is not None and (sampled_count or is_census):
            low, high = 1 - estimate.high, 1 - estimate.low
            is_measured = is_census or sampled_count >= MIN_MEASURED_ROWS
            error_rate = 1 - estimate.accuracy if is_measured else min(max(error_rate, low), high)
    rest_rate = evidence.sum_mask(~candidate.mask).error_rate.item()
    return Slice(
        analysis.describe_candidate(candidate),
        candidate.kind,
        row_count,
        is_exact,
        error_rate,
        low,
        high,
        sampled_count,
        row_count * (error_rate - rest_rate),
        candidate,
        descriptions.order_examples(sample, candidate.conditions, candidate.mask, evidence.errors),
    )


def _create_subset(run: StoredRun, candidate: Candidate, rank_mask: np.ndarray) -> RowSubset:
    """Return the rows to draw from. The key names the set of ids, whatever their order."""
    batches = iter_ranking_batches(run, ["id"])
    digest = sum(int(hash_ids(batch["id"])[rank_mask[ranks]].sum()) for ranks, batch in batches)
    definition = {
        "kind": candidate.kind,
        "conditions": list(map(serialize_condition, candidate.conditions)),
    }
    return RowSubset(rank_mask, f"{digest % 2**64:016x}", definition)


def resolve_slice(run: StoredRun, selector: int | str) -> RowSubset:
    """Return the rows of a slice, given its number or the start of its description."""
    analysis = PoolAnalysis(Estimator(run))
    slices = compute_slices(analysis)
    if str(selector).isdecimal():
        matches = slices[max(int(selector) - 1, 0) : int(selector)]
    else:
        matches = [
            group for group in slices if selector in (group.description, group.candidate.text)
        ]
        matches = matches or [
            group for group in slices if group.description.startswith(str(selector))
        ]
    if len(matches) != 1:
        raise TiprayError(
            f"`slice={selector!r}` matches {len(matches)} of the run's {len(slices)} slices: "
            "give a number that `tipray slices` lists"
        )
    logger.info(f"Selecting from the slice: {matches[0].description}")
    candidate = matches[0].candidate
    [rank_mask] = membership.compute_rank_masks(analysis.sample, [candidate.conditions])
    return _create_subset(run, candidate, rank_mask)


def _get_severity(group: Slice) -> float:
    return group.excess_error_count * (
        OUTPUT_SLICE_WEIGHT if group.kind in search.OUTPUT_KINDS else 1
    )


def tabulate_slices(analysis: PoolAnalysis, limit: int) -> pa.Table:
    """Return the first `limit` slices as the table that `Run.find_slices` describes."""
    check_at_least(1, limit=limit)
    slices, ids = compute_slices(analysis)[:limit], analysis.sample.rows.table["id"]
    column_types = {
        "description": pa.string(),
        "row_count": pa.int64(),
        **dict.fromkeys(("error_rate", "low", "high", "excess_error_count"), pa.float64()),
        "sampled_count": pa.int64(),
        "is_row_count_exact": pa.bool_(),
        "kind": pa.string(),
    }
    columns = {
        name: pa.array([getattr(group, name) for group in slices], column_type)
        for name, column_type in column_types.items()
    }
    examples = [ids.take(group.example_indices[:EXAMPLE_COUNT]).to_pylist() for group in slices]
    numbers = pa.array(range(1, len(slices) + 1), pa.int64())
    return pa.table(
        {"slice": numbers, **columns, "example_ids": pa.array(examples, pa.list_(ids.type))}
    )
