"""Inference: from inputs to saved outputs, in this process or on Ray actors."""

import itertools
import math
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tipray.core.concurrency import map_in_threads
from tipray.core.errors import TiprayError
from tipray.core.fingerprint import compute_fingerprint
from tipray.core.logging import get_logger
from tipray.core.options import Evidence
from tipray.core.progress import track_progress
from tipray.data.ids import as_ids, hash_ids
from tipray.data.inputs import InvalidInputError
from tipray.data.modality_names import TRUNCATED_COLUMN
from tipray.data.output_format import LOGITS
from tipray.engine.executor import Executor
from tipray.filesystem.location import Location
from tipray.modalities.registry import MODALITIES, resolve_second_opinion
from tipray.models.model import ModelLike
from tipray.models.predictor import Predictor, PredictorConfig
from tipray.models.retrained import read_training_hashes
from tipray.pipeline.execution import ExecutionPlan, plan_execution
from tipray.pipeline.failures import (
    PROBE_SHARD_COUNT,
    FailureCounter,
    FailureThresholdError,
    order_probe_shards_first,
)
from tipray.pipeline.infer_shard import InferenceJob, InferenceResult, read_inference_result
from tipray.pipeline.inline_scoring import InlineScoring
from tipray.pipeline.stored_opinion import check_no_opinion_directory
from tipray.ranking.method import AdaptiveScorer
from tipray.readers.fetch import InputFetcher
from tipray.readers.input_pool import VERSION_TOKEN_COLUMN, InputPool, InputShard, ListedImages
from tipray.store.outputs import COSTLY_EVIDENCE, OutputPart
from tipray.store.outputs_writer import OutputsWriter, PendingOutputs
from tipray.store.relocation import make_spec_absolute

logger = get_logger(__name__)

MAX_EXAMPLE_ATTEMPTS = 32
BATCH_NORM_SAMPLE_ROWS, MAX_BATCH_NORM_SHARDS = 384, 128
# Adapting first infers the sample twice, to save reading all outputs again. That pays only at the
# rate of a GPU, on a pool much larger than the sample.
MIN_POOL_TO_SAMPLE_RATIO = {"cpu": math.inf, "cuda": 8}


