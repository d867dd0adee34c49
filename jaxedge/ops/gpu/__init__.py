"""The ops on a GPU: each wrapper puts its twin's arguments into the form that a kernel of `pallas_kernels` takes.

The other ops have no kernel here because XLA fuses them well. `Backend.target` is the name of a `Chip`.
"""

from collections.abc import Callable
from typing import Any

from jaxedge.ops.gpu.attention import attention
from jaxedge.ops.gpu.delta import delta_commit, delta_rule
from jaxedge.ops.gpu.matmul import matmul

KERNELS: dict[str, Callable[..., Any]] = {
    "matmul": matmul,
    "attention": attention,
    "delta_rule": delta_rule,
    "delta_commit": delta_commit,
}
