"""The host's side of speculation: it measures what rounds cost, and runs those of one reply."""

import functools
import logging
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxedge.engine import bursts, rounds, sampling, transfers
from jaxedge.engine.bursts import Limits
from jaxedge.engine.costs import remembered
from jaxedge.engine.request import Sampling
from jaxedge.engine.rounds import Costs, Drafter, Guide
from jaxedge.engine.runner import Runner
from jaxedge.engine.sampling import Controls, History
from jaxedge.model.cache import Cache
from jaxedge.model.trunk import Weights
from jaxedge.ops import PAGE
from jaxedge.speculation import lookup, mtp
from jaxedge.speculation.mtp import Shortlist
from jaxedge.speculation.odds import Odds
from jaxedge.speculation.plan import Plan

log = logging.getLogger(__name__)

DEEP = 4096  # the second depth at which rounds are timed; costs are taken to be linear in the depth
TIMINGS, TIMING_SECONDS = 5, 0.2  # a cost is the least of this many runs, or of as many as fit in this time
PROBE_EVERY = 32  # tokens; the head then takes a step even if it has not been paying, in case that has changed
REFRESH_EVERY = 128  # tokens of a reply between updates of the shortlist


class Speculator:
    def __init__(self, runner: Runner, plan: Plan) -> None:
        self._runner, self._plan = runner, plan
        self._sizes = plan.sizes(runner.weights.config)
        self._odds, self._unprobed = Odds.new(), 0
        self._table = np.ones((2, plan.nodes + 1))  # seconds at each depth: for 1 to N nodes, and for a head step
        self._deep = max(min(DEEP, runner.cache.capacity - self.reach), 1)
        self._shortlist = new_shortlist(runner.weights, plan)
        self._listed: set[int] = set()

    @property
    def reach(self) -> int:
        """How many tokens beyond the cache's length a round may write."""
        return self._plan.steps * (1 + self._plan.head) + 1

    def begin(self, prompt: np.ndarray, history: History, limits: Limits) -> None:
        """Drafts what follows a reply's first token."""
        runner, self._prompt, self._reply = self._runner, prompt, [int(np.asarray(history.last))]
        self._limits, text = limits, lookup.new_text(prompt, runner.cache.capacity * self._plan.lookup or 1)
        self._update_shortlist()
        self._drafter, runner.cache = rounds.draft_step(
            runner.weights, runner.cache, history, text, self._odds, self._guide(), self._costs()
        )

    def draft(self) -> tuple[list[int], list[int]]:
        """The tokens and the parents of the tree that the next round verifies."""
        draft = self._drafter.draft
        tokens, parents, count = map(np.asarray, (draft.tokens, draft.parents, draft.count))
        return tokens[:count].tolist(), parents[:count].tolist()

    def burst(self, controls: Controls, history: History, most: np.int32) -> tuple[Any, History]:
        """Runs up to `most` rounds, and returns their report."""
        before = len(self._reply)
        report, history = self._run(controls, history, self._drafter, self._costs(), most)
        self._odds, self._reply = self._drafter.odds, self._reply + bursts.tokens(report)
        self._unprobed += len(self._reply) - before
        if before // REFRESH_EVERY != len(self._reply) // REFRESH_EVERY:
            self._update_shortlist()
        return report, history

    def lower(self, controls: Controls, history: History, limits: Limits) -> jax.stages.Lowered:
        """The rounds' program. Compiling it ahead, on any thread, saves `warm_up` from doing so."""
        self._runner.place([], 1)
        self.begin(np.zeros(1, np.int32), history, limits)
        state = self._runner.weights, self._runner.cache, controls, history, self._drafter
        return rounds.round_burst.lower(*state, self._guide(), self._costs(), np.int32(1))

    def warm_up(self, controls: Controls, history: History) -> None:
        """Follows `lower`. Runs the rounds and, for an adaptive plan, times them."""
        runner, plan = self._runner, self._plan
        fan = self._drafter.draft.replace(parents=np.arange(-1, plan.nodes - 1, dtype=np.int32).clip(max=0))
        drafter = self._drafter

        def timed(depth: int, nodes: int, head_steps: int) -> Callable[[], float]:
            """With no nodes, this times the call alone."""
            start = transfers.to_device(drafter.replace(draft=fan.replace(count=np.int32(nodes))))
            costs = _costs(np.append(np.arange(plan.nodes) * 1e3 + 1, 1e9), head_steps)
            pages = range(runner.cache.page_table.size)

            def run() -> float:
                nonlocal history
                runner.place(pages[: (depth + self.reach) // PAGE + 1], depth)
                began = time.perf_counter()
                report, history = self._run(controls, history, start, costs, np.int32(nodes > 0))
                np.asarray(report)
                return time.perf_counter() - began

            return run

        timed(1, 1, 0)()
        if plan.adaptive:
            conditions, measure = (plan, self._deep), functools.partial(self._measure, timed)
            self._table = remembered(runner.weights, conditions, self._table.shape, measure)
        drafters = " and ".join(name for name, on in (("the MTP head", plan.head), ("lookup", plan.lookup)) if on)
        growth = f", which cost {self._table[0, -2] / self._table[0, 0]:.1f} times one" if plan.adaptive else ""
        log.info("speculation: %s, in trees of up to %d nodes%s", drafters, plan.nodes, growth)

    def _measure(self, timed: Callable[[int, int, int], Callable[[], float]]) -> np.ndarray:
        plan, table = self._plan, np.empty_like(self._table)
        counts = sorted({*self._sizes, *(size + 1 for size in self._sizes[:-1]), plan.nodes // 2})
        steps = min(plan.steps, 4)
        cases = [(nodes, 0) for nodes in counts] + [(1, steps)] * plan.head
        runs = [timed(depth, *case) for depth in (1, self._deep) for case in cases] + [timed(1, 0, 0)]
        least, began = np.full(len(runs), np.inf), time.perf_counter()
        for _ in range(TIMINGS):  # in turns, so that a busy moment does not fall on one case alone
            least = np.minimum(least, [run() for run in runs])
            if time.perf_counter() - began > TIMING_SECONDS * len(runs):
                break
        passes = least[:-1] - min(least[-1], least[:-1].min() / 2)  # a burst's rounds share the cost of the call
        for row, seconds in zip(table, passes.reshape(2, -1), strict=True):
            row[:-1] = np.interp(np.arange(1, plan.nodes + 1), counts, np.maximum.accumulate(seconds[: len(counts)]))
            row[-1] = max(seconds[-1] - seconds[0], 0) / steps if plan.head else 0
        table[1] = table.max(axis=0)
        return table

    def _run(
        self, controls: Controls, history: History, drafter: Drafter, costs: Costs, most: np.int32
    ) -> tuple[Any, History]:
        runner = self._runner
        report, history, self._drafter, runner.cache = rounds.round_burst(
            runner.weights, runner.cache, controls, history, drafter, self._guide(), costs, most
        )
        return report, history

    def _guide(self) -> Guide:
        return Guide(self._limits, self._shortlist, self._plan)

    def _costs(self) -> Costs:
        (shallow, deep), depth = self._table, len(self._prompt) + len(self._reply)
        if probes := self._unprobed >= PROBE_EVERY:
            self._unprobed = 0
        return _costs(shallow + (deep - shallow) * depth / self._deep, probes)

    def _update_shortlist(self) -> None:
        if self._shortlist is None:
            return
        ids = mtp.recent_ids(np.append(self._prompt, self._reply), self._plan.draft_vocab)
        if not self._listed.issuperset(wanted := ids.tolist()):
            recent = mtp.take_rows(self._runner.weights.lm_head, ids)
            self._shortlist = self._shortlist.replace(recent=recent, recent_ids=jax.device_put(ids))
            self._listed = set(wanted)


def _costs(row: np.ndarray, least_steps: int) -> Costs:
    fields: tuple[Any, ...] = row[:-1].astype(np.float32), np.float32(row[-1]), np.int32(least_steps)
    return Costs(*fields)


def new_shortlist(weights: Weights, plan: Plan) -> Shortlist | None:
    if not plan.draft_vocab:
        return None
    frequent, recent = mtp.shortlist_sizes(plan.draft_vocab)
    common, none = np.arange(frequent, dtype=np.int32), np.full(recent, -1, np.int32)
    return Shortlist(mtp.take_rows(weights.lm_head, common), mtp.take_rows(weights.lm_head, none), jax.device_put(none))


def programs(weights: Weights, cache: Cache, plan: Plan) -> dict[str, tuple[Any, tuple[Any, ...]]]:
    """Like `programs.programs`, for speculation's steps. The shortlist and the drafter are shapes alone."""
    size = weights.config.vocab_size
    controls, history = sampling.start(Sampling(), [0], size, size, logprobs=False, nodes=plan.nodes)
    guide = Guide(
        Limits.of([-1, -1], 2**30, True), jax.eval_shape(lambda weights: new_shortlist(weights, plan), weights), plan
    )
    text, costs = lookup.new_text(np.zeros(1), cache.capacity * plan.lookup or 1), _costs(np.ones(plan.nodes + 1), 0)
    first = (weights, cache, history, text, Odds.new(), guide, costs)
    drafter, _ = rounds.draft_step.eval_shape(*first)
    steps: dict[str, tuple[Any, tuple[Any, ...]]] = {"draft": (rounds.draft_step, first)}
    shared = weights, cache, controls, history, drafter, guide, costs
    steps |= {f"round {rows}": (rounds.round_step, (*shared, rows)) for rows in plan.sizes(weights.config)}
    return steps | {"round burst": (rounds.round_burst, (*shared, np.int32(1)))}
