"""The command that fine-tunes a model on runs' labels."""

from typing import Annotated

from cyclopts import Group, Parameter

import tipray
from tipray.cli.common import JsonFlag, ModelOptions, OverwriteFlag, print_json, print_next_command
from tipray.retraining.options import Training

TrainingOptions = Annotated[
    Training | None, Parameter(name="*", group=Group("Training", sort_key=2))
]


def retrain(
    *runs: str,
    train: list[str],
    test: list[str],
    out: str,
    validation: list[str] | None = None,
    columns: str | None = None,
    train_rows: int | None = None,
    check_accuracy: Annotated[bool, Parameter(negative="--no-check-accuracy")] = True,
    overwrite: OverwriteFlag = False,
    as_json: JsonFlag = False,
    spec: ModelOptions = None,
    training: TrainingOptions = None,
) -> None:
    """Fine-tune a copy of the model on its training data plus the runs' labelled inputs.

    Parameters
    ----------
    runs
        Runs of images that have labels, earliest first. The last one's model is the default.
    train
        The model's training images, with labels.
    test
        Labelled images on which accuracy is measured, before and after. Training never sees them.
    out
        A directory for the new model, which --model accepts.
    validation
        Labelled images whose loss stops the training. Without them, the training loss does.
    columns
        Column roles of a table, as ROLE=NAME pairs, such as id=ImageId,label=Class.
    train_rows
        Use a random sample of about this many training images.
    check_accuracy
        Stop if the training labels and the predictions agree no better than chance.
    """
    from tipray.data.columns import parse_columns

    result = tipray.retrain(
        runs,
        train=train,
        test=test,
        out=out,
        validation=validation,
        model=spec,
        columns=parse_columns(columns),
        train_rows=train_rows,
        training=training,
        check_accuracy=check_accuracy,
        overwrite=overwrite,
    )
    if as_json:
        print_json({"model": out} | vars(result))
        return
    print(result)
    if result.verdict != "worse":
        data_options = ["--train", *train]
        data_options += ["--validation", *validation] if validation else []
        data_options += ["--columns", columns] if columns else []
        print_next_command("fit", *data_options, "--model", out, "--out", "new-monitor")
