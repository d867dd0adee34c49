"""The Responses API's tools as plain functions, which are all that a chat template knows."""

from dataclasses import dataclass
from typing import Any

from jaxedge.errors import RequestError

from .bodies import Json, field, function, objects

INPUT = "input"  # the one parameter that stands for a custom tool's free text

_HOSTED = ("web_search", "file_search", "image_generation", "code_interpreter", "tool_search")
_TEXT = {"type": "object", "properties": {INPUT: {"type": "string"}}, "required": [INPUT]}


@dataclass(frozen=True)
class Callee:
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False

    @classmethod
    def named_in(cls, item: Json, where: str) -> "Callee":
        return cls(field(item, "name", str, where), field(item, "namespace", str, where, "") or None)

    @property
    def shown(self) -> str:
        """The name that the model sees."""
        return f"{self.namespace.removesuffix('__')}__{self.name}" if self.namespace else self.name


def flatten(tools: Any, where: str = "tools", namespace: str | None = None) -> list[tuple[Callee, Json]]:
    """Those that OpenAI's own servers would run are left out."""
    found: list[tuple[Callee, Json]] = []
    for tool, place in objects(tools, where):
        kind = field(tool, "type", str, place)
        if kind == "namespace" and namespace is None:
            found += flatten(tool.get("tools"), f"{place}.tools", field(tool, "name", str, place))
        elif kind in ("function", "custom"):
            callee = Callee(field(tool, "name", str, place), namespace, kind == "custom")
            shown = _described(tool, place) if callee.is_custom else tool
            found.append((callee, function(callee.shown, shown, _TEXT if callee.is_custom else tool.get("parameters"))))
        elif not kind.startswith(_HOSTED):
            raise RequestError(f"{place} has type {kind!r:.40}; function, custom and namespace are supported", place)
    if len({callee.shown for callee, _ in found}) < len({callee for callee, _ in found}):
        raise RequestError(f"two of the {where} would have the same name for the model", "tools")
    return found


def _described(tool: Json, where: str) -> Json:
    """A custom tool's grammar is shown to the model."""
    form, parts = field(tool, "format", dict, where, {}), [field(tool, "description", str, where, "")]
    if form.get("type") == "grammar":
        syntax, definition = (field(form, key, str, f"{where}.format") for key in ("syntax", "definition"))
        parts.append(f"`{INPUT}` must match this {syntax} grammar:\n{definition}")
    return {"description": "\n\n".join(filter(None, parts))}
