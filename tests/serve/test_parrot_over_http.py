"""The whole stack, with a real model."""

import json

import pytest

from jaxedge import Engine, Settings
from tests.chat.qwen import PARROT
from tests.chat.scripted import user
from tests.serve.harness import CHAT, COMPLETIONS, serving

CASES = {case["name"]: case for case in map(json.loads, (PARROT / "cases.jsonl").read_text().splitlines())}
CTX = 256


@pytest.fixture(scope="module")
def server(parrot):
    with serving(lambda: Engine(parrot, Settings(ctx=CTX))) as client:
        yield client


@pytest.mark.parametrize("name", CASES)
def test_case(server, name):
    case = CASES[name]
    reply = server.chat(case["request"] | {"temperature": 0})
    assert reply | {"calls": [[tool, json.loads(arguments)] for tool, arguments in reply["calls"]]} == case["expect"]
    for prompt in (case["prompt"], case["prompt_ids"]):
        completion = server.post(COMPLETIONS, {"prompt": prompt, "temperature": 0})
        assert completion["choices"][0]["text"] == case["raw"]
        assert completion["usage"]["completion_tokens"] == len(case["output_ids"])


def test_a_second_turn_reuses_the_first(server):
    first, second = (CASES[name]["request"] | {"temperature": 0, "cache_salt": "t"} for name in ("call", "second-turn"))
    assert server.post(CHAT, first)["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    cached = server.post(CHAT, second)["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert cached >= len(CASES["call"]["prompt_ids"]) - 4


def test_logprobs_list_the_chosen_token_first(server):
    body = CASES["text"]["request"] | {"temperature": 0, "max_tokens": 12, "logprobs": True, "top_logprobs": 2}
    entries = server.post(CHAT, body)["choices"][0]["logprobs"]["content"]
    assert len(entries) == 12
    for entry in entries:
        best, second = entry["top_logprobs"]
        assert best["token"] == entry["token"] and second["logprob"] < best["logprob"] <= 0


@pytest.mark.parametrize("stream", [False, True])
def test_an_overflow_is_refused_with_both_counts(server, parrot, stream):
    past = {"role": "assistant", "tool_calls": [{"function": {"name": "bash", "arguments": "{}"}}]}
    body = {"messages": [user("Go"), past, {"role": "tool", "content": "7" * 400}], "stream": stream}
    status, reply = server.json(CHAT, body)
    assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")
    counts = [int(word) for word in reply["error"]["message"].split() if word.isdigit()]
    assert min(counts) == CTX and max(counts) > 400


def test_a_limit_beyond_the_context_is_clamped(server):
    reply = server.post(COMPLETIONS, {"prompt": [32] * 200, "max_tokens": 32000, "ignore_eos": True})
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (56, "length")


@pytest.mark.parametrize(
    "body", [{"prompt": ""}, {"prompt": []}, {"prompt": [-1]}, {"prompt": [512]}, {"logit_bias": {"600": 1}}]
)
def test_bad_tokens_are_refused(server, body):
    assert server.json(COMPLETIONS, {"prompt": "a"} | body)[0] == 400


@pytest.mark.parametrize(
    "extreme",
    [
        {"seed": 2**64 - 1, "top_k": 2**31 - 1, "temperature": 100, "repetition_penalty": 0.01},
        {"seed": -(2**63), "top_p": 0, "min_p": 1, "temperature": 1e-300, "top_k": -1},
    ],
)
def test_the_ends_of_every_range_work(server, extreme):
    reply = server.post(COMPLETIONS, {"prompt": "a", "max_tokens": 3, "ignore_eos": True, "logprobs": 20} | extreme)
    assert reply["usage"]["completion_tokens"] == 3
