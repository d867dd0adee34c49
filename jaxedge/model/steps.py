"""The public steps, each on one sequence. `prefill`, `decode` and `commit` donate the cache that they are given."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float32, Int32

from jaxedge.errors import ContextLengthError, JaxedgeError
from jaxedge.model.cache import Cache, Pending, commit_chains, commit_path
from jaxedge.model.config import Config
from jaxedge.model.trunk import Weights, run_pass, unembed
from jaxedge.ops import Backend, Rows

Ids = ArrayLike | list[int] | tuple[int, ...]


class Tree(struct.PyTreeNode):
    """Tokens that may follow the cache. A node's parent is an earlier node, or -1 to follow the cache directly."""

    tokens: Int32[Array, " T"]
    parents: Int32[Array, " T"]


def chunk_sizes(config: Config) -> tuple[int, ...]:
    """The lengths that prefill is compiled for. The CPU's kernels skip padding row by row, so they need few."""
    return {"cpu": (32, 256), "gpu": (16, 64, 128, 256, 512)}.get(config.backend.name, (16, 64, 256))


def pad_chunk(config: Config, tokens: np.ndarray | Array) -> np.ndarray | Array:
    size = next(size for size in chunk_sizes(config) if size >= len(tokens))
    return (np if isinstance(tokens, np.ndarray) else jnp).pad(tokens, (0, size - len(tokens)))


def read_chunk(
    weights: Weights, cache: Cache, tokens: Int32[Array, " T"], count: ArrayLike, stop_short: bool = False
) -> tuple[Float32[Array, "T D"], Pending]:
    """The pass over the first `count` tokens, as a chain that follows slot 0."""
    rows = Rows.chains(jnp.zeros(1, jnp.int32), jnp.full(1, count, jnp.int32), len(tokens))
    hidden, pending = run_pass(weights, cache, tokens[None], rows, stop_short)
    return hidden[0], pending


def forward(weights: Weights, cache: Cache, tokens: Ids) -> tuple[Float32[Array, "T V"], Cache]:
    """The logits after each token, and a new cache. jit, vmap and grad all work, and `cache` stays valid."""
    ids = _token_ids(weights, tokens, ndim=1)
    _check_room(cache, len(ids), weights)
    return _forward(weights, cache, ids)


def prefill(weights: Weights, cache: Cache, tokens: Ids) -> tuple[Float32[Array, " V"], Cache]:
    """Reads any number of tokens, in compiled chunks, and returns the logits after the last."""
    ids = _token_ids(weights, tokens, ndim=1)
    _check_room(cache, len(ids), weights)
    size = chunk_sizes(weights.config)[-1]
    for start in range(0, len(ids), size):
        chunk = ids[start : start + size]
        logits, cache = _advance(weights, cache, pad_chunk(weights.config, chunk), np.int32(len(chunk)))
    return logits, cache


def decode(weights: Weights, cache: Cache, token: Ids) -> tuple[Float32[Array, " V"], Cache]:
    """Reads one token, and returns the logits after it."""
    ids = _token_ids(weights, token, ndim=0)
    _check_room(cache, 1, weights)
    return _advance(weights, cache, ids[None], np.int32(1))


def verify(weights: Weights, cache: Cache, tree: Tree) -> tuple[Float32[Array, "T V"], Pending]:
    """The logits after each node of a tree, given that node's ancestors. The cache is left as it is."""
    ids, parents = _token_ids(weights, tree.tokens, ndim=1), _integers(tree.parents, "parents", ndim=1)
    if len(parents) != len(ids):
        raise JaxedgeError(f"the tree has {len(ids)} tokens but {len(parents)} parents")
    if isinstance(parents, np.ndarray) and ((parents < -1) | (parents >= np.arange(len(ids)))).any():
        raise JaxedgeError(f"each parent must be -1 or an earlier node, and these are {parents.tolist()}")
    _check_room(cache, 0, weights)
    return _verify(weights, cache, ids, parents)


def commit(cache: Cache, pending: Pending, path: Ids) -> Cache:
    """Extends the cache along a path of verified nodes: a root, its child, and so on. Entries of -1 may pad the end."""
    nodes = _integers(path, "path", ndim=1)
    parents, start, length = _known(pending.rows.parents), _known(pending.starts), _check_room(cache, 0)
    if start is not None and length is not None and start[0] != length:
        raise JaxedgeError(f"the tree was verified after {start[0]} tokens, but this cache holds {length}")
    if isinstance(nodes, np.ndarray) and parents is not None:
        taken = nodes[: (nodes >= 0).sum()].tolist()
        if not all(0 <= node < parents.size for node in taken) or parents[0, taken].tolist() != [-1, *taken][:-1]:
            raise JaxedgeError(f"{nodes.tolist()} is not a path from a root of the tree {parents[0].tolist()}")
        _check_room(cache, len(taken))
    return _commit(cache, pending, nodes)


