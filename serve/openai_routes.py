"""OpenAI's routes."""

import asyncio
import time

from aiohttp import web

from jaxedge.engine.engine import Engine, Prepared
from jaxedge.engine.events import Done, Reply

from . import transport
from .openai_replies import ChatWriter, CompletionWriter, Json, Writer, error
from .openai_requests import Body, ChatBody, CompletionBody
from .transport import WORKER, Failure
from .worker import Job

routes = web.RouteTableDef()

_STARTED = int(time.time())
_END = b"data: [DONE]\n\n"


@routes.get("/v1/models")
async def list_models(request: web.Request) -> web.Response:
    return transport.json_response({"object": "list", "data": [_model(request.app[WORKER].engine)]})


@routes.get("/v1/models/{name:.+}")
async def get_model(request: web.Request) -> web.Response:
    """Any name is accepted, here as in a completion."""
    return transport.json_response(_model(request.app[WORKER].engine))


@routes.post("/v1/chat/completions")
async def chat_completions(request: web.Request) -> web.StreamResponse:
    return await _complete(request, ChatBody, ChatWriter)


@routes.post("/v1/completions")
async def completions(request: web.Request) -> web.StreamResponse:
    return await _complete(request, CompletionBody, CompletionWriter)


def prepare(engine: Engine, form: type[Body], data: bytes) -> tuple[Body, Prepared]:
    """All the work that a request takes before the model sees it."""
    body = form.read(transport.parse_body(data))
    return body, engine.prepare(body.query())


def _model(engine: Engine) -> Json:
    name, ctx = engine.model.name, engine.generator.ctx
    return {"id": name, "object": "model", "created": _STARTED, "owned_by": "jaxedge", "max_model_len": ctx}


async def _complete(request: web.Request, form: type[Body], writer_type: type[Writer]) -> web.StreamResponse:
    worker = request.app[WORKER]
    engine = worker.engine
    data = await transport.read_body(request)
    body, prepared = await asyncio.wrap_future(worker.intake.submit(prepare, engine, form, data))
    include_usage, logprobs = bool(body.stream_options.include_usage), prepared.query.logprobs is not None
    writer = writer_type(engine.model.name, include_usage, logprobs)
    with worker.submit(prepared, body.stream) as job:
        if body.stream:
            return await _stream(request, job, writer)
        reply = Reply.from_events([event async for events in job.batches() for event in events])
    return transport.json_response(writer.whole(reply))


async def _stream(request: web.Request, job: Job, writer: Writer) -> web.StreamResponse:
    response = await transport.open_event_stream(request)
    try:
        async for events in job.batches():
            data = b"".join(map(transport.event, writer.chunks(events)))
            if isinstance(events[-1], Done):
                await response.write_eof(data + _END)
            elif data:
                await response.write(data)
    except ConnectionError:
        pass  # the client has gone
    except Exception as failed:  # too late for a status
        await response.write_eof(transport.event(error(Failure.of(failed, request))))
    return response
