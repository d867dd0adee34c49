"""Writes a Qwen config as a GGUF file of random weights and no vocabulary, which is all that llama-bench needs."""

from pathlib import Path

import gguf
import numpy as np

from jaxedge.errors import JaxedgeError
from jaxedge.loading import plan
from jaxedge.model.config import Config

NAMES = {
    "embed_tokens": "token_embd.weight",
    "lm_head": "output.weight",
    "input_layernorm": "attn_norm.weight",
    "post_attention_layernorm": "post_attention_norm.weight",
    "gate_proj": "ffn_gate.weight",
    "up_proj": "ffn_up.weight",
    "down_proj": "ffn_down.weight",
    "q_proj": "attn_q.weight",
    "k_proj": "attn_k.weight",
    "v_proj": "attn_v.weight",
    "o_proj": "attn_output.weight",
    "q_norm": "attn_q_norm.weight",
    "k_norm": "attn_k_norm.weight",
    "in_proj_qkv": "attn_qkv.weight",
    "in_proj_z": "attn_gate.weight",
    "in_proj_a": "ssm_alpha.weight",
    "in_proj_b": "ssm_beta.weight",
    "conv1d": "ssm_conv1d.weight",
    "A_log": "ssm_a",
    "dt_bias": "ssm_dt.bias",
    "norm": "ssm_norm.weight",
    "out_proj": "ssm_out.weight",
}


def write_random(config: Config, path: Path) -> None:
    net = config.delta_net
    if net is None:
        raise JaxedgeError("the comparison takes a config of Qwen's hybrid architecture")
    writer = gguf.GGUFWriter(path, "qwen35", use_temp_file=True)
    writer.add_block_count(len(config.layer_types))
    writer.add_context_length(config.max_positions)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    writer.add_rope_freq_base(config.rotary.theta)
    writer.add_rope_dimension_count(config.rotary.dims)
    writer.add_rope_dimension_sections([(config.rotary.dims // 2 + 2 - axis) // 3 for axis in range(3)] + [0])
    writer.add_full_attention_interval(config.layer_types.index("full_attention") + 1)
    writer.add_ssm_conv_kernel(net.conv_taps)
    writer.add_ssm_state_size(net.key_dim)
    writer.add_ssm_group_count(net.key_heads)
    writer.add_ssm_time_step_rank(net.value_heads)
    writer.add_ssm_inner_size(net.value_heads * net.value_dim)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)

    rng = np.random.default_rng(0)
    for parameter in plan.parameters(config):
        first, last = parameter.path[0], parameter.path[-1]
        if first.startswith("layers."):
            name = f"blk.{first.removeprefix('layers.')}.{NAMES[last]}"
        else:
            name = "output_norm.weight" if first == "norm" else NAMES[first]
        noise = rng.standard_normal(parameter.shape, np.float32)
        if parameter.is_matrix:
            writer.add_tensor(name, (noise * parameter.shape[1] ** -0.5).astype(np.float16))
        else:
            centre = {"A_log": -1.5, "dt_bias": -4.0, "conv1d": 0.0}.get(last, 1.0)
            writer.add_tensor(name, np.ascontiguousarray((centre + noise / 4).T))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
