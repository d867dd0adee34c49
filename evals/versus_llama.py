"""Prefill and decode at a Qwen model's shape: NVFP4 here against Q4_K_M in llama.cpp, alternating, on the same threads.

python -m evals.versus_llama CONFIG_FOLDER LLAMA_BIN_FOLDER
"""

import dataclasses
import json
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from jaxedge import cli
from jaxedge.engine.generator import Generator
from jaxedge.errors import JaxedgeError
from jaxedge.flags import EngineFlags
from jaxedge.loading import load_random
from jaxedge.model.config import Config
from jaxedge.ops.cpu.library import default_threads

from .bench import SAMPLINGS, measure
from .gguf_shape import write_random

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def compare(
    model: Annotated[str, typer.Argument(help="A folder or hub id with a config.json.")],
    llama: Annotated[Path, typer.Argument(help="The folder with llama-bench and llama-quantize.")],
    gguf: Annotated[Path | None, typer.Option(help="Where to keep the peer's weights between runs.")] = None,
    prompt: int = 512,
    generate: int = 128,
    depth: int = 0,
    rounds: int = 3,
    threads: int = default_threads(),
    instruction_set: Annotated[str | None, typer.Option(help="To match a peer built for an older processor.")] = None,
) -> None:
    """Print the median speeds and their ratios. llama.cpp gets the better of flash attention on and off."""
    flags = EngineFlags(
        ctx=depth + prompt + generate + 1, quantize="nvfp4", no_reuse=True, speculate="off", threads=threads
    )
    loading = flags.prepare()
    if instruction_set is not None:
        loading["backend"] = dataclasses.replace(loading["backend"], target=instruction_set)
    generator = Generator(load_random(model, **loading), flags.settings())
    ours, theirs = [], []
    with tempfile.TemporaryDirectory() as folder:
        gguf = gguf or Path(folder, "peer.gguf")
        if not gguf.exists():
            _make_weights(generator.model.config, llama, Path(folder, "float16.gguf"), gguf)
        for seed in range(rounds):
            options = f"-t {threads} -p {prompt} -n {generate} -d {depth} -fa 0,1 -r 1 -o json".split()
            results = json.loads(_run(llama / "llama-bench", "-m", gguf, *options))
            theirs.append([max(result["avg_ts"] for result in results if result[key]) for key in ("n_prompt", "n_gen")])
            ours.append(measure(generator, depth, prompt, generate, SAMPLINGS["greedy"], seed))
    for index, work in enumerate(("prefill", "decode")):
        here, peer = (sorted(speeds[index] for speeds in side) for side in (ours, theirs))
        ratio = statistics.median(here) / statistics.median(peer)
        print(f"{work:8} jaxedge {_spread(here)}   llama.cpp {_spread(peer)} tokens/s   ratio {ratio:.2f}")


def _spread(speeds: list[float]) -> str:
    return f"{statistics.median(speeds):.1f} ({speeds[0]:.1f} to {speeds[-1]:.1f})"


def _make_weights(config: Config, llama: Path, plain: Path, quantized: Path) -> None:
    write_random(config, plain)
    _run(llama / "llama-quantize", plain, quantized, "Q4_K_M")


def _run(*command: str | Path) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except OSError as error:
        raise JaxedgeError(f"cannot run {command[0]}: {error.strerror}") from error
    except subprocess.CalledProcessError as error:
        raise JaxedgeError(f"{command[0]} failed: {error.stderr[-500:]}") from error


if __name__ == "__main__":
    cli.run(app)
