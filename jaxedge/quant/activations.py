"""How a matmul's input is rounded. A row's rounding never depends on other rows."""

from typing import Literal

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float32, UInt8

from jaxedge.errors import JaxedgeError
from jaxedge.quant import numbers
from jaxedge.quant.numbers import E2M1_MAX, E4M3_MAX
from jaxedge.quant.weights import Fp8Weight, Nvfp4Weight, StackedWeight, Weight

Rounding = Literal["32", "16", "int8", "fp8", "nvfp4"]
Activations = Rounding | Literal["auto"]


def rounding_for(weight: Weight, activations: Activations) -> Rounding:
    """What the model-wide setting means for one weight. "auto" rounds as the weight was calibrated."""
    weight = weight.each if isinstance(weight, StackedWeight) else weight
    if activations in ("32", "16"):
        return "32" if activations == "32" else "16"
    if isinstance(weight, Nvfp4Weight):
        if activations in ("auto", "nvfp4"):
            return "16" if weight.input_scale is None else "nvfp4"
        return activations
    if isinstance(weight, Fp8Weight):
        return "16" if activations == "int8" or (activations == "auto" and weight.input_scale is None) else "fp8"
    return "16"


def nvfp4_input_scale(weight: Weight) -> Float32[Array, ""]:
    if not isinstance(weight, Nvfp4Weight) or weight.input_scale is None:
        raise JaxedgeError("NVFP4 activations need a checkpoint with calibrated input scales, and this one has none")
    return weight.input_scale


def encode_nvfp4(
    x: Float32[Array, "M K"], input_scale: Float32[Array, ""]
) -> tuple[UInt8[Array, "M K/16 16"], UInt8[Array, "M K/16"]]:
    """E2M1 codes, one to a byte, and their blocks' E4M3 scales."""
    blocks = numbers.in_blocks(x)
    scales = numbers.encode_e4m3(jnp.abs(blocks).max(axis=-1) / (E2M1_MAX * input_scale))
    step = (numbers.decode_e4m3(scales) * input_scale)[..., None]
    return numbers.encode_e2m1(jnp.where(step > 0, blocks / step, 0.0)), scales


def factor(
    x: Float32[Array, "M K"], weight: Weight, rounding: Rounding
) -> tuple[Float32[Array, "M K"], Float32[Array, "#M 1"]]:
    """The rounded input as values and a scale for each row. bfloat16 holds the values, except for "32" and "int8"."""
    one = jnp.ones((1, 1), jnp.float32)
    match rounding:
        case "32":
            return x, one
        case "16":
            return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7), one
        case "int8":
            blocks = numbers.in_blocks(x)
            peaks = jnp.maximum(jnp.abs(blocks).max(axis=-1, keepdims=True), 1e-30)
            return numbers.out_of_blocks(jnp.round(blocks * (127 / peaks)) * (peaks / 127), x.shape[1]), one
        case "fp8":
            if isinstance(weight, Fp8Weight) and weight.input_scale is not None:
                scale = weight.input_scale * one
            else:
                scale = jnp.maximum(jnp.abs(x).max(axis=1, keepdims=True), 1e-30) / E4M3_MAX
            return numbers.decode_e4m3(numbers.encode_e4m3(x / scale)), scale
        case "nvfp4":
            scale = nvfp4_input_scale(weight)
            codes, scales = encode_nvfp4(x, scale)
            values = numbers.decode_e2m1(codes) * numbers.decode_e4m3(scales)[..., None]
            return numbers.out_of_blocks(values, x.shape[1]), scale * one
