"""From encoded inputs to logits and evidence."""

import copy
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import batched, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tipray.core.concurrency import get_core_count
from tipray.core.errors import summarize_error
from tipray.core.fingerprint import compute_fingerprint
from tipray.core.options import Evidence
from tipray.data.batch import HAS_COSTLY_EVIDENCE
from tipray.data.content_hash import HASH_OF_INPUTS
from tipray.data.inputs import InvalidInputError
from tipray.data.modality_names import IMAGE, TRUNCATED_COLUMN
from tipray.data.model_metadata import ModelMetadata
from tipray.data.output_format import LOGITS, check_width
from tipray.modalities.image.properties import PropertyMeter
from tipray.modalities.registry import MODALITIES
from tipray.models.branch import Branch
from tipray.models.branch_factory import build_branch
from tipray.models.evidence.adapted_batch_norm import estimate_batch_norm_statistics
from tipray.models.evidence.model_outputs import ModelOutputs
from tipray.models.evidence.registry import COSTLY_SOURCE_FACTORIES
from tipray.models.evidence.source import EvidenceSource, SourceContext
from tipray.models.function import FunctionModule
from tipray.models.function_branch import FunctionBranch
from tipray.models.loading import load_model, read_model_source
from tipray.models.model import Model, ModelLike, as_spec
from tipray.models.network import NamedTensors
from tipray.models.retrying import call_with_backoff
from tipray.models.torch_settings import use_exact_float32, use_thread_count
from tipray.models.weights import hash_weights
from tipray.readers.fetch import InputFetcher

FLOAT16_MAX = 65_504
TIMING_SECONDS, MAX_TIMING_INPUTS = 0.1, 32
MAX_PROBE_THREADS = 8
BATCH_NORM_BATCH_SIZE = 64
FUNCTION_EXAMPLE_COUNT = 16
# An input as each branch takes it, then its original dimensions.
type PreparedInput = tuple[np.ndarray, ...]


@dataclass(frozen=True)
class PredictorConfig:
    """All that a worker needs to build the same predictor.

    Attributes
    ----------
    example_input
        One encoded input of the pool, whose `modality` it has.
    function_examples, function_signature
        For a model function, the inputs that it is tried on, and a digest of its outputs for them.
    """

    model: ModelLike
    evidence: Evidence
    precision: str
    example_input: Any
    batch_norm_statistics: dict[str, np.ndarray] | None = None
    modality: str = IMAGE
    function_examples: tuple[Any, ...] = ()
    function_signature: str | None = None


