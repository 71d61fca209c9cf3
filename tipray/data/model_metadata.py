"""Metadata of the model that produced a set of outputs."""

from dataclasses import dataclass, field, replace

from tipray.core.errors import TiprayError
from tipray.core.options import Evidence, ModelSpec
from tipray.data.content_hash import HASH_OF_OUTPUTS


@dataclass(frozen=True)
class ModelMetadata:
    """The description of a model that is stored with outputs, monitors and runs.

    Attributes
    ----------
    class_count, classes
        The number of classes, and their names if known.
    kind
        ``logits`` or ``probabilities``.
    weights, spec, evidence
        If tipray ran the model: the hash of its weights, its spec and the evidence options.
    preprocessing
        If tipray ran the model: a fingerprint of its preprocessing.
    hash_source
        What the rows' content hashes cover: the encoded ``inputs``, or the saved ``outputs``.
    training_hashes
        The content hashes of the pool rows that `retrain` trained the model on.
    """

    class_count: int
    kind: str = "logits"
    classes: tuple[str, ...] | None = None
    weights: str | None = None
    spec: ModelSpec = field(default_factory=ModelSpec)
    evidence: Evidence = field(default_factory=Evidence)
    preprocessing: str | None = None
    hash_source: str = HASH_OF_OUTPUTS
    training_hashes: tuple[int, ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        if self.classes is not None and len(self.classes) != self.class_count:
            raise TiprayError(
                f"got {len(self.classes):,} class names for {self.class_count:,} classes"
            )

    def merge(
        self, other: ModelMetadata, source_name: str, other_source_name: str
    ) -> ModelMetadata:
        """Return the combined metadata, or raise an error that names the conflicting field."""
        if self.class_count != other.class_count:
            raise TiprayError(
                f"{source_name} has {self.class_count:,} classes, but {other_source_name} has "
                f"{other.class_count:,}"
            )
        if self.weights and other.weights and self.weights != other.weights:
            raise TiprayError(
                f"{source_name} and {other_source_name} come from different models: the weights "
                f"hash to {self.weights} and {other.weights}"
            )
        if len({self.preprocessing, other.preprocessing} - {None}) > 1:
            raise TiprayError(
                f"{source_name} and {other_source_name} use different preprocessing (fingerprints "
                f"{self.preprocessing} and {other.preprocessing}): use the same transform, "
                "`image_size=`, `mean=` and `std=` for both"
            )
        if self.kind != other.kind:
            raise TiprayError(
                f"{source_name} holds {self.kind}, but {other_source_name} holds {other.kind}"
            )
        for index, (class_name, other_class_name) in enumerate(
            zip(self.classes or (), other.classes or (), strict=False)
        ):
            if class_name != other_class_name:
                raise TiprayError(
                    f"class {index} is {class_name!r} in {source_name}, but "
                    f"{other_class_name!r} in {other_source_name}"
                )
        return replace(
            self if self.weights else other,
            classes=self.classes or other.classes,
            hash_source=self.hash_source,
        )
