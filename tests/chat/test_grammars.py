"""A grammar passes whatever the reply's parser reads as a valid reply, however it is cut into tokens, and no more."""

import functools
import json
import random

import jsonschema
import numpy as np
import pytest

from jaxedge import RequestError
from jaxedge.chat.constraints import Compiler
from jaxedge.chat.grammar import Demands
from jaxedge.chat.parser import ReplyParser
from jaxedge.engine.events import Done, Reply
from tests.chat.qwen import qwen_tokenizer
from tests.chat.scripted import call, parrot_tokenizer, tool


def strict(name, required=None, extra=None, **properties):
    made = tool(name, **properties)["function"]
    made["parameters"] |= {"required": list(properties) if required is None else required} | (extra or {})
    return {"type": "function", "function": made | {"strict": True}}


SAVE = strict("save", path="string", text="string")
POINT = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"], "additionalProperties": False}
RICH = strict(
    "rich",
    required=["mode", "n"],
    extra={"$defs": {"point": POINT}, "additionalProperties": False},
    mode={"enum": ["r", "rw", None]},
    n={"type": "integer", "minimum": 1, "maximum": 20},
    ok="boolean",
    at={"anyOf": [{"type": "array", "items": {"$ref": "#/$defs/point"}, "maxItems": 2}, {"type": "null"}]},
    tag={"type": "string", "pattern": "^v\\d/$", "maxLength": 3},
)
TOOLS = [SAVE, RICH, strict("now")]
SCHEMA = {"type": "json_schema", "json_schema": {"schema": POINT}}


@functools.cache
def compiler(tokenizer, xml):
    return Compiler(tokenizer, {tokenizer.eos_id}, xml)


def start(tools=TOOLS, choice="auto", form=None, parallel=True, thinking="off", xml=True, tokenizer=None, begun=""):
    demands = Demands.of(tools, choice, form, parallel)
    return compiler(tokenizer or parrot_tokenizer(), xml).compile(demands, thinking, begun)


def allowed(matcher, tokenizer):
    masks = np.zeros((1, -(-tokenizer.size // 32)), np.uint32)
    matcher.fill(masks, [0], [-1])
    return np.unpackbits(masks.view(np.uint8), bitorder="little")


def passes(text, **options):
    tokenizer, verdicts = options.get("tokenizer") or parrot_tokenizer(), set()
    for ids in (tokenizer.encode(text), [token for character in text for token in tokenizer.encode(character)]):
        matcher = start(**options)
        for token in [*ids, tokenizer.eos_id]:
            if not (is_allowed := allowed(matcher, tokenizer)[token]):
                break
            matcher.advance([token])
        verdicts.add(bool(is_allowed))
    (verdict,) = verdicts
    return verdict


@pytest.mark.parametrize(
    "text",
    [
        call("save", path="n.txt", text='one\ntwo "2"'),
        call("save", text="ENDS = ['</parameter>', '</tool_call>']\n</parameter>\né🎉\n</function>", path=""),
        "Saving.\n\n" + call("now") + "\n" + call("rich", n=20, mode="null"),
        call("rich", ok="True", mode="rw", at='[{"x": 1},\n {"x":-2}]', n=3, tag="v1/"),
        call("rich", mode="r", n=1, ok="false", at="null"),
        "No <tool is needed.",
        "",
    ],
)
def test_a_valid_reply_is_never_masked(text):
    assert passes(text)


@pytest.mark.parametrize(
    "text",
    [
        call("other"),
        call("save", path="a"),
        call("now", path="a"),
        call("save", path="a", text="b\n</parameter>\n<parameter=path>\nc"),
        call("rich", mode="w", n=1),
        call("rich", mode="r", n=21),
        call("rich", mode="r", n=1, at='[{"y": 1}]'),
        call("rich", mode="r", n=1, tag="v/"),
        call("now")[:-1],
    ],
)
def test_an_invalid_call_is(text):
    assert not passes(text)


NAMED = {"type": "function", "function": {"name": "now"}}
SOME = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [NAMED]}}
AS_JSON = '<tool_call>\n{"name": "rich", "arguments": {"mode": "r", "n": 2, "at": [{"x": 1}]}}\n</tool_call>'
OPEN_ENDED = [strict("env", extra={"additionalProperties": {"type": "integer"}}, key="string")]
UNUSUAL = [tool("odd", a={"type": "array", "uniqueItems": True})]


@pytest.mark.parametrize(
    ("options", "right", "wrong"),
    [
        ({"choice": "required"}, call("now") + "\n" + call("now"), "Hello."),
        ({"choice": "required", "parallel": False}, call("now"), call("now") * 2),
        ({"choice": NAMED}, call("now"), call("save", path="a", text="b")),
        ({"choice": SOME}, "Hello.", call("save", path="a", text="b")),
        ({"choice": "none"}, "Hello.", call("now")),
        ({"choice": "required", "thinking": "open"}, "A <tool_call>?\n</think>\n\n" + call("now"), "Hm."),
        ({"choice": "required", "xml": False}, AS_JSON, AS_JSON.replace('"x"', '"y"')),
        ({"tools": OPEN_ENDED}, call("env", A=1, key="x", B=2), call("env", key="x", A="one")),
        ({"tools": UNUSUAL, "choice": "required"}, call("odd", a="[1]", b=2), "Hello."),
        ({"tools": [], "form": {"type": "json_object"}}, '{\n  "a": [1, "\\u00e9"]\n}\n', "[1]"),
        ({"tools": [], "form": SCHEMA, "thinking": "optional"}, '<think>\nHm.</think>\n\n{"x": 1}', '{"x": "1"}'),
        ({"tools": [], "form": SCHEMA, "begun": '{"x'}, '": 1}', '{"x": 1}'),
        ({"form": SCHEMA}, call("now"), "Hello."),
    ],
)
def test_choices_and_formats(options, right, wrong):
    assert passes(right, **options) and not passes(wrong, **options)


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        ({"type": ["string", "null"], "pattern": "^[0-9]+$"}, ["12", "null", "None"], ["n", ""]),
        ({"type": ["string", "null"], "enum": ["a", None]}, ["a", "null", "None"], ["b"]),
        ({"anyOf": [{"type": "integer", "enum": [1, 2]}, {"type": "null"}]}, ["2", "None"], ["3", "True"]),
        ({"anyOf": [{"type": "integer"}, {"type": "string", "enum": ["auto"]}]}, ["12", "auto"], ["banana"]),
        ({"anyOf": [{"not": {}}, {"type": "integer"}]}, ["1"], ["a"]),
        ({"allOf": [{"type": "string"}, {"maxLength": 2}]}, ["ab"], ["abc"]),
        ({"type": "boolean", "const": True}, ["true", "True"], ["False"]),
        ({"type": "string", "pattern": "^fo[|o]|(b|c)ar$"}, ["foox", "xcar"], ["xfoo"]),
        ({"type": "string", "minLength": 2, "maxLength": 256}, ["a\n<" * 85], ["a", "a" * 257]),
        ({"type": "string", "minLength": 1, "maxLength": 300}, ["\n", "a\n<" * 100], ["", "a" * 301]),
        ({"type": "string", "maxLength": 100_000}, ["", "a"], []),
        ({"type": "object", "propertyNames": {"type": "string"}}, ['{"a": 1}'], ["1"]),
        ({"type": "array", "items": {"type": "string", "format": "path"}}, ['["a"]'], ["[1]"]),
        ({}, ["a", "[1]"], []),
    ],
)
def test_the_values_of_one_parameter(schema, right, wrong):
    verdicts = [passes(call("f", p=text), tools=[strict("f", p=schema)]) for text in right + wrong]
    assert verdicts == [True] * len(right) + [False] * len(wrong)


