"""The replica that this process is, if any: its live limit and options, and warnings about them."""

import asyncio
import math
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import ray
from ray.serve import context

from serve_ext import _log
from serve_ext._ray import marker
from serve_ext._ray.stored_options import LastGood
from serve_ext._sizing.adapter import discovery
from serve_ext._sizing.adapter.gate import Gate
from serve_ext._sizing.policy import limits
from serve_ext.extension import contained, is_marked


class _Replica:
    """The live config of the replica that runs in this process."""

    def __init__(self) -> None:
        # The settings holders of the batched functions known to live here.
        self.holders: WeakSet[Any] = WeakSet()
        # Ray's replica context keeps the old config until the user's reconfigure() has returned.
        self._config: Any = None
        self.gate: Gate | None = None
        self._changing = False
        self._options = LastGood()
        self._said: WeakKeyDictionary[Any, str | None] = WeakKeyDictionary()
        self._said_short: set[tuple[str, float]] = set()
        # In local testing mode, many deployments share this process, each with a loop of its own.
        self._local: WeakKeyDictionary[asyncio.AbstractEventLoop, bool | str] = WeakKeyDictionary()

    def config(self) -> Any:
        return self._config or getattr(
            context._get_internal_replica_context(), "_deployment_config", None
        )

    def wants_us(self) -> bool:
        """False in a replica of an app that did not import the plugin."""
        in_worker = ray._private.worker.global_worker.mode == ray.WORKER_MODE
        config = self.config()
        return not in_worker or config is None or is_marked(config, "batching")

    def limit(self) -> float:
        if gate := self.gate:
            return gate.limit()
        config = self.config()
        return config.max_ongoing_requests if config else math.inf

    def stock_limit(self) -> float:
        return self.gate.stock_limit if self.gate else self.limit()

    def adaptive(self, loop: asyncio.AbstractEventLoop) -> bool | str:
        default = self._options.value.batching.adaptive
        return self._local.get(loop, default) if self._local else default

    def has_default_limit(self) -> bool:
        return (config := self.config()) is not None and not marker.has_users_limit(config)

    def check(self, holder: Any) -> None:
        """Warn, once for each change, if the live limit keeps this function's batches short."""
        self.holders.add(holder)
        if not self._changing and (config := self.config()):
            demand = limits.demand_of([discovery.shape_of(holder)])
            message = limits.conflict(self._name(), config.max_ongoing_requests, demand)
            if message and message != self._said.get(holder):
                _log.warn(message)
            self._said[holder] = message

    def short_batch(self, function: str, size: float, ceiling: int) -> None:
        """A batch measured by a batch_size_fn went short because the limit was reached."""
        limit = self.config().max_ongoing_requests
        by_user = marker.has_users_limit(self.config())
        # Beneath the limit, it is the window that ends a batch, and a higher limit would not help.
        if not by_user and self.limit() == limit and (function, limit) not in self._said_short:
            self._said_short.add((function, limit))
            _log.warn(
                f"{self._name()}: max_ongoing_requests={limit} keeps the batches of "
                f"{function} short: one went at a batch_size_fn size of {size:g} out of {ceiling}. "
                "Set max_ongoing_requests to twice the number of requests in a full batch."
            )

    async def start(self, wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        with contained("finding a replica's batched functions"):
            if is_marked(instance, "batching"):
                definition = instance._user_callable_wrapper._deployment_def
                own = discovery.batch_holders(definition)
                # Its imports may have made other deployments' too. Any that it calls come back.
                self.holders = WeakSet(
                    [*own, *(each for each in self.holders if "queue" in vars(each))]
                )
        return await self._change(instance, instance._deployment_config, wrapped, args, kwargs)

    async def reconfigure(self, wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        config = args[0] if args else kwargs["deployment_config"]
        return await self._change(instance, config, wrapped, args, kwargs)

    def start_locally(self, wrapped: Any, instance: Any, args: Any, kwargs: Any) -> None:
        wrapped(*args, **kwargs)
        with contained("reading options in local testing mode"):
            if kwargs.get("local_testing_mode"):
                options = LastGood().update("local", kwargs["deployment_config"])
                self._local[instance._user_code_event_loop] = options.batching.adaptive

    async def _change(
        self, instance: Any, config: Any, wrapped: Any, args: Any, kwargs: Any
    ) -> Any:
        """Judge the settings only after the user's code has had its turn to change them too."""
        if not is_marked(config, "batching"):
            self.close_gate()
            return await wrapped(*args, **kwargs)
        self._config, self._changing = config, True
        with contained("reading a replica's options"):
            self._options.update(self._name(), config)
            self._set_gate(instance, config)
        try:
            result = await wrapped(*args, **kwargs)
        finally:
            self._changing = False
        with contained("checking a replica's limit"):
            for holder in list(self.holders):
                self.check(holder)
        return result

    def _set_gate(self, instance: Any, config: Any) -> None:
        """Only a limit that we sized has a window beneath it."""
        note = marker.read_note(config)
        by_user = marker.has_users_limit(config)
        is_sized = not by_user and config.max_ongoing_requests > note.get("limit", math.inf)
        if not (is_sized and self._options.value.batching.adaptive):
            self.close_gate()
        elif self.gate:
            self.gate.configure(config, note)
        else:
            self.gate = Gate(instance, config, note)

    def close_gate(self) -> None:
        gate, self.gate = self.gate, None
        if gate:
            gate.close()

    @staticmethod
    def _name() -> str:
        return str(context._get_internal_replica_context().deployment)


replica = _Replica()
