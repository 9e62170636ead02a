"""The tuner's model of a replica, against results that queueing theory gives."""

import statistics

import pytest

from serve_ext._tune.model import Station, best_settings, highest_rate

SIZES = (1, 2, 4, 8, 12, 16, 32, 64)
NO_WORK = Station({1: 1e-6}, servers=100)


def tuned(cost, within_s, **more):
    function = Station({size: cost(size) for size in SIZES}, **more)
    chosen, rate = best_settings(NO_WORK, {"f": function}, within_s)
    return chosen["f"], rate


def test_one_server_waits_as_pollaczek_and_khinchine_say():
    mean_s = statistics.fmean(Station({1: 0.01}).latencies_s(60, 20_000))
    assert mean_s == pytest.approx(0.01 + 0.6 * 0.01 / (2 * 0.4), rel=0.05)


def test_a_batch_goes_when_it_is_full_or_its_wait_is_over():
    station = Station({1: 0.1, 4: 0.1}, size=4, wait_s=1)
    assert statistics.median(station.latencies_s(0.01, 300)) == pytest.approx(1.1)
    assert station._replace(calls=4).latencies_s(0.001, 5) == pytest.approx([0.1] * 5)


def test_the_best_size_is_at_a_cliff_and_is_one_where_batches_only_cost():
    assert tuned(lambda n: 0.03 + (0.004 if n <= 12 else 0.009) * n, 0.4)[0].size == 12
    assert tuned(lambda n: 0.01 * n**1.2, 0.4)[0].size == 1


def test_the_rate_follows_the_target_the_servers_and_the_calls():
    def rate(within_s=0.3, **more):
        return tuned(lambda n: 0.08 + 0.002 * n, within_s, **more)[1]

    assert rate(0.07) == 0 < rate(0.2) < rate() < rate(servers=2) < 2 * 64 / 0.208
    assert rate(calls=4) < rate() / 4 * 1.05
    assert highest_rate([Station({1: 0.1})], 100) < 10
