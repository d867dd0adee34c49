"""What decides a training run's result. It is kept beside the run's checkpoints, so that only the same run resumes."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path

from jaxedge.errors import JaxedgeError
from jaxedge.files import read_json
from jaxedge.loading.sources import SMALL_FILES

VERSION = 1  # of the training folder's format


@dataclass(frozen=True)
class Recipe:
    data: str  # a digest of the transcripts
    config: str  # a digest of the model's config.json
    base: str | None
    head_only: bool
    hold_out: int
    steps: int
    long_steps: int
    batch: int
    window: int
    long_window: int
    learning_rate: float
    seed: int


def claim(out: Path, recipe: Recipe) -> None:
    """Makes `out` this run's folder, unless it holds anything else."""
    path, wanted = out / "training" / "recipe.json", {"version": VERSION, **dataclasses.asdict(recipe)}
    if path.exists() and not any(out.glob("training/steps/[0-9]*/")) and not any(out.glob("*.safetensors")):
        for file in (file for pattern in SMALL_FILES for file in out.glob(pattern)):  # of a run that never got going
            file.unlink()
    elif path.exists():
        found = read_json(path)
        if found.get("version") != VERSION:
            raise JaxedgeError(f"{path} has format version {found.get('version')}, and this jaxedge reads {VERSION}")
        if changed := [f"{name} was {found.get(name)}" for name in wanted if found.get(name) != wanted[name]]:
            raise JaxedgeError(f"{out} holds another run ({', '.join(changed)}); repeat its command or change --out")
        return
    elif out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise JaxedgeError(f"{out} exists and is not a training run's folder; name a new or empty one")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(wanted, indent=2) + "\n")
