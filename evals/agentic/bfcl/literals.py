"""Java and JavaScript arguments, which BFCL takes as strings of source code.

A verdict must be the official one, so these accept what BFCL's checker accepts, which is not quite either language:
for one, a comma inside a string splits a list. Text that is not a literal of the type stays a string.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_WHOLE, _FRACTION, _EXPONENT = r"-?\d+", r"(?:\.\d+)?", r"(?:[eE][+-]?\d+)?"
_Scalars = dict[str, tuple[str, Callable[[str], Any]]]  # a type's pattern, and what reads its first group

_BOOLEAN = (r"(true|false)\Z", "true".__eq__)
_JAVA: _Scalars = {
    **dict.fromkeys(("byte", "short", "integer"), (f"({_WHOLE})$", int)),
    "long": (f"({_WHOLE})[lL]$", int),
    "float": (f"({_WHOLE}{_FRACTION}{_EXPONENT})[fF]$", float),
    "double": (f"({_WHOLE}{_FRACTION}{_EXPONENT})$", float),
    "boolean": _BOOLEAN,
}
_JAVASCRIPT: _Scalars = {
    "integer": (f"({_WHOLE})$", int),
    "Bigint": (rf"({_WHOLE})n\Z", int),
    "float": (f"({_WHOLE}{_FRACTION})$", float),
    "Boolean": _BOOLEAN,
}
_ROWS = r"\s*\[.*?\]\s*(?:,\s*\[.*?\]\s*)*"


def java(source: str, kind: str, item: str | None = None) -> Any:
    def element(text: str) -> Any:
        return java(text.strip(), item) if item else _any_java(text.strip())

    def listed(text: str) -> Any:
        return text.strip()[1:-1] if item in ("String", "char") else element(text)

    if kind == "Array" and (found := re.search(r"new\s+\w+\[\]\s*\{(.*?)\}", source)):
        return [element(text) for text in found[1].split(",") if text.strip()]
    if kind == "ArrayList":
        opening = r"new\s+ArrayList<\w*>\("
        if found := re.search(opening + r"Arrays\.asList\((.+?)\)\)", source):
            return list(map(listed, found[1].split(",")))
        if found := re.search(opening + r"\)\s*\{\{(.+?)\}\}", source, re.DOTALL):
            return list(map(listed, re.findall(r"add\((.+?)\)", found[1])))
        if re.search(opening + r"\)", source):
            return []
    if kind == "HashMap":
        opening = r"new\s+HashMap<.*?>\s*\(\)"
        if found := re.search(opening + r"\s*\{(.*?)\}", source, re.DOTALL):
            return {key: _any_java(text.strip()) for key, text in re.findall(r'put\("(.*?)",\s*(.*?)\)', found[1])}
        if re.search(opening, source):
            return {}
    return _scalar(source, kind, _JAVA)


def javascript(source: str, kind: str, item: str | None = None) -> Any:
    if kind == "array":
        return _array(source.strip(), item)
    if kind == "dict":
        return _object(source.strip())
    return _unquoted(source, "\"'") if kind == "String" else _scalar(source, kind, _JAVASCRIPT)


def _array(source: str, item: str | None = None) -> Any:
    if found := re.match(rf"\[{_ROWS}\]|new\s+Array\({_ROWS}\)", source):
        rows = [row.strip() for row in re.findall(r"\[(.*?)\]", found[0])]
        rows[:1] = [row.removeprefix("[") for row in rows[:1]]
        return [[_any_javascript(text) for text in row.split(",")] for row in rows]
    if found := re.match(r"\[(.*?)\]|new\s+Array\((.*?)\)", source):
        inside = (found[1] or found[2] or "").strip()
        texts = [text.strip() for text in inside.split(",")] if inside else []
        return [javascript(text, item) if item else _any_javascript(text) for text in texts]
    return source


def _object(source: str) -> Any:
    if not (found := re.match(r"\{(.*?)\}", source)):
        return source
    entries = {}
    for key, text in re.findall(r"([^:]+):\s*(.*?)(?:,\s*(?=[^,]+:)|$)", found[1]):
        text = text.strip()
        is_array = text.startswith("[") and text.endswith("]")
        entries[key.strip().strip("\"'")] = _array(text) if is_array else _any_javascript(text.strip("\"'"))
    return entries


def _scalar(source: str, kind: str, scalars: _Scalars) -> Any:
    if kind in scalars and (found := re.match(scalars[kind][0], source)):
        with suppress(ValueError):  # more digits than Python reads
            return scalars[kind][1](found[1])
    return source


def _any_java(source: str) -> Any:
    for kind in ("long", "float"):
        if not isinstance(value := _scalar(source, kind, _JAVA), str):
            return value
    return _untyped(source, '"')


def _any_javascript(source: str) -> Any:
    return _untyped(source.strip(), "\"'")


def _untyped(source: str, quotes: str) -> Any:
    for read in (int, float):
        with suppress(ValueError):
            return read(source)
    return {"true": True, "false": False}.get(source, _unquoted(source, quotes))


def _unquoted(source: str, quotes: str) -> str:
    return source[1:-1] if source and source[0] == source[-1] and source[0] in quotes else source
