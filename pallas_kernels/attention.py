"""Flash attention over a paged cache and the pass's own rows.

The queries of all the heads that share a key head are rows of one matrix, so a page is read once for all of them.
A block takes 64 of those rows over one part of the context. It holds a page of keys and one of values, and fetches each
while it works on the other. FP8 pages are widened to float16, which is one instruction for two values.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Float, Float32, Int32

from pallas_kernels.chips import Chip
from pallas_kernels.launch import Ref, launch, share, swizzled
from pallas_kernels.registers import full, relayout, spread, tiled
from pallas_kernels.tensor_cores import ACCUMULATOR, TensorCores

PAGE = 64  # tokens
ROWS = 64  # queries in a block
_SLAB = 64  # columns of a head that are in registers at once
_HIDDEN = -1e30  # a masked score: finite, so that a part which hides everything from a row merely has no weight
_PER_ROW = ACCUMULATOR.reduce(1)
_COPY = tiled((16, _SLAB), (4, _SLAB), (8,), warps=(-5,), lanes=(-3, -2))  # free of bank conflicts at both widths

_Running = tuple[Float32[Array, " 64"], Float32[Array, " 64"], Float32[Array, "64 D"]]  # peak, total and weighted sum


class Source(NamedTuple):
    """Keys or values, in E4M3 or bfloat16. The pass's own rows are padded with finite values to whole pages."""

    pool: Float[Array, "P G 64 D"]
    own: Float[Array, "B G L D"]


class Extent(NamedTuple):
    """What each sequence attends to. Query row r belongs to the pass's row r // sharing."""

    page_table: Int32[Array, "B pages"]
    lengths: Int32[Array, " B"]  # committed tokens
    counts: Int32[Array, " B"]  # live rows of the pass
    visible: Int32[Array, "B R L"] | None  # for trees, whether a query row sees an own row; None is causal


def query_type(cache_type: jnp.dtype) -> jnp.dtype:
    return jnp.dtype(jnp.float16 if cache_type == jnp.float8_e4m3fn else jnp.bfloat16)


