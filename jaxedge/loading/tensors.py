"""The tensors in a folder's safetensors files.

The library validates each file, but rows are read with plain reads: its memory map would count every page touched
toward the process's peak memory.
"""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors

from jaxedge.errors import CheckpointError
from jaxedge.files import read_json

DTYPES = {"BF16": np.dtype(ml_dtypes.bfloat16), "F16": np.dtype(np.float16), "F32": np.dtype(np.float32)}
MAX_HEADER = 100_000_000  # the format's own limit


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str  # as the file spells it
    shape: tuple[int, ...]
    path: Path = Path()
    offset: int = 0

    def read(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """A run of rows."""
        rows = len(range(self.shape[0])[start:stop])
        dtype, width = DTYPES[self.dtype], math.prod(self.shape[1:])
        values = np.fromfile(self.path, dtype, rows * width, offset=self.offset + start * width * dtype.itemsize)
        if values.size != rows * width:
            raise CheckpointError(f"{self.path} was truncated while {self.name} was being read")
        return values.reshape(rows, *self.shape[1:])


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
            _check_size(path, size, 8 + length)
            header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        _check_size(path, size, 8 + length + max((entry["data_offsets"][1] for entry in header.values()), default=0))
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


def _check_size(path: Path, size: int, needed: int) -> None:
    if size < needed:
        raise CheckpointError(f"{path} is truncated: it has {size:,} bytes and needs {needed:,}; download it again")
