"""The engine's one cache on the device, and the steps that change it."""

import functools
from collections.abc import Sequence

import jax
import numpy as np
from jax import Array

from jaxedge.engine import programs, transfers
from jaxedge.engine.bursts import Limits
from jaxedge.engine.sampling import Controls, History
from jaxedge.engine.sizing import Sizes
from jaxedge.model.cache import allocate
from jaxedge.model.steps import pad_chunk
from jaxedge.model.trunk import Weights


class Runner:
    """Every step donates the cache, so this is the only reference to it."""

    def __init__(self, weights: Weights, sizes: Sizes) -> None:
        self.weights = weights
        self._allocate = functools.partial(allocate, weights.config, sizes.ctx, 1, sizes.spare_pages, sizes.snapshots)
        self.cache = self._allocate()
        self.pool_size = self.cache.page_table.size + sizes.spare_pages
        self.no_marks = programs.no_marks(self.cache)

    def renew(self) -> None:
        del self.cache  # there may be no room for two
        self.cache = self._allocate()

    def place(self, pages: Sequence[int], length: int) -> None:
        """Points the running sequence at these pages, of which `length` tokens are filled."""
        table = np.zeros(self.cache.page_table.shape, np.int32)
        table[0, : len(pages)] = pages
        page_table, lengths = transfers.to_device((table, np.array([length], np.int32)))
        self.cache = self.cache.replace(page_table=page_table, lengths=lengths)

    def prefill(self, chunk: np.ndarray, snapshots: Sequence[tuple[int, int]] = (), count: int | None = None) -> Array:
        """Returns the last hidden state. Each snapshot is a count of the chunk's tokens and a slot.

        Tokens from `count` on are padding.
        """
        marks = self.no_marks.copy()
        marks[: len(snapshots)] = np.reshape(snapshots, (-1, 2))
        padded, live = pad_chunk(self.weights.config, chunk), np.int32(count or len(chunk))
        hidden, self.cache = programs.prefill_step(self.weights, self.cache, padded, live, marks)
        return hidden

    def decode(self, controls: Controls, history: History, limits: Limits, most: np.int32) -> tuple[Array, History]:
        """Runs up to `most` steps, and returns their report."""
        report, history, self.cache = programs.decode_burst(self.weights, self.cache, controls, history, limits, most)
        return report, history

    def clear_state(self) -> None:
        self.cache = transfers.clear_state(self.cache)

    def copy(self, kind: transfers.Kind, source: int, target: int) -> None:
        self.cache = transfers.copy(self.cache, kind, np.int32(source), np.int32(target))

    def read(self, kind: transfers.Kind, places: Sequence[int]) -> list[np.ndarray]:
        return jax.device_get(transfers.read(self.cache, kind, np.array(places, np.int32)))

    def write(self, kind: transfers.Kind, places: Sequence[int], data: list[np.ndarray]) -> None:
        self.cache = transfers.write(self.cache, kind, np.array(places, np.int32), data)
