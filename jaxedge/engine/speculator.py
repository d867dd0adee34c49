"""The host's side of speculation: it measures what rounds cost, and runs those of one reply."""

import itertools
import logging
import time
from collections.abc import Callable, Collection
from typing import Any

import jax
import numpy as np

from jaxedge.engine import rounds, sampling, transfers
from jaxedge.engine.request import Sampling
from jaxedge.engine.rounds import Costs, Drafter, Guide, Limits
from jaxedge.engine.runner import Runner
from jaxedge.engine.sampling import Choice, Controls, History
from jaxedge.model.cache import Cache
from jaxedge.model.trunk import Weights
from jaxedge.ops import PAGE
from jaxedge.progress import track
from jaxedge.speculation import lookup, mtp
from jaxedge.speculation.mtp import Shortlist
from jaxedge.speculation.odds import Odds
from jaxedge.speculation.plan import Plan

log = logging.getLogger(__name__)

DEEP = 4096  # the second depth at which rounds are timed; costs are taken to be linear in the depth
TIMINGS, TIMING_SECONDS = 5, 0.2  # a cost is the least of this many runs, or of as many as fit in this time
PROBE_EVERY = 32  # rounds; the head then takes a step even if it has not been paying, in case that has changed
REFRESH_EVERY = 128  # tokens of a reply between updates of the shortlist


