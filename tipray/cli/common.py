"""Argument types and output helpers that several commands share."""

import dataclasses
import json
import os
import shlex
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

from cyclopts import Group, Parameter

from tipray.cli.messages import escape_control_characters
from tipray.core.options import DEFAULT_SECOND_OPINION, BoxOptions, Compute, Evidence, ModelSpec

ModelOptions = Annotated[ModelSpec | None, Parameter(name="*", group=Group("Model", sort_key=1))]
BoxFlags = Annotated[BoxOptions | None, Parameter(name="*", group=Group("Boxes", sort_key=2))]
EvidenceOptions = Annotated[
    Evidence | None,
    Parameter(
        name="*",
        group=Group("Evidence", sort_key=3),
        name_transform=lambda name: (
            "evidence-budget" if name == "budget" else name.replace("_", "-")
        ),
    ),
]
ComputeOptions = Annotated[Compute | None, Parameter(name="*", group=Group("Compute", sort_key=4))]
JsonFlag = Annotated[bool, Parameter(name="--json", help="Print one JSON object instead of text.")]
OverwriteFlag = Annotated[bool, Parameter(help="Replace a finished result in --out.")]
LimitOption = Annotated[int | None, Parameter(help="Use only this many rows, from the start.")]

EXIT_INTERRUPTED = 130
_IMPLICIT_OPTION_VALUES = {"--second-opinion": DEFAULT_SECOND_OPINION, "--layers": "auto"}
_PER_CHANNEL_OPTIONS = ("--mean", "--std")


def normalize_arguments(arguments: Sequence[str]) -> list[str]:
    """Insert the implicit value of an option that has none, and join ``--mean 0.5 0.5 0.5``."""
    normalized: list[str] = []
    for argument, next_argument in zip(arguments, [*arguments[1:], "--"], strict=False):
        if (
            len(normalized) > 1
            and normalized[-2] in _PER_CHANNEL_OPTIONS
            and argument.replace(".", "", 1).strip(",").isdecimal()
        ):
            normalized[-1] += f",{argument}"
            continue
        normalized.append(argument)
        if argument in _IMPLICIT_OPTION_VALUES and next_argument.startswith("--"):
            normalized.append(_IMPLICIT_OPTION_VALUES[argument])
    return normalized


def print_json(value: Any) -> None:
    """Print `value` as one line of JSON, with dataclasses as objects."""
    print(json.dumps(value, default=dataclasses.asdict, allow_nan=False))


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print aligned columns, with control characters escaped."""
    lines = [[escape_control_characters(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  " + "  ".join(map(str.ljust, line, widths, strict=True)).rstrip())


def print_next_command(*arguments: object) -> None:
    """Print the suggested next command, quoted for a shell."""
    print("Next: tipray", *(quote_argument(str(argument)) for argument in arguments))


def quote_argument(argument: str) -> str:
    r"""Quote `argument` for a shell, with no control character in the result.

    >>> print(quote_argument("my run"), quote_argument("a\x1b'b"))
    'my run' $'a\x1b\x27b'
    """
    if argument.isprintable():
        return shlex.quote(argument)
    escaped = "".join(
        character
        if character.isprintable() and character not in "'\\"
        else "".join(f"\\x{byte:02x}" for byte in os.fsencode(character))
        for character in argument
    )
    return f"$'{escaped}'"
