"""`compare`: the differences between runs."""

from typing import TYPE_CHECKING

from tipray.accuracy import comparison
from tipray.api.run import Run
from tipray.core.errors import TiprayError
from tipray.filesystem.location import PathLike

if TYPE_CHECKING:
    from tipray.report.rendering import Report


class Comparison(comparison.Comparison):
    """Runs in order, such as one a week, or two models on one pool. It follows later labels."""

    def report(self, out: PathLike | None = None) -> Report:
        """Build one self-contained HTML page, with the runs' accuracies plotted.

        Parameters
        ----------
        out
            The file to write. By default the page is only returned.

        Returns
        -------
        Report
            Its ``html`` and ``path``. A notebook displays it.
        """
        from tipray.report.comparison_page import create_comparison_report

        return create_comparison_report(self, out)


def compare(*runs: Run | PathLike) -> Comparison:
    """Compare runs' accuracy, predicted class distribution and confidence.

    Parameters
    ----------
    *runs
        Two or more runs or run directories, earliest first.

    Returns
    -------
    Comparison
        Print it, or call its `summarise`.
    """
    if len(runs) < 2:
        raise TiprayError(f"compare needs at least two runs, got {len(runs)}")
    return Comparison([run if isinstance(run, Run) else Run.open(run) for run in runs])
