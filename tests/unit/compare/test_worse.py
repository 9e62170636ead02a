from collections import Counter

import pytest

from serve_ext._compare.runs import Run
from serve_ext._compare.worse import ways


def run(served=1000, latency_s=0.1, failed=0, overdue=0):
    return Run(10, [latency_s] * served, failed, [9] * overdue, "", 1, Counter(), Counter())


@pytest.mark.parametrize(
    ("ours", "says"),
    [
        ([run(served=920, latency_s=0.14)], None),
        ([run(served=800)], "serves 80 requests"),
        ([run(served=800), run()], None),
        ([run(latency_s=0.2)], "p99 is 200 ms"),
        ([run(overdue=20)], "p99 is 9000 ms"),
        ([run(failed=30)], "2.9% of its requests fail"),
    ],
)
def test_worse_is_beyond_stocks_worst_run_in_each_of_ours(ours, says):
    found = ways([run(), run(served=1100, latency_s=0.11)], ours)
    assert [says in each for each in found] == [True] * bool(says)


def test_failures_that_stock_has_too_are_not_ours():
    assert not ways([run(served=90, failed=10)] * 2, [run(served=90, failed=14)])
