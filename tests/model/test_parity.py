"""The model against transformers. ask_transformers.py recorded the answers."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxedge
from jaxedge.errors import HubError
from tests.conftest import DATA

TINY = ["tied", "three-to-one", "ragged", "experts", "yarn-float32", "llama3-float16", "llama-linear"]


def logits_of(model, ids):
    return np.asarray(jaxedge.forward(model.weights, jaxedge.new_cache(model.config, len(ids)), ids)[0])


def error_against(name, model, maker="oracle"):
    answer = load_file(DATA / maker / f"{name}.safetensors")
    return np.abs(logits_of(model, answer["ids"])[answer["rows"]][:, answer["columns"]] - answer["logits"]).max()


@pytest.mark.parametrize("backend", ["auto", "xla"])
def test_parrot(parrot_path, backend):
    model, golden = (
        jaxedge.load(parrot_path, exact=True, backend=backend),
        load_file(parrot_path / "golden.safetensors"),
    )
    np.testing.assert_allclose(logits_of(model, golden["ids"]), golden["logits"], atol=1e-3, rtol=0)
    np.testing.assert_allclose(logits_of(model, golden["noise_ids"])[-40:], golden["noise_logits"], atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("name", "backend"), [*((name, "auto") for name in TINY), ("ragged", "xla"), ("experts", "xla")]
)
def test_tiny_shapes(tiny_path, name, backend):
    assert error_against(name, jaxedge.load(tiny_path(name), exact=True, backend=backend)) < 1e-3


def test_smollm2():
    try:
        model = jaxedge.load("HuggingFaceTB/SmolLM2-135M-Instruct", exact=True)
    except HubError as error:
        pytest.skip(str(error))
    assert error_against("SmolLM2-135M", model) < 1e-3


@pytest.mark.parametrize(
    ("options", "bound"),
    [
        ({}, 0.01),
        ({"kv_cache": "fp8"}, 0.02),
        ({"quantize": "fp8"}, 0.05),
        ({"quantize": "fp8", "activations": "fp8"}, 0.08),
        ({"quantize": "nvfp4", "kv_cache": "fp8"}, 0.2),
    ],
)
def test_lower_precision_stays_close_and_recites_the_reply(parrot_path, options, bound):
    golden = load_file(parrot_path / "golden.safetensors")
    logits = logits_of(jaxedge.load(parrot_path, **options), golden["ids"])
    assert 1e-4 < np.linalg.norm(logits - golden["logits"]) / np.linalg.norm(golden["logits"]) < bound
    assert logits[19:-1].argmax(axis=1).tolist() == golden["ids"][20:].tolist()
