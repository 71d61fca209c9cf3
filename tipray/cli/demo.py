"""The `demo` command."""

import shlex

from tipray.cli.application import run_command


def demo(*, out: str = "tipray-demo") -> int:
    """Train a small model on handwritten digits, then score, label, estimate and report.

    Parameters
    ----------
    out
        The directory for the images, the model and the results.
    """
    from tipray.demo.commands import iter_demo_commands
    from tipray.demo.setup import prepare_demo

    for command in iter_demo_commands(prepare_demo(out)):
        print(f"\n$ tipray {shlex.join(command)}", flush=True)
        if status := run_command(command):
            return status
    return 0
