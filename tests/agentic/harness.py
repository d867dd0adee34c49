"""A server on loopback whose replies a test scripts, and the commands as a user types them."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import typer
from typer.testing import CliRunner

from jaxedge.evals.agentic import commands

app = typer.Typer()
for command in (commands.replay, commands.bfcl, commands.report):
    app.command()(command)


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def results(folder):
    return [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()[1:]]


def event(delta=None, finish_reason=None, **more):
    chunk = {"choices": [{"delta": delta or {}, "finish_reason": finish_reason}], **more}
    return f"data: {json.dumps(chunk)}\n\n".encode()


def calling(*calls, **more):
    """A stream that makes these calls, each a name and its arguments."""
    events = [event({"role": "assistant", "content": ""})]
    for index, (name, arguments) in enumerate(calls):
        text = json.dumps(arguments)
        pieces = [{"name": name, "arguments": ""}, {"arguments": text[:5]}, {"arguments": text[5:]}]
        events += [event({"tool_calls": [{"index": index, "function": piece}]}) for piece in pieces]
    return b"".join([*events, event(finish_reason="tool_calls", **more), b"data: [DONE]\n\n"])


@contextlib.contextmanager
def serving(answer):
    """`answer` takes a request's body, and gives a stream's bytes, or a status, a type and bytes."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_POST(self):
            data = self.rfile.read(int(self.headers["Content-Length"]))
            server.requests.append((self.path, dict(self.headers), data))
            reply = answer(json.loads(data))
            status, kind, body = reply if isinstance(reply, tuple) else (200, "text/event-stream", reply)
            with contextlib.suppress(ConnectionError):
                self.send_response(status)
                self.send_header("Content-Type", kind)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
