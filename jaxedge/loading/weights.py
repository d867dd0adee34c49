"""Reads a checkpoint's weights into memory, a few rows of one tensor at a time."""

import dataclasses
import logging
import math
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax import Array
from jaxtyping import Float, Float32

from jaxedge.errors import CheckpointError
from jaxedge.loading import plan
from jaxedge.loading.tensors import Tensor, list_tensors
from jaxedge.model.config import Config
from jaxedge.model.trunk import Weights
from jaxedge.progress import track
from jaxedge.quant import Weight
from jaxedge.quant.layouts import row_multiple

log = logging.getLogger(__name__)

RUN = 2**22  # values converted at a time, which bounds the temporary memory
ALIGNMENT = 64  # at which XLA's CPU client adopts a NumPy buffer without copying it


def read_weights(folder: Path, config: Config, quantize: plan.Quantize | None, source: str) -> Weights:
    listed = list_tensors(folder)
    if config.mtp and not any(
        map(plan.is_mtp, listed)
    ):  # transformers drops the head, and keeps its line in the config
        log.info("%s was saved without its MTP head", source)
        config = dataclasses.replace(config, mtp=False)
    tensors = plan.match_tensors(config, listed, source)
    plan.check_fits(config, quantize, {parameter: tensor.dtype for parameter, tensor in tensors.items()}, source)
    params: dict[tuple[str, ...], Weight | Array] = {}
    for parameter in track(list(tensors), f"Loading {source}", size=lambda parameter: parameter.size):
        tensor = tensors[parameter]
        if parameter.is_matrix:
            params[parameter.path] = _read_matrix(tensor, *parameter.storage(config, quantize, tensor.dtype))
        else:
            values = tensor.read().astype(np.float32)
            _check_finite(tensor, np.abs(values).max())
            params[parameter.path] = jax.device_put(values[:, 0].T.copy() if parameter.is_conv else values)
    return Weights(traverse_util.unflatten_dict(params), config)


def _read_matrix(tensor: Tensor, format: plan.Format, layout: str) -> Weight:
    rows, columns = tensor.shape
    step = row_multiple(layout) * max(RUN // (columns * row_multiple(layout)), 1)
    starts = range(0, rows, step)
    largest = np.max([_largest(tensor.read(start, start + step)) for start in starts])
    _check_finite(tensor, largest)

    whole = plan.pack.eval_shape(jax.ShapeDtypeStruct(tensor.shape, jnp.float32), largest, format, layout)
    shapes, structure = jax.tree.flatten(whole)
    buffers = [_aligned_empty(leaf.shape, leaf.dtype) for leaf in shapes]
    filled = [0] * len(buffers)
    for start in starts:
        run = plan.pack(tensor.read(start, start + step), largest, format, layout)
        for index, part in enumerate(map(np.asarray, jax.tree.leaves(run))):
            if part.ndim == 0:
                buffers[index][()] = part
            else:
                buffers[index][filled[index] : filled[index] + len(part)] = part
                filled[index] += len(part)
    return jax.tree.unflatten(structure, jax.device_put(buffers, may_alias=True))


@jax.jit
def _largest(rows: Float[Array, "N K"]) -> Float32[Array, ""]:
    """Compares the bits as integers, which cannot lose a NaN."""
    bits = jax.lax.bitcast_convert_type(jnp.abs(rows.astype(jnp.float32)), jnp.int32)
    return jax.lax.bitcast_convert_type(bits.max(), jnp.float32)


def _check_finite(tensor: Tensor, largest: np.floating) -> None:
    if not np.isfinite(largest):
        raise CheckpointError(f"{tensor.path}: {tensor.name} holds NaN or infinity")


def _aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + ALIGNMENT, np.uint8)
    skip = -raw.ctypes.data % ALIGNMENT
    return raw[skip : skip + size].view(dtype).reshape(shape)
