"""Connects one live RequestRouter, of whatever class, to our dispatcher.

Everything is wrapped on the instance: Ray pickles router classes by value, which sheds any patch
on the class. If our code fails, the wrappers come off and the router goes on as stock.
"""

import asyncio
import time
import uuid
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from typing import Any

from serve_ext import _log
from serve_ext._hooks import Wrapper, wrap
from serve_ext._policy.options import DeadlineOptions
from serve_ext._policy.recent import Recent
from serve_ext._policy.replica_view import Stamp
from serve_ext._ray.line import ROUTER_TAG, ReplicaLink
from serve_ext._ray.replay import count_attempt
from serve_ext._ray.router_report import RouterReport
from serve_ext._ray.stored_options import LastGood
from serve_ext._routing.board import Board, Replica
from serve_ext._routing.dispatcher import Dispatcher, Search
from serve_ext._routing.prober import Prober

# In a routing task: that task, the request it is placing, and the search for it.
_searching: ContextVar[tuple[Any, Any, Search] | None] = ContextVar("searching", default=None)
# In a request's task: the send whose acceptance is awaited.
_sending: ContextVar[tuple[Replica, Stamp] | None] = ContextVar("sending", default=None)
_LAST_CHOICE = "_serve_ext_last_choice"
_SPARE_TASK_S = 0.005


def obstacle(router: Any) -> str | None:
    if not router._use_replica_queue_len_cache:
        return "replicas report no load to it (Ray Client)"
    if _defined_by(router, "_select_from_candidate_replicas") != "RequestRouter":
        return "its class replaces Ray's way of probing replicas"
    return None


def _defined_by(router: Any, method: str) -> str:
    # By name: a class that was pickled by value fails `isinstance`.
    return next(cls.__name__ for cls in type(router).__mro__ if method in vars(cls))


def _search() -> Search | None:
    current = _searching.get()
    return current[2] if current and current[0] is asyncio.current_task() else None


