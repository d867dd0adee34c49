"""Kernels work on whole tiles."""

import jax.numpy as jnp
from jax import Array


def pad_to(x: Array, *multiples: int) -> Array:
    """Fills the leading axes with zeros, each to a multiple."""
    widths = [(0, -size % multiple) for size, multiple in zip(x.shape, multiples, strict=False)]
    return jnp.pad(x, widths + [(0, 0)] * (x.ndim - len(widths)))
