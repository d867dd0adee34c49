"""Allocation."""

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxedge.ops.backend import Op


@Op
def zeros(*, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """The CPU's kernel leaves the memory untouched, so a long context costs nothing until it is filled."""
    return jnp.zeros(shape, dtype)
