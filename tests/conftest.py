from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import jaxedge

DATA = Path(__file__).parent / "data"
SHARED = Path(__file__).parents[2] / "shared"

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def parrot_path():
    return DATA / "parrot"


@pytest.fixture(scope="session")
def parrot(parrot_path):
    return jaxedge.load(parrot_path, exact=True)


@pytest.fixture(scope="session")
def shared():
    """Public data that is kept beside the repository rather than in it."""
    if not SHARED.is_dir():
        pytest.skip("the public data folder is absent")
    return SHARED
