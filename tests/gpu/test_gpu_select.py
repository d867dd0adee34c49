"""Which back end a GPU gets. This runs on every version of JAX."""

import dataclasses
import logging
from types import SimpleNamespace

import jax
import pytest

from jaxedge import JaxedgeError
from jaxedge.ops import Backend
from jaxedge.ops.select import select_backend

select = select_backend.__wrapped__  # without its cache


def pretend(monkeypatch, platform, kind, **details):
    monkeypatch.setattr(jax, "devices", lambda: [SimpleNamespace(platform=platform, device_kind=kind, **details)])


@pytest.mark.parametrize(
    ("platform", "kind", "details"), [("gpu", "RTX 4090", {"compute_capability": "8.9"}), ("tpu", "TPU v5", {})]
)
def test_other_devices_take_the_twins(monkeypatch, caplog, platform, kind, details):
    pretend(monkeypatch, platform, kind, **details)
    with caplog.at_level(logging.WARNING):
        assert select() == Backend()
    assert f"no kernels for {kind}" in caplog.text
    with pytest.raises(JaxedgeError):
        select("gpu")


def test_an_old_jax_is_told_what_it_needs(monkeypatch, caplog):
    pretend(monkeypatch, "gpu", "H100", compute_capability="9.0", core_count=132)
    monkeypatch.setattr(jax, "__version_info__", min(jax.__version_info__, (0, 10, 2)))
    with caplog.at_level(logging.WARNING):
        assert select() == Backend()
    assert "need Python 3.12" in caplog.text


@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the GPU kernels need JAX 0.11.2")
def test_a_known_gpu_gets_the_kernels_that_pass_their_check(monkeypatch):
    pretend(monkeypatch, "gpu", "H100 PCIe", compute_capability="9.0", core_count=114)
    failed = frozenset({"attention"})
    monkeypatch.setattr("jaxedge.ops.gpu.check.checked", lambda backend: dataclasses.replace(backend, disabled=failed))
    assert select() == Backend("gpu", "h100:114", layout="gpu", disabled=failed)
    with pytest.raises(JaxedgeError, match="failed their check: attention"):
        select("gpu")
