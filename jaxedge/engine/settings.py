"""How an engine runs a model that is already loaded."""

import numbers
import re
from dataclasses import dataclass
from pathlib import Path

from jaxedge.errors import JaxedgeError


@dataclass(frozen=True)
class Settings:
    ctx: int | None = None  # by default, the smaller of the model's limit and what fits in memory
    reasoning: bool = False  # whether the model thinks when a request does not say
    reuse: bool = True
    cache_memory: int | None = None  # bytes for stored prefixes, beyond the running request's own cache
    cache_dir: Path | None = None
    cache_dir_size: int = 20 * 2**30

    def __post_init__(self) -> None:
        for name in ("reasoning", "reuse"):
            if not isinstance(value := getattr(self, name), bool):
                raise JaxedgeError(f"{name} must be True or False, not {value!r}")
        for name in ("ctx", "cache_memory", "cache_dir_size"):
            if not isinstance(value := getattr(self, name), numbers.Integral | None):
                raise JaxedgeError(f"{name} must be a whole number, not {value!r}")
        if self.ctx is not None and self.ctx < 2:
            raise JaxedgeError(f"the context must hold at least 2 tokens, not {self.ctx}")
        if min(self.cache_memory or 0, self.cache_dir_size) < 0:
            raise JaxedgeError("a cache size cannot be negative")
        if not self.reuse and (self.cache_memory is not None or self.cache_dir is not None):
            raise JaxedgeError("--cache-memory and --cache-dir have no use with --no-reuse")


def parse_size(text: str) -> int:
    """Reads "512M", "1.5 GiB" or "4096". The units are powers of 1,024, however they are spelt."""
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?)\s*(?:([kmgt])i?)?b?", text.strip().lower())
    if not match:
        raise JaxedgeError(f"{text!r} is not a size; write one like 512M or 4G")
    return int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))
