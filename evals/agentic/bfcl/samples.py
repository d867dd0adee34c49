"""The gate's 995 samples, and their functions as OpenAI's tools."""

import json
from dataclasses import dataclass
from importlib.resources.abc import Traversable

from ..exchange import Json

CATEGORIES = {
    "non_live": ("simple_python", "simple_java", "simple_javascript", "multiple", "parallel", "parallel_multiple"),
    "live": ("live_simple", "live_multiple", "live_parallel", "live_parallel_multiple"),
    "hallucination": ("irrelevance", "live_irrelevance"),
}
SUBSETS = sorted(subset for subsets in CATEGORIES.values() for subset in subsets)
OFFICIAL_SIZE = 995

_PERCENT = {"non_live": 62, "live": 10, "hallucination": 10}  # of each subset, from its start
_TAKEN_WHOLE = 25  # rows

_SPELLINGS = {
    "number": ("float", "double", "number"),
    "integer": ("integer", "byte", "short", "long", "Bigint"),
    "boolean": ("boolean", "bool"),
    "array": ("array", "list", "tuple", "Array", "ArrayList", "Queue", "Stack"),
    "object": ("dict", "object", "HashMap", "Hashtable"),
}
_JSON_TYPES = {spelling: kind for kind, spellings in _SPELLINGS.items() for spelling in spellings}
_FLOAT_NOTE = " This is a float type value."  # part of the official prompts


@dataclass(frozen=True)
class Sample:
    id: str
    subset: str
    messages: list[Json]
    functions: list[Json]  # with the types of their own languages
    truth: list[Json] | None  # {function: {parameter: accepted values}} for each call; None if no function fits

    @property
    def tools(self) -> list[Json]:
        return [{"type": "function", "function": _function(function)} for function in self.functions]


def wire_name(name: str) -> str:
    return name.replace(".", "_")


def read_subset(folder: Traversable, subset: str) -> list[Sample]:
    def rows(file: Traversable) -> list[Json]:
        return [json.loads(line) for line in file.read_bytes().splitlines() if line.strip()]

    file = f"BFCL_v4_{subset}.json"
    answers = [] if subset in CATEGORIES["hallucination"] else rows(folder / "possible_answer" / file)
    truths = {row["id"]: row["ground_truth"] for row in answers}
    samples = []
    for row in rows(folder / file):
        messages = [{"role": m["role"], "content": m.get("content") or ""} for turn in row["question"] for m in turn]
        samples.append(Sample(row["id"], subset, messages, row["function"], truths.get(row["id"])))
    return samples


def official(folder: Traversable, subset: str) -> list[Sample]:
    samples = read_subset(folder, subset)
    percent = next(_PERCENT[category] for category, subsets in CATEGORIES.items() if subset in subsets)
    return samples if len(samples) <= _TAKEN_WHOLE else samples[: len(samples) * percent // 100]


def _function(function: Json) -> Json:
    parameters = function["parameters"]
    parameters = parameters | {"type": "object", "properties": _properties(parameters["properties"])}
    return function | {"name": wire_name(function["name"]), "parameters": parameters}


def _properties(properties: Json) -> Json:
    return {name: _property(schema) for name, schema in properties.items()}


def _property(given: Json) -> Json:
    schema = _retyped(given)
    if given.get("type") == "float":
        schema |= {"format": "float", "description": given["description"] + _FLOAT_NOTE}
    if schema["type"] not in ("array", "object"):
        return schema
    if "properties" in schema:
        return schema | {"properties": _properties(schema["properties"])}
    return schema | {"items": _items(schema["items"])} if "items" in schema else schema


def _items(given: Json) -> Json:
    schema = _retyped(given)
    if schema["type"] == "array" and "items" in schema:
        return schema | {"items": _retyped(schema["items"])}
    if schema["type"] == "object" and "properties" in schema:
        return schema | {"properties": _properties(schema["properties"])}
    return schema


def _retyped(schema: Json) -> Json:
    return schema | {"type": _JSON_TYPES.get(schema.get("type", ""), "string")}