class Inference:
    """Loads and checks the model at once, so that `origin` is known before any work starts.

    `is_on_local_gpu` tells whether the last ``run`` used a GPU of this process.
    """

    def __init__(
        self, model: ModelLike, evidence: Evidence, executor: Executor, pool: InputPool
    ) -> None:
        self.executor, self.is_on_local_gpu = executor, False
        check_no_opinion_directory(evidence)
        evidence = resolve_second_opinion(evidence, pool.modality)
        examples, precision = iter_valid_inputs(pool), executor.compute.precision
        config = PredictorConfig(model, evidence, precision, next(examples), modality=pool.modality)
        self.predictor = Predictor(config, _iter_spread_inputs(pool), examples)
        self.origin = replace(
            self.predictor.origin,
            spec=make_spec_absolute(self.predictor.origin.spec),
            training_hashes=read_training_hashes(model),
        )

    def run(
        self,
        pool: InputPool,
        directory: Location,
        scoring: InlineScoring | None = None,
        *,
        is_update: bool = False,
    ) -> PendingOutputs:
        """Write the parts that `directory` lacks, and score each as it is written if `scoring`.

        If `is_update`, the parts that exist have just been written, and are not verified.
        """
        results = self.infer_parts(pool, OutputsWriter(directory), scoring, is_update=is_update)
        if not any(result.part.row_count for result in results):
            raise TiprayError(f"{pool.name} has no inputs")
        _log_truncated_count(results)
        outputs = PendingOutputs.create(directory, [result.part for result in results], self.origin)
        manifest = replace(
            outputs.manifest,
            skipped_count=pool.skipped_count,
            failed_count=sum(result.reasons.total() for result in results),
            label_names=pool.label_names,
            model_fingerprint=self.predictor.fingerprint,
        )
        outputs = replace(outputs, manifest=manifest)
        if pool.listing is None:
            replace(outputs.open_pool(), name=pool.name).check_unique_ids()
        elif VERSION_TOKEN_COLUMN in pool.listing.column_names:
            outputs = outputs.with_file_versions(compute_file_versions(pool.listing))
        return outputs

    def infer_parts(
        self,
        pool: InputPool,
        writer: OutputsWriter,
        scoring: InlineScoring | None = None,
        *,
        reused_count: int = 0,
        is_update: bool = False,
    ) -> list[InferenceResult]:
        """Return the result of each shard of `pool`, inferring those whose parts do not exist.

        `reused_count` other rows count as valid towards the threshold on failures.
        """
        jobs = self.create_jobs(pool.shards, writer, is_scored=pool.listing is not None)
        finished, pending = split_finished_jobs(order_probe_shards_first(jobs))
        if finished and not is_update:
            list(map_in_threads(OutputPart.remove_if_damaged, [job.part for job in finished]))
            finished, pending = split_finished_jobs(order_probe_shards_first(jobs))
            logger.info(f"Reusing {len(finished):,} of {len(jobs):,} stored shards.")
        self.check_disk_space(writer, sum(job.shard.row_count for job in pending))

        counter = FailureCounter(pool.name, pool.row_count + reused_count, row_count=reused_count)
        results = {}
        try:
            with closing(self._iter_results(pool, pending, scoring)) as inferred:
                stored = map_in_threads(read_inference_result, [job.part for job in finished])
                for result in itertools.chain(stored, inferred):
                    results[result.part.version_token] = result
                    counter.add(result.part.row_count, result.reasons)
        except FailureThresholdError:
            # The cause may be fixed without any file changing, so these must not be reused.
            for result in results.values():
                if result.reasons and not writer.is_committed(result.part):
                    result.part.table_file.remove()
            raise
        _log_recomputed_fraction(list(results.values()))
        return [results[job.part.version_token] for job in jobs]

    def create_jobs(
        self, shards: Sequence[InputShard], writer: OutputsWriter, *, is_scored: bool
    ) -> list[InferenceJob]:
        """Return a job for each of `shards`, with the part that it writes."""
        evidence_names = [name for name in self.predictor.stored_shapes if name != LOGITS]
        jobs, start = [], 0
        for index, shard in enumerate(shards):
            fingerprint = compute_fingerprint(self.predictor.fingerprint, shard.fingerprint)
            part = writer.get_part(index, fingerprint, evidence_names)
            jobs.append(InferenceJob(shard, part, start if is_scored else None))
            start += shard.row_count
        return jobs

    def check_disk_space(self, writer: OutputsWriter, row_count: int) -> None:
        """Raise if the outputs of `row_count` rows do not fit in the directory of `writer`."""
        sizes = {name: math.prod(shape) for name, shape in self.predictor.stored_shapes.items()}
        logit_bytes = 4 * row_count * sizes.pop(LOGITS)
        budget = self.origin.evidence.budget or 1
        width = sum(
            size * (budget if name in COSTLY_EVIDENCE else 1) for name, size in sizes.items()
        )
        writer.check_disk_space(logit_bytes, int(2 * row_count * width))

    def _iter_results(
        self, pool: InputPool, jobs: Sequence[InferenceJob], scoring: InlineScoring | None
    ) -> Generator[InferenceResult]:
        if not jobs:
            return
        plan = plan_execution(self.predictor, self.executor, pool, jobs)
        self.is_on_local_gpu = plan.options.device == "cuda" and not plan.uses_ray
        sample_jobs = self._plan_adaptation_sample(pool, plan, scoring) if scoring else []
        sample_directories = {job.part.directory for job in sample_jobs}
        all_jobs = [*sample_jobs, *jobs]
        row_count = sum(job.shard.row_count for job in all_jobs)
        with (
            track_progress("Predicting", row_count, self.predictor.modality.plural_name) as advance,
            closing(plan.run(all_jobs, scoring)) as results,
        ):
            for result in results:
                advance(result.part.row_count)
                if result.part.directory not in sample_directories:
                    yield result

    def _plan_adaptation_sample(
        self, pool: InputPool, plan: ExecutionPlan, scoring: InlineScoring
    ) -> list[InferenceJob]:
        """Return jobs that infer the adaptation sample first, and give `scoring` their parts."""
        scorer, listing, work_directory = (
            scoring.task.scorer,
            pool.listing,
            scoring.task.work_directory,
        )
        if listing is None or not isinstance(scorer, AdaptiveScorer):
            return []
        if len(listing) < MIN_POOL_TO_SAMPLE_RATIO[plan.options.device] * scorer.sample_size:
            return []
        if not work_directory or not isinstance(pool.shards[0], ListedImages):
            return []
        # A scattered sample of rows inside Parquet files would read all of them again.
        if pc.any(pc.match_substring(listing["uri"], "#group=")).as_py():
            return []
        hashes = hash_ids(as_ids(listing["id"]), "sample")
        sample = listing.take(np.sort(np.argsort(hashes)[: scorer.sample_size]))
        step = pool.shards[0].row_count
        shards = [ListedImages(sample.slice(start, step)) for start in range(0, len(sample), step)]
        jobs = self.create_jobs(shards, OutputsWriter(work_directory / "sample"), is_scored=False)
        scoring.sample_parts = [job.part for job in jobs]
        return jobs


