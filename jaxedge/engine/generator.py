"""The token loop: one request at a time, from token ids to token ids."""

import dataclasses
import itertools
import logging
import time
from collections.abc import Generator as Iterator
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import jax
import numpy as np

from jaxedge.engine import bursts, programs, sampling, transfers
from jaxedge.engine.archive import Archive, fingerprint
from jaxedge.engine.bursts import Limits
from jaxedge.engine.prefixes import PrefixStore
from jaxedge.engine.request import MAX_FORCED, MAX_TOP_LOGPROBS, Request, Step, Timings, Token
from jaxedge.engine.reuse import RunningSequence
from jaxedge.engine.runner import Runner
from jaxedge.engine.settings import Settings
from jaxedge.engine.sizing import plan_sizes
from jaxedge.engine.speculator import Speculator
from jaxedge.engine.state_files import StateFiles
from jaxedge.errors import ContextLengthError, RequestError
from jaxedge.loading import BareModel
from jaxedge.memory import available_bytes, return_freed_memory
from jaxedge.model.cache import Recurrent
from jaxedge.model.steps import chunk_sizes
from jaxedge.ops import KVPages
from jaxedge.progress import meter
from jaxedge.speculation.plan import Plan

if TYPE_CHECKING:
    from jaxedge.chat.constraints import Matcher

log = logging.getLogger(__name__)


