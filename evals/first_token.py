"""Time to the first token along a growing conversation, for several OpenAI-style servers that take turns.

python -m evals.first_token reuse=http://127.0.0.1:8080 cold=http://127.0.0.1:8081
"""

import asyncio
import inspect
import json
import secrets
import time
from typing import Annotated, Any

import aiohttp
import typer

from jaxedge import cli
from jaxedge.errors import JaxedgeError

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def compare(
    servers: Annotated[list[str], typer.Argument(help="NAME=URL for each server.")],
    turns: Annotated[int, typer.Option(min=1, max=50)] = 12,
    characters: Annotated[int, typer.Option(min=1, max=2000, help="Of source code, added in each turn.")] = 1200,
) -> None:
    """Print a Markdown table in milliseconds. The history is scripted, so every server gets the same messages."""
    if not all("=" in server for server in servers):
        raise JaxedgeError("name each server as NAME=URL")
    asyncio.run(_compare(dict(server.split("=", 1) for server in servers), turns, characters))


async def _compare(servers: dict[str, str], turns: int, characters: int) -> None:
    source = inspect.getsource(inspect)
    messages = [{"role": "system", "content": f"{secrets.token_hex(4)}: you review code."}]  # new to any cache
    print("| turn | prompt tokens |", " | ".join(servers), "|\n" + "|---:" * (len(servers) + 2) + "|")
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=3600)) as session:
        for turn in range(turns):
            excerpt = source[turn * characters : (turn + 1) * characters]
            messages.append({"role": "user", "content": f"Summarise this part.\n\n{excerpt}"})
            results = [await _ask(session, url, messages) for url in servers.values()]
            tokens = " / ".join(sorted({str(count) for _, count in results}))
            print(f"| {turn + 1} | {tokens} |", " | ".join(f"{ms:.0f}" for ms, _ in results), "|", flush=True)
            messages.append({"role": "assistant", "content": f"Part {turn + 1} holds helpers for introspection."})


async def _ask(session: aiohttp.ClientSession, url: str, messages: list[dict[str, str]]) -> tuple[float, int]:
    body: dict[str, Any] = {"model": "any", "messages": messages, "temperature": 0, "max_tokens": 8, "stream": True}
    body["stream_options"] = {"include_usage": True}
    began, first, tokens = time.perf_counter(), None, 0
    try:
        async with session.post(f"{url}/v1/chat/completions", json=body, raise_for_status=True) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    chunk = json.loads(line[6:])
                    if first is None and any(choice["delta"].get("content") for choice in chunk.get("choices", [])):
                        first = time.perf_counter()
                    tokens = (chunk.get("usage") or {}).get("prompt_tokens", tokens)
    except aiohttp.ClientError as error:
        raise JaxedgeError(f"{url} failed: {error}") from error
    if first is None:
        raise JaxedgeError(f"{url} sent no text")
    return 1000 * (first - began), tokens


if __name__ == "__main__":
    cli.run(app)
