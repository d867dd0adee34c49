"""Runs one sequence against the prefix store: resumes it from what is stored, and stores it where prompts part."""

from collections.abc import Sequence

import numpy as np
from jax import Array

from jaxedge.engine.archive import Archive
from jaxedge.engine.prefixes import FORK, PASSED, PrefixStore, Tokens
from jaxedge.engine.programs import MARKS
from jaxedge.engine.runner import Runner
from jaxedge.engine.settings import Settings
from jaxedge.model.cache import Recurrent
from jaxedge.ops import PAGE, KVPages

SPACING = 512  # tokens between the snapshots along a long prompt or reply, while there are slots for them
NEAR = 16  # a snapshot that saves fewer tokens than this over another is not worth a slot


class RunningSequence:
    """Keeps the store's bookkeeping and the device's cache in step. With `reuse` off it stores nothing."""

    def __init__(
        self,
        runner: Runner,
        store: PrefixStore,
        archive: Archive | None,
        prompt: Tokens,
        salt: str,
        marks: Sequence[int],
        settings: Settings,
    ) -> None:
        self._runner, self._store, self._reuse = runner, store, settings.reuse
        self._reuse_replies = settings.reuse_replies
        self._prompt = prompt
        self._reply: list[int] = []
        marks = [mark for mark in marks if 0 < mark < len(prompt)]
        if not any(mark > len(prompt) - NEAR for mark in marks):
            marks.insert(0, len(prompt) - 1)  # the same prompt again needs its last token's logits
        self._ending = max(marks)
        self._lease = store.begin(prompt, salt, marks)
        self._resume()
        if archive is not None:
            archive.restore(self._lease, prompt)
        runner.place(self._lease.pages, self.length)
        self.cached = self._last_kept = self.length

        self._marks = dict.fromkeys(marks, self._lease.odds)
        fork = self._lease.fork
        if all(not 0 <= fork - other < NEAR for other in (self.length, *marks)):
            self._marks[fork] = FORK

    @property
    def length(self) -> int:
        return self._lease.length

    def prefill(self, size: int) -> Array:
        """Reads up to `size` more tokens of the prompt, and returns the last one's hidden state."""
        start, stop = self.length, min(self.length + size, len(self._prompt))
        self._keep_if_due()
        self._grow(stop)
        inside = [n for n in self._marks if start < n <= stop and self._reuse][:MARKS]
        added = [self._store.add(self._lease, self._prompt[:n], self._marks[n], n >= self._ending) for n in inside]
        prefixes = [prefix for prefix in added if prefix is not None]
        snapshots = [(prefix.length - start, prefix.slot) for prefix in prefixes if prefix.slot is not None]
        hidden = self._runner.prefill(self._prompt[start:stop], snapshots)
        self._lease.length = stop
        for prefix in prefixes:
            prefix.filled = True
        self._last_kept = max([self._last_kept, *inside])
        return hidden

    def make_room(self, count: int) -> None:
        """Comes before each burst of the reply, which may write up to `count` tokens."""
        if self._reply:
            self._keep_if_due()
        else:
            self._keep(self._lease.odds, ends_turn=True)
        self._grow(min(self.length + count, self._runner.cache.capacity))

    def advance(self, tokens: Sequence[int]) -> None:
        """Comes after it, with the tokens that it committed."""
        self._reply += tokens
        self._lease.length += len(tokens)

    def finish(self) -> None:
        """Keeps whatever was computed, which after a cancelled prefill is its finished chunks."""
        self._keep(self._lease.odds, ends_turn=True)
        self._store.end(self._lease)

    def _resume(self) -> None:
        source = self._lease.source
        if source is None:
            self._runner.clear_state()
            return
        if self.length % PAGE:
            self._store.grow(self._lease, self.length)  # if this evicts the source, its data is still in place
            self._runner.copy(KVPages, source.pages[self.length // PAGE], self._lease.pages[-1])
        if source.slot is not None:
            self._runner.copy(Recurrent, source.slot, 0)

    def _grow(self, length: int) -> None:
        if length > PAGE * len(self._lease.pages):
            self._store.grow(self._lease, length)
            self._runner.place(self._lease.pages, self.length)

    def _keep_if_due(self) -> None:
        if self.length - self._last_kept >= SPACING:
            self._keep(PASSED)

    def _keep(self, odds: float, ends_turn: bool = False) -> None:
        if not (self._reuse and self.length) or (self._reply and not self._reuse_replies):
            return
        self._last_kept = self.length
        tokens = np.concatenate([self._prompt, np.array(self._reply, np.int32)])[: self.length]
        if (prefix := self._store.add(self._lease, tokens, odds, ends_turn)) is not None:
            if prefix.slot is not None:
                self._runner.copy(Recurrent, 0, prefix.slot)
            prefix.filled = True
