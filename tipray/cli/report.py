"""The command that writes a run's HTML page."""

from typing import Annotated

from cyclopts import Parameter

import tipray
from tipray.cli.common import JsonFlag, print_json
from tipray.cli.messages import escape_control_characters


def report(
    run: str,
    /,
    *,
    out: str | None = None,
    suspects: int = 200,
    images: Annotated[bool, Parameter(negative="--no-images")] = True,
    as_json: JsonFlag = False,
) -> None:
    """Write one HTML page about a run, in which you can also label.

    Parameters
    ----------
    run
        A run directory, from score.
    out
        The file to write. By default, report.html in the run.
    suspects
        The number of likeliest errors to show, up to 1,000.
    images
        Embed small copies of the images.
    """
    page = tipray.Run.open(run).report(out, suspects=suspects, images=images)
    if as_json:
        print_json({"out": page.path, **page.counts})
        return
    counts = {"suspects": page.counts["suspects"], "sampled inputs": page.counts["sample"]}
    pending = " and ".join(f"{count:,} {name}" for name, count in counts.items() if count)
    print(f"Open the report in a browser{pending and f', where you can label {pending}'}:")
    print(escape_control_characters(str(page.path)))
