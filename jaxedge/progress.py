"""Progress of long jobs, on standard error: a bar on a terminal, and a log line now and then elsewhere."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

T = TypeVar("T")

log = logging.getLogger(__name__)

LOG_SECONDS = 5


def track(items: Sequence[T], description: str, size: Callable[[T], float] = lambda _: 1) -> Iterator[T]:
    console = Console(stderr=True)
    total, done, logged = sum(map(size, items)), 0.0, time.monotonic()
    bar = Progress(console=console, transient=True, disable=not console.is_terminal, redirect_stdout=False)
    task = bar.add_task(escape(description), total=total)
    if console.is_terminal:
        bar.start()
    try:
        for item in items:
            yield item
            done += size(item)
            bar.update(task, completed=done)
            if not console.is_terminal and time.monotonic() > logged + LOG_SECONDS:
                log.info("%s: %.0f%%", description, 100 * done / total)
                logged = time.monotonic()
    finally:
        if console.is_terminal:
            bar.stop()
