"""The tensors in a folder's safetensors files. The library validates each file."""

import json
from pathlib import Path

import safetensors

from jaxedge.errors import CheckpointError
from jaxedge.files import read_json
from jaxedge.loading.tensors import Tensor, check_size

MAX_HEADER = 100_000_000  # the format's own limit


def list_tensors(folder: Path) -> list[Tensor]:
    """Reads and checks every header, and no data."""
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").exists():
        files = [folder / "model.safetensors"]
    elif index.exists():
        names = read_json(index).get("weight_map")
        if not isinstance(names, dict) or not all(isinstance(n, str) and Path(n).name == n for n in names.values()):
            raise CheckpointError(f"{index}: weight_map must map tensor names to the names of files beside it")
        files = [folder / name for name in sorted(set(names.values()))]
    else:
        files = sorted(folder.glob("*.safetensors"))
    if not files:
        raise CheckpointError(f"{folder} has no .safetensors file")
    return [tensor for path in files for tensor in _read_header(path)]


def _read_header(path: Path) -> list[Tensor]:
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            prefix = file.read(8)
            length = int.from_bytes(prefix, "little")
            if prefix == b"version ":
                raise CheckpointError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull`")
            if length > MAX_HEADER:
                raise CheckpointError(f"{path} is not a safetensors file")
            check_size(path, size, 8 + length)
            header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        check_size(path, size, 8 + length + max((entry["data_offsets"][1] for entry in header.values()), default=0))
        with safetensors.safe_open(path, "numpy"):
            pass
    except CheckpointError:
        raise
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror or error}") from error
    except (safetensors.SafetensorError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise CheckpointError(f"{path} has a corrupt header: {error}") from error
    return [
        Tensor(name, entry["dtype"], tuple(entry["shape"]), path, 8 + length + entry["data_offsets"][0])
        for name, entry in header.items()
    ]
