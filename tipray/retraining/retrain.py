"""`retrain`: fine-tune a model on runs' labels, and measure the change in accuracy."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import reduce
from os.path import realpath
from typing import Any

import numpy as np
import torch
from torch import nn

from tipray.accuracy.overlap import has_input_hashes
from tipray.accuracy.paired_comparison import have_same_classes
from tipray.core.errors import TiprayError
from tipray.core.logging import get_logger
from tipray.core.options import Evidence, ModelSpec, check_at_least
from tipray.data.classes import ClassVocabulary
from tipray.data.modality_names import IMAGE
from tipray.filesystem.location import Location, PathLike
from tipray.labelling.label_index import LabelIndex
from tipray.models import retrained
from tipray.models.loading import load_model
from tipray.models.model import Model, ModelLike, as_spec
from tipray.models.network import get_first_tensor
from tipray.models.predictor import Predictor, PredictorConfig
from tipray.models.torch_settings import count_usable_gpus, use_exact_float32
from tipray.pipeline.infer import iter_valid_inputs
from tipray.pipeline.labelled_pool import check_label_agreement
from tipray.readers.dispatch import open_data
from tipray.readers.input_pool import InputPool
from tipray.retraining.examples import ImageStore, LabelledImages
from tipray.retraining.loop import evaluate_module, fine_tune
from tipray.retraining.options import Training
from tipray.retraining.result import RetrainResult, compare_correctness
from tipray.runs.stored_run import StoredRun
from tipray.store.manifest import check_writable, lock_output_directory

logger = get_logger(__name__)


def retrain(
    run: StoredRun | PathLike | Sequence[StoredRun | PathLike],
    *later_runs: StoredRun | PathLike,
    train: Any,
    test: Any,
    out: PathLike,
    validation: Any = None,
    model: ModelLike = None,
    columns: Mapping[str, str] | None = None,
    train_rows: int | None = None,
    training: Training | None = None,
    check_accuracy: bool = True,
    overwrite: bool = False,
) -> RetrainResult:
    """Fine-tune a copy of the model on its training data plus the runs' labelled inputs.

    Parameters
    ----------
    run, *later_runs
        Runs of images or their directories, earliest first. If several labelled the same image,
        the latest label is used.
    train, test, validation
        Labelled images, in any form that `fit` takes. Training stops on the loss of `validation`,
        or without it on the training loss. `test` is used only to measure accuracy.
    out
        A directory for the new model, which `fit` and `score` accept as `model`.
    model
        The model to start from. By default, that of the last run.
    columns
        The roles of the columns of `train`, `test` and `validation`, where they are tables.
    train_rows
        Use a random sample of about this many training images.
    training
        The optimizer and its options.
    check_accuracy
        Raise an error if the labels of `train` agree with the predictions only by chance.
    overwrite
        Replace a model in `out`.

    Returns
    -------
    RetrainResult
        The accuracies before and after, an interval on their difference, and a verdict.
    """
    check_at_least(1, train_rows=train_rows)
    training, output_directory = training or Training(), Location.parse(out)
    check_writable(output_directory, retrained.MANIFEST_KIND, overwrite)
    runs = [
        item if isinstance(item, StoredRun) else StoredRun.open(item)
        for item in (*(run if isinstance(run, list | tuple) else [run]), *later_runs)
    ]
    if not runs:
        raise TiprayError("retrain needs at least one run, got none")
    names = [str(item.location or f"run {number}") for number, item in enumerate(runs, 1)]
    label_indices = list(map(_read_label_index, runs, names, strict=True))
    datasets = {"train": train, "test": test} | (
        {} if validation is None else {"validation": validation}
    )
    pools = {name: _open_images(data, name, columns) for name, data in datasets.items()}
    spec = _resolve_spec(model, runs[-1], output_directory)
    loaded_model = load_model(model if isinstance(model, Model) else spec)
    if getattr(loaded_model.module, "fixed_batch_size", None):
        raise TiprayError("a model exported for one batch size cannot be trained: give its source")
    if loaded_model.is_black_box or pools["train"].modality != IMAGE:
        raise TiprayError(
            "`retrain` needs a torch model of images: train this model in your own code"
        )
    example = next(iter_valid_inputs(pools["train"]))
    predictor = Predictor(
        PredictorConfig(loaded_model, Evidence(feature_dims=0), "float32", example)
    )
    origin = runs[-1].facts.origin.merge(predictor.origin, names[-1], "the model")
    for earlier_run, name in zip(runs[:-1], names, strict=False):
        if not have_same_classes(earlier_run.facts.origin, origin):
            raise TiprayError(f"{name} has other classes than {names[-1]}")
    predictor.move_to_device("cuda" if count_usable_gpus() else "cpu")

    with tempfile.TemporaryFile(prefix="tipray-") as file:
        store = ImageStore(predictor, file)
        classes = ClassVocabulary(origin.class_count, origin.classes)
        added_images = reduce(
            lambda earlier, later: earlier.exclude(later) + later,
            map(store.add_selection, label_indices, names, strict=True),
        )
        train_fraction = train_rows / pools["train"].row_count if train_rows else 1
        original_images = store.add_pool(pools["train"], classes, train_fraction, training.seed)
        if check_accuracy:
            check_label_agreement(
                original_images.labels,
                original_images.predictions,
                classes.class_count,
                pools["train"].name,
            )
        # Where the run labelled a training image, its label is the newer one.
        train_images = original_images.exclude(added_images) + added_images
        validation_images = None
        if validation is not None:
            validation_images = _exclude_training_images(
                store.add_pool(pools["validation"], classes), train_images, "validation"
            )
        all_test_images = store.add_pool(pools["test"], classes)
        test_images = _exclude_training_images(
            all_test_images,
            train_images + validation_images if validation_images else train_images,
            "test",
        )

        with lock_output_directory(output_directory, retrained.MANIFEST_KIND, overwrite):
            network = _LogitsModule(loaded_model.module, predictor)
            history = fine_tune(network, train_images, validation_images, training, _log_epoch)
            was_correct = test_images.predictions == test_images.labels
            with use_exact_float32():
                is_correct = evaluate_module(network, test_images, training.batch_size)[1].numpy()
            result = RetrainResult(
                **compare_correctness(was_correct, is_correct),
                overlapping=len(all_test_images) - len(test_images),
                added=len(added_images),
                trained_on=len(train_images),
                **vars(history),
            )
            report = asdict(result) | {"training": asdict(training), "parent": origin.weights}
            hashes = store.selection_hashes.union(origin.training_hashes)
            retrained.write_model(
                output_directory,
                loaded_model.module,
                spec,
                origin.classes,
                report,
                np.array(sorted(hashes), np.uint64),
            )
    return result


class _LogitsModule(nn.Module):
    """Wrapper that converts a model's output to logits, and unfreezes a fully frozen model."""

    def __init__(self, module: nn.Module, predictor: Predictor) -> None:
        super().__init__()
        self.module, self.to_logits = module.to(predictor.device), predictor.to_logits
        if not list(module.parameters()):
            raise TiprayError("the model has no parameters to train")
        if not any(parameter.requires_grad for parameter in module.parameters()):
            module.requires_grad_(True)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.to_logits(
            get_first_tensor(self.module(images)).reshape(len(images), -1).float()
        )


