"""Writes a checkpoint beside its place, and moves it there only when it is whole."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from jaxedge.errors import JaxedgeError


def check_destination(out: Path, source: str, overwrite: bool) -> None:
    """--overwrite replaces only a model, so that a slip cannot delete a folder of other things."""
    here, there = (Path(os.path.realpath(os.path.expanduser(path))) for path in (out, source))
    try:
        if not here.exists() or (here.is_dir() and not any(here.iterdir())):
            return
        if there.is_relative_to(here) and there.exists():
            raise JaxedgeError(f"{out} holds the model that is being read; write to another place")
        if not overwrite:
            raise JaxedgeError(f"{out} exists; add --overwrite to replace it")
        if here.is_dir():
            is_model = (here / "config.json").exists() and any([*here.glob("*.safetensors"), *here.glob("weights/*")])
        else:
            with here.open("rb") as file:
                is_model = file.read(4) == b"GGUF"
    except OSError as error:
        raise JaxedgeError(f"cannot write to {out}: {error.strerror}") from error
    if not is_model:
        raise JaxedgeError(f"{out} is not a model, so --overwrite does not replace it")


@contextlib.contextmanager
def staged(out: Path, source: str, overwrite: bool) -> Iterator[Path]:
    """Gives a path that does not exist yet. A killed process leaves a hidden `.partial` folder, and `out` as it was."""
    check_destination(out, source, overwrite)
    place = Path(os.path.realpath(out))
    try:
        place.parent.mkdir(parents=True, exist_ok=True)
        stage = Path(tempfile.mkdtemp(".partial", f".{place.name[:100]}.", place.parent))
        try:
            yield (new := stage / "new")
            _flush(new)
            check_destination(out, source, overwrite)  # hours may have passed
            _swap(new, place, stage / "old")
        finally:
            shutil.rmtree(stage, ignore_errors=True)
    except OSError as error:
        raise JaxedgeError(f"cannot write to {out}: {error.strerror or error}") from error


def _swap(new: Path, place: Path, old: Path) -> None:
    if place.exists() and (place.is_dir() or new.is_dir()):  # a rename replaces only a file with a file
        place.rename(old)
    try:
        new.replace(place)
    except BaseException:
        if old.exists():
            old.rename(place)
        raise


def _flush(path: Path) -> None:
    for each in [path, *path.rglob("*")]:
        descriptor = os.open(each, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
