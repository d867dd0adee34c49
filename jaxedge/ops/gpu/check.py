"""Compares each kernel with its twin on small inputs, before the engine relies on it."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxedge.ops import Backend
from jaxedge.ops.gpu import examples
from jaxedge.ops.gpu.examples import Call, Pass
from pallas_kernels.chips import Chip

log = logging.getLogger(__name__)

# Attention rounds its queries, weights and outputs to 16 bits. The quantizer may break a tie the other way.
TOLERANCE = {"matmul": 2e-3, "expert_matmul": 2e-3, "attention": 2e-2, "delta_rule": 1e-3, "delta_commit": 1e-3}

_ATTENTION, _DELTA = (6, 1, 256), (2, 1, 128)  # Qwen's head sizes

# Each kernel, under its name in `Backend.disabled`, and calls that reach its forms. Later ones build on earlier ones.
CHECKS: dict[str, Callable[[], list[Call]]] = {
    "nvfp4_matmul": lambda: [examples.matmul(rows, 1280, (256, 48), "nvfp4", "16") for rows in (3, 130)],
    "fp8_matmul": lambda: [
        examples.matmul(3, 1280, (256,), "fp8 rows", "16"),
        examples.matmul(130, 512, (256,), "fp8 tiles", "fp8"),
    ],
    "nvfp4_quantizer": lambda: [examples.matmul(16, 384, (128,), "nvfp4", "nvfp4")],  # too odd a K for `tcgen05`
    "tcgen05_matmul": lambda: [examples.matmul(rows, 1280, (256, 48), "nvfp4", "nvfp4") for rows in (3, 130)],
    "expert_matmul": lambda: [
        examples.expert_matmul(1, (6, 2), 640, (256, 48), "nvfp4", "16"),
        examples.expert_matmul(40, (2, 1), 384, (128,), "nvfp4", "16"),
        examples.expert_matmul(2, (3, 1), 384, (128,), "fp8 tiles", "16"),
    ],
    "attention": lambda: [
        examples.attention(Pass.full(1), (300,), _ATTENTION, "fp8"),
        examples.attention(Pass.full(1), (3,), _ATTENTION, "fp8")._replace(options={"skip": 1}),
        examples.attention(Pass.full(16, tree=True), (70,), _ATTENTION, "fp8"),
        examples.attention(Pass.full(80), (70,), _ATTENTION, "bfloat16"),
    ],
    "delta_step": lambda: [examples.delta_rule(Pass.full(1), _DELTA)],
    "delta_chain": lambda: [examples.delta_rule(Pass.full(40), _DELTA)],
    "delta_tree": lambda: [examples.delta_rule(Pass.full(16, tree=True), _DELTA)],
    "delta_commit": lambda: [examples.delta_commit(1, [0], _DELTA), examples.delta_commit(40, [0, 3, 9, 38], _DELTA)],
}


def kernel_names(chip: Chip) -> list[str]:
    return [name for name in CHECKS if chip.has_tcgen05 or name != "tcgen05_matmul"]


def checked(backend: Backend) -> Backend:
    """The back end without the kernels that fail to compile or disagree with their twins."""
    for name in kernel_names(Chip.named(backend.target)):
        try:
            check_kernel(name, backend)
        except Exception as error:  # the compilers raise many kinds, and each means the same here
            log.warning("GPU KERNEL %s IS OFF, and a much slower path takes its place: %s", name, describe(error))
            backend = dataclasses.replace(backend, disabled=backend.disabled | {name})
    return backend


def check_kernel(name: str, backend: Backend) -> float:
    """The largest error in a kernel's checks. Raises if that is too large."""
    # Planned for a whole chip, these small calls would give a block too few steps for its pipeline to wrap around.
    small = dataclasses.replace(backend, target=dataclasses.replace(Chip.named(backend.target), cores=2).name)
    return max(require_agreement(call, small) for call in CHECKS[name]())


def require_agreement(call: Call, backend: Backend) -> float:
    """Returns the kernel's relative error against the twin, and raises if that is too large."""
    error = relative_error(call(backend), call(Backend()))
    if not error <= TOLERANCE[call.op.name]:
        raise ArithmeticError(f"it differs from its twin by {error:.2g}")
    return error


def relative_error(actual: Any, expected: Any) -> float:
    """The largest ‖actual - expected‖ / ‖expected‖ over two pytrees' arrays, or NaN if there is one."""
    pairs = jax.tree.leaves(jax.tree.map(lambda *both: np.array(both, np.float64), actual, expected))
    return float(np.max([np.linalg.norm(ours - theirs) / max(np.linalg.norm(theirs), 1e-30) for ours, theirs in pairs]))


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
