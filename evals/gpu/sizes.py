"""What `gpu-check` works on: Qwen3.6-27B, or a toy that the interpreter can run."""

import dataclasses
from dataclasses import dataclass

from jaxedge.model.config import Config, DeltaNetConfig
from jaxedge.model.rotary import Rotary

from .timing import Timer

QWEN_27B = Config(
    vocab_size=248320,
    hidden_size=5120,
    intermediate_size=17408,
    layer_types=("linear_attention", "linear_attention", "linear_attention", "full_attention") * 16,
    heads=24,
    kv_heads=4,
    head_dim=256,
    rotary=Rotary(64, 1e7),
    delta_net=DeltaNetConfig(key_heads=16, value_heads=48, key_dim=128, value_dim=128, conv_taps=4),
    max_positions=262144,
    norm_eps=1e-6,
    tied_embeddings=False,
    attention_gate=True,
    qk_norm=True,
    zero_centred_norms=True,
    mtp=True,
)


@dataclass(frozen=True)
class Sizes:
    config: Config
    matmuls: dict[str, tuple[int, tuple[int, ...]]]  # the input's width, and the outputs' that share a launch
    nodes: int  # of a tree
    chunk: int  # tokens of prefill
    depth: int  # tokens before a deep step
    ctx: int
    copy_bytes: int
    timer: Timer


FULL = Sizes(
    QWEN_27B,
    {
        "gate+up": (5120, (17408, 17408)),
        "down": (17408, (5120,)),
        "qkv+z": (5120, (10240, 6144)),
        "q+k+v": (5120, (12288, 1024, 1024)),
        "out": (6144, (5120,)),
        "head": (5120, (248320,)),
    },
    nodes=16,
    chunk=512,
    depth=24576,
    ctx=32768,
    copy_bytes=2**30,
    timer=Timer(),
)

TOY = Sizes(
    dataclasses.replace(
        QWEN_27B,
        vocab_size=128,
        hidden_size=128,
        intermediate_size=128,
        layer_types=("full_attention",),
        heads=2,
        kv_heads=1,
        head_dim=64,
        rotary=Rotary(16, 1e7),
        delta_net=DeltaNetConfig(key_heads=1, value_heads=1, key_dim=32, value_dim=32, conv_taps=4),
    ),
    {"down": (256, (128,))},
    nodes=4,
    chunk=8,
    depth=64,
    ctx=256,
    copy_bytes=2**20,
    timer=Timer(rounds=1, calls=1, cold_bytes=1),
)
