"""Progress of long jobs, on standard error: a bar on a terminal, and a log line now and then elsewhere."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

T = TypeVar("T")

log = logging.getLogger(__name__)

LOG_SECONDS = 5


@contextmanager
def meter(total: float, description: str, done: float = 0) -> Iterator[Callable[[float], None]]:
    """Gives a function to call with each amount of work that is finished."""
    console, logged = Console(stderr=True), time.monotonic()
    bar = Progress(console=console, transient=True, disable=not console.is_terminal, redirect_stdout=False)
    task = bar.add_task(escape(description), total=total, completed=int(done))

    def advance(amount: float) -> None:
        nonlocal done, logged
        done += amount
        bar.update(task, completed=done)
        if not console.is_terminal and time.monotonic() > logged + LOG_SECONDS:
            log.info("%s: %.0f%%", description, 100 * done / total)
            logged = time.monotonic()

    if console.is_terminal:
        bar.start()
    try:
        yield advance
    finally:
        if console.is_terminal:
            bar.stop()


def track(items: Sequence[T], description: str, size: Callable[[T], float] = lambda _: 1) -> Iterator[T]:
    with meter(sum(map(size, items)), description) as advance:
        for item in items:
            yield item
            advance(size(item))
