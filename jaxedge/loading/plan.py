"""Which parameters a model has, how each is kept in memory, and which tensor of a checkpoint fills it."""

import functools
import math
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
from flax import traverse_util
from jax import Array
from jaxtyping import Float, Float32

from jaxedge.errors import CheckpointError
from jaxedge.loading.tensors import DTYPES, Tensor
from jaxedge.memory import available_bytes, format_size, tree_bytes
from jaxedge.model.config import Config
from jaxedge.model.trunk import init_weights
from jaxedge.quant import Fp8Weight, Nvfp4Weight, Weight, as_weight

Quantize = Literal["fp8", "nvfp4"]
Format = Quantize | Literal["float32", "bfloat16"]

_PREFIX = re.compile(r"^(model\.language_model\.|language_model\.model\.|language_model\.|model\.)")
_UNUSED = re.compile(r"^visual\.|\.rotary_emb\.inv_freq$")  # the vision tower, and a derived table
_BARE = ("A_log", "dt_bias")  # tensors whose names lack ".weight"
_SENSITIVE = ("in_proj_a", "in_proj_b")  # tiny, and their error compounds through the recurrent state


@dataclass(frozen=True)
class Parameter:
    path: tuple[str, ...]
    shape: tuple[int, ...]

    @property
    def name(self) -> str:
        """The tensor's name, without the prefix that depends on the class that saved it."""
        return ".".join(self.path) + ("" if self.path[-1] in _BARE else ".weight")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_conv(self) -> bool:
        return self.path[-1] == "conv1d"

    @property
    def is_matrix(self) -> bool:
        return len(self.shape) == 2 and not self.is_conv

    @property
    def file_shape(self) -> tuple[int, ...]:
        return (self.shape[1], 1, self.shape[0]) if self.is_conv else self.shape

    def storage(self, config: Config, quantize: Quantize | None, file_dtype: str = "BF16") -> tuple[Format, str]:
        """A matrix's format and layout. An embedding that is only looked up stays as the file has it."""
        lookup_only = self.path == ("embed_tokens",) and not config.tied_embeddings
        layout = "rows" if lookup_only else config.backend.layout
        if quantize and not lookup_only and self.path[-1] not in _SENSITIVE:
            return quantize, layout
        return "float32" if config.activations == "32" and file_dtype != "BF16" else "bfloat16", layout

    def stored(
        self, config: Config, quantize: Quantize | None, file_dtype: str = "BF16"
    ) -> Weight | jax.ShapeDtypeStruct:
        """The shapes of the parameter in memory."""
        logical = jax.ShapeDtypeStruct(self.shape, jnp.float32)
        if not self.is_matrix:
            return logical
        return pack.eval_shape(logical, 1.0, *self.storage(config, quantize, file_dtype))


@functools.partial(jax.jit, static_argnames=["format", "layout"])
def pack(rows: Float[Array, "N K"], largest: Float32[Array, ""], format: Format, layout: str) -> Weight:
    """Some rows of a matrix whose largest magnitude is `largest`, as they are kept in memory."""
    if format == "nvfp4":
        return Nvfp4Weight.encode(rows, largest).repack(layout)
    return (Fp8Weight.encode(rows) if format == "fp8" else as_weight(rows.astype(format))).repack(layout)


def parameters(config: Config) -> list[Parameter]:
    shapes = jax.eval_shape(lambda: init_weights(config, jax.random.key(0)))
    return [Parameter(path, leaf.shape) for path, leaf in traverse_util.flatten_dict(shapes.params).items()]


def short_name(tensor: Tensor) -> str:
    """The name of the parameter that it would fill."""
    return _PREFIX.sub("", tensor.name)


def is_mtp(tensor: Tensor) -> bool:
    return short_name(tensor).startswith("mtp.")


def match_tensors(config: Config, tensors: Iterable[Tensor], source: str) -> dict[Parameter, Tensor]:
    """Pairs parameters with tensors, and raises unless both lists agree. Nothing is allocated."""
    found: dict[str, Tensor] = {}
    for tensor in tensors:
        name = short_name(tensor)
        if name in found:
            raise CheckpointError(f"{source} holds {tensor.name} twice, in {found[name].path} and {tensor.path}")
        if not _UNUSED.search(name) and (config.mtp or not is_mtp(tensor)):
            found[name] = tensor
    expected = {parameter.name: parameter for parameter in parameters(config)}
    if config.tied_embeddings and {"lm_head.weight", "embed_tokens.weight"} <= found.keys():
        _check_same(found.pop("lm_head.weight"), found["embed_tokens.weight"], source)

    faults = []
    if missing := expected.keys() - found.keys():
        faults.append(f"lacks {_some(missing)}")
    if extra := [found[name].name for name in found.keys() - expected.keys()]:
        faults.append(f"has {_some(extra)} that config.json does not call for")
    if faults:
        raise CheckpointError(f"{source} {', and '.join(faults)}")
    for name, parameter in expected.items():
        tensor = found[name]
        if tensor.dtype not in DTYPES:
            raise CheckpointError(f"{source}: {tensor.name} is {tensor.dtype}; it must be one of {', '.join(DTYPES)}")
        if tensor.shape != parameter.file_shape:
            raise CheckpointError(
                f"{source}: {tensor.name} has shape {list(tensor.shape)}, "
                f"but config.json calls for {list(parameter.file_shape)}"
            )
    return {parameter: found[name] for name, parameter in expected.items()}


def _check_same(head: Tensor, embedding: Tensor, source: str) -> None:
    """Some tools save a tied matrix under both names."""
    comparable = head.shape and (head.shape, head.dtype) == (embedding.shape, embedding.dtype) and head.dtype in DTYPES
    if not comparable or head.read(0, 64).tobytes() != embedding.read(0, 64).tobytes():
        raise CheckpointError(f"{source} has a separate {head.name}, but config.json sets tie_word_embeddings")


def _some(names: Collection[str]) -> str:
    listed = ", ".join(sorted(names)[:3]) + (", ..." if len(names) > 3 else "")
    return f"{len(names)} tensor{'s' * (len(names) > 1)} ({listed})"


def check_fits(config: Config, quantize: Quantize | None, file_dtypes: dict[Parameter, str], source: str) -> None:
    def size(quantize: Quantize | None) -> int:
        return sum(tree_bytes(parameter.stored(config, quantize, dtype)) for parameter, dtype in file_dtypes.items())

    if size(quantize) > (available := available_bytes()):
        advice = "" if quantize == "nvfp4" else f"; with --quantize nvfp4 they take {format_size(size('nvfp4'))}"
        raise CheckpointError(
            f"{source} is too large for the memory: its weights take {format_size(size(quantize))} "
            f"and {format_size(available)} is available{advice}"
        )
