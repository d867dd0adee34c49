"""Weight matrices in bfloat16, FP8 and NVFP4, with their encoding and decoding."""

from jaxedge.quant.weights import DenseWeight, Fp8Weight, Nvfp4Weight, StackedWeight, Weight, as_weight

__all__ = ["DenseWeight", "Fp8Weight", "Nvfp4Weight", "StackedWeight", "Weight", "as_weight"]
