"""Progress bars with the remaining time, on standard error."""

import logging
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console

log = logging.getLogger(__name__)

_LOG_INTERVAL_SECONDS = 30

console = Console(stderr=True, markup=False, highlight=False, emoji=False)


@contextmanager
def show_progress(
    description: str, initial_fraction: float = 0.0
) -> Iterator[Callable[[float], None]]:
    """Yield a function that takes the completed fraction of the work."""
    if not console.is_terminal:
        yield _make_progress_logger(description, initial_fraction)
        return
    from rich import progress

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(
        *columns,
        console=console,
        transient=True,
        refresh_per_second=2,
    ) as bar:
        task = bar.add_task(description, total=1000, completed=int(1000 * initial_fraction))
        yield lambda fraction: bar.update(task, completed=1000 * fraction)


def _make_progress_logger(description: str, initial_fraction: float) -> Callable[[float], None]:
    """Return a function that logs progress periodically, for output that is not a terminal."""
    start_time = last_log_time = time.monotonic()

    def report_progress(fraction: float) -> None:
        nonlocal last_log_time
        if (
            time.monotonic() - last_log_time >= _LOG_INTERVAL_SECONDS
            and fraction > initial_fraction
        ):
            last_log_time = time.monotonic()
            remaining = timedelta(
                seconds=round(
                    (last_log_time - start_time) * (1 - fraction) / (fraction - initial_fraction)
                )
            )
            log.info("%s: %.0f%%, %s left", description, 100 * fraction, remaining)

    return report_progress


def track_progress[T](items: Collection[T], description: str) -> Iterator[T]:
    with show_progress(description) as report_progress:
        for count, item in enumerate(items, 1):
            yield item
            report_progress(count / len(items))
