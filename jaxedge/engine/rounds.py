"""Speculative decoding's compiled step: verify a tree, accept a path, commit it, and draft the next tree.

A round ends with the next one's draft, so that the next can be compiled for the fewest rows that hold it.
"""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Bool, Float32, Int32

from jaxedge.engine import bursts, sampling
from jaxedge.engine.bursts import Emitted, Limits
from jaxedge.engine.sampling import Choice, Controls, History
from jaxedge.model.cache import Cache, commit_path
from jaxedge.model.trunk import Weights, run_pass, unembed
from jaxedge.ops import Rows
from jaxedge.speculation import lookup, mtp, odds, tree
from jaxedge.speculation.lookup import Matches
from jaxedge.speculation.mtp import Guesses, Shortlist
from jaxedge.speculation.odds import Odds
from jaxedge.speculation.plan import Plan
from jaxedge.speculation.tree import Draft


class Costs(struct.PyTreeNode):
    """In any one unit of time. An adaptive plan drafts whatever yields the most tokens for its cost."""

    rounds: Float32[Array, " N"]  # with 1 to N nodes
    head_step: Float32[Array, ""]
    least_steps: Int32[Array, ""]  # that the head runs even so, in a burst's first round


class Drafter(struct.PyTreeNode):
    """What drafting carries from round to round."""

    text: Int32[Array, " window"]  # up to the root; empty without lookup
    odds: Odds
    draft: Draft


class Guide(struct.PyTreeNode):
    """What it only reads."""

    limits: Limits
    shortlist: Shortlist | None
    plan: Plan = struct.field(pytree_node=False)


@functools.partial(jax.jit, donate_argnames="cache")
def draft_step(
    weights: Weights, cache: Cache, history: History, text: Array, known: Odds, guide: Guide, costs: Costs
) -> tuple[Drafter, Cache]:
    """The tree that follows the reply's last token. `text` lacks that token."""
    text = lookup.extend(text, history.last[None], jnp.int32(1))
    return _draft(weights, cache, history, text, known, guide, costs)


@functools.partial(jax.jit, static_argnames="size", donate_argnames=["cache", "history"])
def round_step(
    weights: Weights,
    cache: Cache,
    controls: Controls,
    history: History,
    drafter: Drafter,
    guide: Guide,
    costs: Costs,
    size: int,
) -> tuple[Emitted, History, Drafter, Cache]:
    """One pass over the weights with `size` rows, for a draft of at most that many nodes."""
    draft = drafter.draft
    tokens, parents, count = draft.tokens[:size], draft.parents[:size], jnp.minimum(draft.count, size)
    slot = jnp.zeros(1, jnp.int32)
    rows = Rows.trees(slot, count[None], parents[None]) if size > 1 else Rows.chains(slot, slot + 1, 1)
    hidden, pending = run_pass(weights, cache, tokens[None], rows)
    logits, ancestors, live = unembed(weights, hidden[0], count), rows.ancestors[0], jnp.arange(size) < count

    def choose(logits: Float32[Array, " V"], path: Bool[Array, " T"], node: Int32[Array, ""]) -> Choice:
        drafted = tokens, path.at[0].set(False)  # the root is in the history already
        return sampling.sample(logits, controls, history, node < count, node, drafted)

    choices = jax.vmap(choose)(logits, ancestors, jnp.arange(size))
    usable = live & guide.limits.allow(history, tokens, rows.depths[0])
    on_path = tree.accept(tokens, parents, ancestors, usable, choices.token)
    (path,), length = jnp.nonzero(on_path, size=min(size, guide.plan.steps + 1)), on_path.sum(dtype=jnp.int32)
    path = path.astype(jnp.int32)
    cache = commit_path(cache, pending, path[None], length[None])

    emitted, real = jax.tree.map(lambda x: x[path], choices), jnp.arange(len(path)) < length
    history = history.extend(emitted.token, real)
    text = lookup.extend(drafter.text, emitted.token, length)
    known = _observe(drafter.odds, guide.plan, draft.guesses[path], draft.cells[path], emitted.token, real)
    drafter, cache = _draft(weights, cache, history, text, known, guide, costs)

    return Emitted(emitted, length, count - 1), history, drafter, cache


