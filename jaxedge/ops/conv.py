"""The short causal convolution in front of the delta rule."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float32, Int32

from jaxedge.ops.backend import Op
from jaxedge.ops.rows import Path, Rows, after, read_slots


@Op
def conv(
    x: Float32[Array, "B T C"], history: Float32[Array, "S W-1 C"], taps: Float32[Array, "W C"], rows: Rows
) -> Float32[Array, "B T C"]:
    """silu(Σ taps ⊙ window). A row's window ends with itself, and runs back through its ancestors into the history."""
    size, past = x.shape[1], history.shape[1]
    inputs = jnp.concatenate([read_slots(history, rows.slots), x], axis=1)
    if rows.is_chain:
        windows = [inputs[:, tap : tap + size] for tap in range(past + 1)]
    else:

        def window(inputs: Float32[Array, "W-1+T C"], parents: Int32[Array, " T"], node: Array) -> list[Array]:
            previous, places = jnp.concatenate([jnp.arange(past) - 1, parents + past]), [node + past]
            for _ in range(past):
                places.insert(0, previous.at[places[0]].get(mode="clip"))
            return [inputs.at[place].get(mode="clip") for place in places]

        each_node = jax.vmap(window, in_axes=(None, None, 0))
        windows = jax.vmap(each_node, in_axes=(0, 0, None))(inputs, rows.parents, jnp.arange(size))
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
