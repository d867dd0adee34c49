"""What the tests of reading and of writing checkpoints share."""

import json

import jax
import ml_dtypes
import numpy as np
from flax import traverse_util
from safetensors.numpy import save_file

from jaxedge.loading.safetensors import list_tensors
from jaxedge.loading.stored import dequantize
from jaxedge.quant import Weight


def flat(model):
    return traverse_util.flatten_dict(model.weights.params, sep=".")


def floats(value):
    return np.asarray(dequantize(value) if isinstance(value, Weight) else value)


def assert_same_weights(a, b):
    assert jax.tree.structure(a) == jax.tree.structure(b)
    assert all(np.array_equal(x, y) for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True))


def edit_tensors(folder, change):
    tensors = {}
    for tensor in list_tensors(folder):
        values = tensor.read().reshape(tensor.shape)
        tensors[tensor.name] = values.view(ml_dtypes.float8_e4m3fn) if tensor.dtype == "F8_E4M3" else values
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def edit_config(folder, **fields):
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config).update(fields)
    (folder / "config.json").write_text(json.dumps(config))
