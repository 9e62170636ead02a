"""Ray's real router classes and our real routing, against simulated replicas on a virtual clock."""

import asyncio
from collections import Counter
from collections.abc import Callable, Coroutine
from itertools import count
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import async_solipsism
from ray.serve._private.common import (
    DeploymentHandleSource,
    DeploymentID,
    ReplicaID,
    RequestMetadata,
)
from ray.serve._private.request_router import PowerOfTwoChoicesRequestRouter
from ray.serve._private.request_router.common import PendingRequest

from serve_ext import _clock
from serve_ext._core.protocol import ASK
from serve_ext._core.request import Terms
from serve_ext._core.settings import Settings
from serve_ext._ray.bundles.result import BundledResult
from serve_ext._ray.metadata import routed
from serve_ext._ray.profile import Profile
from serve_ext._ray.request_router.hooks import FEATURES, RequestRouterHooks
from serve_ext._replica.waitlist import Waitlist
from serve_ext._routing.pool import NotUnderstood

DEPLOYMENT = DeploymentID("Model", "app")
_numbers = count()
_NO_QUEUE_BOUND = SimpleNamespace(
    _deployment_config=None, _deployment_id=DEPLOYMENT, num_queued_requests=0
)


def on_virtual_clock(main: Coroutine) -> Any:
    """Like `asyncio.run`, but sleeping takes no time, and waiting for ever raises."""
    global _numbers
    _numbers = count()
    loop = async_solipsism.EventLoop()
    clock = mock.patch.object(_clock, "now", loop.time)
    clock.start()
    try:
        return loop.run_until_complete(main)
    finally:
        while tasks := asyncio.all_tasks(loop):
            for task in tasks:
                task.cancel()
            loop.run_until_complete(asyncio.wait(tasks))
        loop.run_until_complete(loop.shutdown_asyncgens())
        loop.close()
        clock.stop()


def now() -> float:
    return asyncio.get_running_loop().time()


class Way(NamedTuple):
    """Which of its usual events a request gives the router."""

    announced: bool = True
    acknowledged_at_once: bool = True
    completed: bool = True
    is_grpc_stream: bool = False


ACTOR_CALL = Way()
GRPC_CALL = Way(acknowledged_at_once=False)
GRPC_STREAM_LEFT_EARLY = Way(completed=False, is_grpc_stream=True)
# `choose_replica` and `dispatch`.
RESERVATION = Way(announced=False)
WAYS = {
    "actor call": ACTOR_CALL,
    "gRPC call": GRPC_CALL,
    "gRPC stream left early": GRPC_STREAM_LEFT_EARLY,
    "reservation": RESERVATION,
    "completion lost": Way(completed=False),
}


class _ReplicaID(ReplicaID):
    """Ray picks from sets of these. A string's hash would order them anew in each process."""

    def __hash__(self) -> int:
        return int(self.unique_id[1:])


