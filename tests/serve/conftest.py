import pytest

from tests.chat.scripted import scripted_engine
from tests.serve.harness import serving


@pytest.fixture
def server():
    with serving(scripted_engine) as client:
        yield client
