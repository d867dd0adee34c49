"""Our verdicts against those of bfcl-eval's own checker."""

import collections
import copy
import hashlib
import importlib
import json
import random
import sys
from types import SimpleNamespace

import pytest

from jaxedge import JaxedgeError
from jaxedge.evals.agentic import sources
from jaxedge.evals.agentic.bfcl import calls, checker, gate, samples
from jaxedge.evals.agentic.bfcl.calls import Call
from tests.agentic.harness import calling, event, run, serving, summary

pytest.importorskip("bfcl_eval", reason="scripts/test installs bfcl-eval, without its dependencies")

# Of the samples' ids, messages and tools, as MLPerf's harness prepares them.
OFFICIAL_REQUESTS = "e85f4894e8ec1460af8162fd9528a1ffc5b63fcc772433650a8fbf4c58bdf5c9"
LANGUAGES = {"simple_java": "JAVA", "simple_javascript": "JAVASCRIPT"}


@pytest.fixture(scope="module")
def official():
    return [sample for subset in samples.SUBSETS for sample in samples.official(sources.bfcl_folder(None), subset)]


@pytest.fixture(scope="module")
def oracle():
    """The checker imports every vendor's client for the sake of one flag, which this stands in for."""
    table = collections.defaultdict(lambda: SimpleNamespace(underscore_to_dot=True))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "bfcl_eval.constants.model_config", SimpleNamespace(MODEL_CONFIG_MAPPING=table))
        module = importlib.import_module("bfcl_eval.eval_checker.ast_eval.ast_checker")

    def passes(sample, made):
        language = module.Language[LANGUAGES.get(sample.subset, "PYTHON")]
        output = [{call.name: call.arguments} for call in made]
        try:
            return module.ast_checker(sample.functions, output, sample.truth, language, sample.subset, "any")["valid"]
        except (AttributeError, TypeError):  # it crashes on some wrong values, such as a string for an object
            return False

    return passes


def chosen(accepted, pick):
    """Arguments, or an object's entries, from among those that the ground truth accepts."""
    picked = {key: pick(values) for key, values in accepted.items() if values}
    return {key: plain(value, pick) for key, value in picked.items() if value != ""}


def plain(value, pick):
    if isinstance(value, dict) and all(isinstance(values, list) for values in value.values()):
        return chosen(value, pick)
    return [plain(item, pick) for item in value] if isinstance(value, list) else value


def source(value, schema, language, rng):
    kind, item = schema.get("type"), schema.get("items", {})
    if isinstance(value, str):
        return value if schema.get("description") is not None else f'"{value}"'
    if isinstance(value, list):
        inside = ", ".join(items := [source(each, {"type": item.get("type")}, language, rng) for each in value])
        if language == "JAVASCRIPT":
            return rng.choice([f"[{inside}]", f"new Array({inside})"])
        if kind == "Array":
            return f"new Object[]{{{inside}}}"
        added = " ".join(f"add({each});" for each in items)
        return rng.choice([f"new ArrayList<>(Arrays.asList({inside}))", f"new ArrayList<T>() {{{{ {added} }}}}"])
    if isinstance(value, dict):
        entries = [(key, source(each, {}, language, rng)) for key, each in value.items()]
        if language == "JAVASCRIPT":
            return "{" + ", ".join(f"{key}: {each}" for key, each in entries) + "}"
        return "new HashMap<String, Object>() {{ " + " ".join(f'put("{k}", {v});' for k, v in entries) + " }}"
    suffixes = {"long": "L", "float": "f"} if language == "JAVA" else {"Bigint": "n"}
    return json.dumps(value) + suffixes.get(kind, "")


def right_calls(sample, rng=None, as_source=True):
    pick, made = rng.choice if rng else lambda values: next((v for v in values if v != ""), ""), []
    for truth in sample.truth or ():
        ((name, accepted),) = truth.items()
        arguments = chosen(accepted, pick)
        if as_source and (language := LANGUAGES.get(sample.subset)):
            schemas = sample.functions[0]["parameters"]["properties"]
            arguments = {
                k: source(v, schemas.get(k, {}), language, rng or random.Random(0)) for k, v in arguments.items()
            }
        made.append(Call(samples.wire_name(name), copy.deepcopy(arguments)))
    return made


def corrupted(value, rng):
    if isinstance(value, dict | list) and value and rng.random() < 0.8:
        place = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        match rng.randrange(8):
            case 0:
                del value[place]
            case 1:
                return value | {"extra": 1} if isinstance(value, dict) else value[::-1]
            case _:
                value[place] = corrupted(value[place], rng)
        return value
    options = [None, True, 0, "", [], {}, [value], json.dumps(value)]
    if isinstance(value, str):
        at, mark = rng.randint(0, len(value)), rng.choice(" ,._-'\"[]{}():\nxL1")
        edits = [
            value[:at] + mark + value[at:],
            value[:at] + value[at + 1 :],
            value.upper(),
            f" {value} ",
            f"'{value}'",
        ]
        options += edits * 4
    elif isinstance(value, int | float):
        options += [float(value), int(value), value + 1, -value] * 3
    return rng.choice(options)


def test_the_samples_and_their_tools_are_the_official_ones(official):
    assert len(official) == samples.OFFICIAL_SIZE
    requests = json.dumps([[sample.id, sample.messages, sample.tools] for sample in official])
    assert hashlib.sha256(requests.encode()).hexdigest() == OFFICIAL_REQUESTS