class Predictor:
    """A float32 model with its evidence, built and checked on the CPU, for one thread at a time.

    `batch_norm_sample` is read only for ``Evidence.adapt_batch_norm``, and the encoded inputs
    `more_examples` only for a model function.

    Attributes
    ----------
    branches : list of Branch
        The networks that ``predict_batch`` runs. The first is the model's own.
    costly_predictor : Predictor or None
        Computes the evidence that only a fraction of the rows get, under ``Evidence.budget``.
    fingerprint : str
        A digest of everything that the outputs depend on.
    output_shapes : dict
        One row's shape, for each output of ``predict_batch``.
    """

    def __init__(
        self,
        config: PredictorConfig,
        batch_norm_sample: Iterable[InputFetcher] = (),
        more_examples: Iterable[Any] = (),
    ) -> None:
        self.config, self.device = config, "cpu"
        self.modality = MODALITIES[config.modality]
        self.costly_predictor: Predictor | None = None
        with use_exact_float32(), use_thread_count(min(get_core_count(), MAX_PROBE_THREADS)):
            self._load_and_check(batch_norm_sample, more_examples)

    def _load_and_check(
        self, batch_norm_sample: Iterable[InputFetcher], more_examples: Iterable[Any]
    ) -> None:
        evidence = self.config.evidence
        example = self.modality.decode_input(self.config.example_input)
        probes = self.modality.create_probe_inputs(example)
        model = load_model(self.config.model)
        if isinstance(model.module, FunctionModule):
            probes = self._read_function_examples(more_examples)
        with ThreadPoolExecutor(1) as thread:
            weights_hash = thread.submit(_identify_model, model)
            use_features = evidence.feature_dims != 0
            branch = build_branch(
                model, self.config.modality, probes, evidence.layers, use_features
            )
        branch = branch.optimize()
        if isinstance(branch, FunctionBranch) and not self.config.function_signature:
            signature = weights_hash.result() or branch.compute_output_fingerprint()
            self.config = replace(self.config, function_signature=signature)
        self._describe_model(model, branch, weights_hash.result())

        config = self.config
        self.branches = [branch]
        if evidence.adapt_batch_norm and config.batch_norm_statistics is None:
            statistics = self._estimate_statistics(model, batch_norm_sample)
            self.config = config = replace(config, batch_norm_statistics=statistics)
        context = SourceContext(
            evidence, model, branch, config.modality, probes, config.batch_norm_statistics
        )
        factories = COSTLY_SOURCE_FACTORIES if evidence.budget != 0 else ()
        costly_sources = [source for create in factories if (source := create(context))]
        if costly_sources and (evidence.budget or 1) < 1:
            costly_predictor = copy.copy(self)
            costly_predictor._set_sources(costly_sources)
            self.costly_predictor, costly_sources = costly_predictor, []
        meter = None
        if branch.takes_image_tensors and config.modality == IMAGE:
            meter = PropertyMeter.try_calibrate(branch.preprocess, example.size)
        self._set_sources([(ModelOutputs(evidence.feature_dims, meter), branch), *costly_sources])

    def _read_function_examples(self, more_examples: Iterable[Any]) -> list[Any]:
        """Return decoded inputs of the pool, because a service may reject synthetic ones."""
        if not self.config.function_examples:
            examples = (
                self.config.example_input,
                *islice(more_examples, FUNCTION_EXAMPLE_COUNT - 1),
            )
            self.config = replace(self.config, function_examples=examples)
        return list(map(self.modality.decode_input, self.config.function_examples))

    def _describe_model(self, model: Model, branch: Branch, weights_hash: str | None) -> None:
        evidence, spec = self.config.evidence, as_spec(self.config.model)
        self.to_logits = branch.to_logits
        self.preprocessing_fingerprint = branch.compute_preprocessing_fingerprint(
            self.modality.create_signature_input()
        )
        self.origin = ModelMetadata(
            branch.class_count,
            branch.output_format.kind,
            None if model.classes is None else tuple(map(str, model.classes)),
            weights_hash,
            spec,
            evidence,
            self.preprocessing_fingerprint,
            HASH_OF_INPUTS,
        )
        self.fingerprint = compute_fingerprint(
            self.config.function_signature or weights_hash,
            read_model_source(spec),
            [evidence.feature_dims, evidence.layers, evidence.views, evidence.second_opinion],
            [evidence.adapt_batch_norm, evidence.budget],
            self.config.precision,
            dict(branch.network.hook_points),
            self.preprocessing_fingerprint,
        )

    def _estimate_statistics(
        self, model: Model, fetchers: Iterable[InputFetcher]
    ) -> dict[str, np.ndarray]:
        images = [item[0] for item in self.prepare_all(list(fetchers)) if isinstance(item, tuple)]
        images = [image for image in images if image.shape == images[0].shape]
        # Sorted pools would make each batch one class, and the variances too small.
        shuffled = (images[index] for index in np.random.default_rng(0).permutation(len(images)))
        batches = batched(shuffled, BATCH_NORM_BATCH_SIZE, strict=False)
        collate_batch = self.branches[0].preprocessor.collate_batch
        return estimate_batch_norm_statistics(model.module, map(collate_batch, batches))

    def _set_sources(self, sources: Sequence[tuple[EvidenceSource, Branch]]) -> None:
        self.branches = list(dict.fromkeys(branch for _, branch in sources))
        self._sources = [(source, self.branches.index(branch)) for source, branch in sources]
        self.example = self.prepare(self.config.example_input)
        outputs = self.predict([self.example])
        self.output_shapes = {name: tuple(values.shape[1:]) for name, values in outputs.items()}
        for name, shape in self.output_shapes.items():
            check_width(shape, f"the model's {name}")

    @property
    def stages(self) -> list[Predictor]:
        """This predictor, then any `costly_predictor`."""
        return [self, self.costly_predictor] if self.costly_predictor else [self]

    @property
    def stored_shapes(self) -> dict[str, tuple[int, ...]]:
        """One row's shape, for each array that inference stores. Truncation is a column."""
        shapes = {
            name: shape for name, shape in self.output_shapes.items() if name != TRUNCATED_COLUMN
        }
        if self.costly_predictor is None:
            return shapes
        return shapes | self.costly_predictor.output_shapes | {HAS_COSTLY_EVIDENCE: ()}

    @property
    def is_cpu_only(self) -> bool:
        """Whether a branch of any stage runs outside torch."""
        return any(branch.is_black_box for stage in self.stages for branch in stage.branches)

    @property
    def max_attempts(self) -> int | None:
        """How often to try a batch, if a branch of any stage is a model function."""
        branches = [branch for stage in self.stages for branch in stage.branches]
        counts = [branch.max_attempts for branch in branches if isinstance(branch, FunctionBranch)]
        return max(counts, default=None)

    @property
    def pixel_count(self) -> int:
        """The pixels of the largest input that a branch of any stage takes."""
        return max(branch.pixel_count for stage in self.stages for branch in stage.branches)

    @cached_property
    def seconds_per_input(self) -> float:
        """The time that one core takes to decode an input and run every stage in float32."""

        def measure_seconds(input_count: int) -> float:
            start_time = time.perf_counter()
            for stage in self.stages:
                stage.predict(
                    [stage.prepare(self.config.example_input) for _ in range(input_count)]
                )
            return (time.perf_counter() - start_time) / input_count

        with use_thread_count(1):
            seconds = measure_seconds(1)
            # For a small model, the time for one input is mostly overhead.
            input_count = min(int(TIMING_SECONDS / seconds), MAX_TIMING_INPUTS)
            return measure_seconds(input_count) if input_count > 1 else seconds

    def move_to_device(self, device: str) -> None:
        """Move every branch of every stage to `device`, in place."""
        for stage in self.stages:
            stage.device, stage.branches = device, [branch.to(device) for branch in stage.branches]

    def accelerate(self, dtype: torch.dtype) -> Predictor | None:
        """Return a faster, inexact copy of all stages in `dtype`, or None if there is none."""
        branches = {
            branch.network.module: branch for stage in self.stages for branch in stage.branches
        }
        fast = {module: branch.accelerate(dtype) for module, branch in branches.items()}
        if not any(fast.values()):
            return None
        stages = list(map(copy.copy, self.stages))
        for stage in stages:
            stage.branches = [fast[branch.network.module] or branch for branch in stage.branches]
        stages[0].costly_predictor = stages[1] if self.costly_predictor else None
        return stages[0]

    def prepare(self, content: Any) -> PreparedInput:
        """Decode and preprocess one input. Raises ``InvalidInputError``."""
        decoded = self.modality.decode_input(content)
        try:
            arrays = [branch.preprocessor.prepare(decoded) for branch in self.branches]
        except Exception as error:
            raise InvalidInputError(f"preprocessing failed: {summarize_error(error)}") from error
        return (*arrays, np.array(self.modality.measure_input(decoded), np.float32))

    def prepare_all(self, fetchers: Sequence[InputFetcher]) -> list[PreparedInput | str]:
        """Return each prepared input, or the reason why it is invalid."""
        results: list[PreparedInput | str] = []
        for fetch in fetchers:
            try:
                results.append(self.prepare(fetch()))
            except InvalidInputError as error:
                results.append(str(error))
        return results

    def collate(self, inputs: Sequence[PreparedInput]) -> list[Any]:
        """Stack prepared inputs of one shape on the device. A function's stay Python objects."""
        columns = map(np.stack, zip(*inputs, strict=True))
        return [
            array if array.dtype == object else torch.from_numpy(array).to(self.device)
            for array in columns
        ]

    def predict(self, inputs: Sequence[PreparedInput]) -> NamedTensors:
        """Return ``predict_batch`` of prepared inputs of one shape, retrying a model function."""
        call = partial(self.predict_batch, self.collate(inputs))
        return call_with_backoff(call, self.max_attempts) if self.max_attempts else call()

    def predict_batch(self, batch: Sequence[Tensor]) -> NamedTensors:
        """Return float32 logits and float16 evidence for what ``collate`` returns."""
        outputs: NamedTensors = {}
        for source, index in self._sources:
            inputs = self.branches[index].preprocessor.normalize_batch(batch[index])
            outputs |= source.compute(self.branches[index], inputs, batch[-1])
        return {
            name: values if name == LOGITS else values.clamp(-FLOAT16_MAX, FLOAT16_MAX).half()
            for name, values in outputs.items()
        }


def _identify_model(model: Model) -> str | None:
    """Return a digest of the `version` of `model`, or else of its weights if it has any."""
    if model.version is not None:
        return compute_fingerprint(str(model.version))
    return None if model.is_black_box else hash_weights(model.module.cpu())
