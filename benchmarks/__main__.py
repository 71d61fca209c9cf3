"""Run a benchmark: ``python -m benchmarks TOPIC COMMAND --data DIRECTORY``.

A topic is a module or subpackage of this package, other than `support`, that defines a
``cyclopts.App`` of that name as `app`. It is imported only when one of its commands is used.
"""

import ast
import os
import pkgutil
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter

from benchmarks.support import directories


def list_topics() -> list[str]:
    """Return the module name of each topic."""
    names = (module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)]))
    return [name for name in names if name not in ("__main__", "support")]


def read_summary(module_name: str) -> str:
    """Return the first line of a module's docstring, without importing the module."""
    source = Path(find_spec(module_name).origin).read_text(encoding="utf-8")
    return (ast.get_docstring(ast.parse(source)) or "").partition("\n")[0]


def build_app() -> App:
    """Return the application, with a subcommand for each topic."""
    app = App(
        name="python -m benchmarks",
        help="Measure tipray's speed and quality. See docs/benchmarks.md.",
        version_flags=(),
        default_parameter=Parameter(consume_multiple=True, negative_iterable=()),
        result_action="return_none",
    )
    for topic in list_topics():
        module_name = f"benchmarks.{topic}"
        app.command(f"{module_name}:app", topic, help=read_summary(module_name))

    @app.meta.default
    def run_benchmark(
        *tokens: Annotated[str, Parameter(show=False, allow_leading_hyphen=True)],
        data: Path | None = None,
        work: Path | None = None,
    ) -> None:
        """Measure tipray's speed and quality. See docs/benchmarks.md.

        Parameters
        ----------
        data
            The data directory. Defaults to $BENCHMARK_DATA, or else benchmarks/data.
        work
            The directory for generated files. Defaults to $BENCHMARK_WORK, or else
            benchmarks/.work.
        """
        # Environment variables also reach the subprocesses that a benchmark starts.
        for name, path in {
            directories.DATA_VARIABLE: data,
            directories.WORK_VARIABLE: work,
        }.items():
            if path is not None:
                os.environ[name] = str(path.absolute())
        try:
            app(tokens)
        except directories.MissingDataError as error:
            sys.exit(f"error: {error}")

    return app


if __name__ == "__main__":
    build_app().meta()