class Replica:
    def __init__(
        self,
        limit: int,
        delay: Callable[[], float] = lambda: 0.001,
        node: str = "here",
        models: tuple[str, ...] = (),
        plugin: bool = True,
    ) -> None:
        self.id = _ReplicaID(f"r{next(_numbers)}", DEPLOYMENT)
        self.limit, self.delay, self.node, self.models = limit, delay, node, set(models)
        self.probe_delay_s = 0.0
        # Given a request's metadata: the error with which it ends at once, if any.
        self.error: Callable[[Any], Exception | None] | None = None
        # Whether a request that fails takes as long as any other.
        self.fails_slowly = False
        self.awake = asyncio.Event()
        self.awake.set()
        self.ongoing = 0
        self.busy_s = 0.0
        self.started: list[Any] = []
        self.waitlist = Waitlist(lambda: self.ongoing, lambda: self.limit) if plugin else None

    async def hop(self) -> None:
        await asyncio.sleep(self.delay())
        await self.awake.wait()

    def answer(self, verb: str, router: str, *details: Any) -> Coroutine:
        """A replica with no multiplexed function has nothing to say of models."""
        return self.waitlist.ask(router, *details) if verb == ASK else asyncio.sleep(0)

    def admit(self, metadata: Any) -> bool:
        router = routed(metadata).router
        if self.ongoing >= self.limit or (self.waitlist and not self.waitlist.admits(router)):
            return False
        self.ongoing += 1
        self.started.append(metadata.request_id)
        return True

    async def work(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
        await self.awake.wait()
        self.busy_s += seconds
        self.ongoing -= 1
        if self.waitlist:
            self.waitlist.slot_freed()
        await self.hop()


class _Running:
    """Stands in for Ray's RunningReplica, for one router."""

    is_cross_language = False

    def __init__(self, replica: Replica, router: "Router") -> None:
        self.replica, self._router = replica, router
        self.replica_id, self.node_id, self.availability_zone = replica.id, replica.node, None
        self.multiplexed_model_ids, self.actor_id = replica.models, bytes(1)
        self._actor_handle = SimpleNamespace(reserve_slot=SimpleNamespace(remote=self._ask))
        self._in_flight = 0

    @property
    def max_ongoing_requests(self) -> int:
        return self.replica.limit

    async def get_queue_len(self, *, deadline_s: float) -> int:
        async def probe() -> int:
            if self.replica.waitlist:
                self.replica.waitlist.probed()
            return self.replica.ongoing

        self._router.deadlines.append(deadline_s)
        return await self._round_trip(probe)

    async def _ask(self, question: tuple, token: str) -> tuple:
        if not self.replica.waitlist:
            raise NotUnderstood
        return await self._round_trip(lambda: self.replica.answer(*question))

    async def _round_trip(self, question: Callable[[], Coroutine]) -> Any:
        self._router.counts["probes"] += 1
        self._in_flight += 1
        self._router.most_in_flight = max(self._router.most_in_flight, self._in_flight)
        try:
            await self.replica.hop()
            answer = await question()
            await asyncio.sleep(self.replica.delay() + self.replica.probe_delay_s)
            return answer
        finally:
            self._in_flight -= 1


class _Result(BundledResult):
    """Of Ray's result, only what tells of its end."""

    def __init__(self, add_done_callback: Callable) -> None:
        self.add_done_callback = add_done_callback

    def __del__(self) -> None:
        pass


class Router:
    """Makes the calls on a RequestRouter that Ray's AsyncioRouter makes."""

    def __init__(
        self,
        replicas: list[Replica],
        plugin: bool = True,
        kind: type = PowerOfTwoChoicesRequestRouter,
        features: frozenset[str] = FEATURES,
        eject: bool | str = "auto",
        **deadline: Any,
    ) -> None:
        self.counts: Counter = Counter()
        self.deadlines: list[float] = []
        self.most_in_flight = 0
        self._running: dict[Replica, _Running] = {}
        self.inner = kind(
            deployment_id=DEPLOYMENT,
            handle_source=DeploymentHandleSource.REPLICA,
            self_node_id="here",
            prefer_local_node_routing=True,
            use_replica_queue_len_cache=True,
            get_curr_time_s=now,
        )
        if plugin:
            loop, profile = asyncio.get_running_loop(), Profile()
            owner = SimpleNamespace(
                _metrics_manager=_NO_QUEUE_BOUND, _event_loop=loop, _self_actor_id=""
            )
            profile.settings = Settings(deadline=deadline, routing={"eject": eject})
            profile.features = features | {"models"}
            self.hooks = RequestRouterHooks(owner, self.inner, features)
            self.hooks.configure(profile)
        self.update(replicas)

    def update(self, replicas: list[Replica]) -> None:
        self._running = {each: self._running.get(each) or _Running(each, self) for each in replicas}
        self.inner.update_replicas(list(self._running.values()))

    async def request(
        self,
        seconds: float,
        name: Any = None,
        model: str = "",
        way: Way = ACTOR_CALL,
        terms: Terms | None = None,
        args: tuple = (),
        session: str = "",
    ) -> Replica:
        inner, number = self.inner, str(next(_numbers))
        metadata = RequestMetadata(name, number, multiplexed_model_id=model, session_id=session)
        metadata.is_streaming, metadata._by_reference = way.is_grpc_stream, not way.is_grpc_stream
        if terms:
            routed(metadata).terms = terms
        pending, is_retry = PendingRequest([*args], {}, metadata), False
        while True:
            replica = (await inner._choose_replica_for_request(pending, is_retry=is_retry)).replica
            if way.announced:
                inner.on_send_request(replica.id)
            # Once sent, a request runs its course whatever its caller does.
            if await asyncio.shield(self._send(replica, metadata, seconds, way)):
                return replica
            is_retry = True

    async def _send(self, replica: Replica, metadata: Any, seconds: float, way: Way) -> bool:
        await replica.hop()
        accepted, ongoing = replica.admit(metadata), replica.ongoing
        error, callbacks = replica.error and replica.error(metadata), []
        seconds = seconds if replica.fails_slowly or not error else 0
        work = asyncio.ensure_future(replica.work(seconds)) if accepted else None
        await (work if work and not way.acknowledged_at_once else replica.hop())
        self.inner.on_new_queue_len_info(replica.id, ongoing)
        self.counts["accepted" if accepted else "rejected"] += 1
        if work and replica.error:
            self.hooks.follow(metadata, _Result(callbacks.append))
        if work:
            await work
        for callback in callbacks:
            callback(error)
        if way.completed if work else way.announced:
            self.inner.on_request_completed(replica.id, metadata.internal_request_id)
        if work and way.completed:
            self.inner.decrement_queue_len_cache(replica.id)
        return accepted

    async def clients(
        self, clients: int, cost: Callable[[], float], seconds: float, way: Way = ACTOR_CALL
    ) -> int:
        """A closed loop. Returns the number of requests served."""
        served = 0

        async def client() -> None:
            nonlocal served
            while True:
                await self.request(cost(), way=way)
                served += 1

        tasks = [asyncio.ensure_future(client()) for _ in range(clients)]
        await asyncio.sleep(seconds)
        for task in tasks:
            task.cancel()
        return served
