"""Reads config.json and generation_config.json. A setting whose maths is not implemented is refused."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxedge.engine.request import Sampling
from jaxedge.errors import CheckpointError, RequestError
from jaxedge.files import read_json
from jaxedge.model.config import Config, DeltaNetConfig, LayerType
from jaxedge.model.rotary import Rotary

MAX_LAYERS = 1024
MAX_SIZE = 2**31 - 1

_FAMILIES = {"qwen3_5": "qwen", "qwen3_5_text": "qwen", "llama": "llama"}
_ONLY = {  # settings with just one supported meaning
    "hidden_act": ("silu", "swish"),
    "output_gate_type": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "attn_output_gate": (True,),
    "rope_interleaved": (False,),
    "sliding_window": (),
}


@dataclass(frozen=True)
class _Fields:
    """A JSON object whose values are checked as they are read. A null counts as absent."""

    path: Path
    values: dict[str, Any]

    def get(self, name: str, default: Any = None) -> Any:
        value = self.values.get(name)
        return default if value is None else value

    def fault(self, name: str, wanted: str) -> CheckpointError:
        found = "is missing" if self.get(name) is None else f"is {self.get(name)!r:.80}"
        return CheckpointError(f"{self.path}: {name} must be {wanted}, but {found}")

    def size(self, name: str, default: int | None = None, most: int = MAX_SIZE) -> int:
        value = self.get(name, default)
        if type(value) is not int or not 0 < value <= most:
            raise self.fault(name, f"a whole number from 1 to {most}")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = self.get(name, default)
        if type(value) not in (int, float) or not 0 < value < 1e30:
            raise self.fault(name, "a positive number")
        return float(value)

    def flag(self, name: str, default: bool) -> bool:
        if not isinstance(value := self.get(name, default), bool):
            raise self.fault(name, "true or false")
        return value

    def merged(self, name: str) -> "_Fields":
        """These fields, overridden by those of a nested object."""
        if not isinstance(inner := self.get(name, {}), dict):
            raise self.fault(name, "an object")
        return _Fields(self.path, self.values | {key: value for key, value in inner.items() if value is not None})

    def ratio(self, name: str, divisor_name: str) -> None:
        if self.size(name) % self.size(divisor_name, self.size(name)):
            raise self.fault(name, f"a multiple of {divisor_name} ({self.get(divisor_name)})")


def _read(path: Path) -> _Fields:
    return _Fields(path, read_json(path)).merged("text_config")


def read_config(folder: Path) -> Config:
    """The architecture, set to run on the XLA twins in float32."""
    return read_config_file(folder / "config.json")


def read_config_file(path: Path) -> Config:
    fields = _read(path)
    model_type = fields.get("model_type")
    if not isinstance(model_type, str) or model_type not in _FAMILIES:
        raise CheckpointError(
            f"{fields.path}: unknown architecture {model_type!r}. jaxedge runs the dense Qwen3.5, 3.6 and 3.8 models "
            "(model_type 'qwen3_5') and the Llama family ('llama')"
        )
    for name, allowed in _ONLY.items():
        if fields.get(name) not in (None, *allowed):
            raise fields.fault(name, " or ".join([*map(repr, allowed), "absent"]))
    qwen = _FAMILIES[model_type] == "qwen"
    hidden, heads = fields.size("hidden_size"), fields.size("num_attention_heads")
    fields.ratio("num_attention_heads", "num_key_value_heads")
    head_dim = fields.size("head_dim", None if qwen else hidden // heads)
    layer_types = _layer_types(fields, qwen)
    rotary = _rotary(fields, head_dim, qwen)
    stretched = int(rotary.original_positions * rotary.factor) if rotary.scaling == "yarn" else 0
    return Config(
        vocab_size=fields.size("vocab_size"),
        hidden_size=hidden,
        intermediate_size=fields.size("intermediate_size"),
        layer_types=layer_types,
        heads=heads,
        kv_heads=fields.size("num_key_value_heads", heads),
        head_dim=head_dim,
        rotary=rotary,
        delta_net=_delta_net(fields) if "linear_attention" in layer_types else None,
        max_positions=max(fields.size("max_position_embeddings"), min(stretched, MAX_SIZE)),
        norm_eps=fields.number("rms_norm_eps", 1e-6),
        tied_embeddings=fields.flag("tie_word_embeddings", False),
        attention_gate=qwen,
        qk_norm=qwen,
        zero_centred_norms=qwen,
        mtp=fields.get("mtp_num_hidden_layers") == 1 and not fields.flag("mtp_use_dedicated_embeddings", False),
    )


def _layer_types(fields: _Fields, qwen: bool) -> tuple[LayerType, ...]:
    count = fields.size("num_hidden_layers", most=MAX_LAYERS)
    interval = fields.size("full_attention_interval", 4) if qwen else 1
    regular = ["linear_attention" if (i + 1) % interval else "full_attention" for i in range(count)]
    kinds = ("full_attention", "linear_attention") if qwen else ("full_attention",)
    types = fields.get("layer_types", regular)
    if not isinstance(types, list) or len(types) != count or any(kind not in kinds for kind in types):
        raise fields.fault("layer_types", f"a list of {count} (num_hidden_layers) of {' or '.join(kinds)}")
    return tuple(types)


def _delta_net(fields: _Fields) -> DeltaNetConfig:
    fields.ratio("linear_num_value_heads", "linear_num_key_heads")
    if fields.size("linear_conv_kernel_dim", most=64) < 2:
        raise fields.fault("linear_conv_kernel_dim", "at least 2")
    return DeltaNetConfig(
        key_heads=fields.size("linear_num_key_heads"),
        value_heads=fields.size("linear_num_value_heads"),
        key_dim=fields.size("linear_key_head_dim"),
        value_dim=fields.size("linear_value_head_dim"),
        conv_taps=fields.size("linear_conv_kernel_dim"),
    )


def _rotary(fields: _Fields, head_dim: int, qwen: bool) -> Rotary:
    rope = fields.merged("rope_parameters").merged("rope_scaling")  # the second is the older spelling
    dims = int(head_dim * rope.number("partial_rotary_factor", 0.25)) if qwen else head_dim
    if dims % 2 or not 0 < dims <= head_dim:
        raise CheckpointError(f"{fields.path}: head_dim {head_dim} and partial_rotary_factor rotate {dims} dimensions")
    if (theta := rope.number("rope_theta", None if qwen else 10000.0)) <= 1:
        raise rope.fault("rope_theta", "greater than 1")
    scaling = rope.get("rope_type", rope.get("type", "default"))
    if scaling == "default":
        return Rotary(dims, theta)
    if scaling not in ("linear", "llama3", "yarn"):
        raise CheckpointError(f"{fields.path}: rope_type must be default, linear, llama3 or yarn, not {scaling!r}")
    factor = rope.number("factor")
    original = rope.size("original_max_position_embeddings", rope.size("max_position_embeddings"))
    if scaling == "linear":
        return Rotary(dims, theta, scaling, factor)
    if scaling == "llama3":
        slow, fast = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        if fast <= slow:
            raise rope.fault("high_freq_factor", "greater than low_freq_factor")
        return Rotary(dims, theta, scaling, factor, original, slow, fast)
    if (rope.get("mscale") and rope.get("mscale_all_dim")) or not rope.flag("truncate", True):
        raise CheckpointError(f"{fields.path}: YaRN with mscale, or without truncate, is not supported")
    amplitude = rope.number("attention_factor", 0.1 * math.log(max(factor, 1)) + 1)
    return Rotary(
        dims, theta, scaling, factor, original, rope.number("beta_slow", 1), rope.number("beta_fast", 32), amplitude
    )


def quantization_method(folder: Path) -> str | None:
    """How the checkpoint says that its weights were quantized, if they were."""
    described = _read(folder / "config.json").get("quantization_config")
    return str(described.get("quant_method", "an unnamed method")) if isinstance(described, dict) else None


def read_generation(folder: Path) -> tuple[Sampling, frozenset[int]]:
    """The default sampling, and the stop tokens of both files: Qwen's config.json alone lacks the end of a turn."""
    path = folder / "generation_config.json"
    generation = _read(path) if path.exists() else _Fields(path, {})
    stops = set()
    for fields in (_read(folder / "config.json"), generation):
        ids = fields.get("eos_token_id", [])
        ids = ids if isinstance(ids, list) else [ids]
        if any(type(token) is not int for token in ids):
            raise fields.fault("eos_token_id", "a token id or a list of them")
        stops.update(ids)
    names = ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty")
    values = {name: generation.get(name) for name in names}
    if not generation.flag("do_sample", True):
        values |= dict.fromkeys(("temperature", "top_k", "top_p", "min_p"))
    elif generation.get("do_sample"):
        values["temperature"] = generation.get("temperature", 1.0)
    try:
        return Sampling(**values), frozenset(stops)
    except RequestError as error:
        raise CheckpointError(f"{path}: {error}") from error
