"""Runs steps in a worker process, and carries on in a new one after a failure.

A faulty kernel can hang, kill its process, or spoil the GPU's context for every later call.
"""

import itertools
import json
import multiprocessing
import os
import time
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from jaxedge.errors import JaxedgeError

Result = dict[str, Any]
# Called in each worker with the results so far, which it keeps up to date, and further arguments.
MakeSteps = Callable[..., Mapping[str, Callable[[], Result]]]

STEP_SHARE = 0.4  # of the whole time, after which a step counts as hung


def supervise(make_steps: MakeSteps, arguments: tuple[Any, ...], out: Path, seconds: float) -> dict[str, Result]:
    """Each step's result, which has "error" if it failed and "skipped" if the time ran out."""
    deadline, context = time.monotonic() + seconds, multiprocessing.get_context("spawn")
    results: dict[str, Result] = {}
    if not os.access(out.parent, os.W_OK) or out.is_dir():
        raise JaxedgeError(f"cannot write {out}")

    def record(name: str, result: Result) -> None:
        if not results and out.is_file():  # time on a GPU is dear, so its results are never overwritten
            out.rename(next(path for n in itertools.count(1) if not (path := out.with_suffix(f".{n}.json")).exists()))
        results[name] = result
        _write(out, results)
        print(f"{name}: {json.dumps({key: value for key, value in result.items() if key != 'traceback'})}", flush=True)

    names: list[str] | None = None
    while names is None or (names and time.monotonic() < deadline):
        receiver, sender = context.Pipe(duplex=False)
        worker = context.Process(target=_work, args=(make_steps, arguments, results, sender))
        worker.start()
        sender.close()
        try:
            listed = _receive(receiver, deadline - time.monotonic())
            if isinstance(listed, dict):
                if names is None:
                    raise JaxedgeError(f"cannot start: {listed['error']}")
                record("restart", listed)
                break
            names = listed
            while names:
                began = time.monotonic()
                result = _receive(receiver, min(seconds * STEP_SHARE, deadline - began))
                if time.monotonic() >= deadline and "error" in result:
                    break
                record(names.pop(0), result | {"seconds": round(time.monotonic() - began, 1)})
                if "error" in result:
                    break
        finally:
            worker.kill()
            worker.join()
    for name in names or ():
        record(name, {"skipped": "there was no time or no worker left"})
    return results


def _receive(receiver: Connection, seconds: float) -> Any:
    try:
        return receiver.recv() if receiver.poll(max(seconds, 0)) else {"error": f"no answer in {seconds:.0f} s"}
    except EOFError:
        return {"error": "the worker died"}


def _work(make_steps: MakeSteps, arguments: tuple[Any, ...], results: dict[str, Result], sender: Connection) -> None:
    """Sends the names of the steps that remain, and then the result of each, up to the first failure."""
    try:
        steps = {name: step for name, step in make_steps(results, *arguments).items() if name not in results}
        sender.send(list(steps))
        for name, step in steps.items():
            results[name] = step()
            sender.send(results[name])
    except Exception as error:
        message = str(error) if isinstance(error, JaxedgeError) else f"{type(error).__name__}: {str(error)[:300]}"
        sender.send({"error": message, "traceback": traceback.format_exc()[-4000:]})


def _write(out: Path, results: dict[str, Result]) -> None:
    try:
        out.write_text(json.dumps(results, indent=1) + "\n")
    except OSError as error:
        raise JaxedgeError(f"cannot write {out}: {error.strerror}") from error
