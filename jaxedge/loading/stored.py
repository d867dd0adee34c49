"""One parameter as a checkpoint holds it: plain values, or codes with their scales."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jaxedge.errors import CheckpointError
from jaxedge.loading.tensors import Tensor
from jaxedge.quant import Fp8Weight, Nvfp4Weight, Weight

FP8_TILE = 128
_E4M3_NAN = 0x7F


@dataclass(frozen=True)
class Stored:
    values: Tensor
    shape: tuple[int, ...]
    scales: Tensor | None = None
    block: tuple[int, int] | None = None  # the weights that share an FP8 scale
    global_scale: Tensor | None = None  # NVFP4's
    input_scale: Tensor | None = None
    rounds_inputs: bool = False  # whether the model was made to use the input scale

    @property
    def kind(self) -> str:
        """The type of the plain values, or else "nvfp4" or "fp8"."""
        return self.values.dtype if self.scales is None else "fp8" if self.block else "nvfp4"

    def codes(self, start: int, stop: int) -> Weight:
        """A run of rows, which begins on a multiple of 128, in NumPy arrays and with no input scale."""
        assert self.scales is not None
        codes: Any = self.values.read(start, stop)
        scales: Any
        shape = (len(codes), self.shape[1])
        if self.block:
            if codes.max() == _E4M3_NAN | 0x80 or codes.view(np.int8).max() == _E4M3_NAN:
                raise _fault(self.values, "holds NaN")
            scales = self.scales.read(start // self.block[0], -(-stop // self.block[0])).astype(np.float32)
            largest(self.scales, scales)
            return Fp8Weight(shape, "rows", codes, scales, self.block)
        if (scales := self.scales.read(start, stop)).max() >= _E4M3_NAN:
            raise _fault(self.scales, "holds a scale that is NaN or negative")
        assert self.global_scale is not None
        return Nvfp4Weight(shape, "rows", codes, scales, read_scale(self.global_scale, may_be_zero=True))

    def shapes(self) -> Weight:
        """Those of `codes`, for all the rows."""
        assert self.scales is not None
        like: Callable[..., Any] = jax.ShapeDtypeStruct
        shape, codes = (self.shape[0], self.shape[1]), like(self.values.shape, np.uint8)
        if self.block:
            return Fp8Weight(shape, "rows", codes, like(self.scales.shape, np.float32), self.block)
        return Nvfp4Weight(shape, "rows", codes, like(self.scales.shape, np.uint8), like((), np.float32))

    def floats(self, start: int, stop: int) -> Float[np.ndarray, "N K"]:
        return self.values.read(start, stop) if self.scales is None else np.asarray(dequantize(self.codes(start, stop)))


@jax.jit
def dequantize(weight: Weight) -> jax.Array:
    return weight.dequantize()


def largest(tensor: Tensor, values: Float[np.ndarray, "..."]) -> np.float32:
    """The largest magnitude among some of a tensor's values. Comparing the bits is quick, and cannot lose a NaN."""
    sign = 1 << 8 * values.itemsize - 1
    bits = max(int(values.view(f"i{values.itemsize}").max()), int(values.view(f"u{values.itemsize}").max()) - sign)
    if not np.isfinite(peak := np.float32(np.array(bits, f"u{values.itemsize}").view(values.dtype))):
        raise _fault(tensor, "holds NaN or infinity")
    return peak


def read_scale(tensor: Tensor, may_be_zero: bool = False) -> Any:
    """A float32. Where KV has a scale for each head, the largest serves them all."""
    values = tensor.read().astype(np.float32)
    peak = largest(tensor, values)
    if values.min() < 0 or not (may_be_zero or peak >= np.finfo(np.float32).tiny):
        raise _fault(tensor, f"must be positive, but is {values.min():.3g}")
    return peak


def _fault(tensor: Tensor, what: str) -> CheckpointError:
    return CheckpointError(f"{tensor.path}: {tensor.name} {what}")
