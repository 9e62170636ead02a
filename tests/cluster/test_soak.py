import pytest

from testkit.soak import soak


@pytest.mark.timeout(600)
@pytest.mark.slow
@pytest.mark.release
def test_one_round_of_the_soak(cluster):
    assert soak(cluster, rounds=1) == []
