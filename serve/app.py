"""The application, and its life from binding a port to closing the engine."""

import asyncio
import errno
import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.typedefs import Handler

from jaxedge.errors import JaxedgeError

from . import openai_replies, openai_routes
from .transport import MAX_BODY_BYTES, WORKER, Failure, json_response
from .worker import Worker

log = logging.getLogger(__name__)

_SHUTDOWN_SECONDS = 2.0  # for clients to read their last bytes


def create_app(worker: Worker) -> web.Application:
    app = web.Application(middlewares=[_errors], client_max_size=MAX_BODY_BYTES + 1)
    app[WORKER] = worker
    app.router.add_get("/health", _health)
    app.add_routes(openai_routes.routes)
    return app


async def _health(request: web.Request) -> web.Response:
    return json_response({"status": "ok", "model": request.app[WORKER].engine.model.name})


@web.middleware
async def _errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ConnectionError:
        return web.Response(status=400)  # for nobody: the client has gone
    except Exception as error:
        failure = Failure.of(error, request)
        response = json_response(openai_replies.error(failure), failure.status)
        if isinstance(error, web.HTTPMethodNotAllowed):
            response.headers["Allow"] = error.headers["Allow"]
        if failure.status == 503:
            response.headers["Retry-After"] = "1"
        return response


@asynccontextmanager
async def listening(worker: Worker, host: str, port: int) -> AsyncIterator[str]:
    """Binds the port, only then starts the worker, and gives the URL. On leaving, a loaded engine is closed."""
    runner = web.AppRunner(
        create_app(worker), handler_cancellation=True, access_log=None, shutdown_timeout=_SHUTDOWN_SECONDS
    )
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except (OSError, UnicodeError) as error:
            raise JaxedgeError(f"cannot listen on {host}:{port}: {_why(error)}") from error
        worker.start()
        yield f"http://{f'[{host}]' if ':' in host else host}:{runner.addresses[0][1]}"
    finally:
        worker.stop()
        try:
            if worker.loaded.done():
                await asyncio.wrap_future(worker.finished)
        finally:
            await runner.cleanup()
            worker.intake.shutdown(wait=False, cancel_futures=True)


def _why(error: Exception) -> str:
    number = getattr(error, "errno", None) or 0
    if number == errno.EADDRINUSE:
        return "the port is in use; choose another with --port"
    return os.strerror(number) if number > 0 else str(error)
