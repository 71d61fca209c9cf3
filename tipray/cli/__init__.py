"""The command line: arguments in, library calls out.

A command's module imports no heavy library at the top, so that ``--help`` is instant.
"""

import atexit
import gc
import os
import signal
import sys


def _skip_final_garbage_collection() -> None:
    """Save two seconds with torch loaded, and hide the leaks that Triton would then report."""
    gc.freeze()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def main() -> None:
    """Run the command in ``sys.argv``, and exit with its status."""
    # Imports create many objects and no garbage. Scanning them takes a fifth of a short command.
    gc.set_threshold(200_000)
    atexit.register(_skip_final_garbage_collection)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    from tipray.cli.application import run_command  # after the threshold is raised

    sys.exit(run_command(sys.argv[1:]))
