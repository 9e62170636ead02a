"""A sender and a receiver, joined by a slow link on a virtual clock."""

import asyncio
import random

import pytest

from serve_ext._transport import wire
from serve_ext._transport.receiver import Receiver
from serve_ext._transport.sender import Outgoing, Sender
from testkit.simulation import now, on_virtual_clock

ONE_WAY_S = 0.002


class Replica:
    """Both the link and the replica. A request is (seconds, chunks, outcome)."""

    def __init__(self):
        self.receiver, self.bundles = Receiver(self), []

    async def send(self, bundle, parent):
        self.bundles.append(len(bundle))
        await asyncio.sleep(ONE_WAY_S)
        async for each in self.receiver.serve("router", bundle):
            yield asyncio.ensure_future(asyncio.sleep(ONE_WAY_S, each))

    def cancel(self, numbers):
        asyncio.get_running_loop().call_later(ONE_WAY_S, self.receiver.cancel, "router", numbers)

    async def handle(self, request, bundled):
        seconds, chunks, outcome = request
        yield outcome != "refused", 0
        for chunk in range(chunks * (outcome != "refused")):
            await asyncio.sleep(seconds / chunks)
            yield chunk
        if outcome == "error":
            raise KeyError

    def seal(self, value):
        return value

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
        sender = Sender(replica := Replica())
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
