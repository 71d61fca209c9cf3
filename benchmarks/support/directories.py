"""Locate the data directory (``--data``) and the work directory (``--work``)."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import mkdtemp

DATA_VARIABLE = "BENCHMARK_DATA"
WORK_VARIABLE = "BENCHMARK_WORK"
PACKAGE_DIRECTORY = Path(__file__).parents[1]


class MissingDataError(FileNotFoundError):
    """The data directory lacks a file that the benchmark reads."""


def get_data_directory() -> Path:
    """Return the data directory, which need not exist."""
    return Path(os.environ.get(DATA_VARIABLE) or PACKAGE_DIRECTORY / "data").absolute()


def get_data_path(*parts: str | Path) -> Path:
    """Return an existing path in the data directory. An absolute path is returned unchanged."""
    path = get_data_directory().joinpath(*parts)
    if not path.exists():
        raise MissingDataError(
            f"{path} does not exist. Pass --data DIRECTORY; docs/benchmarks.md describes its layout"
        )
    return path


def get_work_directory(*parts: str) -> Path:
    """Create and return a subdirectory of the work directory, which is kept between runs."""
    root = Path(os.environ.get(WORK_VARIABLE) or PACKAGE_DIRECTORY / ".work").absolute()
    (directory := root.joinpath(*parts)).mkdir(parents=True, exist_ok=True)
    return directory


@contextmanager
def create_scratch_directory() -> Iterator[Path]:
    """Yield an empty subdirectory of the work directory, and delete it on exit."""
    directory = Path(mkdtemp(prefix="scratch-", dir=get_work_directory()))
    try:
        yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)
