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
from jaxedge.flags import EngineFlags, with_engine_flags

from .app import listening
from .worker import Worker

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
) -> None:
    """Serve a model over OpenAI's HTTP API."""

    def open_engine() -> Engine:
        engine = flags.open(model)
        gc.collect()
        gc.freeze()  # so that no request waits for the collector to walk what JAX and the model keep for good
        return engine

    run(Worker(open_engine), host, port)


def run(worker: Worker, host: str, port: int) -> None:
    """Serves until SIGINT or SIGTERM."""
    asyncio.run(_serve(worker, host, port))
    if worker.loaded.done():
        worker.finished.result()
        return
    # A download or a compile cannot be interrupted, and Python cannot shut down safely around one. Nothing is lost.
    Console(stderr=True).show_cursor()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


async def _serve(worker: Worker, host: str, port: int) -> None:
    loop = asyncio.get_running_loop()
    stopping = asyncio.Event()

    def stop() -> None:
        log.info("stopping")
        stopping.set()
        for number in _SIGNALS:  # a second signal ends the process at once
            loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_DFL)

    for number in _SIGNALS:
        loop.add_signal_handler(number, stop)
    async with listening(worker, host, port) as url:
        log.info("listening on %s; /health answers 503 until the model is ready", url)
        stopped = asyncio.ensure_future(stopping.wait())
        loaded = asyncio.wrap_future(worker.loaded)
        either: list[asyncio.Future[Any]] = [stopped, loaded]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if loaded.done():
            log.info("ready: %s is served at %s/v1", loaded.result().model.name, url)
            await stopped
        loaded.cancel()
