"""Qwen3.6 in pure-functional JAX. The names here are the public interface; docs/library.md describes them."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxedge.engine.request import Sampling
from jaxedge.engine.settings import Settings
from jaxedge.errors import CheckpointError, ContextLengthError, JaxedgeError, RequestError

if TYPE_CHECKING:
    from jaxedge.engine.engine import Engine
    from jaxedge.engine.events import Reply
    from jaxedge.loading import Model, load
    from jaxedge.model.cache import Cache, new_cache
    from jaxedge.model.steps import Tree, commit, decode, forward, prefill, verify

__all__ = [
    "Cache",
    "CheckpointError",
    "ContextLengthError",
    "Engine",
    "JaxedgeError",
    "Model",
    "Reply",
    "RequestError",
    "Sampling",
    "Settings",
    "Tree",
    "commit",
    "decode",
    "forward",
    "load",
    "new_cache",
    "prefill",
    "verify",
]

# Imported on first use, so that the command line can answer, or set JAX up, before JAX is loaded.
_HOMES = {
    "engine.engine": ("Engine",),
    "engine.events": ("Reply",),
    "loading": ("Model", "load"),
    "model.cache": ("Cache", "new_cache"),
    "model.steps": ("Tree", "commit", "decode", "forward", "prefill", "verify"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for module, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"jaxedge.{module}"), name)
        raise AttributeError(f"module 'jaxedge' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
