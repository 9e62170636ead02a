import asyncio
import pickle
import random
from types import SimpleNamespace

import pytest
from ray.serve._private.common import gRPCStreamingRequest
from ray.serve._private.http_util import MessageQueue
from ray.serve._private.proxy import HTTPProxy, gRPCProxy
from ray.serve.generated.serve_pb2 import UserDefinedMessage

from serve_ext._ray.metadata import routed, served
from serve_ext._ray.proxy import asgi_bytes, mark_session
from serve_ext._routing.replay import KEPT_BYTES, Replay
from tests.unit.helpers import virtual


def part(size, number=0):
    return {"type": "http.request", "body": bytes(size), "number": number}


@pytest.mark.parametrize("seed", range(50))
def test_every_attempt_reads_the_request_in_order_or_is_told_that_it_is_gone(seed):
    chance = random.Random(seed)
    largest = chance.choice([0, 1000, KEPT_BYTES // 8, 2 * KEPT_BYTES])
    replay, sent, seen = Replay(asgi_bytes), [], {1: [], 2: [], 3: []}
    for _ in range(30):
        attempt = chance.choice(list(seen))
        assert replay.is_behind(attempt) == (seen[attempt] != sent)
        sizes = [chance.randint(0, largest) for _ in range(chance.randrange(3))]
        arrived = [part(size, len(sent) + index) for index, size in enumerate(sizes)]
        sent += arrived
        unread = replay.read(attempt, arrived)
        if unread is None:
            assert largest > 1000
        else:
            seen[attempt] += unread
            assert seen[attempt] == sent


@pytest.mark.parametrize("size", [0, KEPT_BYTES])
def test_a_long_request_is_read_whole_but_not_kept(size):
    replay, message = Replay(asgi_bytes), part(size)
    assert all(replay.read(1, [message]) == [message] for _ in range(2000))
    assert replay.read(2, []) is None


class Request:
    """One request in Ray's own proxy code."""

    def __init__(self):
        self.queue = MessageQueue()
        self.proxy = object.__new__(HTTPProxy)
        self.proxy.asgi_receive_queues = {"id": self.queue}

    def fetch(self, attempt):
        metadata = SimpleNamespace(internal_request_id="id", request_id="id", is_grpc_request=False)
        served(metadata).attempt = attempt
        return asyncio.ensure_future(self.proxy.receive_asgi_messages(metadata))


@virtual
async def test_a_fetch_that_the_lost_replica_left_open_steals_nothing():
    request = Request()
    stale, live = request.fetch(1), request.fetch(2)
    await asyncio.sleep(1)
    request.queue.put_nowait(part(5))
    assert (await stale, await live) == ([part(5)], [part(5)])


@virtual
async def test_a_body_too_large_to_keep_gives_the_cause_and_the_remedy():
    request = Request()
    request.queue.put_nowait(part(KEPT_BYTES))
    await request.fetch(1)
    with pytest.raises(RuntimeError, match=r"replica was lost.*256 KiB.*Send the request again"):
        await request.fetch(2)


@virtual
async def test_nothing_is_kept_for_a_stock_app():
    request = Request()
    request.queue.put_nowait(part(5))
    assert await request.fetch(0) == [part(5)]
    assert vars(request.queue).keys() == vars(MessageQueue()).keys()


@virtual
async def test_a_request_that_has_ended_is_still_unknown():
    request = Request()
    request.proxy.asgi_receive_queues.clear()
    with pytest.raises(KeyError):
        await request.fetch(1)


class ClientStream:
    """One gRPC client's stream in Ray's own proxy code."""

    def __init__(self):
        self.sent = asyncio.Queue()
        self.proxy = object.__new__(gRPCProxy)
        self.proxy._streaming_sessions = {"id": (self._messages(), asyncio.Event())}
        session = pickle.dumps(gRPCStreamingRequest("id", "proxy"))
        self.request = SimpleNamespace(
            metadata=SimpleNamespace(is_grpc_request=True), args=[session]
        )

    async def _messages(self):
        while (name := await self.sent.get()) is not None:
            yield UserDefinedMessage(name=name)

    def attempt(self):
        """Starts a replica's reading of the whole stream."""

        async def read(session_id):
            names = []
            while (item := await self.proxy.receive_grpc_messages(session_id))[0]:
                names.append(item[1].name)
            assert not item[2]
            return names

        request = routed(self.request.metadata)
        request.attempt += 1
        mark_session(self.request, request.attempt)
        return asyncio.ensure_future(read(pickle.loads(self.request.args[0]).session_id))


@virtual
async def test_each_attempt_at_a_grpc_client_stream_reads_all_of_it():
    stream, attempts = ClientStream(), []
    for name in ("a", "b", "c", None):
        attempts.append(stream.attempt())
        await asyncio.sleep(1)
        stream.sent.put_nowait(name)
    assert await asyncio.gather(*attempts) == [["a", "b", "c"]] * 4


@virtual
async def test_a_grpc_client_stream_too_large_to_keep_gives_an_error_not_a_part():
    stream = ClientStream()
    for name in ("a" * KEPT_BYTES, "b", None):
        stream.sent.put_nowait(name)
    assert len(await stream.attempt()) == 2
    with pytest.raises(RuntimeError, match="Send the request again"):
        await stream.attempt()
