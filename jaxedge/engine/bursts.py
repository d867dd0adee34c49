"""Several passes of a reply in one call to the device.

A call costs the host about 4 µs for each array that it is given, and a model has hundreds or thousands. For a small
model or a fast device that rivals the pass itself, so passes run in a compiled loop, a tenth of a second at a time.
"""

import functools
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jaxtyping import Bool, Int32

from jaxedge.engine.request import MAX_TOP_LOGPROBS
from jaxedge.engine.sampling import Choice, History
from jaxedge.engine.settings import MAX_NODES

SECONDS = 0.1
MOST_TOKENS = 32  # no pass begins once a burst has this many


class Limits(struct.PyTreeNode):
    """What ends a reply. The model may choose such a token, but must not read it, so it is never a node."""

    stops: Int32[Array, " stops"]
    length: Int32[Array, ""]

    @classmethod
    def of(cls, stops: Collection[int], length: int, ignore_eos: bool) -> "Limits":
        fields: tuple[Any, ...] = np.array([-1 if ignore_eos else s for s in sorted(stops)], np.int32), np.int32(length)
        return cls(*fields)

    def allow(self, history: History, tokens: Int32[Array, "*n"], depths: Int32[Array, "*n"]) -> Bool[Array, "*n"]:
        return ~jnp.isin(tokens, self.stops) & (history.length + depths < self.length)


class Emitted(NamedTuple):
    """What one pass adds to the reply."""

    choices: Choice  # with a leading axis, of which `length` entries are meant
    length: Int32[Array, ""]
    drafted: Int32[Array, ""]


class Way(NamedTuple):
    """One kind of pass. Both functions take whatever the passes carry from one to the next."""

    applies: Callable[[Any], Bool[Array, ""] | bool]
    run: Callable[[Any, History, Bool[Array, ""]], tuple[Emitted, History, Any]]  # told if it is the burst's first


class _Loop(NamedTuple):
    report: Int32[Array, "rows width"]  # for each token: its pass's number, that pass's drafts, and the choice
    tokens: Int32[Array, ""]
    passes: Int32[Array, ""]
    history: History
    carried: Any


def run(
    ways: Sequence[Way], carried: Any, history: History, limits: Limits, most: Int32[Array, ""]
) -> tuple[Int32[Array, "rows width"], History, Any]:
    """Up to `most` passes. Each way has a loop of its own, because XLA would copy the cache through a conditional."""

    def goes_on(loop: _Loop) -> Bool[Array, ""]:
        is_open = limits.allow(loop.history, loop.history.last, jnp.int32(0))
        return is_open & (loop.passes < most) & (loop.tokens < MOST_TOKENS)

    def takes(way: Way, loop: _Loop) -> Bool[Array, ""]:
        return goes_on(loop) & way.applies(loop.carried)

    def one(way: Way, loop: _Loop) -> _Loop:
        (choices, count, drafted), history, carried = way.run(loop.carried, loop.history, loop.passes == 0)
        numbers = jnp.where(jnp.arange(len(choices.token)) < count, loop.passes, -1)
        heads = jnp.stack([numbers, jnp.full_like(numbers, drafted), choices.token], axis=1)
        rows = jnp.concatenate([heads, lax.bitcast_convert_type(choices.logprobs, jnp.int32), choices.top_ids], axis=1)
        report = lax.dynamic_update_slice_in_dim(loop.report, rows, loop.tokens, axis=0)
        return _Loop(report, loop.tokens + count, loop.passes + 1, history, carried)

    def each_way(loop: _Loop) -> _Loop:
        for way in ways:
            loop = lax.while_loop(functools.partial(takes, way), functools.partial(one, way), loop)
        return loop

    empty = jnp.full((MOST_TOKENS + MAX_NODES, 4 + 2 * min(MAX_TOP_LOGPROBS, len(history.counts))), -1, jnp.int32)
    start = _Loop(empty, jnp.int32(0), jnp.int32(0), history, carried)
    end = each_way(start) if len(ways) == 1 else lax.while_loop(goes_on, each_way, start)
    return end.report, end.history, end.carried


def read(report: Int32[Array, "rows width"]) -> list[tuple[list[Choice], int]]:
    """Each pass's choices, and how many tokens it drafted. They come in one array, so in one transfer."""
    table: Any = np.asarray(report)
    middle, passes = table.shape[1] // 2 + 2, dict[int, tuple[list[Choice], int]]()
    for row in table[table[:, 0] >= 0]:
        choices, _ = passes.setdefault(int(row[0]), ([], int(row[1])))
        choices.append(Choice(row[2], row[3:middle].view(np.float32), row[middle:]))
    return list(passes.values())


def tokens(report: Int32[Array, "rows width"]) -> list[int]:
    table = np.asarray(report)
    return table[table[:, 0] >= 0, 2].tolist()


class Pacer:
    """Sizes each burst from the time that the last one took."""

    def __init__(self) -> None:
        self.seconds = SECONDS
        self._each = SECONDS

    def start(self, written: int) -> np.int32:
        """A reply's first bursts are short, so that its opening is not held back."""
        self._began = time.perf_counter()
        return np.int32(max(min(self.seconds / self._each, written + 1, MOST_TOKENS), 1))

    def stop(self, passes: int) -> None:
        self._each = max(time.perf_counter() - self._began, 1e-9) / passes
