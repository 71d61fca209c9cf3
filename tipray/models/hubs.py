"""Load models by name, with the preprocessing and class names of their weights."""

from typing import Any

import torch

from tipray.core.errors import TiprayError
from tipray.core.logging import get_logger
from tipray.core.options import ModelSpec
from tipray.data.modality_names import IMAGE
from tipray.modalities.image.preprocessing import HubProcessor
from tipray.models.checkpoint import StateDict
from tipray.models.hub_text import create_encoder, create_text_model
from tipray.models.model import Model

logger = get_logger(__name__)

# The name of the auxiliary head, in the architectures that have one and `transform_input`.
_AUXILIARY_HEADS = {"googlenet": "aux1", "inception_v3": "AuxLogits"}


def load_timm_model(
    name: str, spec: ModelSpec, checkpoint: StateDict | None, needs_head: bool
) -> Model:
    import timm
    from timm.data import ImageNetInfo, create_transform, infer_imagenet_subset, resolve_data_config

    config = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
    size_options = (
        {"img_size": spec.image_size}
        if spec.image_size and config and config.fixed_input_size
        else {}
    )
    module = timm.create_model(name, pretrained=spec.weights is None, **size_options)
    classes = module.pretrained_cfg.get("label_names")
    if not classes and (subset := infer_imagenet_subset(module)):
        classes = ImageNetInfo(subset).label_descriptions()
    preprocess = create_transform(**resolve_data_config(model=module))
    return Model(module, preprocess, classes=classes, modality=IMAGE)


def load_torchvision_model(
    name: str, spec: ModelSpec, checkpoint: StateDict | None, needs_head: bool
) -> Model:
    """Load a torchvision model. `name` may select the weights, as in ``resnet50.IMAGENET1K_V1``."""
    from torchvision import models, transforms

    architecture, _, version = name.partition(".")
    weights = models.get_model_weights(architecture)[version or "DEFAULT"]
    options: dict[str, Any] = {"weights": weights}
    if checkpoint is not None:
        has_options = architecture in _AUXILIARY_HEADS
        options = _get_inception_options(name, checkpoint) if has_options else {}
    preset = weights.transforms()
    steps = [
        transforms.Resize(preset.resize_size[0], preset.interpolation),
        transforms.CenterCrop(preset.crop_size[0]),
        transforms.ToTensor(),
        transforms.Normalize(preset.mean, preset.std),
    ]
    module = models.get_model(architecture, **options)
    return Model(
        module, transforms.Compose(steps), classes=weights.meta["categories"], modality=IMAGE
    )


def _get_inception_options(name: str, checkpoint: StateDict) -> dict[str, bool]:
    """Return the constructor options that a GoogLeNet or Inception checkpoint was trained with.

    torchvision sets `transform_input` only for a model built from published weights, and a
    checkpoint does not record it. Those weights are assumed if `name` selects them, or if a
    GoogLeNet lacks its auxiliary heads, which torchvision then removes.
    """
    architecture, _, version = name.partition(".")
    has_auxiliary_head = any(_AUXILIARY_HEADS[architecture] in key.split(".") for key in checkpoint)
    is_fine_tuned = bool(version) or (architecture == "googlenet" and not has_auxiliary_head)
    if not is_fine_tuned:
        logger.warning(
            f"Built {architecture} with transform_input=False, as torchvision does without "
            "published weights. If the checkpoint was fine-tuned from those, pass "
            f"`model='torchvision:{architecture}.IMAGENET1K_V1'`."
        )
    return {
        "aux_logits": has_auxiliary_head,
        "transform_input": is_fine_tuned,
        "init_weights": False,
    }


def load_hugging_face_model(
    name: str, spec: ModelSpec, checkpoint: StateDict | None, needs_head: bool
) -> Model:
    try:
        import transformers
    except ImportError as error:
        raise TiprayError("hf: models need the `hf` extra: install tipray[hf]") from error

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(name)
    is_image_model = type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
    model_type = (
        transformers.AutoModelForImageClassification
        if is_image_model
        else transformers.AutoModelForSequenceClassification
    )
    module, report = model_type.from_pretrained(
        name, config=config, output_loading_info=True, dtype=torch.float32
    )
    has_head = not report["missing_keys"] or bool(spec.weights)
    if needs_head and not has_head:
        raise TiprayError(f"hf:{name} has no trained classifier: pass one as `weights=`")
    labels = [module.config.id2label[index] for index in range(module.config.num_labels)]
    classes = None if labels[0] == "LABEL_0" else labels
    if not is_image_model:
        return (
            create_text_model(name, module, classes) if has_head else create_encoder(name, module)
        )
    preprocess = HubProcessor(transformers.AutoImageProcessor.from_pretrained(name))
    return Model(module, preprocess, classes=classes, modality=IMAGE)
