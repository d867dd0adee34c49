"""Writes a model's folder, in the layout of the Hugging Face hub."""

import json
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors.numpy
from flax import traverse_util

from jaxedge.loading import plan
from jaxedge.loading.sources import SMALL_FILES
from jaxedge.loading.tensors import DTYPES, list_tensors
from jaxedge.model.config import Config

SHARD_BYTES = 2**31


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def copy_small_files(source: Path, out: Path) -> None:
    for pattern in SMALL_FILES:
        for path in source.glob(pattern):
            shutil.copyfile(path, out / path.name)


def write_weights(out: Path, config: Config, trained: Mapping[str, Any], base: Path | None) -> None:
    """The trained parameters in bfloat16, and every other tensor of the base model as it is."""
    shards: list[list[str]] = []
    for shard in _in_shards(_tensors(config, trained, base)):
        safetensors.numpy.save_file(shard, out / f"partial-{len(shards)}", metadata={"format": "pt"})
        shards.append(list(shard))
    count = len(shards)
    files = (
        [f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)] if count > 1 else ["model.safetensors"]
    )
    for number, file in enumerate(files):
        (out / f"partial-{number}").replace(out / file)
        shutil.copymode(out / "config.json", out / file)  # safetensors writes private files
    if count > 1:
        homes = {name: file for names, file in zip(shards, files, strict=True) for name in names}
        write_json(out / "model.safetensors.index.json", {"metadata": {}, "weight_map": homes})


def _tensors(config: Config, trained: Mapping[str, Any], base: Path | None) -> Iterator[tuple[str, np.ndarray]]:
    inherited = {plan.short_name(tensor): tensor for tensor in list_tensors(base)} if base else {}
    values = traverse_util.flatten_dict(trained)
    for parameter in plan.parameters(config):
        if parameter.path in values:
            prefix = "" if parameter.path[0] in ("mtp", "lm_head") else "model.language_model."
            old = inherited.pop(parameter.name, None)
            value = np.asarray(values[parameter.path]).astype(ml_dtypes.bfloat16)
            yield old.name if old else prefix + parameter.name, value.T[:, None].copy() if parameter.is_conv else value
    if config.tied_embeddings:
        inherited.pop("lm_head.weight", None)
    yield from ((t.name, t.read()) for t in inherited.values() if t.shape and t.dtype in DTYPES)


def _in_shards(tensors: Iterable[tuple[str, np.ndarray]]) -> Iterator[dict[str, np.ndarray]]:
    shard: dict[str, np.ndarray] = {}
    for name, value in tensors:
        if shard and value.nbytes + sum(held.nbytes for held in shard.values()) > SHARD_BYTES:
            yield shard
            shard = {}
        shard[name] = value
    yield shard
