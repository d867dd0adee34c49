"""The one place where a back end is chosen."""

import functools
import logging

import jax

from jaxedge.errors import JaxedgeError
from jaxedge.ops.backend import Backend
from jaxedge.ops.cpu import library
from pallas_kernels.chips import Chip

log = logging.getLogger(__name__)

NAMES = ("auto", "cpu", "gpu", "xla")


@functools.cache
def select_backend(name: str = "auto") -> Backend:
    """The back end for JAX's default device. "auto" may fall back to the twins; a named one runs or raises."""
    if name not in NAMES:
        raise JaxedgeError(f"the back end must be one of {', '.join(NAMES)}, not {name!r}")
    try:
        backend = Backend() if name == "xla" else _kernels(name, jax.devices()[0])
    except JaxedgeError as error:
        if name != "auto":
            raise
        log.warning("on the slow path, plain XLA: %s", error)
        return Backend()
    log.info("back end: %s", f"{backend.name} kernels for {backend.target}" if backend.target else "plain XLA")
    return backend


def _kernels(name: str, device: jax.Device) -> Backend:
    if name not in ("auto", device.platform):
        raise JaxedgeError(f"the {name} back end cannot run on JAX's default device, a {device.platform}")
    if device.platform == "cpu":
        return Backend("cpu", library.instruction_sets()[0], layout="cpu")
    chip = Chip.of(getattr(device, "compute_capability", ""), getattr(device, "core_count", 0))
    if chip is None:
        raise JaxedgeError(f"there are no kernels for {device.device_kind}")
    require_gpu_kernels()
    from jaxedge.ops.gpu.check import checked

    backend = checked(Backend("gpu", chip.name, layout="gpu"))
    if backend.disabled and name == "gpu":
        raise JaxedgeError(f"these GPU kernels failed their check: {', '.join(sorted(backend.disabled))}")
    return backend


def require_gpu_kernels() -> None:
    """Raises unless `jaxedge.ops.gpu` can be imported."""
    if jax.__version_info__ < (0, 11, 2):
        raise JaxedgeError(
            f"the GPU kernels need Python 3.12 and JAX 0.11.2 or later, and this is JAX {jax.__version__}"
        )
