"""`jaxedge serve`."""

import asyncio
import gc
import logging
import os
import signal
import sys
from typing import Annotated, Any

import typer
from rich.console import Console

from jaxedge.engine.engine import Engine
from jaxedge.engine.settings import parse_size
from jaxedge.errors import JaxedgeError
from jaxedge.flags import EngineFlags, with_engine_flags

from .app import listening
from .policy import Access, Limits
from .worker import MAX_QUEUE, Worker

log = logging.getLogger(__name__)

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@with_engine_flags
def serve(
    flags: EngineFlags,
    model: Annotated[
        str | None, typer.Argument(help="A folder, a GGUF file or a hub id. By default, a small Qwen.")
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port; 0 picks a free one.")] = 8080,
    api_key: Annotated[str | None, typer.Option(envvar="JAXEDGE_API_KEY", help="Clients must send this.")] = None,
    allow_origin: Annotated[list[str] | None, typer.Option(help="A web page's origin that may call, or *.")] = None,
    allow_host: Annotated[list[str] | None, typer.Option(help="Another name that the server goes by, or *.")] = None,
    max_queue: Annotated[int, typer.Option(min=0, help="Requests that may wait; more get 429.")] = MAX_QUEUE,
    max_body: Annotated[str, typer.Option(help="The largest request.", metavar="SIZE")] = "32M",
    drain_seconds: Annotated[int, typer.Option(min=0, help="How long SIGTERM waits for requests to end.")] = 30,
) -> None:
    """Serve a model over OpenAI's and Anthropic's HTTP APIs."""
    access = Access(api_key, tuple(allow_origin or ()), tuple(allow_host or ()))
    limits = Limits(body_bytes=parse_size(max_body), drain_seconds=drain_seconds)
    if limits.body_bytes < 1024:
        raise JaxedgeError(f"--max-body must be at least 1K, not {max_body}")

    def open_engine() -> Engine:
        gc.disable()  # starting makes millions of objects, and little garbage
        try:
            return flags.open(model)
        finally:
            gc.freeze()  # so that no request waits for the collector to walk what JAX and the model keep for good
            gc.enable()

    run(Worker(open_engine, max_queue=max_queue), host, port, access, limits)


def run(worker: Worker, host: str, port: int, access: Access | None = None, limits: Limits | None = None) -> None:
    """Serves until SIGINT, or until SIGTERM and the end of the requests in flight."""
    asyncio.run(_serve(worker, host, port, access or Access(), limits or Limits()))
    if worker.loaded.done():
        worker.finished.result()
        return
    # A download or a compile cannot be interrupted, and Python cannot shut down safely around one. Nothing is lost.
    Console(stderr=True).show_cursor()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


async def _serve(worker: Worker, host: str, port: int, access: Access, limits: Limits) -> None:
    loop = asyncio.get_running_loop()
    stopped: asyncio.Future[int] = loop.create_future()

    def stop(cause: int) -> None:
        log.info("stopping")
        stopped.set_result(cause)
        for number in _SIGNALS:  # a second signal ends the process at once
            loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_DFL)

    for number in _SIGNALS:
        loop.add_signal_handler(number, stop, number)
    async with listening(worker, host, port, access, limits) as url:
        log.info("listening on %s; /health answers 503 until the model is ready", url)
        loaded = asyncio.wrap_future(worker.loaded)
        either: list[asyncio.Future[Any]] = [stopped, loaded]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if loaded.done():
            log.info("ready: %s is served at %s/v1", loaded.result().model.name, url)
            ended = asyncio.wrap_future(worker.finished)  # only if the model's thread dies
            either = [stopped, ended]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            ended.cancel()
            if stopped.done() and stopped.result() == signal.SIGTERM:
                await worker.drain(limits.drain_seconds)
        loaded.cancel()
