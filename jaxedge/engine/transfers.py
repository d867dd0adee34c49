"""Compiled steps that move pages and recurrent state within a cache, and in and out of it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Int32

from jaxedge.model.cache import Cache, Recurrent
from jaxedge.ops import KVPages
from jaxedge.ops.memory import copy_entry

Kind = type[KVPages] | type[Recurrent]  # the leading axis of its arrays counts pages, or slots


@jax.jit
def to_device(tree: Any) -> Any:
    """Many times faster than `jax.device_put` for a handful of small arrays."""
    return tree


def _arrays(cache: Cache, kind: Kind) -> list[Array]:
    return jax.tree.leaves([layer for layer in cache.layers if isinstance(layer, kind)])


def _update(cache: Cache, kind: Kind, change: Callable[[Array], Array]) -> Cache:
    layers = (jax.tree.map(change, layer) if isinstance(layer, kind) else layer for layer in cache.layers)
    return cache.replace(layers=tuple(layers))


@functools.partial(jax.jit, static_argnames="kind")
def read(cache: Cache, kind: Kind, places: Int32[Array, " n"]) -> list[Array]:
    return [array[places] for array in _arrays(cache, kind)]


@functools.partial(jax.jit, static_argnames="kind", donate_argnames="cache")
def write(cache: Cache, kind: Kind, places: Int32[Array, " n"], data: list[Array]) -> Cache:
    """The inverse of `read`. A place of -1 is skipped."""
    parts = iter(data)
    return _update(cache, kind, lambda x: x.at[places].set(next(parts), mode="drop", wrap_negative_indices=False))


@functools.partial(jax.jit, static_argnames="kind", donate_argnames="cache")
def copy(cache: Cache, kind: Kind, source: Int32[Array, ""], target: Int32[Array, ""]) -> Cache:
    return _update(cache, kind, lambda x: copy_entry(cache.config.backend, x, source, target))


@functools.partial(jax.jit, donate_argnames="cache")
def clear_state(cache: Cache) -> Cache:
    """Returns the running sequence's recurrent state to the start."""
    return _update(cache, Recurrent, lambda x: x.at[0].set(jnp.zeros_like(x[0])))
