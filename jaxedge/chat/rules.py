"""Writing Lark for llguidance. Whatever a request supplies goes in as a quoted literal or as JSON."""

import json
from collections.abc import Mapping
from typing import Any

_JSON_OPTIONS = {
    "whitespace_pattern": r"[ \t]{1,8}|[ \t]{0,2}(\r?\n){1,2}[ \t]{0,80}",  # or a weak model writes it for ever
    "coerce_one_of": True,
    "json_allow_general_unicode_escapes": True,
}
_DATA = ("const", "enum", "default", "examples")
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")


class Rules:
    """Names each definition. One that comes twice is kept once, which lets tools share their costly terminals."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}

    def add(self, body: str, lazy: bool = False) -> str:
        return self._names.setdefault(f"{'[lazy]' * lazy}: {body}", f"r{len(self._names)}")

    def terminal(self, body: str) -> str:
        return self._names.setdefault(f" : {body}", f"T{len(self._names)}")

    def counting(self, body: str) -> str:
        """A rule with a set of bits for its parameter. In `body`, a NUL stands for its own name."""
        return self._names.setdefault(f"::_ : {body}", f"r{len(self._names)}")

    def __str__(self) -> str:
        return "\n".join(name + text.replace("\0", name) for text, name in self._names.items())


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def json_rule(schema: Mapping[str, Any]) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': _JSON_OPTIONS})}"


def nested(schema: Any, place: str) -> Any:
    """The schema, with its references rewritten for when its root stands at `place` in another."""
    if isinstance(schema, list):
        return [nested(item, place) for item in schema]
    if not isinstance(schema, Mapping):
        return schema

    def moved(key: str, value: Any) -> Any:
        if key == "$ref" and isinstance(value, str) and value.startswith("#"):
            return place + value[1:]
        if key in _NAMED_SCHEMAS and isinstance(value, Mapping):
            return {name: nested(each, place) for name, each in value.items()}
        return value if key in _DATA else nested(value, place)

    return {key: moved(key, value) for key, value in schema.items() if key not in ("$id", "$schema")}
