"""The short causal convolution in front of the delta rule."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float32

from jaxedge.ops.backend import Op
from jaxedge.ops.rows import Path, Rows, after, read_slots


@Op
def conv(
    x: Float32[Array, "B T C"], history: Float32[Array, "S W-1 C"], taps: Float32[Array, "W C"], rows: Rows
) -> Float32[Array, "B T C"]:
    """silu(Σ taps ⊙ window). A row's window ends with itself, and runs back through its ancestors into the history."""
    batch, size, _ = x.shape
    past = history.shape[1]
    inputs = jnp.concatenate([read_slots(history, rows.slots), x], axis=1)
    if rows.is_chain:
        windows = [inputs[:, tap : tap + size] for tap in range(past + 1)]
    else:
        previous = jnp.concatenate([jnp.tile(jnp.arange(past) - 1, (batch, 1)), rows.parents + past], axis=1)
        windows, index = [x], previous[:, past:]
        for _ in range(past):
            windows.insert(0, jnp.take_along_axis(inputs, index[:, :, None], axis=1, mode="clip"))
            index = jnp.take_along_axis(previous, index, axis=1, mode="clip")
    return jax.nn.silu(sum(tap[None, None] * window for tap, window in zip(taps, windows, strict=True)))


@Op
def conv_commit(
    history: Float32[Array, "S W-1 C"], x: Float32[Array, "B T C"], path: Path, anchor: Float32[Array, "..."]
) -> Float32[Array, "S W-1 C"]:
    """Keeps the last inputs of the history followed by the path. `anchor` is anything computed from `conv`'s result."""
    past = history.shape[1]
    steps = path.counts[:, None] + jnp.arange(-past, 0)[None]  # negative ones are still in the history
    last = path.replace(rows=jnp.take_along_axis(path.rows, jnp.maximum(steps, 0), axis=1, mode="clip"))
    old = path.replace(rows=steps + past).gather(read_slots(history, path.sources))
    return path.store(history, after(jnp.where(steps[:, :, None] < 0, old, last.gather(x)), anchor))
