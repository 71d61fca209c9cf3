"""Option groups that the Python API and the command line share. They import nothing heavy."""

from dataclasses import dataclass
from typing import Literal

from tipray.core.errors import TiprayError

DEFAULT_SECOND_OPINION = "hf:facebook/dinov2-small"


def check_at_least(minimum: float, **values: float | None) -> None:
    """Raise unless each of `values` is None or at least `minimum`."""
    for name, value in values.items():
        if value is not None and not value >= minimum:
            raise TiprayError(f"{name.replace('_', ' ')} must be at least {minimum}, got {value}")


def check_choice(choices: tuple[str, ...], **values: str) -> None:
    """Raise unless each of `values` is one of `choices`."""
    for name, value in values.items():
        if value not in choices:
            raise TiprayError(f"{name} must be one of {', '.join(choices)}, got {value!r}")


@dataclass(frozen=True)
class ModelSpec:
    """Where a model comes from, and what to change about it.

    Parameters
    ----------
    model
        timm:NAME, torchvision:NAME, hf:NAME, a .pt2 or .onnx file, file.py:function or
        package.module:function.
    weights
        A fine-tuned checkpoint: a state dict, safetensors or Lightning file.
    classes
        Class names in the model's order: a file with one per line, or a comma-separated list.
    image_size
        The side of the square that the model sees, in pixels.
    mean
        The mean to subtract, for pixels from 0 to 1: one number or three, comma-separated.
    std
        The standard deviation to divide by, in the same form.
    feature_layer
        The module whose output is the features. By default, the input of the last linear layer.
    """

    model: str | None = None
    weights: str | None = None
    classes: str | None = None
    image_size: int | None = None
    mean: str | None = None
    std: str | None = None
    feature_layer: str | None = None


@dataclass(frozen=True)
class Evidence:
    """What inference saves beside the logits. Scoring with a monitor follows the monitor's.

    Parameters
    ----------
    feature_dims
        Project the features down to this many numbers. 0 saves none.
    layers
        Comma-separated modules whose activations to save, averaged over space. `auto` takes the
        model's top-level blocks.
    views
        Also predict on a mirrored and on a cropped copy of each image.
    second_opinion
        Another model, by any spec: a classifier of the same classes, or a frozen encoder. Without
        a value, DINOv2 for images and e5-small-v2 for text. With saved outputs, it is
        the run or outputs directory of another classifier.
    adapt_batch_norm
        Also predict with batch-norm statistics that are re-estimated on the data.
    budget
        The fraction of a pool's rows, mostly its least certain, that get the three kinds above,
        or a mirrored view if none is named. By default, named kinds cover every row, and the
        mirrored view a tenth. 0 turns them off.
    """

    feature_dims: int | None = None
    layers: str | None = None
    views: bool = False
    second_opinion: str | None = None
    adapt_batch_norm: bool = False
    budget: float | None = None

    def __post_init__(self) -> None:
        check_at_least(0, feature_dims=self.feature_dims)
        if self.budget is not None and not 0 <= self.budget <= 1:
            raise TiprayError(f"the evidence budget must be from 0 to 1, got {self.budget}")

    @property
    def names_costly_kind(self) -> bool:
        """Whether a kind of evidence that takes another forward pass is requested."""
        return bool(self.views or self.second_opinion or self.adapt_batch_norm)


@dataclass(frozen=True)
class Compute:
    """Where and how the work runs.

    Parameters
    ----------
    address
        A Ray cluster to join, or `local` to start an embedded one. By default Ray is used only
        when the work repays its start-up time.
    gpus
        The total number of GPUs, which may be fractional. By default, all for inference, and none
        for saved outputs on the host.
    actors
        Copies of the model. By default one per GPU, or else one per core.
    batch_size
        Inputs in one forward pass. By default it follows from their size and the device.
    precision
        Of the forward pass. `auto` uses faster arithmetic, and recomputes near-ties in float32.
        `bfloat16` and `float16` recompute nothing, and change some predictions.
    input_timeout
        Seconds that a worker may spend on one batch before it counts as hung. By default 30 times
        what a batch should take, and at least 30.
    """

    address: str | None = None
    gpus: float | None = None
    actors: int | None = None
    batch_size: int | None = None
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    input_timeout: float | None = None

    def __post_init__(self) -> None:
        check_at_least(0, gpus=self.gpus)
        check_at_least(1, actors=self.actors, batch_size=self.batch_size)
        check_at_least(1, input_timeout=self.input_timeout)
        check_choice(("auto", "float32", "bfloat16", "float16"), precision=self.precision)


@dataclass(frozen=True)
class BoxOptions:
    """How DeepFPC's boxes are fitted and read.

    Parameters
    ----------
    correct_clusters
        The paper's P: boxes around a class's correct predictions. Chosen by tau if omitted.
    error_clusters
        The paper's S: boxes and centroids for a class's errors. Chosen by tau if omitted.
    tau
        Add clusters until one more lowers the inertia by less than this fraction.
    group_errors_by
        An error belongs to its true class, as in the paper, or to its predicted class.
    outside
        The verdict of an input that is in no box.
    seed
        For k-means and for the reference sample.
    """

    correct_clusters: int | None = None
    error_clusters: int | None = None
    tau: float = 0.1
    group_errors_by: Literal["true", "predicted"] = "true"
    outside: Literal["uncertain", "reject"] = "uncertain"
    seed: int = 0

    def __post_init__(self) -> None:
        check_at_least(
            1, correct_clusters=self.correct_clusters, error_clusters=self.error_clusters
        )
        check_at_least(0, seed=self.seed)
        if not 0 < self.tau < 1:
            raise TiprayError(f"tau must be between 0 and 1, got {self.tau}")
        check_choice(("true", "predicted"), group_errors_by=self.group_errors_by)
        check_choice(("uncertain", "reject"), outside=self.outside)
