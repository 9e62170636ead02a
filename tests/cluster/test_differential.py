"""A quick sample of the differential suite. `make differential` is the long run."""

import pytest

from testkit.differential import holding
from testkit.differential.cases import draw
from testkit.differential.compare import compare
from tests.cluster.helpers import BEFORE_A_RELEASE

WAVES = 3


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(0, marks=[pytest.mark.smoke, pytest.mark.core]),
        7,
        pytest.param(8, marks=BEFORE_A_RELEASE),
    ],
)
def test_generated_apps_mean_the_same_with_the_import(cluster, seed):
    report = compare(cluster, seed, WAVES)
    assert not report.differences, "\n".join(report.differences)
    if draw(seed, WAVES)[0].bundle:
        assert report.bundled > report.requests / 3


@pytest.mark.parametrize(
    "way",
    [
        "a dependency",
        *(pytest.param(way, marks=BEFORE_A_RELEASE) for way in ("a local", "a block before")),
    ],
)
def test_a_handler_that_holds_a_bounded_resource_stays_right_under_load(cluster, way, tmp_path):
    assert holding.differences(cluster, holding.draw(0, way), tmp_path) == []
