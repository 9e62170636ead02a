"""A sender and a receiver, joined by a slow link on a virtual clock."""

import asyncio
import pickle
import random

import pytest

from serve_ext._core import protocol
from serve_ext._transport import outbox, wire
from serve_ext._transport.receiver import Receiver
from serve_ext._transport.sender import Outgoing, Sender
from testkit.simulation import now, on_virtual_clock

ONE_WAY_S = 0.002


class Replica:
    """Both the link and the replica. A request is (seconds, chunks, outcome)."""

    has_flow_control = False

    def __init__(self, shares_its_loop=False):
        self.receiver, self.bundles = Receiver(shares_its_loop), []
        self.channels, self.groups, self.started = 0, [], []

    async def open(self, channel, bundle, parent):
        self.bundles.append(len(bundle))
        self.channels += 1
        await asyncio.sleep(ONE_WAY_S)
        async for each in self.receiver.serve(self, "router", channel, bundle, parent is None):
            self.groups.append([event for _, event, _ in pickle.loads(each)[0]])
            yield each

    async def read(self, group):
        return await asyncio.sleep(ONE_WAY_S, group)

    async def say(self, verb, *details):
        if verb == protocol.ADD:
            self.bundles.append(len(details[1]))
        await asyncio.sleep(ONE_WAY_S)
        getattr(self.receiver, verb)("router", *details)

    async def handle(self, request, bundled):
        seconds, chunks, outcome = request
        await self.receiver.acknowledge(bundled, outcome != "refused", 0)
        self.started.append(bundled.number)
        for chunk in range(chunks * (outcome != "refused")):
            await asyncio.sleep(seconds / chunks)
            await self.receiver.send_chunk(bundled, chunk)
        if outcome == "error":
            raise KeyError

    def pack(self, value):
        return None if value == 2 else (value, 1)

    def fetch(self, key):
        return self.receiver.fetch(key)

    def ends_the_actor(self, error):
        return False

    def pack_error(self, error):
        return b"KeyError"

    def error_of(self, packed):
        return KeyError()

    def cancellation(self):
        return InterruptedError()


async def call(sender, request, size=1, cancel_after_s=None, parent=None):
    start, reply = now(), sender.new_reply()
    sender.send(reply, Outgoing(lambda: (request, size + 0), parent=parent))
    if cancel_after_s is not None:
        sender.loop.call_later(cancel_after_s, sender.cancel, reply)
    await reply.until(lambda: reply.has_ended)
    return list(reply.values), type(reply.error), now() - start


@pytest.mark.parametrize("seed", range(20))
def test_each_request_gets_its_own_outcome_in_its_own_time(seed):
    chance = random.Random(seed)

    async def one(sender):
        await asyncio.sleep(chance.uniform(0, 0.2))
        seconds, chunks = chance.choice([0, 0.01, 5]), chance.randint(1, 4)
        outcome = chance.choice(["fine", "fine", "error", "refused"])
        cancel_after_s = chance.choice([None, None, 0, 0.003, 0.1]) if seconds == 5 else None
        values, error, took_s = await call(sender, (seconds, chunks, outcome), 1, cancel_after_s)
        if cancel_after_s is not None and outcome != "refused":
            assert (values, error, took_s < 0.2) == ([], InterruptedError, True)
        elif outcome != "refused":
            assert values == list(range(chunks))
            assert error is (KeyError if outcome == "error" else type(None))
            assert took_s < seconds + 0.05

    async def scenario():
        sender = Sender(replica := Replica(shares_its_loop=seed % 2))
        await asyncio.gather(*(one(sender) for _ in range(300)))
        await asyncio.sleep(1)
        assert max(replica.bundles) > 1
        assert (replica.receiver._running, replica.receiver.owes_answers()) == ({}, False)

    on_virtual_clock(scenario())


