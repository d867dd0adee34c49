"""The gated delta rule and its commit."""

import functools

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float32

from jaxedge.ops.backend import Backend
from jaxedge.ops.delta import DeltaUpdate, Gates, split_heads
from jaxedge.ops.gpu.padding import pad_to
from jaxedge.ops.rows import Path, Rows
from pallas_kernels import delta_commit as commit_kernel
from pallas_kernels.chips import Chip
from pallas_kernels.delta_rule import Couplings, Inputs, delta_rows, delta_step
from pallas_kernels.state import CHUNK, COLUMNS

MOST_NODES = 64  # a tree's δ stay in registers


def delta_rule(
    backend: Backend, qkv: Float32[Array, "B T C"], gates: Gates, state: Float32[Array, "S H Dk Dv"], rows: Rows
) -> tuple[Float32[Array, "B T H Dv"], DeltaUpdate]:
    chip, size = Chip.named(backend.target), qkv.shape[1]
    kernel = "delta_step" if size == 1 else "delta_chain" if rows.is_chain else "delta_tree"
    if kernel in backend.disabled or not _fits(state) or (kernel == "delta_tree" and size > MOST_NODES):
        return NotImplemented
    if kernel == "delta_step":
        outputs, *update = delta_step(qkv, (gates.a, gates.b, gates.a_log, gates.dt_bias), state, rows.slots, chip=chip)
        return outputs, DeltaUpdate(*update)
    q, k, v = split_heads(qkv, state)
    log_decay, couplings = gates.log_decay, None
    if rows.tree_mask is not None:
        # Written as additions rather than a reduction, this fuses with the gates.
        terms = (jnp.where(rows.tree_mask[:, :, j, None], log_decay[:, None, j], 0.0) for j in range(size))
        log_decay = functools.reduce(jnp.add, terms)
        couplings = Couplings(*(_couple(x, k, log_decay, rows.tree_mask) for x in (q, k)))
    inputs = Inputs(*(pad_to(x, 1, CHUNK) for x in (q, k, v, gates.beta, jnp.exp(log_decay))))
    outputs, deltas = delta_rows(inputs, couplings, state, rows.slots, rows.counts, chip=chip)
    return outputs[:, :size], DeltaUpdate(k, deltas[:, :size], gates.log_decay)


def delta_commit(
    backend: Backend, state: Float32[Array, "S H Dk Dv"], update: DeltaUpdate, path: Path
) -> Float32[Array, "S H Dk Dv"]:
    if not _fits(state):
        return NotImplemented
    multiple = 1 if update.keys.shape[1] == 1 else CHUNK
    updates = commit_kernel.Updates(*(pad_to(x, 1, multiple) for x in (update.keys, update.deltas, update.log_decay)))
    # The route is the same in every layer, so XLA works it out once.
    rows = jnp.where(path.mask, path.rows, -1)
    taken = (rows[:, :, None] == jnp.arange(updates.keys.shape[1])[None, None]).any(axis=1).astype(jnp.int32)
    ends = jnp.minimum(rows.max(axis=1) + 1, taken.shape[1])
    targets = jnp.where(path.targets < len(state), path.targets, -1)
    route = commit_kernel.Route(taken, ends, path.sources, targets)
    return commit_kernel.delta_commit(state, updates, route, chip=Chip.named(backend.target))


def _fits(state: Float32[Array, "S H Dk Dv"]) -> bool:
    return state.shape[2] in (32, 64, 128) and state.shape[3] % COLUMNS == 0


def _couple(
    x: Float32[Array, "B T G Dk"],
    k: Float32[Array, "B T G Dk"],
    totals: Float32[Array, "B T H"],
    mask: Bool[Array, "B T T"],
) -> Float32[Array, "B T H L"]:
    products = (x[:, :, :, None] * k.swapaxes(1, 2)[:, None]).sum(axis=-1)  # too small to be worth a matmul's launch
    decay = jnp.exp(jnp.where(mask[:, :, None], totals[..., None] - totals.swapaxes(1, 2)[:, None], -jnp.inf))
    return pad_to(jnp.repeat(products, totals.shape[2] // k.shape[2], axis=2) * decay, 1, CHUNK, 1, 16)