def split_finished_jobs(
    jobs: Sequence[InferenceJob],
) -> tuple[list[InferenceJob], list[InferenceJob]]:
    """Return the `jobs` whose parts exist, and the others."""
    directories = {job.part.directory for job in jobs}
    files = {directory / name for directory in directories for name in directory.list_names()}
    finished = [job for job in jobs if job.part.table_file in files]
    return finished, [job for job in jobs if job.part.table_file not in files]


def compute_file_versions(listing: pa.Table) -> np.ndarray:
    """Return a hash of each row's URI and version token, which changes when its file does."""
    uris, tokens = (
        listing[name].fill_null("").cast(pa.string()) for name in ("uri", VERSION_TOKEN_COLUMN)
    )
    return hash_ids(uris, "uri") + hash_ids(tokens, "version")


def _iter_spread_inputs(pool: InputPool) -> Iterator[InputFetcher]:
    """Yield about ``BATCH_NORM_SAMPLE_ROWS`` inputs from shards all over `pool`."""
    shards = pool.shards[:: -(-len(pool.shards) // MAX_BATCH_NORM_SHARDS)]
    row_count = -(-BATCH_NORM_SAMPLE_ROWS // len(shards))
    for shard in shards:
        # An archive is a stream, so skipping rows would read all of it.
        step = 1 if pool.listing is None else max(shard.row_count // row_count, 1)
        yield from itertools.islice(shard.open()[0], 0, row_count * step, step)


def _log_recomputed_fraction(results: Sequence[InferenceResult]) -> None:
    verified = [result for result in results if result.recomputed_count is not None]
    if row_count := sum(result.part.row_count for result in verified):
        fraction = sum(result.recomputed_count or 0 for result in verified) / row_count
        logger.info(f"Recomputed {fraction:.1%} of {row_count:,} rows in float32.")


def _log_truncated_count(results: Sequence[InferenceResult]) -> None:
    if truncated_count := sum(result.truncated_count for result in results):
        row_count = sum(result.part.row_count for result in results)
        logger.warning(
            f"Truncated {truncated_count:,} of {row_count:,} texts to the model's length limit. "
            f"The column {TRUNCATED_COLUMN} marks them."
        )


def iter_valid_inputs(pool: InputPool) -> Iterator[Any]:
    """Yield the first encoded inputs of `pool` that decode, to test a model on. Raise if none."""
    counter, modality = FailureCounter(pool.name, pool.row_count), MODALITIES[pool.modality]
    for shard in order_probe_shards_first(pool.shards)[:PROBE_SHARD_COUNT]:
        for fetch in itertools.islice(shard.open()[0], MAX_EXAMPLE_ATTEMPTS):
            counter.row_count += 1
            try:
                modality.decode_input(content := fetch())
            except InvalidInputError as error:
                counter.reasons[str(error)] += 1
            else:
                yield content
    if not counter.row_count:
        raise TiprayError(f"{pool.name} has no {modality.plural_name}")
    if counter.reasons.total() == counter.row_count:
        raise counter.create_error()