def _read_label_index(run: StoredRun, name: str) -> LabelIndex:
    columns = ["uri"] * ("uri" in run.columns) + ["content_hash"] * has_input_hashes(run)
    label_index = LabelIndex.from_run(run, columns=columns)
    if not label_index.is_labelled.any():
        raise TiprayError(f"{name} has no labels yet: use `tipray select`, then `tipray label`")
    if "uri" not in run.columns or label_index.table["uri"].null_count == len(label_index.table):
        raise TiprayError(f"{name} does not record where its images are: score them from files")
    return label_index


def _open_images(data: Any, name: str, columns: Mapping[str, str] | None) -> InputPool:
    pool = open_data(data, columns=columns)
    if not isinstance(pool, InputPool):
        raise TiprayError(f"expected `{name}=` to be images, got saved outputs in {pool.name}")
    return pool if pool.paths else replace(pool, name=f"the {name} data")


def _resolve_spec(model: ModelLike, run: StoredRun, out: Location) -> ModelSpec:
    """Return the spec of `model`, with unset options taken from `run`."""
    if isinstance(model, Model):
        return ModelSpec()
    spec = retrained.merge_specs(
        retrained.resolve_spec(as_spec(model)), retrained.resolve_spec(run.facts.origin.spec)
    )
    if spec.weights and realpath(Location.parse(spec.weights).path) == realpath(
        (out / retrained.WEIGHTS_FILE).path
    ):
        raise TiprayError(f"{out} holds the weights to start from: choose another `out=`")
    return spec


def _exclude_training_images(
    images: LabelledImages, training_images: LabelledImages, name: str
) -> LabelledImages:
    if not len(held_out := images.exclude(training_images)):
        raise TiprayError(
            f"every image of `{name}=` is also used for training: pass held-out images"
        )
    return held_out


def _log_epoch(epoch: int, loss: float) -> None:
    logger.info(f"Epoch {epoch}: loss {loss:.4f}")
