"""Scoring each shard in the worker that inferred it, while later shards are being inferred."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from tipray.core.fingerprint import compute_fingerprint
from tipray.data.model_metadata import ModelMetadata
from tipray.data.output_format import OutputFormat
from tipray.data.pool import FAILURE_COLUMN, Chunk, Pool, Shard, is_evidence_requested
from tipray.pipeline.rank import ScoringTask
from tipray.ranking.method import AdaptiveScorer, adapt_scorer
from tipray.store.outputs import OutputPart

_adaptation_lock = threading.Lock()


@dataclass
class InlineScoring:
    """A scoring task for inference workers. The task stores its results, so none is repeated.

    An adaptive scorer needs `sample_parts`, the outputs for the adaptation sample, which are
    inferred first. Each worker adapts by itself once they all exist. Shards that finish earlier
    are left to the scoring pass that follows inference.
    """

    task: ScoringTask
    origin: ModelMetadata
    sample_parts: Sequence[OutputPart] = ()
    _adapted_task: ScoringTask | None = field(default=None, init=False)

    def get_task(self, on_device: bool) -> ScoringTask | None:
        """Return the task with its scorer adapted, or None if that is not possible yet."""
        if not isinstance(self.task.scorer, AdaptiveScorer):
            return replace(self.task, on_device=on_device)
        if self._adapted_task is None and _adaptation_lock.acquire(blocking=False):
            try:
                if self.sample_parts and all(p.table_file.is_file() for p in self.sample_parts):
                    self._adapted_task = self._adapted_task or self._adapt(on_device)
            finally:
                _adaptation_lock.release()
        return self._adapted_task and replace(self._adapted_task, on_device=on_device)

    def try_score(self, part: OutputPart, chunk: Chunk, start: int, on_device: bool) -> None:
        """Score `chunk`, just written as `part`, which begins at row `start` of the pool."""
        with _get_scoring_stream() if on_device else nullcontext():
            if task := self.get_task(on_device):
                source = _ChunkSource(chunk, part.version_token, part.row_count)
                task(Shard(source, start, part.row_count, OutputFormat(self.origin.kind)))

    def _adapt(self, on_device: bool) -> ScoringTask:
        shards, start = [], 0
        for part in self.sample_parts:
            row_count = len(part.read_column(FAILURE_COLUMN) or ())
            source = replace(part, row_count=row_count)
            shards.append(Shard(source, start, row_count, OutputFormat(self.origin.kind)))
            start += row_count
        sample = Pool(tuple(shards), self.origin, "the adaptation sample")
        return replace(
            self.task,
            scorer=adapt_scorer(self.task.scorer, sample, on_device),
            fingerprint=compute_fingerprint(self.task.fingerprint, sample.fingerprint),
        )


@cache
def _get_scoring_stream() -> AbstractContextManager[Any]:
    """Return a stream on which scoring does not queue behind the forward passes."""
    import cupy

    return cupy.cuda.Stream(non_blocking=True, priority=-1)


@dataclass(frozen=True)
class _ChunkSource:
    """An output source for a part that is still in memory."""

    chunk: Chunk
    version_token: str
    row_count: int

    def read_column(self, name: str) -> Any:
        return self.chunk.columns.get(name)

    def iter_chunks(self, evidence_names: Sequence[str], max_row_count: int) -> Iterator[Chunk]:
        evidence = {
            name: array
            for name, array in self.chunk.evidence.items()
            if is_evidence_requested(name, evidence_names)
        }
        yield replace(self.chunk, evidence=evidence)
