"""The orders in which a weight's arrays are kept in memory.

Files hold the "rows" layout, a row-major [out, in] matrix. A back end's layout cuts each such array into tiles and
stores them as [tile row, tile column, row, column]. That only moves whole elements, and splits along either axis.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int, Shaped

# For each layout, the (rows, columns) of a tile in each kind of array. A kind that is not listed stays in rows.
TILES: dict[str, dict[str, tuple[int, int]]] = {
    "rows": {},
    # A vector lane belongs to one output row, and holds what one dot-product instruction takes from that row.
    "cpu": {"bfloat16": (32, 2), "fp8 codes": (32, 2), "nvfp4 codes": (32, 4), "nvfp4 scales": (32, 1)},
    # A tile of codes is what one step of a kernel reads: 128 by 128 weights.
    "gpu": {"fp8 codes": (128, 128), "nvfp4 codes": (128, 64), "nvfp4 scales": (128, 4)},
}
# Blackwell's tensor cores want a tile's row 32 a + r at [r, a]. These arrays have those two axes for the row.
INTERLEAVED = {("gpu", "nvfp4 scales")}


def tile(matrix: Shaped[Array, "N K"], layout: str, kind: str) -> Shaped[Array, "..."]:
    """Puts a matrix into a layout, filling partial tiles with zeros. A NumPy array gives a view where it can."""
    if kind not in TILES[layout]:
        return matrix
    rows, columns = TILES[layout][kind]
    if any(spare := (-matrix.shape[0] % rows, -matrix.shape[1] % columns)):
        matrix = (np if isinstance(matrix, np.ndarray) else jnp).pad(matrix, ((0, spare[0]), (0, spare[1])))
    tiles = matrix.reshape(-1, rows, matrix.shape[1] // columns, columns).swapaxes(1, 2)
    return tiles.reshape(*tiles.shape[:2], -1, 32, columns).swapaxes(2, 3) if (layout, kind) in INTERLEAVED else tiles


def untile(stored: Shaped[Array, "..."], shape: tuple[int, int]) -> Shaped[Array, "N K"]:
    """The inverse of `tile`, for any layout."""
    if stored.ndim == 2:
        return stored
    if stored.ndim == 5:
        stored = stored.swapaxes(2, 3).reshape(*stored.shape[:2], -1, stored.shape[4])
    return stored.swapaxes(1, 2).reshape(stored.shape[0] * stored.shape[2], -1)[: shape[0], : shape[1]]


def take_rows(stored: Shaped[Array, "..."], ids: Int[Array, " T"], width: int) -> Shaped[Array, "T K"]:
    """Some rows of `untile(stored)`, without touching the others."""
    if stored.ndim == 2:
        return stored[ids]
    if stored.ndim == 5:
        runs = stored.shape[3]
        return stored[ids // (32 * runs), :, ids % 32, ids // 32 % runs].reshape(len(ids), -1)[:, :width]
    return stored[ids // stored.shape[2], :, ids % stored.shape[2]].reshape(len(ids), -1)[:, :width]


def row_multiple(layout: str) -> int:
    """A matrix can be tiled in separate runs of rows, if each is a multiple of this."""
    return math.lcm(*(rows for rows, _ in TILES[layout].values()))