def test_a_lone_request_goes_at_once_and_bundles_are_bounded():
    async def scenario():
        sender, request = Sender(replica := Replica()), (0, 1, "fine")
        assert (await call(sender, request))[2] <= 3.5 * ONE_WAY_S
        await asyncio.gather(*(call(sender, request) for _ in range(200)))
        await asyncio.gather(*(call(sender, request, wire.MOST_BYTES // 2) for _ in range(5)))
        return replica.bundles

    assert on_virtual_clock(scenario()) == [1, 128, 72, 2, 2, 1]


def test_only_one_parents_requests_share_a_bundle_and_one_that_cannot_be_built_fails_alone():
    async def scenario():
        sender, request = Sender(replica := Replica()), (0, 1, "fine")
        calls = [call(sender, request, None if n == 4 else 1, parent=n % 2) for n in range(7)]
        return [error for _, error, _ in await asyncio.gather(*calls)], replica.bundles

    fine = type(None)
    assert on_virtual_clock(scenario()) == ([*[fine] * 4, TypeError, fine, fine], [3, 3])


def test_streams_that_began_apart_share_their_messages():
    class InStep(Replica):
        async def handle(self, request, bundled):
            await self.receiver.acknowledge(bundled, True, 0)
            while now() < 2:
                await self.step.wait()
                await self.receiver.send_chunk(bundled, 0)

    async def scenario():
        sender, calls = Sender(replica := InStep()), []
        replica.step = asyncio.Event()
        for _ in range(64):
            calls.append(asyncio.ensure_future(call(sender, None)))
            await asyncio.sleep(0.01)
        while not all(each.done() for each in calls):
            replica.step.set(), replica.step.clear()
            await asyncio.sleep(0.1)
        return {group.count(wire.VALUE) for group in replica.groups}, replica.channels

    assert on_virtual_clock(scenario()) == ({0, 64}, 1)


@pytest.mark.parametrize("step", range(12))
def test_a_bundle_that_crosses_its_channels_end_runs_once(step):
    async def scenario():
        sender = Sender(replica := Replica())
        await call(sender, (0, 1, "fine"))
        await asyncio.sleep(outbox._LINGER_S - step * ONE_WAY_S / 3)
        values, error, _ = await call(sender, (0, 1, "fine"))
        return values, error, len(replica.started)

    assert on_virtual_clock(scenario()) == ([0], type(None), 2)


def test_a_slow_reader_holds_back_its_own_stream_and_no_other():
    class Endless(Replica):
        has_flow_control = True

        def pack(self, value):
            return value, len(value)

        async def handle(self, request, bundled):
            await self.receiver.acknowledge(bundled, True, 0)
            for _ in range(request):
                await self.receiver.send_chunk(bundled, b"x" * (2**15 - wire.EVENT_BYTES))

    async def scenario():
        sender, window = Sender(Endless()), wire.STREAM_WINDOW // 2**15
        sender.send(unread := sender.new_reply(), Outgoing(lambda: (10 * window, 1)))
        values, *_ = await call(sender, 50)
        await asyncio.sleep(5)
        assert (len(values), len(unread.values)) == (50, window)
        sender.tell(protocol.CREDIT, unread.number, 3 * 2**15)
        await asyncio.sleep(5)
        assert len(unread.values) == window + 3

    on_virtual_clock(scenario())


def test_on_a_shared_loop_an_answer_leaves_before_the_next_handler_starts():
    class Blocking(Replica):
        async def handle(self, request, bundled):
            await self.receiver.acknowledge(bundled, True, 0)
            self.started.append(sum(group.count(wire.VALUE) for group in self.groups))
            self.receiver.answer(bundled, 0)

    async def scenario():
        sender = Sender(replica := Blocking(shares_its_loop=True))
        await asyncio.gather(*(call(sender, None) for _ in range(20)))
        return replica.started

    assert on_virtual_clock(scenario()) == list(range(20))


def test_answers_count_as_held_up_only_by_lasting_delays_that_their_number_does_not_explain():
    promptness = outbox.Promptness()
    for events, waited_s in [(256, 0.1)] * 5 + [(2, 0.01)] * 5 + [(16, 0.1)] * 2:
        promptness.left(events, waited_s)
        assert not promptness.is_held_up
    promptness.left(16, 0.1)
    assert promptness.is_held_up
    promptness.left(16, 0.001)
    assert not promptness.is_held_up


def test_a_stream_that_is_faster_than_its_router_does_not_delay_its_neighbours():
    class Flooding(Replica):
        def pack(self, value):
            return value, len(value)

        async def handle(self, request, bundled):
            await self.receiver.acknowledge(bundled, True, 0)
            for _ in range(1 if request == "quiet" else 3000):
                await self.receiver.send_chunk(bundled, bytes(1 if request == "quiet" else 50_000))

        async def open(self, channel, bundle, parent):
            """As Ray's stream does, it takes each group at once, however slowly they are read."""

            async def pump():
                async for each in self.receiver.serve(self, "router", channel, bundle, True):
                    sent.put_nowait(each)

            sent = asyncio.Queue()
            self.pumping = asyncio.ensure_future(pump())
            while True:
                yield await sent.get()

    async def scenario():
        sender = Sender(Flooding())
        sender.send(flood := sender.new_reply(), Outgoing.of("flood", 1))
        flood.discard_values()
        await asyncio.sleep(0.5)
        sender.send(quiet := sender.new_reply(), Outgoing.of("quiet", 1))
        start = now()
        await quiet.until(quiet.is_readable)
        return now() - start, flood.has_ended

    waited_s, has_ended = on_virtual_clock(scenario())
    assert (waited_s < 0.1, has_ended) == (True, False)
