"""Allocating and copying the cache's arrays."""

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Int32, Shaped

from jaxedge.ops.backend import Op


@Op
def zeros(*, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """The CPU's kernel leaves the memory untouched, so a long context costs nothing until it is filled."""
    return jnp.zeros(shape, dtype)


@Op
def copy_entry(x: Shaped[Array, "N ..."], source: Int32[Array, ""], target: Int32[Array, ""]) -> Shaped[Array, "N ..."]:
    """Copies one page or slot over another."""
    return x.at[target].set(x[source])