@functools.partial(jax.jit, static_argnames=["chip", "size", "sharing", "splits", "skip"])
def attention(
    q: Float[Array, "B G R D"],
    keys: Source,
    values: Source,
    extent: Extent,
    *,
    chip: Chip,
    size: int,
    sharing: int,
    splits: int,
    skip: int = 0,
) -> tuple[Float[Array, "splits B G kept D"], Float32[Array, "splits B G R"]]:
    """softmax₂(q kᵀ) v over each part of the context, and the base-2 logarithm of that part's weight.

    `size` rows of a pass, with `sharing` heads each, are padded to R, a multiple of 64. No row sees the first `skip`
    committed tokens, which must be finite.
    """
    batch, groups, rows, width = q.shape
    kept = min(rows, -(-size * sharing // 8) * 8)  # a decode step writes 8 rows, not 64
    cores = TensorCores(chip, chip.has_wgmma)
    narrow = keys.pool.dtype != q.dtype

    def body(
        q_in: Ref, keys: Ref, values: Ref, extent: Ref, out: Ref, log_out: Ref, arrived: Ref, q: Ref, *pages: Ref
    ) -> None:
        split, group = lax.axis_index("split"), lax.rem(lax.axis_index("head"), groups)
        sequence, first_row = lax.div(lax.axis_index("head"), groups), lax.axis_index("rows") * ROWS
        length, count = extent.lengths[sequence], extent.counts[sequence]
        committed = lax.div(length + PAGE - 1, PAGE)
        # A row's ancestors come before it, so the own pages end with the block's last live row.
        own = lax.div(jnp.minimum(lax.div(first_row + ROWS - 1, sharing), count - 1), PAGE) + 1
        first, steps = share(jnp.where(first_row < count * sharing, committed + own, 0), splits, split)

        def page_at(step: Array) -> Array:
            return extent.page_table[sequence, jnp.minimum(step, extent.page_table.shape[1] - 1)]

        def fetch(index: int, step: Array, page: Array) -> None:
            source = (keys, values)[index]
            copy = functools.partial(plgpu.copy_gmem_to_smem, dst=pages[index], barrier=arrived.at[index])
            pl.when(step < committed)(lambda: copy(source.pool.at[page, group]))
            pl.when(step >= committed)(lambda: copy(source.own.at[sequence, group, _page(step - committed)]))

        def receive(index: int) -> Ref:
            plgpu.barrier_wait(arrived.at[index])
            return _widen(pages[index], pages[2]) if narrow else pages[index]

        def release(index: int, step: Array, page: Array) -> None:
            plgpu.commit_smem()
            pl.when(step < first + steps)(lambda: fetch(index, step, page))

        def mask(scores: Array, step: Array) -> Array:
            row = lax.div(plgpu.broadcasted_iota(jnp.int32, (ROWS,), 0, layout=_PER_ROW) + first_row, sharing)
            # No row sees beyond itself, in a tree or in a chain. A committed page is the same for every row.
            is_own = (step >= committed).astype(jnp.int32)
            ends = is_own * (row + 1 + committed * PAGE - length) + length - step * PAGE
            columns = plgpu.broadcasted_iota(jnp.int32, scores.shape, 1, layout=ACCUMULATOR)
            scores = jnp.where(columns < spread(ends, scores.shape, 0, ACCUMULATOR), scores, _HIDDEN)
            if skip:
                scores = jnp.where(columns >= (1 - is_own) * (skip - step * PAGE), scores, _HIDDEN)
            if extent.visible is None:
                return scores

            def keep_ancestors() -> Array:
                visible = extent.visible.at[sequence, pl.ds(first_row, ROWS), _page(step - committed)]
                return jnp.where(plgpu.load(visible, layout=ACCUMULATOR, optimized=False) != 0, scores, _HIDDEN)

            return lax.cond(step < committed, lambda: scores, keep_ancestors)

        def absorb(step: Array, running: _Running) -> _Running:
            next_page, filled = page_at(step + 1), length - step * PAGE
            scores = _scores(cores, q, receive(0))
            release(0, step + 1, next_page)
            scores, (old_peak, total, weighted) = mask(scores, step), running
            peak = jnp.maximum(old_peak, scores.max(axis=1))
            weights, fade = jnp.exp2(scores - spread(peak, scores.shape, 0, ACCUMULATOR)), jnp.exp2(old_peak - peak)
            # The barrier frees the weights' float32 registers before the values need them.
            total, weights = total * fade + weights.sum(axis=1), lax.optimization_barrier(weights.astype(q.dtype))
            page = receive(1)
            pl.when((filled > 0) & (filled < PAGE))(lambda: _clear(page, filled))
            weighted = _mix(cores, weighted * spread(fade, weighted.shape, 0, ACCUMULATOR), weights, page)
            release(1, step + 1, next_page)
            return peak, total, weighted

        @pl.when(steps > 0)
        def _() -> None:
            plgpu.copy_gmem_to_smem(q_in.at[sequence, group, pl.ds(first_row, ROWS)], q, arrived.at[2])
            for index in range(2):
                fetch(index, first, page_at(first))
            plgpu.barrier_wait(arrived.at[2])

        empty = full((ROWS,), _HIDDEN, _PER_ROW), full((ROWS,), 1, _PER_ROW), full((ROWS, width), 0, ACCUMULATOR)
        peak, total, weighted = lax.fori_loop(first, first + steps, absorb, empty)
        log_out[split, sequence, group, pl.ds(first_row, ROWS)] = peak + jnp.log2(total)
        q[...] = (weighted * spread(1 / total, weighted.shape, 0, ACCUMULATOR)).astype(q.dtype)
        plgpu.commit_smem()
        written = min(kept, ROWS)
        plgpu.copy_smem_to_gmem(q.at[:written], out.at[split, sequence, group, pl.ds(first_row, written)])
        plgpu.wait_smem_to_gmem(0)

    wide = swizzled((PAGE, width), q.dtype)
    stored = swizzled((PAGE, width), keys.pool.dtype, 64) if narrow else wide
    return launch(
        body,
        chip,
        name=f"attention_{'fp8' if narrow else 'bf16'}_{'chain' if extent.visible is None else 'tree'}",
        grid={"head": batch * groups, "split": splits, "rows": rows // ROWS},
        outputs=(
            jax.ShapeDtypeStruct((splits, batch, groups, kept if rows == ROWS else rows, width), q.dtype),
            jax.ShapeDtypeStruct((splits, batch, groups, rows), jnp.float32),
        ),
        scratch=[plgpu.Barrier(num_barriers=3), wide, stored, stored, *([wide] if narrow else [])],
        writes_shared=True,
        approx_math=True,
    )(q, keys, values, extent)


def _page(index: Array) -> pl.Slice:
    return pl.ds(index * PAGE, PAGE)


def _widen(page: Ref, wide: Ref) -> Ref:
    @pl.loop(0, PAGE, step=16)
    def _(start: Array) -> None:
        rows = pl.ds(start, 16)
        wide[rows] = plgpu.load(page.at[rows], layout=_COPY).astype(wide.dtype)

    plgpu.commit_smem()
    return wide


def _clear(values: Ref, filled: Array) -> None:
    """Zeroes the unused end of a page, where even a weight of zero would let a stale NaN through."""

    @pl.loop(lax.div(filled, 16), PAGE // 16)
    def _(index: Array) -> None:
        part = values.at[pl.ds(index * 16, 16)]
        rows = plgpu.broadcasted_iota(jnp.int32, part.shape, 0, layout=_COPY)
        part[...] = jnp.where(rows < filled - index * 16, plgpu.load(part, layout=_COPY), 0)

    plgpu.commit_smem()


def _scores(cores: TensorCores, q: Ref, keys: Ref) -> Float32[Array, "64 64"]:
    scores = full((ROWS, PAGE), 0, ACCUMULATOR)
    if cores.wgmma:
        return cores.accumulate(scores, [(q, keys.T)])

    def add_slab(index: Array, scores: Array) -> Array:
        slab = pl.ds(index * _SLAB, _SLAB)
        return cores.accumulate(scores, [(plgpu.load(q.at[:, slab], layout=cores.left), keys.at[:, slab].T)])

    return lax.fori_loop(0, q.shape[1] // _SLAB, add_slab, scores)  # unrolled, it would spill


def _mix(cores: TensorCores, acc: Float32[Array, "64 D"], weights: Array, values: Ref) -> Float32[Array, "64 D"]:
    if cores.wgmma:
        return cores.accumulate(acc, [(weights, values)])
    weights = relayout(cores.chip, weights, ACCUMULATOR, cores.left)
    parts = []
    for slab in (slice(start, start + _SLAB) for start in range(0, acc.shape[1], _SLAB)):
        terms = [(weights[:, start : start + 16], values.at[start : start + 16, slab]) for start in range(0, PAGE, 16)]
        parts.append(cores.accumulate(acc[:, slab], terms))
    return jnp.concatenate(parts, axis=1)
