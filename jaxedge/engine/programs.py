"""The engine's compiled steps. The running sequence is in slot 0, and the other slots hold snapshots."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float32, Int32

from jaxedge.engine import bursts, sampling
from jaxedge.engine.bursts import Limits
from jaxedge.engine.request import Sampling
from jaxedge.engine.sampling import Choice, Controls, History
from jaxedge.model.cache import Cache, Recurrent, commit_chains, commit_state
from jaxedge.model.steps import chunk_sizes, read_chunk
from jaxedge.model.trunk import Weights, can_stop_short, finish_last_row, unembed
from jaxedge.ops import Path

MARKS = 4  # snapshots that one chunk can take


def no_marks(cache: Cache) -> Int32[np.ndarray, "marks 2"]:
    has_snapshots = any(
        isinstance(layer, Recurrent) and jax.tree.leaves(layer)[0].shape[0] > 1 for layer in cache.layers
    )
    return np.tile(np.array([0, -1], np.int32), (MARKS if has_snapshots else 0, 1))


@functools.partial(jax.jit, donate_argnames="cache")
def prefill_step(
    weights: Weights, cache: Cache, tokens: Int32[Array, " T"], count: Int32[Array, ""], marks: Int32[Array, "marks 2"]
) -> tuple[Float32[Array, " D"], Cache]:
    """Reads a chunk, and returns its last hidden state. A mark (n, slot) also keeps the state after n of its tokens."""
    is_short = can_stop_short(weights.config)
    hidden, pending = read_chunk(weights, cache, tokens, count, stop_short=is_short)
    for mark in marks:
        cache = commit_state(cache, pending, Path(pending.rows.depths, mark[:1], pending.rows.slots, mark[1:]))
    cache = commit_chains(cache, pending)
    return finish_last_row(weights, cache, hidden[count - 1]) if is_short else hidden[count - 1], cache


@functools.partial(jax.jit, donate_argnames="history")
def choose_step(
    weights: Weights, hidden: Float32[Array, " D"], controls: Controls, history: History
) -> tuple[Choice, History]:
    choice = sampling.sample(unembed(weights, hidden[None])[0], controls, history)
    return choice, history.append(choice.token)


@functools.partial(jax.jit, donate_argnames=["cache", "history"])
def decode_step(weights: Weights, cache: Cache, controls: Controls, history: History) -> tuple[Choice, History, Cache]:
    """Reads the reply's last token and chooses the next."""
    hidden, pending = read_chunk(weights, cache, history.last[None], 1)
    choice, history = choose_step(weights, hidden[0], controls, history)
    return choice, history, commit_chains(cache, pending)


@functools.partial(jax.jit, donate_argnames=["cache", "history"])
def decode_burst(
    weights: Weights, cache: Cache, controls: Controls, history: History, limits: Limits, most: Int32[Array, ""]
) -> tuple[Int32[Array, "rows width"], History, Cache]:
    def run(cache: Cache, history: History, _: Array) -> tuple[bursts.Emitted, History, Cache]:
        choice, history, cache = decode_step(weights, cache, controls, history)
        return bursts.Emitted(jax.tree.map(lambda x: x[None], choice), jnp.int32(1), jnp.int32(0)), history, cache

    return bursts.run([bursts.Way(lambda _: True, run)], cache, history, limits, most)


def programs(weights: Weights, cache: Cache) -> dict[str, tuple[Any, tuple[Any, ...]]]:
    """Each step that passes over the weights, with arguments of the right shapes. The inputs may be shapes alone."""
    config = weights.config
    state = sampling.start(Sampling(), [0], config.vocab_size, config.vocab_size, logprobs=False)
    steps: dict[str, tuple[Any, tuple[Any, ...]]] = {
        f"prefill {size}": (prefill_step, (weights, cache, np.zeros(size, np.int32), np.int32(1), no_marks(cache)))
        for size in chunk_sizes(config)
    }
    steps["first token"] = (choose_step, (weights, np.zeros(config.hidden_size, np.float32), *state))
    steps["decode"] = (decode_step, (weights, cache, *state))
    steps["decode burst"] = (decode_burst, (weights, cache, *state, Limits.of([-1], 2**30, True), np.int32(1)))
    return steps