@functools.partial(jax.jit, donate_argnames=["cache", "history"])
def round_burst(
    weights: Weights,
    cache: Cache,
    controls: Controls,
    history: History,
    drafter: Drafter,
    guide: Guide,
    costs: Costs,
    most: Int32[Array, ""],
) -> tuple[Int32[Array, "rows width"], History, Drafter, Cache]:
    """Up to `most` rounds, each with the fewest rows that hold its draft."""

    def way(smaller: int, size: int) -> bursts.Way:
        def run(carried: tuple[Drafter, Cache], history: History, is_first: Array) -> tuple[Emitted, History, Any]:
            now = costs.replace(least_steps=costs.least_steps * is_first)
            emitted, history, *after = round_step(weights, carried[1], controls, history, carried[0], guide, now, size)
            return emitted, history, tuple(after)

        return bursts.Way(lambda carried: (smaller < carried[0].draft.count) & (carried[0].draft.count <= size), run)

    ways = [way(*pair) for pair in itertools.pairwise([-1, *guide.plan.sizes(weights.config)])]
    report, history, (drafter, cache) = bursts.run(ways, (drafter, cache), history, guide.limits, most)
    return report, history, drafter, cache


@jax.jit  # so that the rounds of every size share its trace
@jax.named_scope("draft")
def _draft(
    weights: Weights, cache: Cache, history: History, text: Array, known: Odds, guide: Guide, costs: Costs
) -> tuple[Drafter, Cache]:
    plan, chances, allowed = guide.plan, known.chances, functools.partial(guide.limits.allow, history)
    nothing = jnp.zeros((plan.steps, 0), jnp.int32)
    matches = lookup.look_up(text, plan.steps, plan.topk) if plan.lookup else Matches(nothing, nothing[0])
    head = Guesses(nothing, nothing.astype(jnp.float32))

    def goes_on(step: Int32[Array, ""], so_far: Guesses) -> Bool[Array, ""]:
        last = jnp.where(step > 0, so_far.tokens[step - 1, 0], history.last)
        has_room = allowed(last, step + 1)
        return has_room & _step_pays(step, so_far, matches, chances, costs) if plan.adaptive else has_room

    if plan.head:
        head, cache = mtp.guess(weights, cache, guide.shortlist, history.last, (plan.steps, plan.topk), goes_on)
    by_odds = plan.lookup or plan.adaptive
    prices = costs.rounds + costs.head_step * (head.tokens[:, :1] >= 0).sum() if plan.adaptive else None
    draft = tree.build(history.last, head, matches, chances if by_odds else None, allowed, plan.nodes, prices)
    return Drafter(text, known, draft), cache


def _step_pays(
    step: Int32[Array, ""], so_far: Guesses, matches: Matches, chances: Float32[Array, " cells"], costs: Costs
) -> Bool[Array, ""]:
    """Whether one more node of the head's chain would raise the round's tokens for each unit of time."""
    done = jnp.arange(len(so_far.tokens)) < step
    each = chances[odds.cell(odds.head_row(so_far.logprobs[:, 0], True), odds.UNMATCHED)]
    reach = jnp.cumprod(jnp.where(done, each, 1.0))
    gain = reach[-1] * chances[odds.HEAD_CHOICE]
    if len(matches.lengths):  # the head adds only what lookup would have missed
        agrees = ((so_far.tokens[:, 0] == matches.tokens[:, 0]) | ~done).all() & (matches.lengths[0] > 0)
        gain *= 1 - agrees * chances[odds.cell(odds.SILENT, odds.lookup_column(matches.lengths[0] + step, True))]
    tokens, spent = 1 + (reach * done).sum(), costs.rounds[step] + step * costs.head_step
    extra = costs.head_step + (costs.rounds[-1] - costs.rounds[0]) / (len(costs.rounds) - 1)
    return (step < costs.least_steps) | (gain * spent > tokens * extra)


def _observe(
    known: Odds,
    plan: Plan,
    guesses: Int32[Array, "L guesses"],
    cells: Int32[Array, "L guesses"],
    chosen: Int32[Array, " L"],
    real: Bool[Array, " L"],
) -> Odds:
    """Learns from every guess along the accepted path, verified or not, so a drafter that sits out can come back."""
    tried, right = (guesses >= 0) & real[:, None], guesses == chosen[:, None]
    if plan.head:
        known = known.observe(jnp.array([odds.HEAD_CHOICE]), tried[:1, 0], right[:1, 0])
    return known.observe(cells.ravel(), tried.ravel(), right.ravel())
