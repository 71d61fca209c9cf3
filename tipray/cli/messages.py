"""Log records and errors as the command line shows them.

The library names a parameter as Python code in backticks, such as ```overwrite=True``` or
```model=```. Here that becomes the option, ``--overwrite`` or ``--model``.
"""

import ast
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tipray.core.overrides import override_attributes

_PARAMETER_PATTERN = re.compile(r"`([a-z][a-z_]*)=([^`]*)`")


def format_message(message: str) -> str:
    """Return `message` with parameters spelled as options, and control characters escaped.

    >>> format_message("pass `overwrite=True`, `check_accuracy=False` or `image_size=`")
    'pass --overwrite, --no-check-accuracy or --image-size'
    >>> format_message("`goal='errors'` ignores `columns={'id': 'Image Id'}`")
    "--goal errors ignores --columns 'id=Image Id'"
    """
    lines = _PARAMETER_PATTERN.sub(_format_option, message).split("\n")
    return "\n".join(map(escape_control_characters, lines))


def escape_control_characters(text: str) -> str:
    """Return `text` with each character that a terminal would interpret as its escape sequence."""
    return "".join(
        character if character.isprintable() else repr(character)[1:-1] for character in text
    )


def _format_option(parameter: re.Match[str]) -> str:
    name, value = parameter[1].replace("_", "-"), parameter[2]
    if value in ("", "True", "False"):
        return f"--no-{name}" if value == "False" else f"--{name}"
    with suppress(ValueError, SyntaxError):
        value = ast.literal_eval(value)
    if isinstance(value, dict):
        value = ",".join(f"{key}={item}" for key, item in value.items())
    return f"--{name} {shlex.quote(str(value))}"


def print_message(message: str) -> None:
    """Print `message` to standard error, formatted by `format_message`."""
    print(format_message(message), file=sys.stderr, flush=True)


@contextmanager
def log_to_standard_error() -> Iterator[None]:
    """Write the package's log records from level INFO up to standard error."""
    import logging  # deferred, because it imports traceback and adds a tenth to --help

    from tipray.core.logging import ROOT_LOGGER_NAME

    class MessageFormatter(logging.Formatter):
        def format(self, record: logging.LogRecord) -> str:
            return format_message(record.getMessage())

    logger, handler = logging.getLogger(ROOT_LOGGER_NAME), logging.StreamHandler(sys.stderr)
    handler.setFormatter(MessageFormatter())
    previous_level = logger.level
    logger.setLevel(logging.INFO)
    try:
        # A job nests these blocks, and a model file may configure the root logger.
        with override_attributes(logger, handlers=[handler], propagate=False):
            yield
    finally:
        logger.setLevel(previous_level)
