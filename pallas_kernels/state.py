"""How the delta rule's kernels hold a head's state, which is [key, value] in float32.

The value columns of a state never mix, so a block takes 32 of them and keeps them in registers from start to end. Four
neighbouring threads share a column, so a product with a key costs two shuffles and no barrier.
"""

from dataclasses import dataclass

from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Float32

from pallas_kernels.chips import Chip
from pallas_kernels.launch import Ref
from pallas_kernels.registers import relayout, spread, tiled

COLUMNS = 32
CHUNK = 8  # rows of a pass that are fetched together
STAGES = 3

STATE = tiled((16, COLUMNS), (4, 8), warps=(-3,), lanes=(-1, -4), vector=-2)  # four keys to a register
KEY, VALUE = STATE.reduce(1), STATE.reduce(0)
_IN_MEMORY = tiled((16, COLUMNS), (4, 8), (1,), warps=(-4,), lanes=(-2, -5))


@dataclass(frozen=True)
class Place:
    """The part of the state that this block has."""

    sequence: Array
    head: Array
    group: Array  # the head's key head
    columns: pl.Slice

    @staticmethod
    def grid(batch: int, heads: int, value_dim: int) -> dict[str, int]:
        return {"sequence": batch, "head": heads, "columns": value_dim // COLUMNS}

    @staticmethod
    def here(sharing: int) -> "Place":
        head, columns = lax.axis_index("head"), pl.ds(lax.axis_index("columns") * COLUMNS, COLUMNS)
        return Place(lax.axis_index("sequence"), head, lax.div(head, sharing), columns)

    def load(self, chip: Chip, states: Ref, slot: Array) -> Float32[Array, "Dk 32"]:
        stored = plgpu.load(states.at[slot, self.head, :, self.columns], layout=_IN_MEMORY, optimized=False)
        return relayout(chip, stored, _IN_MEMORY, STATE)

    def store(self, chip: Chip, states: Ref, slot: Array, state: Float32[Array, "Dk 32"]) -> None:
        states[slot, self.head, :, self.columns] = relayout(chip, state, STATE, _IN_MEMORY)

    def keys(self, ref: Ref, rows: Array | int | pl.Slice) -> Ref:
        """This block's part of some rows of a [B, T, G, Dk] array."""
        return ref.at[self.sequence, rows, self.group]

    def values(self, ref: Ref, rows: Array | int | pl.Slice) -> Ref:
        """This block's part of some rows of a [B, T, H, Dv] array."""
        return ref.at[self.sequence, rows, self.head, self.columns]


def load_key(ref: Ref) -> Float32[Array, " Dk"]:
    return plgpu.load(ref, layout=KEY, optimized=False)


def load_value(ref: Ref) -> Float32[Array, " 32"]:
    return plgpu.load(ref, layout=VALUE, optimized=False)


def read(state: Float32[Array, "Dk 32"], key: Float32[Array, " Dk"]) -> Float32[Array, " 32"]:
    return (state * spread(key, state.shape, 0, STATE)).sum(axis=0)


def outer(key: Float32[Array, " Dk"], value: Float32[Array, " 32"]) -> Float32[Array, "Dk 32"]:
    shape = (len(key), COLUMNS)
    return spread(key, shape, 0, STATE) * spread(value, shape, 1, STATE)