def test_verdicts_equal_the_official_checkers(official, oracle):
    tally = collections.Counter()
    for sample in filter(lambda sample: sample.truth, official):
        rng = random.Random(sample.id)
        for attempt in range(200 if sample.subset in LANGUAGES else 40):
            made = right_calls(sample, rng if attempt else None)
            rng.shuffle(made)
            if attempt > 3:
                place = rng.randrange(len(made))
                name, arguments = made[place]
                wrong = corrupted(arguments, rng)
                edits = [[], [made[place]] * 2, [Call(f"{name}x", arguments)]]
                made[place : place + 1] = [Call(name, wrong)] if isinstance(wrong, dict) else rng.choice(edits)
            verdict = oracle(sample, copy.deepcopy(made))
            assert (checker.fault(sample, made) is None) == verdict, (sample.id, made)
            tally["truth" if attempt == 0 else "corrupted" if attempt > 3 else "other", verdict] += 1
    assert tally["truth", True] >= 870 and min(tally["corrupted", True], tally["corrupted", False]) > 5000, tally


def test_what_typed_arguments_cost_in_java_and_javascript(official):
    """Only a sample whose every argument is a string in the schema that was sent can pass."""

    def can_pass(sample):
        schemas = sample.tools[0]["function"]["parameters"]["properties"]
        (accepted,) = sample.truth[0].values()
        needed = {key for key, values in accepted.items() if "" not in values}
        return all(
            schemas[key]["type"] == "string" for key in needed | {*sample.functions[0]["parameters"]["required"]}
        )

    possible = collections.Counter(s.subset for s in official if s.subset in LANGUAGES and can_pass(s))
    assert possible == {"simple_java": 36, "simple_javascript": 9}


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ('[{"name": "f", "arguments": {"a": 1}}]', [("f", {"a": 1})]),
        ('[{"function": {"name": "f", "arguments": "null"}}]', [("f", {})]),
        ("Use print(f(a=(1, 2), b=x.y, c=')')) or g(city, n: int).", [("f", {"a": [1, 2], "b": "x.y", "c": ")"})]),
        ("f(a=" + "[" * 5000 + ")", [("f", {"_raw": "a=" + "[" * 5000})]),
        ("f(a=1", []),
    ],
    ids=range(5),
)
def test_calls_in_text(text, found):
    assert calls.in_any_form({"content": text}) == found


def test_the_scores_follow_mlperfs_formulas(official):
    sizes = collections.Counter(sample.subset for sample in official)
    wrong = {"live_multiple": 27, "live_irrelevance": 5, "simple_java": 31, "multiple": 31}
    line = {"error": None, "sitting": 1, "at_ms": 0, "latency_ms": 1, "reported": {}, "finish_reason": "stop"}
    line |= dict.fromkeys(("ttft_ms", "tpot_ms", "prompt_tokens", "reply_tokens"))
    lines = [
        line | {"id": f"{subset}{n}", "subset": subset, "score": int(n >= wrong.get(subset, 0))}
        for subset, size in sizes.items()
        for n in range(size)
    ]
    figures = gate.summarize({"subsets": sizes}, lines)
    assert figures["categories"] == {"non_live": 89.58, "live": 84.12, "hallucination": 97.16}
    assert (figures["overall"], figures["normalized"], figures["passed"]) == (90.55, 90.29, True)
    assert figures["thresholds"] == {"overall": 83.6431, "normalized": 85.3212}
    assert gate.summarize({"subsets": sizes}, lines[1:])["passed"] is None
    assert gate.summarize({"subsets": sizes}, [*lines, lines[0] | {"error": "lost", "score": 0}])["passed"] is False
    silent = [each | {"score": int("irrelevance" in each["subset"])} for each in lines]
    assert gate.summarize({"subsets": sizes}, silent)["passed"] is False


def test_a_run_over_http(official, tmp_path, with_plots):
    by_request = {json.dumps([sample.messages, sample.tools]): sample for sample in official}

    def answer(body):
        sample = by_request[json.dumps([body["messages"], body.get("tools", [])])]
        if sample.id == "irrelevance_1":
            return 500, "text/plain", b"broken"
        return calling(*right_calls(sample, as_source=False)) if sample.truth else event({"content": "f(a=1)"}, "stop")

    with serving(answer) as server, pytest.raises(JaxedgeError, match="1 of 8 requests"):
        options = ["--subsets", "hallucination,parallel,multiple", "--limit", 2, "--streams", 3]
        run("bfcl", "--url", server.url, "--out", tmp_path, *options)
    figures = summary(tmp_path)
    assert figures["categories"] == {"non_live": 100, "hallucination": 75}
    assert (figures["missing"], figures["overall"], figures["passed"]) == (1, 87.5, None)
    _, headers, data = server.requests[0]
    assert list(json.loads(data))[-3:] == ["seed", "tools", "tool_choice"] and "X-Session-ID" not in headers
    assert (tmp_path / "report.html").read_text().count("<svg") == 4


def test_another_file_is_not_taken_for_the_wheel():
    with pytest.raises(JaxedgeError, match="is not the wheel"):
        sources.bfcl_folder(sources.SAMPLE)
