"""Tokens a pass and tokens a second for each way of drafting. The ways take turns on every prompt.

python -m evals.speculation turns pico TRANSCRIPTS --last 4
python -m evals.speculation tasks HuggingFaceTB/SmolLM2-360M-Instruct
"""

import bisect
import colorsys
import dataclasses
import inspect
import json
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from jaxedge import Engine, Model, Reply, Settings, cli
from jaxedge.chat.transcripts import read_transcripts, without_reasoning
from jaxedge.engine.query import Query
from jaxedge.engine.request import MAX_FORCED
from jaxedge.engine.transcriber import Transcriber
from jaxedge.errors import JaxedgeError
from jaxedge.flags import EngineFlags
from jaxedge.progress import track

WAYS: dict[str, dict[str, Any]] = {
    "off": {"speculate": "off"},
    "chain of 3": {"speculate": "mtp", "tree": (3, 1, 4)},
    "tree 8,2,16": {"speculate": "mtp", "tree": (8, 2, 16)},
    "lookup 8,2,16": {"speculate": "lookup", "tree": (8, 2, 16)},
    "merged 8,2,16": {"speculate": "auto", "tree": (8, 2, 16)},
    "lookup": {"speculate": "lookup"},
    "auto": {"speculate": "auto"},
}
EDITS: dict[Any, str] = {
    bisect: "Rename the variable `mid` to `middle`.",
    colorsys.rgb_to_hls: "Rename the variable `rangec` to `spread`.",
    posixpath.join: "Rename the variable `path` to `joined`.",
}
PROSE = (
    "Write a short story about a lighthouse keeper who finds a message in a bottle.",
    "Explain to a curious child why the seasons change.",
    "Describe a walk through an old city at dawn.",
)

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
Quantize = Annotated[Literal["fp8", "nvfp4"] | None, typer.Option()]


@dataclass(frozen=True)
class Outcome:
    ids: list[int]
    passes: int  # after the one that gave the first token
    reply: Reply


@app.command()
def turns(
    model: str,
    transcripts: Annotated[Path, typer.Argument(help="Conversations, as `jaxedge train` reads them.")],
    last: Annotated[int, typer.Option(min=1, help="How many conversations, from the file's end.")] = 4,
    quantize: Quantize = None,
    exact: bool = False,
    way: Annotated[list[str] | None, typer.Option(help="Compare only these with off; may be repeated.")] = None,
) -> None:
    """Every turn of recorded conversations, greedy: free-running, and forced along the recorded reply."""
    loaded = EngineFlags(quantize=quantize, exact=exact).load(model)
    engines = _engines(loaded, way or WAYS, ctx=min(loaded.config.max_positions, 40960))
    results: dict[str, dict[str, list[Outcome]]] = {work: defaultdict(list) for work in ("free-running", "forced")}
    asked = [(each, place) for each in read_transcripts(transcripts)[-last:] for place in each.replies]
    if not asked:
        raise JaxedgeError(f"the last {last} conversations of {transcripts} have no replies")
    queries = []
    for transcript, place in track(asked, "Turns"):
        messages, tools = transcript.messages[:place], transcript.tools
        queries.append(Query.with_options({"temperature": 0, "max_tokens": 1024}, messages=messages, tools=tools))
        recorded = _recorded(engines["off"], queries[-1], transcript.messages[place])
        for name, engine in engines.items():
            results["free-running"][name].append(_ask(engine, queries[-1]))
            results["forced"][name].append(_ask(engine, queries[-1], recorded))
    for work, outcomes in results.items():
        _print_table(work, outcomes, engines["off"], queries)
    _print_calls(loaded, results["free-running"]["off"], queries)


@app.command()
def tasks(
    model: str, quantize: Quantize = None, rounds: Annotated[int, typer.Option(min=1)] = 2, tokens: int = 192
) -> None:
    """Rewriting a file with a small edit, where lookup does best, and free prose, where it can only cost."""
    engines = _engines(EngineFlags(quantize=quantize).load(model), ["auto"], ctx=4096)
    edits = [
        f"{edit} Reply with the whole code and nothing else.\n\n```python\n{inspect.getsource(code)[:1600]}```"
        for code, edit in EDITS.items()
    ]
    works: dict[str, tuple[Sequence[str], Any]] = {
        "rewriting": (edits, {"temperature": 0, "max_tokens": 2 * tokens}),
        "prose, greedy": (PROSE, {"temperature": 0, "max_tokens": tokens}),
        "prose, sampled": (PROSE, {"temperature": 0.8, "top_p": 0.95, "seed": 0, "max_tokens": tokens}),
    }
    for work, (prompts, options) in works.items():
        queries = [
            Query.with_options(options, messages=[{"role": "user", "content": text}]) for text in prompts
        ] * rounds
        outcomes: dict[str, list[Outcome]] = defaultdict(list)
        for query in track(queries, work):
            for name, engine in engines.items():
                outcomes[name].append(_ask(engine, query))
        _print_table(work, outcomes, engines["off"], queries)


