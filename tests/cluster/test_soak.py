import pytest

from benchmarks.soak import soak
from tests.cluster.helpers import needs_proxy_router


@needs_proxy_router
@pytest.mark.timeout(600)
def test_one_round_of_the_soak(cluster):
    assert soak(cluster, rounds=1) == []
