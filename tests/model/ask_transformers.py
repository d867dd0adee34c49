"""Makes tests/data/oracle: tiny checkpoints saved by transformers, and its float32 logits for them and for SmolLM2.

Needs torch and transformers, which the tests do not:  python tests/model/ask_transformers.py
"""

from pathlib import Path

import numpy as np
import torch
import transformers as hf
from safetensors.numpy import save_file

OUT = Path(__file__).parents[1] / "data" / "oracle"
COMMON = {"vocab_size": 503, "max_position_embeddings": 512, "eos_token_id": 492, "bos_token_id": None}
HYBRID = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
MIXTURE = {"num_experts": 6, "num_experts_per_tok": 2, "shared_expert_intermediate_size": 32}
IDS = np.random.default_rng(0).integers(0, 499, 150).tolist()


def qwen(hidden, mlp, heads, delta, rope=None, **more):
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5} | (rope or {})
    names = ("linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim")
    kind, width = (
        (hf.Qwen3_5MoeTextConfig, "moe_intermediate_size")
        if "num_experts" in more
        else (hf.Qwen3_5TextConfig, "intermediate_size")
    )
    return kind(
        **COMMON | HYBRID | dict(zip(names, delta, strict=True)) | more,
        **dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True)),
        hidden_size=hidden,
        **{width: mlp},
        rope_parameters=rope | {"mrope_section": [2, 1, 1], "mrope_interleaved": True},
    )


def llama(rope):
    sizes = {"hidden_size": 24, "intermediate_size": 40, "num_attention_heads": 3, "num_key_value_heads": 1}
    return hf.LlamaConfig(**COMMON, **sizes, num_hidden_layers=2, rope_parameters={"rope_theta": 500.0} | rope)


STRETCH = {"factor": 4.0, "original_max_position_embeddings": 128}
MODELS = {  # the config, and the type that it is saved in
    "tied": (qwen(32, 64, (2, 1, 16), (2, 2, 16, 16), tie_word_embeddings=True), torch.bfloat16),
    "three-to-one": (qwen(32, 32, (6, 1, 16), (2, 6, 8, 16)), torch.bfloat16),
    "ragged": (qwen(27, 45, (6, 2, 20), (1, 3, 10, 7), linear_conv_kernel_dim=3), torch.bfloat16),
    "experts": (qwen(32, 24, (2, 1, 16), (1, 2, 16, 16), **MIXTURE), torch.bfloat16),
    "yarn-float32": (qwen(16, 16, (2, 2, 16), (1, 1, 8, 8), {"rope_type": "yarn"} | STRETCH), torch.float32),
    "llama3-float16": (
        llama({"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | STRETCH),
        torch.float16,
    ),
    "llama-linear": (llama({"rope_type": "linear", "factor": 2.0}), torch.bfloat16),
}


def record(folder, ids, path, columns=1):
    model = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    logits = model(torch.tensor(ids)[None]).logits[0].numpy()
    rows, kept = np.linspace(0, len(ids) - 1, 8).astype(np.int32), np.arange(0, logits.shape[1], columns, np.int32)
    answer = {"ids": np.array(ids, np.int32), "rows": rows, "columns": kept, "logits": logits[rows][:, kept].copy()}
    save_file(answer, path)


@torch.no_grad()
def random_model(config):
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(config)
    for key, tensor in model.named_parameters():  # the initial values would hide a wrong norm or gate
        centre = {"A_log": -1.0, "dt_bias": -1.0}.get(key.split(".")[-1], 0.5 if tensor.ndim == 1 else 0.0)
        tensor.normal_(centre, tensor.shape[-1] ** -0.5 if tensor.ndim > 1 else 0.4)
    return model


@torch.no_grad()
def main():
    for name, (config, dtype) in MODELS.items():
        random_model(config).to(dtype).save_pretrained(OUT / name, max_shard_size="40KB" if name == "ragged" else "1GB")
        record(OUT / name, IDS, OUT / f"{name}.safetensors")
    smol = "HuggingFaceTB/SmolLM2-135M-Instruct"
    text = (
        "<|im_start|>user\nName the planets, nearest first, with one fact each.<|im_end|>\n<|im_start|>assistant\n" * 4
    )
    record(smol, hf.AutoTokenizer.from_pretrained(smol).encode(text), OUT / "SmolLM2-135M.safetensors", columns=41)


if __name__ == "__main__":
    main()
