"""How far one model's predictions are from another's."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float32


class Divergence(NamedTuple):
    kl: Float32[Array, ""]  # of the other from the reference, in nats a token
    top_1: Float32[Array, ""]  # the share of tokens where both have the same best


@jax.jit
def divergence(reference: Float32[Array, "M V"], logits: Float32[Array, "M V"]) -> Divergence:
    p, q = jax.nn.log_softmax(reference), jax.nn.log_softmax(logits)
    return Divergence((jnp.exp(p) * (p - q)).sum(axis=1).mean(), (p.argmax(axis=1) == q.argmax(axis=1)).mean())