class Attachment:
    def __init__(self, router: Any, loop: asyncio.AbstractEventLoop, actor_id: str) -> None:
        self._router = router
        self._loop = loop
        self._name = uuid.uuid4().hex[:12]
        self._waits = Recent()
        self._options = LastGood(
            DeadlineOptions(
                initial_s=router.queue_len_response_deadline_s,
                max_s=router.max_queue_len_response_deadline_s,
            )
        )
        report = RouterReport(router, actor_id, loop.time)
        self._board = Board(loop)
        self._prober = Prober(self._board, report, self._options.value.deadline)
        self._dispatcher = Dispatcher(
            self._board,
            self._prober,
            report,
            fallback_s=router._compute_backoff_s,
            waiting=lambda: router.num_pending_requests,
        )
        self._replicas_changed()

        wrappers: dict[str, Wrapper] = {
            "_backoff": self._backoff,
            "_choose_replica_for_request": self._place,
            "_probe_queue_lens": self._probe,
            "_select_from_candidate_replicas": self._select,
            "choose_replicas": self._next_round,
            "decrement_queue_len_cache": self._after(lambda _: self._board.announce()),
            "on_new_queue_len_info": self._after(self._acknowledged),
            "on_replica_actor_died": self._after(self._died),
            "on_replica_actor_unavailable": self._after(self._unavailable),
            "on_request_completed": self._after(self._completed),
            "on_send_request": self._after(self._sent),
            "update_replicas": self._after(self._replicas_changed),
        }
        if _defined_by(router, "choose_replicas") == "PowerOfTwoChoicesRequestRouter":
            wrappers["apply_locality_routing"] = self._note_pool
            wrappers["apply_multiplex_routing"] = self._note_pool
        with ExitStack() as undo:
            for name, wrapper in wrappers.items():
                undo.callback(wrap(router, name, wrapper))
            self._undo: ExitStack | None = undo.pop_all()

    def configure(self, config: Any) -> None:
        name = self._router._deployment_id.name
        self._prober.options = self._options.update(name, config).deadline

    def detach(self) -> None:
        if undo := self._undo:
            self._undo = None
            undo.close()
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._drop_all)

    def snapshot(self) -> dict[str, Any]:
        deployment = self._router._deployment_id
        return {
            "application": deployment.app_name,
            "deployment": deployment.name,
            "attached": self._undo is not None,
            "deadline": vars(self._prober.options),
            "replicas": len(self._board.replicas),
            "requests": self._waits.count,
            "wait_s": self._waits.mean,
        }

    def _drop_all(self) -> None:
        for key in list(self._board.replicas):
            self._board.drop(key)

    def _fail(self, error: Exception) -> None:
        _log.fault("routing a request", error)
        self.detach()

    def _after(self, action: Callable[..., None]) -> Wrapper:
        def wrapper(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
            result = wrapped(*args, **kwargs)
            try:
                action(*args, **kwargs)
            except Exception as error:
                self._fail(error)
            return result

        return wrapper

    # Placing a request.

    async def _place(self, wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        request = args[0] if args else kwargs["pending_request"]
        start = self._loop.time()
        try:
            vars(request.metadata)[ROUTER_TAG] = self._name
            count_attempt(request.metadata)
            # Ray retries only when the replica refused the request or could not be reached.
            if refuser := self._board.replicas.get(vars(request).get(_LAST_CHOICE)):
                refuser.refused(start)
                self._board.file(refuser)
        except Exception as error:
            self._fail(error)
        chosen = await wrapped(*args, **kwargs)
        vars(request)[_LAST_CHOICE] = chosen.replica_id
        self._waits.add(self._loop.time() - start)
        return chosen

    async def _next_round(self, wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        request = args[1] if len(args) > 1 else kwargs.get("pending_request")
        while True:
            try:
                search = await self._search_for(request)
                await self._dispatcher.pause(search)
            except Exception as error:
                self._fail(error)
                return await wrapped(*args, **kwargs)
            if not self._router.curr_replicas:
                # They went during the pause, and Ray never shows a router an empty list.
                return []
            if "candidate_replicas" in kwargs:
                kwargs = {**kwargs, "candidate_replicas": self._router._replicas_list}
            ranks = await wrapped(*args, **kwargs)
            try:
                offer = (replica.replica_id for rank in ranks for replica in rank)
                if isinstance(ranks, Sequence) and self._dispatcher.passes_over(search, offer):
                    continue
            except Exception as error:
                self._fail(error)
            return ranks

    async def _search_for(self, request: Any) -> Search:
        task, current = asyncio.current_task(), _searching.get()
        if current and current[0] is task and current[1] is request:
            if not current[2].found:
                return current[2]
            if request is None:
                # Ray 2.58 keeps spare tasks finding replicas for no request, without a pause.
                await asyncio.sleep(_SPARE_TASK_S)
        age_s = max(0.0, time.time() - request.created_at) if request else 0.0
        search = Search(since=self._loop.time() - age_s)
        _searching.set((task, request, search))
        return search

    def _note_pool(self, wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        pool = wrapped(*args, **kwargs)
        if search := _search():
            search.pool = pool
        return pool

    async def _select(self, wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        try:
            offer = [replica.replica_id for replica in args[0]]
            search = _search() or Search(since=self._loop.time())
            return self._router.curr_replicas.get(await self._dispatcher.select(search, offer))
        except Exception as error:
            self._fail(error)
        return await wrapped(*args, **kwargs)

    async def _backoff(self, wrapped: Any, _: Any, args: Any, kwargs: Any) -> None:
        # A search waits in `_next_round`, which also covers routers that never ask to back off.
        if not _search():
            await wrapped(*args, **kwargs)

    async def _probe(self, wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        try:
            given = args[0] if args else kwargs["replicas"]
            pairs = [(running, self._board.replicas.get(running.replica_id)) for running in given]
            for _, replica in pairs:
                if replica:
                    self._prober.probe(replica)
            if due := [replica.due for _, replica in pairs if replica and replica.due]:
                await asyncio.wait(due)
            now = self._loop.time()
            return [
                (running, replica.load if replica and replica.known(now) else None)
                for running, replica in pairs
            ]
        except Exception as error:
            self._fail(error)
        return await wrapped(*args, **kwargs)

    # Ray's news about replicas. The parameters bear Ray's names, as it may pass them by keyword.

    def _replicas_changed(self, replicas: Any = None) -> None:
        board, current = self._board, self._router.curr_replicas
        for key in board.replicas.keys() - current.keys():
            board.drop(key)
        for key, running in current.items():
            if replica := board.replicas.get(key):
                replica.limit = running.max_ongoing_requests
                board.file(replica)
            else:
                link = ReplicaLink(running, self._name)
                board.add(Replica(key, running.max_ongoing_requests, link))
        # What a router offers can change too, as when a replica has loaded a model.
        board.announce()

    def _sent(self, replica_id: Hashable) -> None:
        if replica := self._board.replicas.get(replica_id):
            _sending.set((replica, replica.sent(self._loop.time())))
            self._board.file(replica)

    def _acknowledged(self, replica_id: Hashable, num_ongoing_requests: int) -> None:
        if replica := self._board.replicas.get(replica_id):
            sending = _sending.get()
            _sending.set(None)
            stamp = sending[1] if sending and sending[0] is replica else replica.stamp()
            replica.reported(stamp, num_ongoing_requests, self._loop.time())
            self._board.file(replica)

    def _completed(self, replica_id: Hashable, internal_request_id: str = "") -> None:
        if replica := self._board.replicas.get(replica_id):
            replica.completed(self._loop.time())
            self._board.file(replica)

    def _unavailable(self, replica_id: Hashable) -> None:
        if replica := self._board.replicas.get(replica_id):
            replica.unreachable(self._loop.time())
            self._board.file(replica)

    def _died(self, replica_id: Hashable) -> None:
        self._board.drop(replica_id)
