"""The one place where a back end is chosen."""

import functools
import logging

import jax

from jaxedge.errors import JaxedgeError
from jaxedge.ops.backend import Backend
from jaxedge.ops.cpu import library

log = logging.getLogger(__name__)

NAMES = ("auto", "cpu", "xla")


@functools.cache
def select_backend(name: str = "auto") -> Backend:
    """The back end for JAX's default device. "auto" may fall back to the twins; one asked for by name runs or raises."""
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
    raise JaxedgeError(f"there are no kernels for {device.device_kind}")
