"""The calls in a reply. MLPerf also gives credit for calls that a server left in the text."""

import ast
import re
import warnings
from typing import Any, NamedTuple

from jaxedge.chat import values

from ..exchange import Json, arguments_of

MAX_SCANNED = 2**15  # characters of text; unclosed brackets make the scan quadratic

# Words before a bracket that MLPerf's harness does not take for a function.
_NOT_FUNCTIONS = frozenset(
    (
        *("assert", "class", "def", "except", "for", "from", "if", "import", "raise", "return", "try", "while", "with"),
        *("dict", "enumerate", "filter", "float", "int", "isinstance", "len", "list", "map", "print", "range", "set"),
        *("str", "tuple", "type", "zip", "Example", "For", "Here", "Note", "The", "This"),
    )
)
_OPENING = re.compile(r"\b([A-Za-z_]\w*)\s*\(")
_BRACKET_OR_STRING = re.compile(r"""[()]|'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?""", re.DOTALL)
_DECLARED = re.compile(r"\s*([A-Za-z_]\w*(\s*:\s*\w+)?\s*)?")


class Call(NamedTuple):
    name: Any
    arguments: Json


def structured(message: Json) -> list[Call]:
    """The message's tool calls, or those of a text that is itself a list of them in OpenAI's form."""
    calls = message.get("tool_calls") or _listed(_text(message))
    functions: list[Any] = [call.get("function") for call in calls]
    if not all(isinstance(function, dict) for function in functions):
        return []
    return [Call(function.get("name"), arguments_of(function)) for function in functions]


def in_any_form(message: Json) -> list[Call]:
    if calls := structured(message):
        return calls
    text = _text(message)
    if (listed := _listed(text)) and all("name" in call for call in listed):
        return [Call(call["name"], arguments_of(call)) for call in listed]
    return _as_python(text[:MAX_SCANNED])


def _text(message: Json) -> str:
    return (message.get("reasoning_content", "") + message["content"]).strip()


def _listed(text: str) -> list[Json]:
    try:
        value = values.parse(text)
    except ValueError:
        return []
    return value if isinstance(value, list) and all(isinstance(item, dict) for item in value) else []


def _as_python(text: str) -> list[Call]:
    calls, place = [], 0
    while opening := _OPENING.search(text, place):
        place = opening.end()
        if opening[1] in _NOT_FUNCTIONS or (end := _closing(text, place)) is None:
            continue
        inside, place = text[place:end].strip(), end + 1
        if not (inside and all(map(_DECLARED.fullmatch, inside.split(",")))):  # as in "f(city, days: int)"
            calls.append(Call(opening[1], _keywords(inside)))
    return calls


def _closing(text: str, start: int) -> int | None:
    depth = 1
    for found in _BRACKET_OR_STRING.finditer(text, start):
        depth += {"(": 1, ")": -1}.get(found[0], 0)
        if not depth:
            return found.start()
    return None


def _keywords(source: str) -> Json:
    """Parsed, never run. A value that is no literal stands as its source, and text that is no Python as one key."""
    try:
        with warnings.catch_warnings(action="ignore"):
            call = ast.parse(f"f({source})", mode="eval").body
        return {each.arg: _literal(each.value) for each in getattr(call, "keywords", ()) if each.arg}
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return {"_raw": source}


def _literal(node: ast.expr) -> Any:
    try:
        return values.parse(values.compact(ast.literal_eval(node)))  # which turns tuples into lists
    except (ValueError, TypeError):
        return ast.unparse(node)