@jax.jit
def _forward(weights: Weights, cache: Cache, tokens: Int32[Array, " T"]) -> tuple[Float32[Array, "T V"], Cache]:
    hidden, pending = read_chunk(weights, cache, tokens, len(tokens))
    cache = commit_chains(cache, pending)
    return _logits(weights, cache, tokens, hidden), cache


@functools.partial(jax.jit, donate_argnames="cache")
def _advance(
    weights: Weights, cache: Cache, tokens: Int32[Array, " T"], count: Int32[Array, ""]
) -> tuple[Float32[Array, " V"], Cache]:
    hidden, pending = read_chunk(weights, cache, tokens, count)
    cache = commit_chains(cache, pending)
    return _logits(weights, cache, tokens, hidden[count - 1][None])[0], cache


@jax.jit
def _verify(
    weights: Weights, cache: Cache, tokens: Int32[Array, " T"], parents: Int32[Array, " T"]
) -> tuple[Float32[Array, "T V"], Pending]:
    rows = Rows.trees(jnp.zeros(1, jnp.int32), jnp.full(1, len(tokens), jnp.int32), parents[None])
    hidden, pending = run_pass(weights, cache, tokens[None], rows)
    return _logits(weights, cache, tokens, hidden[0]), pending


@functools.partial(jax.jit, donate_argnames="cache")
def _commit(cache: Cache, pending: Pending, path: Int32[Array, " L"]) -> Cache:
    return commit_path(cache, pending, jnp.maximum(path, 0)[None], (path >= 0).sum(dtype=jnp.int32)[None])


def _logits(
    weights: Weights, cache: Cache, tokens: Int32[Array, " T"], hidden: Float32[Array, "M D"]
) -> Float32[Array, "M V"]:
    """Inside the caller's own jit an overflow or a bad id cannot raise, so it gives NaN."""
    known = ((tokens >= 0) & (tokens < weights.config.vocab_size)).all()
    return jnp.where(known & (cache.lengths[0] <= cache.capacity), unembed(weights, hidden), jnp.nan)


def _architecture(config: Config) -> Config:
    return dataclasses.replace(config, backend=Backend(), activations="32", kv_cache="float32")


def _known(array: Array) -> np.ndarray | None:
    return None if isinstance(array, jax.core.Tracer) else np.asarray(array)


def _integers(value: Ids, name: str, ndim: int) -> np.ndarray | Array:
    """A NumPy array, whose values can be checked, unless it is being traced."""
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
    array = jnp.asarray(value) if traced else np.asarray(value)
    if array.ndim != ndim or array.size == 0 or not jnp.issubdtype(array.dtype, jnp.integer):
        wanted = "one or more integers in a flat sequence" if ndim else "one integer"
        found = f"{array.dtype}{list(array.shape)}" if array.size else "empty"
        raise JaxedgeError(f"{name} must be {wanted}, not {found}")
    return array.astype(np.int32) if traced else array.astype(np.int64).clip(-(2**31), 2**31 - 1).astype(np.int32)


def _token_ids(weights: Weights, tokens: Ids, ndim: int) -> np.ndarray | Array:
    if not isinstance(weights, Weights):
        raise JaxedgeError(f"a step takes a model's `weights`, not a {type(weights).__name__}")
    ids, size = _integers(tokens, "tokens" if ndim else "token", ndim), weights.config.vocab_size
    if not isinstance(ids, Array) and not 0 <= ids.min() <= ids.max() < size:
        raise JaxedgeError(f"token ids must be from 0 to {size - 1}, and these run from {ids.min()} to {ids.max()}")
    return ids


def _check_room(cache: Cache, count: int, weights: Weights | None = None) -> int | None:
    """Raises before anything is donated. Returns the cache's length, unless that is being traced."""
    if not isinstance(cache, Cache):
        raise JaxedgeError(f"a step takes a cache from new_cache, not a {type(cache).__name__}")
    cache.require_valid()
    if weights is not None and _architecture(cache.config) != _architecture(weights.config):
        raise JaxedgeError("this cache was made for another model; use new_cache(weights.config, capacity)")
    if isinstance(cache.lengths, jax.core.Tracer):
        return None
    length = int(np.asarray(cache.lengths)[0])
    if length + count > cache.capacity:
        raise ContextLengthError(f"the cache holds {length} of {cache.capacity} tokens, so {count} more do not fit")
    return length
