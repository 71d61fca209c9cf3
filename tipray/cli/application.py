"""The cyclopts application: the table of commands, and errors as exit statuses."""

import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from cyclopts import App, Parameter

from tipray.cli.common import EXIT_INTERRUPTED, normalize_arguments
from tipray.cli.messages import log_to_standard_error, print_message
from tipray.core.errors import TiprayError
from tipray.core.version import __version__

# The module of each command, in workflow order.
COMMANDS = {
    "demo": "demo",
    "infer": "pipeline",
    "fit": "pipeline",
    "score": "pipeline",
    "select": "labelling",
    "label": "labelling",
    "estimate": "accuracy",
    "threshold": "accuracy",
    "slices": "slices",
    "report": "report",
    "compare": "accuracy",
    "evaluate": "pipeline",
    "retrain": "retrain",
    "sweep": "sweep",
    "submit": "submit",
}


def build_app() -> App:
    """Return the application with every command of `COMMANDS` registered."""
    app = App(
        name="tipray",
        help="Find a classifier's errors in unlabelled data, and measure its accuracy there.",
        version=__version__,
        help_format="plaintext",
        default_parameter=Parameter(negative=(), consume_multiple=True),
        result_action="return_value",
        suppress_keyboard_interrupt=False,
    )
    for order, (name, module) in enumerate(COMMANDS.items()):
        command = getattr(import_module(f"tipray.cli.{module}"), name)
        app.command(log_to_standard_error()(command), sort_key=order)
    return app


def run_command(arguments: Sequence[str]) -> int:
    """Run one command and return its exit status. Print a `TiprayError` as one line."""
    try:
        return build_app()(normalize_arguments(arguments)) or 0
    except BrokenPipeError:  # as under `| head`
        sys.stdout = None
        return 128 + signal.SIGPIPE
    except (TiprayError, OSError) as error:
        print_message(f"tipray: {error}")
        return 1
    except KeyboardInterrupt:
        print_message("tipray: interrupted. Repeat the command to resume.")
        return EXIT_INTERRUPTED
