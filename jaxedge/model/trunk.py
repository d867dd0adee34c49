"""The one pass over the weights. A prefill chunk, a decode step and a verify step differ only in their rows."""

import dataclasses
import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Float32, Int32

from jaxedge import ops
from jaxedge.model.cache import Cache, Pending, new_cache
from jaxedge.model.config import Config
from jaxedge.model.layers import Block, Context, DecoderLayer
from jaxedge.quant import as_weight


class Weights(struct.PyTreeNode):
    """A model's parameters, nested under the checkpoint's names, with the config that they belong to."""

    params: dict[str, Any]
    config: Config = struct.field(pytree_node=False)


class Trunk(Block):
    @nn.compact
    def __call__(
        self, tokens: Int32[Array, "B T"], rows: ops.Rows, cache: Cache
    ) -> tuple[Float32[Array, "B T D"], Pending]:
        config = self.config
        table = self.matrix("embed_tokens", config.vocab_size, config.hidden_size)
        if not config.tied_embeddings:
            self.matrix("lm_head", config.vocab_size, config.hidden_size)  # `unembed` reads it
        x = table.take(tokens.reshape(-1)).dequantize().reshape(*tokens.shape, -1)

        starts = cache.lengths[rows.slots]
        context = Context(rows, cache.page_table, cache.lengths, *config.rotary.cos_sin(starts[:, None] + rows.depths))
        update, pending = jnp.zeros_like(x), []
        for index, state in enumerate(cache.layers):
            x, update, layer_rows = DecoderLayer(config, name=f"layers.{index}")(x, update, state, context)
            pending.append(layer_rows)
        _, hidden = self.add_norm("norm", x, update)
        return hidden, Pending(tuple(pending), rows, starts)


def run_pass(
    weights: Weights, cache: Cache, tokens: Int32[Array, "B T"], rows: ops.Rows
) -> tuple[Float32[Array, "B T D"], Pending]:
    """Each row's hidden state after the final norm, and what `commit_path` needs. The cache is only read."""
    result: Any = Trunk(weights.config).apply({"params": weights.params}, tokens, rows, cache)
    return result


@jax.named_scope("unembed")
def unembed(
    weights: Weights, hidden: Float32[Array, "M D"], live: Int32[Array, ""] | None = None
) -> Float32[Array, "M V"]:
    config = weights.config
    head = as_weight(weights.params["embed_tokens" if config.tied_embeddings else "lm_head"])
    live = jnp.int32(len(hidden)) if live is None else live
    return ops.matmul(config.backend, hidden, (head,), live, activations=config.activations)[0]


def init_weights(config: Config, key: Array) -> Weights:
    """Untrained float32 weights. Under `jax.eval_shape`, this lists the parameters that a checkpoint must have."""
    plain = dataclasses.replace(config, backend=ops.Backend(), activations="32")
    zero = jnp.zeros(1, jnp.int32)
    init = functools.partial(Trunk(plain).init, key, zero[None], ops.Rows.chains(zero, zero + 1, 1))
    return Weights(dict(init(new_cache(plain, 1))["params"]), config)
