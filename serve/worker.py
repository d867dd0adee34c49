"""The model's thread. It loads the engine, then serves requests one at a time in the order that they came."""

import asyncio
import logging
import queue
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager

from jaxedge.engine.engine import Engine, Prepared
from jaxedge.engine.events import Done, Event

log = logging.getLogger(__name__)

IDLE_SECONDS = 5.0  # longer than most tool calls, so that a working agent does not write its state after every turn


class UnavailableError(Exception):
    """The server cannot take requests now."""


class Job:
    """One request's events, on their way from the model's thread to the event loop."""

    def __init__(self, prepared: Prepared, streamed: bool) -> None:
        self.prepared = prepared
        self.cancelled = False
        self._streamed = streamed
        self._unsent: list[Event] = []
        self._loop = asyncio.get_running_loop()
        self._arrived: asyncio.Queue[list[Event] | Exception] = asyncio.Queue()

    def put(self, events: list[Event]) -> None:
        """Wakes the event loop only if the client is waiting for these: it competes with the model for a core."""
        self._unsent += events
        if events and (self._streamed or isinstance(events[-1], Done)):
            self._send(self._unsent)
            self._unsent = []

    def fail(self, error: Exception) -> None:
        self._send(error)

    def _send(self, item: list[Event] | Exception) -> None:
        if not self.cancelled:
            self._loop.call_soon_threadsafe(self._arrived.put_nowait, item)

    async def batches(self) -> AsyncIterator[list[Event]]:
        while True:
            item = await self._arrived.get()
            if isinstance(item, Exception):
                raise item
            yield item
            if isinstance(item[-1], Done):
                return


class Worker:
    def __init__(self, open_engine: Callable[[], Engine], idle_seconds: float = IDLE_SECONDS) -> None:
        self.loaded: Future[Engine] = Future()
        self.finished: Future[None] = Future()
        # One thread parses and tokenizes, which keeps that off the event loop and keeps requests in order.
        self.intake = ThreadPoolExecutor(1, thread_name_prefix="jaxedge-intake")
        self._open_engine, self._idle_seconds = open_engine, idle_seconds
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._stopping = False

    def start(self) -> None:
        self.loaded.set_running_or_notify_cancel()
        self.finished.set_running_or_notify_cancel()
        threading.Thread(target=self._main, name="jaxedge-model", daemon=True).start()

    def stop(self) -> None:
        """Fails the running request after its current pass, and those that wait. Then the engine is closed."""
        self._stopping = True
        self._jobs.put(None)

    @property
    def engine(self) -> Engine:
        self._require_running()
        if not self.loaded.done() or self.loaded.exception():
            raise UnavailableError("the model is still loading")
        return self.loaded.result()

    @contextmanager
    def submit(self, prepared: Prepared, streamed: bool) -> Iterator[Job]:
        """Queues a job. Leaving the block, as a disconnect makes a handler do, stops it within one pass."""
        self._require_running()
        job = Job(prepared, streamed)
        self._jobs.put(job)
        try:
            yield job
        finally:
            job.cancelled = True

    def _require_running(self) -> None:
        if self._stopping:
            raise UnavailableError("the server is shutting down")

    def _main(self) -> None:
        try:
            with self._open_engine() as engine:
                self.loaded.set_result(engine)
                job = self._jobs.get()
                while job is not None:
                    self._run(engine, job)
                    job = self._next_job(engine)
        except BaseException as error:
            if not self.loaded.done():
                self.loaded.set_exception(error)
            self.finished.set_exception(error)
        else:
            self.finished.set_result(None)

    def _run(self, engine: Engine, job: Job) -> None:
        try:
            with closing(engine.run(job.prepared)) as passes:
                while not job.cancelled:
                    self._require_running()
                    job.put(events := next(passes))
                    if events and isinstance(events[-1], Done):
                        return
        except Exception as error:
            job.fail(error)

    def _next_job(self, engine: Engine) -> Job | None:
        """Waits for a job, and once things have been quiet for a while, lets the engine tidy up."""
        try:
            return self._jobs.get(timeout=self._idle_seconds)
        except queue.Empty:
            pass
        try:
            while self._jobs.empty() and engine.idle():
                pass
        except Exception:
            log.exception("housekeeping failed")
        return self._jobs.get()
