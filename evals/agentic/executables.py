"""The replay's inline score: how far two replies agree on the programs that their shell commands run."""

import re
from collections import Counter
from itertools import dropwhile

from .exchange import Json, arguments_of

# MLPerf's list. Any other program, `cd` and `echo` included, does not count.
_FAMILIES = {
    "python": ("python2", "python3", "py"),
    "pip": ("pip3",),
    "cat": ("less", "more"),
    "grep": ("egrep", "fgrep", "rg", "ag"),
    "awk": ("gawk",),
    "find": ("locate",),
    "source": (".",),
    "curl": ("wget",),
    "apt": ("apt-get",),
}
_ALONE = (
    *("pytest", "pylint", "cython", "make", "conda", "head", "tail", "wc", "diff", "sed", "tr", "sort", "uniq", "cut"),
    *("ls", "xargs", "cp", "mv", "rm", "mkdir", "touch", "tee", "which", "alias", "unset", "export", "git"),
    *("true", "false", "timeout", "date", "yum"),
)
_NAMES = {name: name for name in (*_ALONE, *_FAMILIES)} | {"sphinx-build": "sphinx", "sphinx-quickstart": "sphinx"}
_NAMES |= {other: name for name, others in _FAMILIES.items() for other in others}

_QUOTED = re.compile(r"""'[^']*'|`[^`]*`|"(?:[^"\\]|\\.)*+\"""")
_SEPARATOR = re.compile(r"&&|[|;\n]")
_PRELUDE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*=.*|env|time|nice|sudo|exec|command")
_VERSION = re.compile(r"(\.\d+){1,2}$")


def in_command(command: str) -> list[str]:
    found = []
    for piece in _SEPARATOR.split(_QUOTED.sub(" ", command)):
        word = next(dropwhile(_PRELUDE.fullmatch, piece.split()), "")
        found.append(_NAMES.get(_VERSION.sub("", word.rpartition("/")[2].lower())))
    return [name for name in found if name]


def in_message(message: Json) -> Counter[str]:
    found: Counter[str] = Counter()
    for call in message.get("tool_calls") or ():
        arguments = arguments_of(call["function"])
        command = arguments.get("command") or arguments.get("cmd")
        if call["function"].get("name") == "bash" and isinstance(command, str):
            found.update(in_command(command))
    return found


def iou(recorded: Json, generated: Json) -> float | None:
    """Intersection over union, as multisets. A turn whose recorded reply runs nothing has no score."""
    wanted, got = in_message(recorded), in_message(generated)
    return (wanted & got).total() / (wanted | got).total() if wanted else None