def _engines(model: Model, names: Iterable[str], ctx: int) -> dict[str, Engine]:
    if unknown := set(names) - WAYS.keys():
        raise JaxedgeError(f"there is no way {min(unknown)!r}; there are {', '.join(map(repr, WAYS))}")
    usable = [name for name in ("off", *names) if model.config.mtp or WAYS[name]["speculate"] != "mtp"]
    return {name: Engine(model, Settings(ctx=ctx, **WAYS[name])) for name in dict.fromkeys(usable)}


def _recorded(engine: Engine, query: Query, message: dict[str, Any]) -> list[int]:
    """The tokens of a recorded reply, as the model would write it with thinking off."""
    longer = dataclasses.replace(query, messages=[*query.messages, without_reasoning(message)])
    before, after = (list(engine.prepare(each).prompt.ids) for each in (query, longer))
    reply = after[len(before) :][:MAX_FORCED]
    return reply[: next((n + 1 for n, token in enumerate(reply) if token in engine.model.stop_ids), len(reply))]


def _ask(engine: Engine, query: Query, forced: Sequence[int] = ()) -> Outcome:
    prepared = engine.prepare(query)
    request = dataclasses.replace(prepared.request, forced=forced, max_tokens=len(forced) or query.max_tokens)
    steps = [step for step in engine.generator.generate(request) if step.tokens]
    transcriber = Transcriber(engine.model.tokenizer, query, prepared.prompt)
    events = [event for step in steps if not transcriber.done for event in transcriber.step(step)]
    reply = dataclasses.replace(Reply.from_events(events), timings=steps[-1].timings)
    return Outcome([token.id for step in steps for token in step.tokens], len(steps) - 1, reply)


def _print_table(work: str, outcomes: dict[str, list[Outcome]], plain: Engine, queries: Sequence[Query]) -> None:
    def totals(each: list[Outcome]) -> tuple[float, float]:
        tokens, seconds = sum(len(o.ids) - 1 for o in each), sum(o.reply.timings.predicted_ms for o in each) / 1000
        return tokens / max(sum(o.passes for o in each), 1), tokens / seconds

    print(f"\n{work}: {len(queries)} replies, {sum(len(o.ids) for o in outcomes['off']):,} tokens")
    print(
        "| drafting | tokens a pass | tokens/s | over off | replies that differ | widest gap |\n|---"
        + "|---:" * 5
        + "|"
    )
    for name, each in outcomes.items():
        per_pass, speed = totals(each)
        pairs = zip(queries, outcomes["off"], each, strict=True)
        gaps = [_gap(plain, query, off.ids, own.ids) for query, off, own in pairs if off.ids != own.ids]
        figures = f"{per_pass:.2f} | {speed:.1f} | {speed / totals(outcomes['off'])[1]:.2f}"
        widest = f"{max(gaps):.4f}" if gaps and not queries[0].sampling.temperature else ""
        print(f"| {name} | {figures} | {len(gaps)} | {widest} |", flush=True)


def _gap(plain: Engine, query: Query, ours: list[int], theirs: list[int]) -> float:
    """Where two replies part, how far apart plain decoding puts their tokens, in nats."""
    place = next(n for n, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b)
    request = dataclasses.replace(plain.prepare(query).request, max_tokens=place + 1, logprobs=0)
    lasts = (
        list(plain.generator.generate(dataclasses.replace(request, forced=ids[: place + 1])))[-1]
        for ids in (ours, theirs)
    )
    first, second = (step.tokens[-1].logprob or 0.0 for step in lasts)
    return abs(first - second)


def _print_calls(model: Model, outcomes: Sequence[Outcome], queries: Sequence[Query]) -> None:
    """The parser mends some slips, so a well-formed call must also have its closing tags in the raw text."""
    calls = []
    for outcome, query in zip(outcomes, queries, strict=True):
        needs = {
            tool["function"]["name"]: tool["function"].get("parameters", {}).get("required", [])
            for tool in query.tools or ()
        }
        is_closed = model.tokenizer.decode(outcome.ids[:-1]).endswith("</parameter>\n</function>\n</tool_call>")
        if is_closed and outcome.reply.finish_reason == "tool_calls":
            call = outcome.reply.tool_calls[-1]
            if call.name in needs and json.loads(call.arguments).keys() >= set(needs[call.name]):
                calls.append((call.name, call.arguments))
    print(f"\n{len(calls)} of {len(outcomes)} replies end with a well-formed tool call; {len(set(calls))} are distinct")


if __name__ == "__main__":
    cli.run(app)
