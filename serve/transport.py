"""What every wire protocol needs from HTTP: JSON in, JSON or server-sent events out, and failures as statuses."""

import logging
from dataclasses import dataclass
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError

from jaxedge.chat import values
from jaxedge.errors import RequestError

from .worker import UnavailableError, Worker

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 32 * 2**20
WORKER = web.AppKey("worker", Worker)


@dataclass(frozen=True)
class Failure:
    """An exception, as a client should hear of it."""

    status: int
    message: str
    param: str | None = None
    code: str | None = None

    @classmethod
    def of(cls, error: Exception, request: web.Request) -> "Failure":
        match error:
            case RequestError():
                return cls(400, str(error), error.param, error.code)
            case UnavailableError():
                return cls(503, str(error), code="unavailable")
            case web.HTTPNotFound():
                routes = sorted({resource.canonical for resource in request.app.router.resources()})
                return cls(404, f"no route {request.path}; the routes are {', '.join(routes)}", code="unknown_url")
            case web.HTTPMethodNotAllowed():
                allowed = " or ".join(sorted(error.allowed_methods))
                return cls(405, f"{request.path} takes {allowed}, not {request.method}", code="method_not_allowed")
            case web.HTTPRequestEntityTooLarge():
                return cls(413, f"the body is over the limit of {MAX_BODY_BYTES >> 20} MiB", code="request_too_large")
            case web.RequestPayloadError() | HttpProcessingError():
                return cls(400, "the body cannot be decoded as its Content-Encoding or Transfer-Encoding says")
        log.error("%s %s failed", request.method, request.path, exc_info=error)
        return cls(500, f"the server failed with {type(error).__name__}; its log has the details")


async def read_body(request: web.Request) -> bytes:
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, request.content_length or 0)
    return await request.read()


def parse_body(body: bytes) -> dict[str, Any]:
    """The JSON object in a body, whatever its Content-Type says."""
    try:
        value = values.parse(body)
    except ValueError as error:
        cause = str(error).partition("; use sys.")[0]  # Python's advice on long integers is not for a client
        raise RequestError(f"the body is not valid JSON: {cause}") from error
    if not isinstance(value, dict):
        raise RequestError("the body must be a JSON object")
    return value


def json_response(value: Any, status: int = 200) -> web.Response:
    return web.Response(body=_encode(value), status=status, content_type="application/json")


async def open_event_stream(request: web.Request) -> web.StreamResponse:
    headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    response = web.StreamResponse(headers=headers)
    await response.prepare(request)
    return response


def event(value: Any) -> bytes:
    return b"data: " + _encode(value) + b"\n\n"


def _encode(value: Any) -> bytes:
    """Some clients also split lines at Unicode's other line breaks, so those are escaped."""
    text = values.compact(value)
    if not text.isascii():
        text = text.replace("\x85", "\\u0085").replace("\u2028", "\\u2028").replace("\u2029", "\\u2029")
    return text.encode(errors="replace")
