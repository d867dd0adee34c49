import pytest

from jaxedge.evals.agentic import plots


@pytest.fixture(autouse=True)
def _no_plots(request, monkeypatch):
    """Drawing is most of a short run's time, so only the tests that ask for plots have them."""
    if "with_plots" not in request.fixturenames:
        monkeypatch.setattr(plots, "draw", lambda runs: {})


@pytest.fixture
def with_plots():
    pass
