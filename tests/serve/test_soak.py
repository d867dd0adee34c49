import pytest

from tests.serve.soak import KINDS, soak


@pytest.mark.slow
def test_a_short_soak():
    tally, memory = soak(300)
    assert tally.keys() == {(kind, True) for kind in KINDS}
    assert memory[-1] < 1.05 * memory[4]
