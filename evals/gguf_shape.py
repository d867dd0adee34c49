"""Writes a Qwen config as a GGUF file of random weights and no vocabulary, which is all that llama-bench needs."""

from pathlib import Path

import gguf
import numpy as np

from jaxedge.errors import JaxedgeError
from jaxedge.loading import plan
from jaxedge.loading.gguf import layout
from jaxedge.loading.gguf.architecture import add_architecture
from jaxedge.model.config import Config


def write_random(config: Config, path: Path) -> None:
    if config.delta_net is None:
        raise JaxedgeError("the comparison takes a config of Qwen's hybrid architecture")
    writer = gguf.GGUFWriter(path, layout.architecture(config), use_temp_file=True)
    add_architecture(writer, config)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)

    rng = np.random.default_rng(0)
    for parameter in plan.parameters(config):
        name, noise = layout.name_of(parameter, config), rng.standard_normal(layout.shape_of(parameter), np.float32)
        if parameter.is_matrix:
            writer.add_tensor(name, (noise * parameter.shape[-1] ** -0.5).astype(np.float16))
        else:
            centre = {"A_log": -1.5, "dt_bias": -4.0, "conv1d": 0.0}.get(parameter.path[-1], 1.0)
            writer.add_tensor(name, centre + noise / 4)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