class Speculator:
    def __init__(self, runner: Runner, plan: Plan, stop_ids: Collection[int]) -> None:
        self._runner, self._plan, self._stops = runner, plan, np.array(sorted(stop_ids), np.int32)
        self._sizes = plan.sizes(runner.weights.config)
        self._odds, self._round_numbers = Odds.new(), itertools.count()
        self._table = np.ones((2, plan.nodes + 1))  # seconds at each depth: for 1 to N nodes, and for a head step
        self._deep = max(min(DEEP, runner.cache.capacity - self.reach), 1)
        self._shortlist = new_shortlist(runner.weights, plan)
        self._listed: set[int] = set()

    @property
    def reach(self) -> int:
        """How many tokens beyond the cache's length a round may write."""
        return self._plan.steps * (1 + self._plan.head) + 1

    def begin(self, prompt: np.ndarray, history: History, limit: int, ignore_eos: bool) -> None:
        """Drafts what follows a reply's first token."""
        runner, self._prompt, self._reply = self._runner, prompt, [int(np.asarray(history.last))]
        limits: tuple[Any, ...] = np.full_like(self._stops, -1) if ignore_eos else self._stops, np.int32(limit)
        text = lookup.new_text(prompt, runner.cache.capacity * self._plan.lookup or 1)
        self._limits, text = transfers.to_device((Limits(*limits), text))
        self._update_shortlist()
        self._drafter, runner.cache = rounds.draft_step(
            runner.weights, runner.cache, history, text, self._odds, self._guide(), self._costs()
        )
        self._planned = int(np.asarray(self._drafter.draft.count))

    def round(self, controls: Controls, history: History) -> tuple[list[Choice], int, History]:
        """The next tokens, and how many were drafted for them."""
        nodes, before = self._planned, len(self._reply)
        report, history = self._run(controls, history, self._drafter, nodes, self._costs())
        choices, self._planned = rounds.read_report(report)
        self._odds = self._drafter.odds
        self._reply += [int(choice.token) for choice in choices]
        if before // REFRESH_EVERY != len(self._reply) // REFRESH_EVERY:
            self._update_shortlist()
        return choices, nodes - 1, history

    def warm_up(self, controls: Controls, history: History) -> None:
        """Compiles every step and, for an adaptive plan, times them."""
        runner, plan = self._runner, self._plan
        runner.place([], 1)
        self.begin(np.zeros(1, np.int32), history, 2**30, ignore_eos=True)
        fan = self._drafter.draft.replace(parents=np.arange(-1, plan.nodes - 1, dtype=np.int32).clip(max=0))
        drafter = self._drafter

        def timed(depth: int, nodes: int, head_steps: int) -> Callable[[], float]:
            start = transfers.to_device(drafter.replace(draft=fan.replace(count=np.int32(nodes))))
            costs = _costs(np.append(np.ones(plan.nodes), 1e9), head_steps)
            pages = range(runner.cache.page_table.size)

            def run() -> float:
                nonlocal history
                runner.place(pages[: (depth + self.reach) // PAGE + 1], depth)
                began = time.perf_counter()
                report, history = self._run(controls, history, start, nodes, costs)
                rounds.read_report(report)
                return time.perf_counter() - began

            return run

        for size in track(self._sizes, "Compiling speculation"):
            timed(1, size, 0)()
        if plan.adaptive:
            self._measure(timed)
        drafters = " and ".join(name for name, on in (("the MTP head", plan.head), ("lookup", plan.lookup)) if on)
        growth = f", which cost {self._table[0, -2] / self._table[0, 0]:.1f} times one" if plan.adaptive else ""
        log.info("speculation: %s, in trees of up to %d nodes%s", drafters, plan.nodes, growth)

    def _measure(self, timed: Callable[[int, int, int], Callable[[], float]]) -> None:
        plan = self._plan
        counts = sorted({*self._sizes, *(size + 1 for size in self._sizes[:-1]), plan.nodes // 2})
        steps = min(plan.steps, 4)
        cases = [(nodes, 0) for nodes in counts] + [(1, steps)] * plan.head
        runs = [timed(depth, *case) for depth in (1, self._deep) for case in cases]
        least, began = np.full(len(runs), np.inf), time.perf_counter()
        for _ in range(TIMINGS):  # in turns, so that a busy moment does not fall on one case alone
            least = np.minimum(least, [run() for run in runs])
            if time.perf_counter() - began > TIMING_SECONDS * len(runs):
                break
        for row, seconds in zip(self._table, least.reshape(2, -1), strict=True):
            row[:-1] = np.interp(np.arange(1, plan.nodes + 1), counts, np.maximum.accumulate(seconds[: len(counts)]))
            row[-1] = max(seconds[-1] - seconds[0], 0) / steps if plan.head else 0
        self._table[1] = self._table.max(axis=0)

    def _run(
        self, controls: Controls, history: History, drafter: Drafter, nodes: int, costs: Costs
    ) -> tuple[Any, History]:
        runner, size = self._runner, next(size for size in self._sizes if size >= nodes)
        report, history, self._drafter, runner.cache = rounds.round_step(
            runner.weights, runner.cache, controls, history, drafter, self._guide(), costs, size
        )
        return report, history

    def _guide(self) -> Guide:
        return Guide(self._limits, self._shortlist, self._plan)

    def _costs(self) -> Costs:
        (shallow, deep), depth = self._table, len(self._prompt) + len(self._reply)
        return _costs(shallow + (deep - shallow) * depth / self._deep, next(self._round_numbers) % PROBE_EVERY == 0)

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
    controls, history = sampling.start(Sampling(), [0], size, size, logprobs=False)
    limits: tuple[Any, ...] = np.array([-1, -1], np.int32), np.int32(2**30)
    guide = Guide(Limits(*limits), jax.eval_shape(lambda weights: new_shortlist(weights, plan), weights), plan)
    text, costs = lookup.new_text(np.zeros(1), cache.capacity * plan.lookup or 1), _costs(np.ones(plan.nodes + 1), 0)
    first = (weights, cache, history, text, Odds.new(), guide, costs)
    drafter, _ = rounds.draft_step.eval_shape(*first)
    steps: dict[str, tuple[Any, tuple[Any, ...]]] = {"draft": (rounds.draft_step, first)}
    for rows in plan.sizes(weights.config):
        steps[f"round {rows}"] = (rounds.round_step, (weights, cache, controls, history, drafter, guide, costs, rows))
    return steps
