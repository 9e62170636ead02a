"""Puts our cache behind `@serve.multiplexed`. The models stay in Ray's own wrapper."""

import asyncio
import logging
import math
import time
from collections.abc import Iterator
from typing import Any

from ray.serve import context
from ray.serve.exceptions import RayServeException

from serve_ext import _clock
from serve_ext._batching.call import current_batch
from serve_ext._core.request import current
from serve_ext._core.settings import OptionsError
from serve_ext._core.timeline import LOAD
from serve_ext._deploy import discovery
from serve_ext._hooks import argument
from serve_ext._log import contained
from serve_ext._models.cache import ModelCache
from serve_ext._models.host import ModelHost, Use
from serve_ext._models.loads import Holder
from serve_ext._ray.this_replica import here
from serve_ext._replica.served import Served, being_served
from serve_ext._replica.traffic import spending

# On Ray's wrapper.
_CACHE = "_serve_ext_cache"
# By its task: each batch that has asked for a model.
_batches: dict[asyncio.Task[Any], Holder] = {}


class RaysStore:
    """Ray's `_ModelMultiplexWrapper`, as the `Store` of our cache."""

    def __init__(self, wrapper: Any, host: ModelHost) -> None:
        self.models, self._wrapper, self._host = wrapper.models, wrapper, host
        most = wrapper.max_num_models_per_replica
        self.most_models = most if most > 0 else math.inf

    async def load(self, model: str) -> Any:
        wrapper, began = self._wrapper, time.time()
        receiver = () if wrapper.self_arg is None else (wrapper.self_arg,)
        wrapper.models_load_counter.inc()
        try:
            loaded = await wrapper._func(*receiver, model)
        except Exception as error:
            logging.getLogger("ray.serve").error("Loading the model %r failed: %r", model, error)
            self._host.loads["failed",].add()
            raise
        wrapper.model_load_latency_ms.observe(1000 * (time.time() - began))
        self._host.loads["loaded",].add()
        return loaded

    def keep(self, model: str, loaded: Any) -> None:
        self.models[model] = loaded

    async def unload(self, model: str) -> None:
        if model in self.models:
            self.models.move_to_end(model, last=False)
            await self._wrapper.unload_model_lru()

    def has_unloader(self, model: str) -> bool:
        return hasattr(self.models[model], "__del__")

    def bytes_of(self, model: str, loaded: Any) -> float:
        if isinstance(size := getattr(loaded, "nbytes", None), int | float):
            return size
        if any(kind.__module__ == "torch.nn.modules.module" for kind in type(loaded).__mro__):
            return float(sum(each.nbytes for each in (*loaded.parameters(), *loaded.buffers())))
        raise TypeError(
            f"models.max_bytes needs the size of the model {model!r}, which is a "
            f"{type(loaded).__name__}. Give it a number `nbytes`, or return a torch module."
        )

    def used(self, model: str) -> None:
        self.models.move_to_end(model)

    def changed(self) -> None:
        """Routers without the plugin hear of this through Ray's controller."""
        wrapper = self._wrapper
        wrapper._model_load_tasks = set(vars(wrapper)[_CACHE].loads)
        wrapper._push_multiplexed_replica_info = True
        self._host.changed()

    def error(self, message: str) -> Exception:
        error: Exception = RayServeException(message)
        return error


def load_model(wrapped: Any, wrapper: Any, args: Any, kwargs: Any) -> Any:
    """Ray refuses a bad id itself, and serves a call from any other event loop."""
    if (host := here.models) and asyncio._get_running_loop() is host.users_loop:
        with contained("looking up a model"):
            if isinstance(model := argument(args, kwargs, 0, "model_id"), str) and model:
                if not (cache := vars(wrapper).get(_CACHE)):
                    cache = ModelCache(RaysStore(wrapper, host), here.profile.settings.models)
                    vars(wrapper)[_CACHE] = cache
                    host.caches.append(cache)
                wrapper.get_model_requests_counter.inc()
                return _get(host, cache, model, list(_requests()))
    return wrapped(*args, **kwargs)


async def _get(host: ModelHost, cache: ModelCache, model: str, requests: list[Served]) -> Any:
    uses = [use for request in requests if (use := host.use_of(request))]
    for use in uses:
        use.has_called, use.has_asked = True, use.has_asked or use.model == model
    holder = _holder(uses)
    copies = next((request.copies for request in requests if request.copies), {})
    began = None if cache.is_at_hand(model) else _clock.now()
    try:
        with spending(LOAD):
            return await cache.get(model, holder or (passing := Holder()), copies)
    finally:
        if not holder:
            passing.end()
        if uses:
            host.count(None if began is None else _clock.now() - began)


def _requests() -> Iterator[Served]:
    """The requests that the running code works for."""
    if batch := current_batch.get():
        callers = (call.context.get(current) for call in batch.calls)
        yield from (each for each in callers if type(each) is Served)
    elif request := being_served():
        yield request


def _holder(uses: list[Use]) -> Holder | None:
    """A batch may outlive the requests in it. Code that works for no request holds nothing."""
    if batch := current_batch.get():
        task = batch.task
    elif context._get_serve_batch_request_context():
        # Ray's own queue runs each batch in a task.
        task = asyncio.current_task()
    else:
        return uses[0] if uses else None
    if task and task not in _batches:
        _batches[task] = Holder(on_behalf_of=uses)
        task.add_done_callback(lambda ended: _batches.pop(ended).end())
    return _batches[task] if task else None


async def preload(ray_replica: Any) -> None:
    """Load `models.preload`, before the replica is ready. An error fails its start."""
    if not (here.models and (wanted := here.profile.settings.models.preload)):
        return
    served = ray_replica._user_callable_wrapper
    if why := discovery.why_no_preload(served._deployment_def, len(set(wanted))):
        raise OptionsError(why)
    loader: Any = next(iter(discovery.model_loaders(served._deployment_def)))
    if getattr(type(served.user_callable), loader.__name__, None) is not None:
        loader = getattr(served.user_callable, loader.__name__)

    async def load_all() -> None:
        await asyncio.gather(*map(loader, wanted))

    await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(load_all(), served.event_loop))
