"""Parse and validate a job file, and collect the files to upload with it."""

import json
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tipray.cli.jobs.model_imports import find_model_sources
from tipray.cli.jobs.option_checks import check_option_values
from tipray.cli.jobs.steps import Step, is_relative_path
from tipray.core.errors import TiprayError
from tipray.filesystem.credentials import SECRET_NAME_PATTERN, check_no_secret
from tipray.filesystem.location import WILDCARD_PATTERN, Location, PathLike
from tipray.readers.file_kinds import is_hidden

STEPS_FILE = "_tipray_steps.json"
MAX_UPLOAD_BYTES = 100 << 20  # the limit of Ray's Jobs API


class _JobFileSchema(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    steps: Annotated[list[str | list[str]], Field(min_length=1)]
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9][\w.-]{0,59}$")] = "tipray"
    files: list[str] = []
    pip: list[str] = []
    environment: dict[str, str] = {}
    send_tipray: bool = True


@dataclass(frozen=True)
class Job:
    """A validated job. `files` are relative to `directory`, which contains the job file."""

    name: str
    steps: tuple[Step, ...]
    directory: Path
    files: tuple[Path, ...]
    pip: tuple[str, ...]
    environment: dict[str, str]
    send_tipray: bool

    @classmethod
    def from_file(cls, path: PathLike) -> Job:
        """Read and validate the job file at `path`, without contacting a cluster."""
        content, directory = _parse_job_file(path), Path(path).expanduser().absolute().parent
        _check_no_secrets(content)
        steps = []
        for step_number, command in enumerate(content.steps, 1):
            try:
                steps.append(Step.parse(command))
                check_option_values(steps[-1].arguments[0], steps[-1].options)
                _check_relative_paths(steps[-1], directory, content.files)
            except TiprayError as error:
                raise TiprayError(f"step {step_number} of {path}: {error}") from error
        files = _list_upload_files(directory, content.files, steps)
        if (size := sum((directory / file).stat().st_size for file in files)) > MAX_UPLOAD_BYTES:
            raise TiprayError(
                f"the files of {path} take {size / 2**20:,.0f} MiB, and a job may send "
                f"{MAX_UPLOAD_BYTES >> 20}: put weights and data in an object store, "
                "and name their URIs"
            )
        return cls(
            content.name,
            tuple(steps),
            directory,
            tuple(files),
            tuple(content.pip),
            content.environment,
            content.send_tipray,
        )

    def stage_files(self, target: Path) -> None:
        """Copy the files and steps to `target`, the job's working directory on every node."""
        for file in self.files:
            (target / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(self.directory / file, target / file)
        (target / STEPS_FILE).write_text(json.dumps([step.arguments for step in self.steps]))


def _parse_job_file(path: PathLike) -> _JobFileSchema:
    """Parse the file. Errors never quote its content, which may include a secret."""
    try:
        return _JobFileSchema.model_validate(yaml.safe_load(Path(path).expanduser().read_bytes()))
    except FileNotFoundError:
        raise TiprayError(f"{path} does not exist") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        position = f": see line {mark.line + 1}" if mark else ""
        raise TiprayError(f"{path} is not valid YAML{position}") from None
    except ValidationError as error:
        detail = min(error.errors(), key=lambda entry: entry["type"] != "extra_forbidden")
        if detail["type"] == "extra_forbidden" or not detail["loc"]:
            suffix = f", got {detail['loc'][0]}" if detail["loc"] else ""
            keys = ", ".join(_JobFileSchema.model_fields)
            raise TiprayError(f"expected the keys {keys} in {path}{suffix}") from None
        position = ".".join(map(str, detail["loc"][:2]))
        raise TiprayError(f"{position} in {path}: {detail['msg']}") from None


def _check_no_secrets(content: _JobFileSchema) -> None:
    for name in filter(SECRET_NAME_PATTERN.search, content.environment):
        raise TiprayError(
            f"{name} looks like a secret, and Ray logs a job's environment: "
            "set it on the cluster's nodes instead"
        )
    for text in (*content.environment.values(), *content.pip):
        check_no_secret(text)


def _check_relative_paths(step: Step, directory: Path, uploaded_names: list[str]) -> None:
    for path in filter(is_relative_path, step.output_paths):
        raise TiprayError(
            f"{path} would be lost with the job's temporary directory: write to a URI, or to an "
            "absolute path that the nodes share"
        )
    for path in filter(is_relative_path, step.input_paths):
        prefix = Location.parse(directory / WILDCARD_PATTERN.split(path)[0]).path
        if not any(
            Path(prefix).is_relative_to(os.path.normpath(directory / name))
            for name in uploaded_names
        ):
            raise TiprayError(
                f"the cluster cannot access {path}: use a URI or an absolute path that the nodes "
                "share, or list it under `files`"
            )


def _list_upload_files(directory: Path, names: list[str], steps: list[Step]) -> list[Path]:
    """Return the files of `names`, and the models, weights and imported sources of `steps`."""
    model_files = (name for step in steps for name in step.model_files if is_relative_path(name))
    files = {
        file for name in (*names, *model_files) for file in _iter_upload_files(directory, name)
    }
    for model in {model for step in steps for model in step.models if is_relative_path(model)}:
        for source in find_model_sources(model, directory):
            files.update(_iter_upload_files(directory, os.path.relpath(source, directory)))
    return sorted(files)


def _iter_upload_files(directory: Path, name: str) -> Iterator[Path]:
    """Yield the file `name` or the files below it, except hidden ones such as ``.env``."""
    relative_path = Path(os.path.normpath(name))
    if relative_path.is_absolute() or relative_path.parts[:1] in (("..",), ("~",)):
        raise TiprayError(f"{name} cannot be sent, because it is not below {directory}")
    if (directory / relative_path).is_file():
        yield relative_path
    elif not (directory / relative_path).is_dir():
        raise TiprayError(f"{directory / relative_path} does not exist")
    for parent, subdirectories, names in os.walk(directory / relative_path):
        subdirectories[:] = [
            entry for entry in subdirectories if not is_hidden(entry) and entry != "__pycache__"
        ]
        yield from (
            Path(parent, entry).relative_to(directory) for entry in names if not is_hidden(entry)
        )
