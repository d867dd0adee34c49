"""From a folder, a hub id or the name "pico" to a folder."""

import os
import re
from pathlib import Path

from jaxedge.errors import CheckpointError, HubError

SMALL_FILES = ["config.json", "generation_config.json", "tokenizer*.json", "special_tokens_map.json", "chat_template*"]
_WEIGHT_FILES = ["model*.safetensors", "model.safetensors.index.json"]


_BUNDLED = {"pico": Path(__file__).parents[1] / "pico"}


def locate(name: str | os.PathLike[str], *, weights: bool = True) -> Path:
    """The folder that holds a model. Without `weights`, a hub model's small files are the only ones downloaded."""
    name = os.fspath(name)
    # os.path, because pathlib raises for an unknown user or a name that is too long.
    path = Path(os.path.expanduser(name))
    if name and os.path.isdir(path):
        return path
    if name in _BUNDLED:
        return _BUNDLED[name]
    if os.path.isfile(path):
        raise CheckpointError(f"{name} is a file; name the folder that holds config.json and the safetensors files")
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        raise CheckpointError(f"{name!r} is neither a folder nor a hub id of the form owner/name")
    return _download(name, weights)


def _download(name: str, weights: bool) -> Path:
    from huggingface_hub import snapshot_download, utils  # slow to import, and a folder does not need it

    hidden = not weights and not utils.are_progress_bars_disabled()
    try:
        if hidden:
            utils.disable_progress_bars()
        return Path(snapshot_download(name, allow_patterns=SMALL_FILES + (_WEIGHT_FILES if weights else [])))
    except Exception as error:  # the hub's, the HTTP client's or the disk's
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise HubError(f"{name} is not a folder, and the Hugging Face hub did not provide it: {reason}") from error
    finally:
        if hidden:
            utils.enable_progress_bars()
