"""From a folder, a GGUF file, a hub id or the name "pico" to a path."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path

from jaxedge.errors import CheckpointError, HubError
from jaxedge.loading import orbax

SMALL_FILES = ["config.json", "generation_config.json", "tokenizer*.json", "special_tokens_map.json", "chat_template*"]
PASSED_ON = ["*preprocessor_config.json", "LICENSE*"]  # unread, but a converted model keeps them
OTHER_SMALL_FILES = [*PASSED_ON, "hf_quant_config.json", orbax.MANIFEST]
WEIGHT_FILES = ["model*.safetensors", "model.safetensors.index.json"]
_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w./-]+))?")
SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)")

_BUNDLED = {"pico": Path(__file__).parents[1] / "pico"}


def locate(name: str | os.PathLike[str], *, weights: bool = True) -> Path:
    """A model's folder or GGUF file. Without `weights`, a hub folder's small files are the only ones downloaded."""
    name = os.fspath(name)
    # os.path, because pathlib raises for an unknown user or a name that is too long.
    path = Path(os.path.expanduser(name))
    if name and os.path.isdir(path):
        if not (path / "config.json").exists() and (files := sorted(path.glob("*.gguf"))):
            raise CheckpointError(f"{name} has no config.json; name one of its GGUF files, such as {files[0]}")
        return path
    if name in _BUNDLED:
        return _BUNDLED[name]
    if os.path.isfile(path):
        if path.suffix in (".json", ".safetensors", ".bin"):
            raise CheckpointError(f"{name} is a file; name the folder that holds config.json and the safetensors files")
        return path
    if not (hub_id := _HUB_ID.fullmatch(name)):
        raise CheckpointError(f"{name!r} is not a folder, a file, or a hub id such as owner/name or owner/name:Q4_K_M")
    repo, tag = hub_id.groups()
    if tag:
        files = _choose_gguf(repo, _list_files(repo), tag)
        return _download(repo, [glob.escape(str(file)) for file in files], quiet=False) / files[0]
    folder = _download(repo, SMALL_FILES + OTHER_SMALL_FILES, quiet=True)
    if not (folder / "config.json").exists():
        raise CheckpointError(f"{repo} has no config.json. If it holds GGUF files, name one, as in {repo}:Q4_K_M")
    patterns = [f"{orbax.WEIGHTS}/*"] if (folder / orbax.MANIFEST).exists() else WEIGHT_FILES
    return _download(repo, patterns, quiet=False) if weights else folder


def _choose_gguf(repo: str, listed: Iterable[str], tag: str) -> list[Path]:
    """The parts of the model whose name ends in the tag. The shortest name wins, so Q4_K_M is not UD-Q4_K_M."""
    models: dict[str, list[Path]] = {}
    for file in sorted(listed):
        if file.endswith(".gguf") and not re.search(r"mmproj|imatrix\.gguf|(^|/)mtp-", file.lower()):
            models.setdefault(SHARD.sub("", file), []).append(Path(file))
    pattern = re.compile(rf"(^|[-._/]){re.escape(tag.removesuffix('.gguf'))}\.gguf$", re.IGNORECASE)
    if not (matches := [model for model in models if pattern.search(model)]):
        raise CheckpointError(f"{repo} has no GGUF file for {tag!r}; it has {', '.join(models) or 'none'}")
    return models[min(matches, key=lambda model: len(Path(model).name))]


def _list_files(repo: str) -> list[str]:
    import huggingface_hub  # slow to import, and a folder does not need it

    try:
        return huggingface_hub.list_repo_files(repo)
    except Exception as error:  # the hub's or the HTTP client's; what was downloaded before will do
        try:
            folder = Path(huggingface_hub.snapshot_download(repo, allow_patterns=[], local_files_only=True))
        except Exception:
            raise _refusal(repo, error) from error
        return [file.relative_to(folder).as_posix() for file in folder.rglob("*.gguf")]


def _download(repo: str, patterns: list[str], quiet: bool) -> Path:
    from huggingface_hub import snapshot_download, utils

    hidden = quiet and not utils.are_progress_bars_disabled()
    try:
        if hidden:
            utils.disable_progress_bars()
        return Path(snapshot_download(repo, allow_patterns=patterns))
    except Exception as error:  # the hub's, the HTTP client's or the disk's
        raise _refusal(repo, error) from error
    finally:
        if hidden:
            utils.enable_progress_bars()


def _refusal(repo: str, error: Exception) -> HubError:
    reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
    return HubError(f"{repo} is not a folder or a file, and the Hugging Face hub did not provide it: {reason}")
