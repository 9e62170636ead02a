"""What `serve_ext.gathered` returns. It runs on its caller's event loop."""

import asyncio
import dataclasses
import math
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context, ContextVar, copy_context
from functools import partial
from typing import Any

from serve_ext import _activation, _clock
from serve_ext._core.cost import CostModel
from serve_ext._core.protocol import Intake
from serve_ext._core.request import NO_TERMS, PRIORITIES, asked, current, terms_in_force
from serve_ext._ray import features
from serve_ext._ray.bundles import codec
from serve_ext._ray.handlers import waiting_downstream, weigh_arguments
from serve_ext._ray.request_router.intakes import say_why_not
from serve_ext._ray.request_router.list_sender import UNSENT, ListSender
from serve_ext._ray.router import Router
from serve_ext._ray.stand_ins.assignment import TO_RESOLVE
from serve_ext._ray.timeouts import within
from serve_ext._routing.items import Destination, Item

_PICKLES = ("cloudpickle", "pickle")
# `serve_ext.map` sets this, to hear when an ordinary call has been given a replica.
on_assignment: ContextVar[Callable[[], None] | None] = ContextVar("on_assignment", default=None)
# For each event loop: the items that have come in this turn of it, by their sender.
_arrivals: dict[tuple[asyncio.AbstractEventLoop, ListSender], list[Item]] = {}


class GatheredCall:
    """A handle whose calls are awaited directly, and travel in lists."""

    def __init__(self, handle: Any, remake: Callable[[Any], Any]) -> None:
        """`remake` is the public function that makes one of these, which a pickle may name."""
        self.handle, self._remake = handle, remake
        options = handle.handle_options
        self._method: str = options.method_name
        destination = partial(
            Destination, self._method, options.multiplexed_model_id, options.session_id
        )
        rest = dataclasses.astuple(options)
        self._destinations = [destination(rest, at) for at in range(len(PRIORITIES))]
        # Ray's `AsyncioRouter` and our side of it, from the first call on.
        self._owner: Any = None
        self._router: Router | None = None
        self._sender: ListSender | None = None
        self._cost: CostModel

    def __reduce__(self) -> tuple[Any, ...]:
        return self._remake, (self.handle,)

    def __repr__(self) -> str:
        return f"serve_ext.gathered({self.handle.deployment_name}.{self._method})"

    def options(self, **options: Any) -> Any:
        """The same, with these of a handle's options, such as `multiplexed_model_id`."""
        return self._remake(self.handle.options(**options))

    async def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (sender := self._sender) is None or sender.is_in_doubt:
            if not ((router := self._router) and router.is_settled()):
                await self.connect()
            sender = self._sender = self.sender()
        if sender is None or _needs_resolving(args, kwargs):
            return await self._call_as_usual(args, kwargs)
        request, block, loop = current.get(), asked.get(), asyncio.get_running_loop()
        terms = terms_in_force() if request or block else NO_TERMS
        if sender.admission:
            terms = terms.under(sender.admission, False, _clock.now())
        item = Item(loop.create_future(), self.handle, args, kwargs, copy_context())
        item.group, item.cost = self._destinations[terms.priority], self._cost
        if terms is not NO_TERMS and terms != NO_TERMS:
            item.terms = terms
        if block:
            item.flow = block.flow
        if (arrivals := _arrivals.get((loop, sender))) is None:
            arrivals = _arrivals[loop, sender] = []
            loop.call_soon(_cross, loop, sender, context=Context())
        arrivals.append(item)
        try:
            if request is None and terms.cutoff == math.inf:
                result = await item.future
            else:
                result = await self._wait_for(item)
        except (asyncio.CancelledError, TimeoutError):
            item.future.cancel()
            with suppress(RuntimeError):  # The router's loop has closed.
                sender.loop.call_soon_threadsafe(sender.withdraw, item, context=Context())
            raise
        if item.references is not None:
            return codec.unpack(result) if type(result) is tuple else result
        return await self._call_as_usual(args, kwargs) if result is UNSENT else result

    async def _wait_for(self, item: Item) -> Any:
        weigh_arguments(self.handle, item.args, item.kwargs)
        with waiting_downstream():
            if item.terms.cutoff == math.inf:
                return await item.future
            return await within(item.terms.cutoff, lambda: item.future)

    async def _call_as_usual(self, args: Any, kwargs: Any) -> Any:
        response = self.handle.remote(*args, **kwargs)
        try:
            if assigned := on_assignment.get():
                with waiting_downstream():
                    await response._fetch_future_result_async()
                assigned()
            return await response
        except asyncio.CancelledError:
            response.cancel()
            raise

    async def connect(self) -> None:
        """Wait until the router knows the deployment, as that decides how items travel."""
        if not _activation.is_on(features.LISTS):
            self._say_why_not("the lists of serve_ext are off in the caller's process")
            return
        if not self._owner:
            # This makes the router, if the handle has none yet. Local testing mode has none.
            self.handle = self.handle.options()
            if not (owner := getattr(self.handle._router, "_asyncio_router", None)):
                return
            self._owner = owner
        router = Router.of(self._owner._metrics_manager)
        if not router.is_settled():
            await _on_the_loop(self._owner._event_loop, partial(_settle, self._owner))
        self._router = router

    async def learn_intake(self) -> None:
        await self.connect()
        if (sender := self.sender()) and self._method not in sender.intakes.latest:
            await _on_the_loop(sender.loop, partial(sender.intakes.learn, self._method))

    def intake(self) -> Intake | None:
        """How the replicas take this method's lists, if they are known to."""
        return sender.intakes.latest.get(self._method) if (sender := self.sender()) else None

    def sender(self) -> ListSender | None:
        """What takes this handle's items, or None if they are to be ordinary calls."""
        if not ((router := self._router) and router.is_settled()):
            return None
        options, hooks = self.handle.handle_options, router.hooks
        if not (hooks and (sender := hooks.lists)):
            self._say_why_not(hooks.why_no_lists if hooks else "its app does not import serve_ext")
            return None
        if options.request_serialization not in _PICKLES or (
            options.response_serialization not in _PICKLES
        ):
            self._say_why_not("the handle has a serialization of its own")
            return None
        self._cost = sender.cost_of(self._method)
        return None if sender.intakes.is_refused(self._method) else sender

    def _say_why_not(self, why: str) -> None:
        say_why_not(self.handle.deployment_name, self._method, why)


def _needs_resolving(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether an argument is another call's result, which Ray must wait for."""
    for each in (*args, *kwargs.values()) if kwargs else args:
        if isinstance(each, TO_RESOLVE):
            return True
    return False


def _cross(loop: asyncio.AbstractEventLoop, sender: ListSender) -> None:
    items = _arrivals.pop((loop, sender))
    if sender.loop is loop:
        sender.add(items)
        return
    try:
        sender.loop.call_soon_threadsafe(sender.add, items, context=Context())
    except RuntimeError as error:  # The router's loop has closed.
        for item in items:
            if not item.future.done():
                item.future.set_exception(error)


async def _settle(owner: Any) -> None:
    if owner._deployment_available:
        await owner._request_router_initialized.wait()
    # Reading this attaches our hooks.
    _ = owner.request_router


async def _on_the_loop(loop: asyncio.AbstractEventLoop, work: Callable[[], Any]) -> None:
    """Do that work on the router's loop, within the caller's budget."""

    def start() -> Any:
        if loop is asyncio.get_running_loop():
            return work()
        return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work(), loop))

    cutoff = terms_in_force().cutoff
    await (within(cutoff, start) if cutoff < math.inf else start())
