"""Threads for work that releases the GIL: kernels, Arrow, Pillow and torch."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

type Mapper = Callable[[Callable[[Any], Any], Sequence[Any]], Iterator[Any]]


@cache
def get_core_count() -> int:
    """Return the number of cores that this process's affinity and container quota allow."""
    from joblib import cpu_count

    return int(os.environ.get("TIPRAY_CORES") or cpu_count())


def map_with_prefetch[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    threads: int,
    on_stop: Callable[[], None] = lambda: None,
) -> Generator[Result]:
    """Yield ``function(item)`` in order, computed at most ``2 * threads`` items ahead.

    `on_stop` is called before the threads are joined, so that it can cancel long calls.
    """
    executor = ThreadPoolExecutor(threads)
    try:
        yield from executor.map(function, items, buffersize=2 * threads)
    finally:
        on_stop()
        executor.shutdown(cancel_futures=True)


def map_in_threads(task: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
    """Return ``map(task, items)``, computed with one thread per core."""
    return map(task, items) if len(items) < 2 else map_with_prefetch(task, items, get_core_count())
