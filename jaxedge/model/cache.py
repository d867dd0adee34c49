"""What a model remembers of a sequence, and the one function that writes it."""

import numbers

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Float32, Int32

from jaxedge import ops
from jaxedge.errors import JaxedgeError
from jaxedge.model.config import Config
from jaxedge.ops import PAGE, DeltaUpdate, KVPages, KVRows, Path
from jaxedge.ops.attention import STORAGE
from jaxedge.ops.memory import zeros


class DeltaState(struct.PyTreeNode):
    conv: Float32[Array, "S W-1 C"]  # the convolution's last inputs, oldest first
    memory: Float32[Array, "S H Dk Dv"]  # float32: bfloat16 rounds a decay of 0.999 up to 1


class DeltaRows(struct.PyTreeNode):
    conv_inputs: Float32[Array, "B T C"]
    update: DeltaUpdate


class Cache(struct.PyTreeNode):
    """The state of S sequences. Token t of slot s is at row t % 64 of page `page_table[s, t // 64]`, in every pool."""

    layers: tuple[KVPages | DeltaState, ...]
    page_table: Int32[Array, "S pages"]
    lengths: Int32[Array, " S"]
    capacity: int = struct.field(pytree_node=False)  # tokens in one slot
    config: Config = struct.field(pytree_node=False)

    def fork(self) -> "Cache":
        """A copy, which stays valid when this cache is donated to a step."""
        self.require_valid()
        return jax.tree.map(jnp.copy, self)

    def require_valid(self) -> None:
        array = jax.tree.leaves(self.layers[0])[0]
        if isinstance(array, Array) and not isinstance(array, jax.core.Tracer) and array.is_deleted():
            raise JaxedgeError("this cache was donated to an earlier step; use the one it returned, or fork() it first")


class Pending(struct.PyTreeNode):
    """What a pass would add to the cache, for each of its rows."""

    layers: tuple[KVRows | DeltaRows, ...]
    rows: ops.Rows
    starts: Int32[Array, " B"]  # the slots' lengths when the pass read them


def new_cache(config: Config, capacity: int) -> Cache:
    """An empty cache for one sequence of up to `capacity` tokens."""
    if not isinstance(config, Config):
        raise JaxedgeError(f"new_cache takes a model's `config`, not a {type(config).__name__}")
    if not isinstance(capacity, numbers.Integral) or not 0 < capacity < 2**31:
        raise JaxedgeError(f"a cache's capacity must be a positive whole number of tokens, not {capacity!r}")
    return allocate(config, int(capacity))


def allocate(config: Config, capacity: int, slots: int = 1, spare_pages: int = 0, snapshots: int = 0) -> Cache:
    """Each slot starts with pages of its own. Snapshots are further slots that hold only recurrent state."""
    per_slot = -(-capacity // PAGE)
    pages, states = slots * per_slot + spare_pages, slots + snapshots

    def layer(kind: str) -> KVPages | DeltaState:
        if kind == "full_attention":
            shape = (pages, config.kv_heads, PAGE, config.head_dim)
            return KVPages(*(zeros(config.backend, shape=shape, dtype=STORAGE[config.kv_cache]) for _ in range(2)))
        net = config.delta_net
        assert net is not None
        return DeltaState(
            zeros(config.backend, shape=(states, net.conv_taps - 1, net.channels), dtype=jnp.float32),
            zeros(config.backend, shape=(states, net.value_heads, net.key_dim, net.value_dim), dtype=jnp.float32),
        )

    page_table = jnp.arange(slots * per_slot, dtype=jnp.int32).reshape(slots, per_slot)
    return Cache(tuple(map(layer, config.layer_types)), page_table, jnp.zeros(slots, jnp.int32), capacity, config)


def commit_state(cache: Cache, pending: Pending, path: Path) -> Cache:
    """Writes only the recurrent layers. With a prefix of a chain and a spare slot as the target, that is a snapshot."""
    backend = cache.config.backend

    def write(state: KVPages | DeltaState, rows: KVRows | DeltaRows) -> KVPages | DeltaState:
        if not (isinstance(state, DeltaState) and isinstance(rows, DeltaRows)):
            return state
        return DeltaState(
            ops.conv_commit(backend, state.conv, rows.conv_inputs, path, rows.update.deltas),
            ops.delta_commit(backend, state.memory, rows.update, path),
        )

    return cache.replace(layers=tuple(map(write, cache.layers, pending.layers)))


def commit_path(cache: Cache, pending: Pending, rows: Int32[Array, "B L"], counts: Int32[Array, " B"]) -> Cache:
    """Extends each sequence of a pass by the first `counts` of these rows."""
    slots = pending.rows.slots
    path = Path(rows, counts, slots, slots)
    positions = pending.starts[:, None] + jnp.arange(rows.shape[1], dtype=jnp.int32)[None]
    pages = cache.page_table.at[slots[:, None], positions // PAGE].get(mode="clip")
    pages = jnp.where(path.mask & (positions < cache.capacity), pages, -1)

    def write(pool: KVPages | DeltaState, own: KVRows | DeltaRows) -> KVPages | DeltaState:
        if not (isinstance(pool, KVPages) and isinstance(own, KVRows)):
            return pool
        return ops.kv_commit(cache.config.backend, pool, own, rows, pages, positions % PAGE)

    cache = commit_state(cache, pending, path)
    lengths = cache.lengths.at[slots].set(pending.starts + counts)
    return cache.replace(layers=tuple(map(write, cache.layers, pending.layers)), lengths=lengths)


def commit_chains(cache: Cache, pending: Pending) -> Cache:
    """Commits every live row of a pass over chains."""
    return commit_path(cache, pending, pending.rows.depths, pending.rows.counts)
