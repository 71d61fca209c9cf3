"""The data sets, models and sizes of a replication."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal, get_args

from cyclopts import Parameter

from benchmarks.support.directories import get_data_directory, get_work_directory

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"
Experiment = Literal["ranking", "estimation", "active-learning", "timing"]


@dataclass(frozen=True)
class Settings:
    """The options of a replication. The defaults are sized for two CPU cores.

    Parameters
    ----------
    experiments
        The experiments to run. The page's tables for the others stay as they are.
    subjects
        DATA_SET:ARCHITECTURE pairs. Data sets: fashion-mnist, cifar10, mnist, cifar10-full,
        cifar100, gtsrb, or a directory with train/ and test/. Architectures: small-cnn, resnet20,
        or any torchvision name.
    data
        The directory with cifar10/, outputs/ and torchvision's copies of the other data sets.
    work
        Where models, outputs and results are kept, so that a second run resumes.
    seeds
        The number of repetitions of each experiment.
    published
        By data set, a directory of published -C files to use as its corrupted pool.
    pools
        By DATA_SET/NAME, a directory of images for the accuracy experiments, such as CINIC-10.
    foreign
        The data set that fills half of a pool: by default fashion-mnist, or cifar10 for that.
    saved
        Also run on each directory of saved outputs in DATA/outputs/ and DATA/imagenet-outputs/.
    clusters
        DeepFPC's P and S, which the paper does not give.
    epochs
        The number of training epochs for a model without weights under `data`.
    image_size
        The side that a torchvision architecture sees, and at which images of varying size are kept.
    retrain_subjects
        The data sets on which active learning runs.
    retrain_rows
        Training images that each retraining keeps beside the selection.
    retrain_epochs
        The maximum number of epochs of each retraining.
    redo
        Recompute the results of these methods, pools or experiments, such as auto or timing.
    out
        The directory for replication.md and its plots.
    """

    experiments: tuple[Experiment, ...] = get_args(Experiment)
    subjects: tuple[str, ...] = ("fashion-mnist:small-cnn", "cifar10:resnet20")
    data: Annotated[Path, Parameter(parse=False)] = field(default_factory=get_data_directory)
    work: Annotated[Path, Parameter(parse=False)] = field(
        default_factory=lambda: get_work_directory("replication")
    )
    seeds: int = 3
    published: dict[str, Path] = field(default_factory=dict)
    pools: dict[str, Path] = field(default_factory=dict)
    foreign: str | None = None
    saved: bool = True
    clusters: int = 10
    epochs: int = 6
    image_size: int = 64
    retrain_subjects: tuple[str, ...] = ("fashion-mnist", "mnist")
    retrain_rows: int = 5000
    retrain_epochs: int = 10
    redo: tuple[str, ...] = ()
    out: Path = DOCS_DIRECTORY
