"""Progress display. It is written to standard error, because standard output carries results."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

DISPLAY_DELAY_SECONDS = 1.5
LOG_INTERVAL_SECONDS = 10
RATE_WINDOW_SECONDS = 3600  # Rich's default of 30 s gives no rate if one shard takes longer


@contextmanager
def track_progress(title: str, total: int, unit: str = "rows") -> Iterator[Callable[[int], None]]:
    """Yield ``advance(count)``, which shows a progress bar after `DISPLAY_DELAY_SECONDS`.

    Without a terminal, as in a job's log, it prints one line every `LOG_INTERVAL_SECONDS`.
    """
    start_time = last_log_time = time.monotonic()
    completed_count = 0
    progress: Any = None
    is_terminal = sys.stderr.isatty()

    def advance(count: int) -> None:
        nonlocal completed_count, progress, last_log_time
        completed_count += count
        now = time.monotonic()
        if now - start_time < DISPLAY_DELAY_SECONDS:
            return
        if progress is None:
            progress = _create_progress(unit, has_bar=is_terminal)
            progress.add_task(title, total=total, rate=0)
            last_log_time = now  # the rate needs a full interval of samples
            if is_terminal:
                stack.enter_context(progress)
        (task,) = progress.tasks
        progress.update(task.id, completed=completed_count, total=max(total, completed_count))
        progress.update(task.id, rate=task.speed or 0)
        if not is_terminal and task.speed and now - last_log_time >= LOG_INTERVAL_SECONDS:
            last_log_time = now
            print(*(column(task) for column in progress.columns), file=sys.stderr, flush=True)

    with ExitStack() as stack:
        yield advance


def _create_progress(unit: str, *, has_bar: bool) -> Any:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    return Progress(
        TextColumn("{task.description}:"),
        *([BarColumn()] if has_bar else []),
        TextColumn("{task.completed:,}/{task.total:,} " + unit + ", {task.fields[rate]:,.0f}/s,"),
        TimeRemainingColumn(),
        TextColumn("left"),
        console=Console(stderr=True),
        transient=True,
        speed_estimate_period=RATE_WINDOW_SECONDS,
    )
