"""The tensors in a folder that `jaxedge convert` wrote with Orbax. docs/checkpoints.md gives the format.

Each array is one uncompressed Zarr chunk, so it is read like any other tensor, with no whole copy in memory.
"""

from pathlib import Path

from jaxedge.errors import CheckpointError
from jaxedge.files import read_json
from jaxedge.loading.fields import Fields
from jaxedge.loading.tensors import DTYPES, Tensor, check_size

VERSION = 1
MANIFEST = "jaxedge.json"
WEIGHTS = "weights"
ZARR_DTYPES = {"bfloat16": "BF16", "<f2": "F16", "<f4": "F32", "|u1": "U8", "float8_e4m3fn": "F8_E4M3"}


def list_tensors(folder: Path) -> list[Tensor]:
    manifest = Fields(folder / MANIFEST, read_json(folder / MANIFEST))
    if (version := manifest.size("format")) > VERSION:
        raise CheckpointError(f"{folder} is in format {version}, and this jaxedge reads up to {VERSION}; upgrade it")
    arrays = sorted(path for path in (folder / WEIGHTS).glob("*/*") if path.is_dir() and "." in path.name)
    if bare := next((path for path in arrays if not (path / ".zarray").exists()), None):
        raise CheckpointError(f"{bare} lacks its .zarray file; copy the model again, with its hidden files")
    return [_read_array(path / ".zarray") for path in arrays]


def _read_array(path: Path) -> Tensor:
    fields = Fields(path, read_json(path))
    shape, dtype = fields.get("shape"), ZARR_DTYPES.get(fields.text("dtype"))
    if not isinstance(shape, list) or not all(type(size) is int and size > 0 for size in shape):
        raise fields.fault("shape", "a list of sizes")
    if dtype is None:
        raise fields.fault("dtype", f"one of {', '.join(ZARR_DTYPES)}")
    for name, wanted in (("chunks", shape), ("order", "C"), ("compressor", None), ("filters", None)):
        if fields.get(name) != wanted:
            raise fields.fault(name, repr(wanted))
    chunk = path.with_name(".".join("0" * min(len(shape), 8)) or "0")
    tensor = Tensor(path.parent.name, dtype, tuple(shape), chunk)
    size, needed = chunk.stat().st_size if chunk.is_file() else 0, tensor.size * DTYPES[dtype].itemsize
    if size != needed and 0 < size < 1024 and chunk.read_bytes().startswith(b"version "):
        raise CheckpointError(f"{chunk} is a Git LFS pointer, not the weights; run `git lfs pull`")
    check_size(chunk, size, needed)
    if size > needed:
        raise CheckpointError(f"{chunk} is corrupt: it has {size:,} bytes and should have {needed:,}")
    return tensor
