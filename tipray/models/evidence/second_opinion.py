"""Another model: its features and, if it classifies into the same classes, its logits."""

from dataclasses import dataclass, replace

from torch import Tensor

from tipray.core.options import DEFAULT_SECOND_OPINION, ModelSpec
from tipray.data.batch import FEATURES, SECOND_LOGITS, SECOND_OPINION
from tipray.data.classes import normalize_class_name
from tipray.data.output_format import LOGITS
from tipray.models.branch import Branch
from tipray.models.branch_factory import build_branch
from tipray.models.evidence.source import SourceContext
from tipray.models.loading import load_model
from tipray.models.model import Model
from tipray.models.network import NamedTensors

SMALL_IMAGE_SIDE = 112
MIN_SHARED_NAME_FRACTION = 0.9  # libraries spell a few of ImageNet's classes differently


@dataclass(frozen=True)
class SecondOpinion:
    is_classifier: bool

    def compute(self, branch: Branch, inputs: Tensor, original_sizes: Tensor) -> NamedTensors:
        outputs = branch.predict(inputs)
        features = {SECOND_OPINION: outputs.get(FEATURES, outputs[LOGITS])}
        return features | ({SECOND_LOGITS: outputs[LOGITS]} if self.is_classifier else {})


def create_source(
    context: SourceContext,
) -> tuple[SecondOpinion, Branch] | None:
    """Load the model that ``Evidence.second_opinion`` names."""
    if not (name := context.evidence.second_opinion):
        return None
    spec = ModelSpec(name)
    is_small = (
        context.branch.takes_image_tensors and context.branch.pixel_count <= SMALL_IMAGE_SIDE**2
    )
    if name == DEFAULT_SECOND_OPINION and is_small:
        spec = replace(spec, image_size=SMALL_IMAGE_SIDE)
    model = load_model(spec, needs_head=False)
    branch = build_branch(model, context.modality, context.probes, None, True).optimize()
    # Hugging Face gives an encoder a random head, whose classes have no names.
    has_trained_head = model.classes is not None or not name.startswith("hf:")
    is_same_task = branch.class_count == context.branch.class_count and _has_same_classes(
        model, context.model
    )
    return SecondOpinion(has_trained_head and is_same_task), branch


def _has_same_classes(model: Model, other: Model) -> bool:
    """Return False if the class names of the two models show another order or other classes."""
    if model.classes is None or other.classes is None:
        return True
    match_count = sum(
        bool(_split_synonyms(name) & _split_synonyms(other_name))
        for name, other_name in zip(model.classes, other.classes, strict=False)
    )
    return match_count >= MIN_SHARED_NAME_FRACTION * len(other.classes)


def _split_synonyms(class_name: object) -> set[str]:
    return set(map(normalize_class_name, str(class_name).split(",")))
