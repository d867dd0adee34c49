"""The grammar of a call's arguments in Qwen's form, where strings are bare and parameters come in any order."""

import json
from collections.abc import Mapping
from typing import Any

from jaxedge.chat.calls import FUNCTION_END, PARAMETER, PARAMETER_END
from jaxedge.chat.messages import Tool
from jaxedge.chat.rules import Rules, json_rule, literal, nested
from jaxedge.chat.schema import Schemas, branches
from jaxedge.errors import RequestError

MAX_PARAMETERS = 63  # a rule's parameter has a bit for each

_COMBINATIONS = ("anyOf", "oneOf", "allOf", "$ref")
_LIMITS = ("minLength", "maxLength", "pattern", "enum", "const")
_WORDS = {"boolean": ["True", "False"], "null": ["None"]}  # as Qwen3.5's template writes them
# What would end a value in calls.py, and so cannot be inside one.
_ENDING = (
    r"/\n<\/parameter>\n{0,2}(<parameter=|<\/function>)/"
    r" | /\n<\/(parameter|function)>\n{0,2}<\/tool_call>\n<tool_call>/"
)


def arguments(rules: Rules, tool: Tool) -> str:
    """From after `<function=NAME>` and its newline, to `</function>`."""
    root = tool["function"].get("parameters") or {}
    properties, required = root.get("properties") or {}, root.get("required") or []
    if any(keyword in root for keyword in (*_COMBINATIONS, "patternProperties", "not", "if")):
        raise RequestError("its parameters must be a plain object with properties")
    if not (isinstance(properties, Mapping) and isinstance(required, list) and all(type(n) is str for n in required)):
        raise RequestError("its properties must be an object, and `required` a list of names")
    names, needed = list(dict.fromkeys([*required, *properties])), len(set(required))
    if len(names) > MAX_PARAMETERS or not all(name == name.strip() != "" and not {*name} & {*">\n"} for name in names):
        raise RequestError(f"it may have up to {MAX_PARAMETERS} parameters, with names that can stand in a tag")

    def have(count: int) -> str:
        return f"bit_count_eq([0:{needed}], {count})" if needed else "true"

    extra, ways = root.get("additionalProperties"), []
    for bit, name in enumerate(names):
        more, last = _value(rules, tool, name, properties.get(name, True))
        tag, unused = literal(f"{name}>"), f"bit_clear({bit})"
        others_remain = "true" if extra else f"bit_count_lt([0:{len(names)}], {len(names) - 1})"
        ways.append(f"{tag} {more} \0::set_bit({bit}) %if and({unused}, {others_remain})")
        ways.append(f"{tag} {last} %if and({unused}, {have(needed - (bit < needed))})")
    if extra:
        more, last = _value(rules, tool, "", extra)
        declared = " | ".join(literal(f"{name}>") for name in names)
        tag = rules.terminal(r"/[^>\s]{1,200}>/" + f" & ~({declared})" * bool(names))
        ways += [f"{tag} {more} \0::_", f"{tag} {last} %if {have(needed)}"]
    starts = [f"{literal(PARAMETER)} {rules.counting(' | '.join(ways))}::0x0"] if ways else []
    return rules.add(" | ".join(starts + [literal(FUNCTION_END)] * (not needed)))


def any_arguments(rules: Rules) -> str:
    more, last = _ended(rules, _bare_string(rules, {}))
    tag = rules.terminal(r"/[^>\n]{1,200}>/")
    return rules.add(f"{literal(PARAMETER)} ({tag} {more})* {tag} {last} | {literal(FUNCTION_END)}")


def _value(rules: Rules, tool: Tool, name: str, schema: Any) -> tuple[str, str]:
    """A value and the tag after it: for when another parameter follows, and for when the call ends."""
    root = tool["function"]["parameters"]
    kinds = Schemas([tool]).kinds(tool["function"]["name"], name)
    words = [word for kind in kinds for word in _WORDS.get(kind, ())]
    leaves = [branch for branch in branches([schema], root) if not any(key in branch for key in _COMBINATIONS)]
    if not leaves and isinstance(schema, Mapping):
        raise RequestError(f"the schema of {name!r:.100} leads nowhere")
    if "string" in kinds:  # the parser gives any other text the type that it spells
        shared = {key: schema[key] for key in _LIMITS if key in schema} if leaves else {}
        spellings = [_spelling(rules, shared | leaf) for leaf in leaves or [{}]]
        spellings += [literal("\nNone")] * ("null" in kinds and any(leaf.get("type") == "null" for leaf in leaves))
        return _ended(rules, " | ".join(spellings))
    moved = {"$defs": {"root": nested(root, "#/$defs/root")}, "allOf": [nested(schema, "#/$defs/root")]}
    is_limited = any("enum" in leaf or "const" in leaf for leaf in leaves)
    value = " | ".join([rules.add(json_rule(moved)), *map(literal, [] if is_limited else words)])
    more, last = (f'"\\n" ({value}) {_closing(following)}' for following in (PARAMETER, FUNCTION_END))
    return rules.add(more), rules.add(last)


def _spelling(rules: Rules, schema: Mapping[str, Any]) -> str:
    """One branch of a parameter that may be a string, from the newline that opens the value."""
    choices = [schema["const"]] if "const" in schema else [None] if schema.get("type") == "null" else schema.get("enum")
    if not isinstance(choices, list) or not choices:
        return _bare_string(rules, schema)
    return " | ".join(literal("\n" + (each if isinstance(each, str) else json.dumps(each))) for each in choices)


def _bare_string(rules: Rules, schema: Mapping[str, Any]) -> str:
    limits, least, most = [], schema.get("minLength", 0), schema.get("maxLength")
    if type(least) is not int or not (most is None or type(most) is int) or type(schema.get("pattern", "")) is not str:
        raise RequestError("minLength and maxLength must be whole numbers, and a pattern a string")
    if least or most is not None:
        limits.append(f"/(?s:.{{{least},{'' if most is None else most}}})/")
    if pattern := schema.get("pattern"):
        from llguidance import regex_to_lark  # here, since a bare GPU machine lacks it

        ends = pattern.endswith("$") and not pattern.endswith("\\$")
        inside = regex_to_lark(pattern[pattern.startswith("^") : len(pattern) - ends], "dw")
        limits.append(f"{'ANY' * (not pattern.startswith('^'))} /({inside})/ {'ANY' * (not ends)}")
    text = " & ".join(f"({limit})" for limit in limits) or "ANY"
    return rules.terminal(f'("\\n" ({text})) & ~(ANY ({_ENDING}) ANY)')


def _ended(rules: Rules, text: str) -> tuple[str, str]:
    """Each is one terminal, since the lexer cannot go back to where a bare string should have ended."""
    more, last = (rules.terminal(f"({text}) {_closing(following)}") for following in (PARAMETER, FUNCTION_END))
    return more, last


def _closing(following: str) -> str:
    return literal(f"\n{PARAMETER_END}\n{following}")