class Generator:
    """Compiles every step when it is made, so that no request causes a compile."""

    def __init__(self, model: BareModel, settings: Settings | None = None) -> None:
        self.settings = settings or Settings()
        self.plan = Plan.of(self.settings, model.config)
        if model.config.mtp and not (self.plan and self.plan.head):
            model = dataclasses.replace(model, weights=model.weights.without_mtp())
        self.model = model
        self.sizes = plan_sizes(model.config, self.settings, available_bytes())
        self.ctx = self.sizes.ctx
        self._runner = Runner(model.weights, self.sizes)
        self._running = False
        self._archive: Archive | None = None
        self._files: StateFiles | None = None
        if self.settings.cache_dir is not None:
            self._files = StateFiles(self.settings.cache_dir, self.settings.cache_dir_size, fingerprint(model.weights))
        self._reset()
        self._speculator = Speculator(self._runner, self.plan) if self.plan else None
        self._pacer = bursts.Pacer()
        self._warm_up()
        return_freed_memory()

    def check(self, request: Request) -> np.ndarray:
        """Raises unless the request can run. Returns its prompt as an array."""
        size, length = self.model.config.vocab_size, len(request.prompt)
        if length == 0:
            raise RequestError("the prompt is empty", "prompt")
        if length >= self.ctx:
            raise ContextLengthError(
                f"the prompt has {length} tokens, which leaves no room for a reply in the context of {self.ctx} tokens",
                counts=(length, self.ctx),
            )
        try:
            prompt = np.array(request.prompt)
        except ValueError:  # a ragged list
            prompt = np.zeros(())
        if prompt.ndim != 1 or prompt.dtype.kind not in "iu" or not 0 <= prompt.min() <= prompt.max() < size:
            raise RequestError(f"the prompt's token ids must be whole numbers from 0 to {size - 1}", "prompt")
        for token in request.sampling.logit_bias or {}:
            if not (isinstance(token, int | np.integer) and 0 <= token < self.model.real_tokens):
                raise RequestError(
                    f"logit_bias takes ids from 0 to {self.model.real_tokens - 1}, not {token!r}", "logit_bias"
                )
        for name, least, most in (("max_tokens", 1, 2**63), ("logprobs", 0, MAX_TOP_LOGPROBS)):
            value = getattr(request, name)
            if value is not None and not (isinstance(value, int | np.integer) and least <= value <= most):
                raise RequestError(f"{name} must be a whole number from {least} to {most}, not {value!r}", name)
        if len(request.forced) > MAX_FORCED or not all(0 <= token < size for token in request.forced):
            raise RequestError(f"forced takes up to {MAX_FORCED} token ids, from 0 to {size - 1}", "forced")
        return prompt.astype(np.int32)

    def generate(self, request: Request) -> Iterator[Step, None, None]:
        """Yields after each pass over the weights. Closing the iterator ends the work, and keeps what was computed."""
        began = time.perf_counter()
        prompt = self.check(request)
        if self._running:
            raise RuntimeError("a request is running; finish or close it first")
        self._running, refusal = True, None
        try:
            sequence = RunningSequence(
                self._runner, self.store, self._archive, prompt, request.cache_salt, request.marks, self.settings
            )
            try:
                yield from self._run(request, prompt, sequence, began)
            except GeneratorExit:
                pass
            except RequestError as error:  # from the grammar, between steps
                refusal = error
            sequence.finish()
        except BaseException:  # a step that fails or is interrupted takes the cache that it was donated with it
            log.warning("a step did not finish, so the stored prefixes are dropped")
            self._runner.renew()
            self._reset()
            raise
        finally:
            self._running = False
        if refusal is not None:
            raise refusal

    def idle(self) -> bool:
        """Does a little of the work that should not delay a request. Returns whether more remains."""
        return self._archive is not None and self._archive.save_one()

    def close(self) -> None:
        """Writes the prefix store to its folder, if it has one."""
        if self._archive is not None and self._files is not None:
            self._archive.save_all()
            self._files.close()

    def _run(
        self, request: Request, prompt: np.ndarray, sequence: RunningSequence, began: float
    ) -> Iterator[Step, None, None]:
        timings, size = Timings(cache_n=sequence.cached), chunk_sizes(self.model.config)[-1]
        while True:
            until_pause = request.pause - sequence.length
            hidden = sequence.prefill(until_pause if 0 < until_pause < size else size)
            timings = dataclasses.replace(timings, prompt_n=sequence.length - sequence.cached)
            if sequence.length == len(prompt):
                break
            hidden.block_until_ready()  # so that cancelled work stops within a chunk
            yield Step((), dataclasses.replace(timings, prompt_ms=_since(began)))

        limit = min(request.max_tokens or self.ctx, self.ctx - len(prompt))
        controls, history, limits = self._sampler(request, prompt, limit)
        grammar = request.grammar.copy() if request.grammar else None
        choice, history = programs.choose_step(self.model.weights, hidden, _masked(controls, grammar), history)
        first = self._token(choice, request)
        timings, began = dataclasses.replace(timings, prompt_ms=_since(began)), time.perf_counter()
        later = self._passes(request, prompt, sequence, grammar, first, controls, history, limits)
        for tokens, drafted in itertools.chain([((first,), 0)], later):
            timings = dataclasses.replace(
                timings,
                predicted_n=timings.predicted_n + len(tokens),
                predicted_ms=_since(began),
                draft_n=timings.draft_n + drafted,
                draft_n_accepted=timings.draft_n_accepted + len(tokens) - 1,
            )
            if tokens[-1].is_stop or timings.predicted_n >= limit:
                yield Step(tokens, timings, "stop" if tokens[-1].is_stop else "length")
                return
            yield Step(tokens, timings)

    def _passes(
        self,
        request: Request,
        prompt: np.ndarray,
        sequence: RunningSequence,
        grammar: "Matcher | None",
        last: Token,
        controls: sampling.Controls,
        history: sampling.History,
        limits: Limits,
    ) -> Iterator[tuple[tuple[Token, ...], int], None, None]:
        """The tokens of each pass after the prompt's, and how many it drafted. They are computed a burst at a time."""
        speculator, written, newest = self._speculator, 1, [last]
        while True:
            most = self._pacer.start(0 if grammar else written)  # the host works out each pass's masks
            if grammar:
                grammar.advance([token.id for token in newest])
            if speculator is None:
                sequence.make_room(int(most))
                report, history = self._runner.decode(_masked(controls, grammar), history, limits, most)
            else:
                sequence.make_room(min(int(most - 1) * speculator.reach, bursts.MOST_TOKENS) + speculator.reach)
                if written == 1:
                    speculator.begin(prompt, history, limits)
                masked = _masked(controls, grammar, *speculator.draft()) if grammar else controls
                report, history = speculator.burst(masked, history, most)
            passes = [(tuple(self._token(c, request) for c in choices), n) for choices, n in bursts.read(report)]
            self._pacer.stop(len(passes))
            newest = [token for tokens, _ in passes for token in tokens]
            *read, last = last, *newest
            sequence.advance([token.id for token in read])
            written += len(read)
            yield from passes

    def _sampler(
        self, request: Request, prompt: np.ndarray, limit: int
    ) -> tuple[sampling.Controls, sampling.History, Limits]:
        model, logprobs = self.model, request.logprobs is not None
        asked = request.sampling.over(model.sampling)
        sizes, nodes = (model.config.vocab_size, model.real_tokens), self.plan.nodes if self.plan else 1
        state = sampling.start(asked, prompt, *sizes, logprobs, request.forced, nodes)
        return transfers.to_device((*state, Limits.of(model.stop_ids, limit, request.ignore_eos)))

    def _token(self, choice: sampling.Choice, request: Request) -> Token:
        chosen = int(np.asarray(choice.token))
        is_stop = chosen in self.model.stop_ids and not request.ignore_eos
        if request.logprobs is None:
            return Token(chosen, is_stop)
        logprob, *others = np.asarray(choice.logprobs).tolist()
        alternatives = zip(np.asarray(choice.top_ids).tolist(), others, strict=True)
        return Token(chosen, is_stop, logprob, tuple(alternatives)[: request.logprobs])

    def _reset(self) -> None:
        """Starts from an empty store."""
        recurrent = any(isinstance(layer, Recurrent) for layer in self._runner.cache.layers)
        self.store = PrefixStore(self._runner.pool_size, self.sizes.snapshots, recurrent)
        if self._files is not None:
            self._archive = Archive(self._files, self._runner, self.store)

    def _warm_up(self) -> None:
        runner, config = self._runner, self.model.config
        controls, history, limits = self._sampler(Request([0], ignore_eos=True), np.zeros(1, np.int32), 2**30)
        sizes, speculator = chunk_sizes(config), self._speculator
        with ThreadPoolExecutor(1) as pool, meter(len(sizes) + 1, "Compiling") as advance:
            ahead = pool.submit(speculator.lower(controls, history, limits).compile) if speculator else None
            for size in sizes:
                runner.place([], 0)
                hidden = runner.prefill(np.zeros(size, np.int32), count=1)
                advance(1)
            _, history = programs.choose_step(self.model.weights, hidden, controls, history)
            if ahead is not None:
                ahead.result()
        runner.place([], 0)
        if speculator is None:
            runner.decode(controls, history, limits, np.int32(1))
        else:
            speculator.warm_up(controls, history)
        runner.clear_state()
        if self.settings.reuse:
            runner.copy(KVPages, 0, 0)
            runner.copy(Recurrent, 0, 0)
        if self._archive is not None:
            self._archive.warm_up()
        jax.block_until_ready(runner.cache)


def _masked(
    controls: sampling.Controls, grammar: "Matcher | None", tokens: Sequence[int] = (0,), parents: Sequence[int] = (-1,)
) -> sampling.Controls:
    if grammar is None:
        return controls
    allowed = np.full(controls.allowed.shape, 2**32 - 1, np.uint32)
    grammar.fill(allowed, tokens, parents)
    return controls.replace(is_masked=jax.device_put(np.True_), allowed=jax.device_put(allowed))


def _since(began: float) -> float:
    return 1000 * (time.perf_counter() - began)