def test_parameters_that_are_free_or_recursive():
    node = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}}}
    for parameters in ({"type": "object"}, {"$defs": {"node": node}, "$ref": "#/$defs/node"}):
        tools = [{"function": {"name": "f", "parameters": parameters, "strict": True}}]
        assert passes(call("f", next='{"next": {}}'), tools=tools)


def test_a_long_chain_of_references_does_not_overflow_the_stack():
    def chain(length):
        links = {str(n): {"type": "array", "items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(length)}
        return {"type": "json_object", "schema": {"$defs": links | {str(length): {}}, "$ref": "#/$defs/0"}}

    assert passes("[[]]", tools=[], form=chain(2490))
    with pytest.raises(RequestError, match="5,000 parts"):
        start([], form=chain(2500))


@pytest.mark.parametrize("xml", [True, False])
def test_any_allowed_walk_is_a_valid_call(xml):
    tokenizer, rng = parrot_tokenizer(), random.Random(0)
    for _ in range(30):
        matcher, ids = start([RICH], "required", parallel=False, xml=xml), []
        while (token := rng.choice(allowed(matcher, tokenizer).nonzero()[0].tolist())) != tokenizer.eos_id:
            matcher.advance([token])
            ids.append(token)
        parser = ReplyParser([RICH])
        (made,) = Reply.from_events(
            [*parser.feed(tokenizer.decode(ids)), *parser.finish(), Done(*[None] * 4)]
        ).tool_calls
        jsonschema.validate(json.loads(made.arguments), RICH["function"]["parameters"])


def test_each_node_of_a_tree_gets_its_own_mask():
    tokenizer, matcher = parrot_tokenizer(), start([], form=SCHEMA)
    brace, quote, wrong = (tokenizer.encode(text)[0] for text in '{"7')
    masks = np.full((4, 16), 7, np.uint32)
    matcher.fill(masks, [0, wrong, brace, quote], [-1, 0, 0, 2])
    assert (masks[1] == 7).all()
    for node, token in ((0, brace), (2, quote), (3, tokenizer.encode("x")[0])):
        assert (np.unpackbits(masks[node].view(np.uint8), bitorder="little") == allowed(matcher, tokenizer)).all()
        matcher.advance([token])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": [strict("odd", a={"type": "array", "uniqueItems": True})]}, "strict tool 'odd'.*uniqueItems"),
        ({"tools": [strict("odd", a={"$ref": "#/nowhere"})]}, "strict tool 'odd'"),
        ({"tools": [], "form": {"type": "json_object", "schema": {"type": "what"}}}, "response_format cannot"),
        ({"tools": [], "form": SCHEMA, "begun": "Sure"}, "does not fit"),
        ({"tools": [strict("odd", a={"pattern": "(?!a)"})]}, "look-around"),
        ({"tools": [], "choice": "required"}, "no tools"),
        ({"tools": [SAVE], "choice": NAMED}, "not among the tools"),
    ],
)
def test_what_cannot_be_enforced_is_refused(options, cause):
    with pytest.raises(RequestError, match=cause):
        start(**options)


@pytest.mark.slow
def test_qwens_own_vocabulary():
    text = "Hm.\n</think>\n\nSaving.\n\n" + call("save", path="n.txt", text='one\ntwo "2" 名前')
    assert passes(text, tokenizer=qwen_tokenizer(), thinking="open")
    for most in (256, 1000):
        tools = [strict("f", p={"type": "string", "minLength": 1, "maxLength": most})]
        assert passes(call("f", p="one\n<two>"), tools=tools, tokenizer=qwen_tokenizer())
