"""One command of a job, validated by the command line's parser, and the paths that it uses."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cyclopts import CycloptsError

from tipray.cli.application import build_app
from tipray.cli.common import normalize_arguments
from tipray.core.errors import TiprayError, summarize_error
from tipray.core.options import ModelSpec
from tipray.filesystem.credentials import check_no_secret

INPUT_OPTIONS = ("train", "validation", "test", "pools", "monitor", "labels")
OUTPUT_OPTIONS = ("out", "export", "export_images", "report")


@dataclass(frozen=True)
class Step:
    """A command's arguments, its parsed keyword `options`, and its paths and model specs."""

    arguments: tuple[str, ...]
    input_paths: tuple[str, ...]
    output_paths: tuple[str, ...]
    model_files: tuple[str, ...]
    models: tuple[str, ...]
    options: dict[str, Any]

    @classmethod
    def parse(cls, command: str | Sequence[str]) -> Step:
        """Parse `command` without a shell: quotes group words, and nothing is expanded."""
        try:
            arguments = shlex.split(command) if isinstance(command, str) else list(command)
        except ValueError as error:
            raise TiprayError(summarize_error(error).lower()) from error
        arguments = arguments[arguments[:1] == ["tipray"] :]
        for argument in arguments:
            check_no_secret(argument)
        if (
            not arguments
            or arguments[0] == "submit"
            or {"--help", "-h", "--version"} & set(arguments)
        ):
            raise TiprayError("expected a command such as score, with its options")
        try:
            _, bound, _ = build_app().parse_args(
                normalize_arguments(arguments), print_error=False, exit_on_error=False
            )
        except CycloptsError as error:
            raise TiprayError(summarize_error(error)) from error
        options = bound.kwargs
        if getattr(options.get("compute"), "address", None):
            raise TiprayError("remove --address: a job runs on the cluster that it is submitted to")
        spec = options.get("spec") or ModelSpec()
        second_opinion = getattr(options.get("evidence"), "second_opinion", None)
        models = tuple(filter(None, (spec.model, second_opinion)))
        return cls(
            tuple(arguments),
            _flatten_strings([*bound.args, *map(options.get, INPUT_OPTIONS)]),
            _flatten_strings(list(map(options.get, OUTPUT_OPTIONS))),
            _get_model_files(spec, models),
            models,
            options,
        )

    def __str__(self) -> str:
        return shlex.join(["tipray", *self.arguments])


def is_relative_path(path: str) -> bool:
    """Return whether `path` is relative, and so refers to a file uploaded with the job."""
    return "://" not in path and not path.startswith(("/", "~"))


def _flatten_strings(values: list[Any]) -> tuple[str, ...]:
    groups = (value if isinstance(value, list) else [value] for value in values)
    return tuple(text for group in groups for text in group if isinstance(text, str))


def _get_model_files(spec: ModelSpec, models: Sequence[str]) -> tuple[str, ...]:
    files = [spec.weights]
    if spec.classes and "," not in spec.classes:
        files.append(spec.classes)
    for model in models:
        source = model.rpartition(":")[0]
        if source.endswith(".py"):
            files.append(source)
        elif not source or "://" in model:  # a torch.export file, or a retrained model's directory
            files.append(model)
    return tuple(filter(None, files))
