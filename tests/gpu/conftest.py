import jax
import pytest

# The kernels cannot be imported on an older JAX. What happens to a GPU there is tested in test_gpu_select.py.
if jax.__version_info__ < (0, 11, 2):
    collect_ignore_glob = ["test_gpu_[!s]*.py"]


@pytest.fixture(autouse=True)
def no_races(capfd):
    """JAX 0.11.2's interpreter only prints a race. Later ones raise."""
    yield
    output = capfd.readouterr()
    assert "RACE DETECTED" not in output.out + output.err, output.out[:4000]
