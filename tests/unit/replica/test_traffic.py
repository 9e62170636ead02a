"""What a replica records of its requests."""

import random
from unittest.mock import Mock

import pytest

from serve_ext._core.timeline import CODE, PARTS, Timeline
from serve_ext._replica.served import Served
from serve_ext._replica.traffic import Heartbeat, Traffic


@pytest.fixture
def clock(mocker):
    return mocker.patch("serve_ext._clock.now", return_value=0.0)


@pytest.mark.parametrize("seed", range(5))
def test_overlapping_parts_add_up_to_the_requests_time(seed):
    chance = random.Random(seed)
    spans = [
        (chance.randrange(1, len(PARTS)), *sorted(chance.sample(range(100), 2))) for _ in "abcd"
    ]
    moves = [(a, CODE, part) for part, a, _ in spans] + [(b, part, CODE) for part, _, b in spans]
    timeline = Timeline(0)
    for now, before, after in sorted(moves):
        timeline.move(before, after, now)
    timeline.end(100)
    timeline.move(CODE, 1, 200)
    each_second = [max([CODE] + [p for p, a, b in spans if a <= at < b]) for at in range(100)]
    assert timeline.seconds == [each_second.count(part) for part in range(len(PARTS))]


def serve(traffic, now, seconds, sent=None):
    request = Served()
    request.sent = sent
    timed = traffic.draws(False) and traffic.begin(request, now)
    traffic.ended += 1
    if timed:
        traffic.end(timed, now + seconds)
    return bool(timed)


@pytest.mark.parametrize("rate", [5, 3000])
def test_a_bounded_sample_describes_the_last_ten_seconds(rate, clock):
    traffic, timed = Traffic(Mock(blocked_s=lambda now: 0)), 0
    traffic._chance = random.Random(0).random
    for number in range(30 * rate):
        if number % rate == 0:
            traffic.tick()
        timed += serve(traffic, now := number / rate, 0.5 if now < 15 else 0.1)
        traffic.failed += number % 5 == 0
    clock.return_value = 100
    seen = traffic.describe()
    assert timed < 30 * 130
    assert seen["requests"] / seen["seconds"] == pytest.approx(rate, rel=0.03)
    assert seen["failed"] / seen["requests"] == pytest.approx(0.2, abs=0.02)
    assert (seen["percentiles_s"][98], seen["age_s"]) == pytest.approx((0.1, 70), rel=0.01)


@pytest.mark.parametrize("offset", [-5000, 0, 5000])
def test_the_wait_to_be_read_is_found_whatever_the_senders_clock_reads(offset, clock):
    traffic = Traffic(Mock(blocked_s=lambda now: 0))
    serve(traffic, 1, 0.1, sent=(2, 1 + offset))
    serve(traffic, 3, 0.1, sent=(4, 2 + offset))
    parts = traffic.describe()["parts_s"]
    assert (parts["router"], parts["replica"]) == pytest.approx((3, 0.5), abs=0.001)


def test_a_heartbeat_counts_stalls_and_stops_when_it_is_not_needed(clock):
    loop, is_needed = Mock(), Mock(return_value=True)
    (heartbeat := Heartbeat(loop, is_needed)).start(0)
    beat = loop.call_soon_threadsafe.call_args.args[0]
    for clock.return_value in 0, 0.021, 0.042, 0.562:
        beat()
    assert heartbeat.blocked_s(0.57) == pytest.approx(0.51)
    is_needed.return_value, clock.return_value = False, 0.582
    beat()
    assert (loop.call_later.call_count, heartbeat.blocked_s(99)) == (4, pytest.approx(0.51))
