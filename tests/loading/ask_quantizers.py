"""Makes tests/data/quantized: tiny checkpoints written by nvidia-modelopt and by compressed-tensors.

Each comes with transformers' float32 logits for its twin, whose weights are decoded by the same tool.
Needs torch, transformers, accelerate and those two packages:  python tests/loading/ask_quantizers.py
"""

import copy
import shutil
import sys
from pathlib import Path

import compressed_tensors.quantization as ct
import modelopt.torch.quantization as mtq
import torch
import transformers as hf
from compressed_tensors import ModelCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor
from safetensors.torch import load_file, save_file

sys.path.insert(0, str(Path(__file__).parents[1] / "model"))
from ask_transformers import IDS, MIXTURE, qwen, random_model, record

OUT = Path(__file__).parents[1] / "data" / "quantized"
TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
DENSE = qwen(32, 48, (2, 1, 16), (1, 2, 16, 16), **TWO_LAYERS)
WIDE = qwen(32, 256, (2, 1, 16), (1, 2, 16, 16), **TWO_LAYERS)
EXPERTS = qwen(32, 16, (2, 1, 16), (1, 2, 16, 16), **TWO_LAYERS, **MIXTURE)

FP4 = {"num_bits": (2, 1), "block_sizes": {-1: 16, "type": "dynamic", "scale_bits": (4, 3)}}
FP8 = {"num_bits": (4, 3), "axis": None}


def recipe(base, *rules):
    extra = [{"quantizer_name": name, "cfg": cfg, "enable": True} for name, cfg in rules]
    return {"algorithm": "max", "quant_cfg": [*base["quant_cfg"], *extra]}


def both(pattern, cfg):
    return [(f"{pattern}{kind}_quantizer", cfg) for kind in ("weight", "input")]


MODELOPT = {
    "modelopt-w4a4": (
        DENSE,
        recipe(
            mtq.NVFP4_DEFAULT_CFG, *both("*lm_head.", FP4), *both("*in_proj_[ab].", FP4), ("*[kv]_bmm_quantizer", FP8)
        ),
    ),
    "modelopt-mixed": (
        DENSE,
        recipe(mtq.W4A16_NVFP4_CFG, *both("*_attn.[qkvo]*_proj.", FP8), *both("*in_proj_[qz]*.", FP8)),
    ),
    "modelopt-experts": (EXPERTS, mtq.NVFP4_DEFAULT_CFG),
}
COMPRESSED = {
    "re:.*(q|k|v|o|out)_proj": "NVFP4",
    "re:.*in_proj_z": "NVFP4A16",
    "re:.*mlp.*_proj": "FP8_BLOCK",
    "lm_head": "FP8_DYNAMIC",
}


def by_modelopt(model, config, folder):
    mtq.quantize(model, copy.deepcopy(config), lambda model: model(torch.tensor(IDS)[None]))
    export_hf_checkpoint(model, export_dir=folder)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(".weight_scale")]:
        codes, scales = tensors[name.removesuffix("_scale")], tensors[name]
        if codes.dtype == torch.uint8:
            packed = NVFP4QTensor(torch.Size((len(codes), 2 * codes.shape[1])), torch.float32, codes)
            values = packed.dequantize(scale=scales, double_scale=tensors[name + "_2"], block_sizes={-1: 16})
        else:
            values = FP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=scales)
        tensors[name.removesuffix("_scale")] = values
    return tensors


def by_compressed_tensors(model, folder):
    """Its own package has no calibration, so the ranges are taken here."""
    groups = {
        f"group_{n}": ct.preset_name_to_scheme(name, [target]) for n, (target, name) in enumerate(COMPRESSED.items())
    }
    kv = ct.QuantizationArgs(num_bits=8, type="float", strategy="tensor")
    ct.apply_quantization_config(model, ct.QuantizationConfig(config_groups=groups, kv_cache_scheme=kv))
    arguments = {}
    for name, module in model.named_modules():
        if hasattr(module, "k_scale"):
            module.k_scale.fill_(2**-5), module.v_scale.fill_(2**-6)
        if not hasattr(module, "weight_scale"):
            continue
        arguments[name], (rows, columns) = module.quantization_scheme.weights, module.weight_scale.shape
        peaks = module.weight.abs().reshape(rows, len(module.weight) // rows, columns, -1).amax((1, 3))
        global_scale = generate_gparam(-peaks.max(), peaks.max()) if hasattr(module, "weight_global_scale") else None
        module.weight_scale.copy_(calculate_qparams(-peaks, peaks, arguments[name], global_scale)[0])
        if global_scale is not None:
            module.weight_global_scale.copy_(global_scale)
        if hasattr(module, "input_global_scale"):
            module.input_global_scale.copy_(generate_gparam(torch.tensor(-8.0), torch.tensor(8.0)))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    tensors = load_file(folder / "model.safetensors")
    for name, args in arguments.items():
        if (codes := tensors.pop(f"{name}.weight_packed", None)) is not None:
            tensors[f"{name}.weight"] = unpack_fp4_from_uint8(codes, len(codes), 2 * codes.shape[1], torch.float32)
        scales = {
            "scale": tensors[f"{name}.weight_scale"].float(),
            "global_scale": tensors.get(f"{name}.weight_global_scale"),
        }
        tensors[f"{name}.weight"] = ct.dequantize(tensors[f"{name}.weight"].float(), args=args, **scales)
    return tensors


def record_twin(name, config, tensors):
    twin = OUT / "twin"
    config.save_pretrained(twin)
    save_file(
        {key: value.float().contiguous() for key, value in tensors.items() if "_scale" not in key},
        twin / "model.safetensors",
    )
    record(twin, IDS, OUT / f"{name}.safetensors", columns=4)
    shutil.rmtree(twin)


@torch.no_grad()
def main():
    for name, (config, rules) in MODELOPT.items():
        config.architectures = [type(hf.AutoModelForCausalLM.from_config(config)).__name__]
        record_twin(name, config, by_modelopt(random_model(copy.deepcopy(config)).bfloat16(), rules, OUT / name))
    name = "compressed-tensors"
    record_twin(name, WIDE, by_compressed_tensors(random_model(copy.deepcopy(WIDE)).bfloat16(), OUT / name))


if __name__ == "__main__":
    main()
