"""A classifier with its preprocessing and class names. Importing this does not load torch."""

import os
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal

from tipray.core.errors import TiprayError
from tipray.core.options import ModelSpec, check_at_least, check_choice
from tipray.core.process_local import ProcessLocal
from tipray.data.modality_names import IMAGE, MODALITY_NAMES
from tipray.data.model_metadata import ModelMetadata
from tipray.data.output_format import LOGITS, PROBABILITIES
from tipray.filesystem.location import PathLike
from tipray.readers.class_files import read_class_names


@dataclass(frozen=True, eq=False)
class Model:
    """A classifier: a torch module, or any function from a batch to logits or probabilities.

    Parameters
    ----------
    module
        A torch module, of which tipray runs a copy in eval mode. Or a function, or an estimator
        with ``predict_proba``. A function takes a list of RGB PIL images, a list of strings or a
        pandas data frame, and returns an array of shape (inputs, classes), or a dict with that
        array and ``features``.
    preprocess
        Converts one image, text or row to a tensor or array, as the validation transform of
        training code does. A function then takes these stacked. For a ``transformers`` text model,
        its tokenizer.
    classes
        A name for each output.
    feature_layer
        The module whose output is the features. By default, the input of the last linear layer.
    version
        Identifies the model in place of a hash of its weights. A monitor refuses another version,
        and stored outputs are reused only for the same one. By default a function is identified by
        its outputs for the pool's first inputs.
    output_kind
        Whether the model returns ``logits`` or ``probabilities``. By default, this is detected.
    max_attempts
        How often a function is called on a batch, with back-off, before the command stops.
    modality
        ``image``, ``text`` or ``table``: a pool of other inputs is refused.

    Examples
    --------
    >>> import numpy as np, pandas as pd, tipray
    >>> model = Model(lambda rows: np.column_stack([rows["height"], rows["width"]]))
    >>> pool = pd.DataFrame({"height": [9.0, 3.0, 1.0], "width": [2.0, 3.1, 5.0]})
    >>> tipray.score(pool, model=model, method="gini").ranking()["id"].to_pylist()
    [1, 2, 0]
    """

    module: Any
    preprocess: Any = None
    _: KW_ONLY
    classes: Sequence[str] | None = None
    feature_layer: str | None = None
    version: str | None = None
    output_kind: Literal["logits", "probabilities"] | None = None
    max_attempts: int = 10
    modality: str | None = None

    def __post_init__(self) -> None:
        check_at_least(1, max_attempts=self.max_attempts)
        check_choice((LOGITS, PROBABILITIES), output_kind=self.output_kind or LOGITS)
        check_choice(MODALITY_NAMES, modality=self.modality or IMAGE)

    @property
    def is_black_box(self) -> bool:
        """Whether the loaded model runs outside torch, and so only on a CPU."""
        return getattr(self.module, "is_black_box", False)

    @classmethod
    def from_factory(
        cls, factory: Callable[[], Any], preprocess: Any = None, **options: Any
    ) -> Model:
        """Create a model whose function each worker builds for itself.

        Parameters
        ----------
        factory
            Takes no argument and returns the function, which need not be picklable.
        preprocess, **options
            As for ``Model``.

        Returns
        -------
        Model
        """
        return cls(ProcessLocal(factory), preprocess, **options)


ModelLike = Model | ModelSpec | PathLike | None


def as_spec(model: ModelLike) -> ModelSpec:
    """Return the spec of `model`, which is empty for a ``Model`` that is already loaded."""
    if isinstance(model, ModelSpec):
        return model
    if isinstance(model, str | os.PathLike):
        return ModelSpec(os.fspath(model))
    if model is None or isinstance(model, Model):
        return ModelSpec()
    raise TiprayError(
        f"expected a model spec or tipray.Model(module, preprocess), got {type(model).__name__}"
    )


def with_class_names(origin: ModelMetadata, model: ModelLike) -> ModelMetadata:
    """Return `origin` with the `classes` of `model`, which also name saved outputs."""
    classes = model.classes if isinstance(model, Model) else as_spec(model).classes
    return origin if classes is None else replace(origin, classes=read_class_names(classes))
