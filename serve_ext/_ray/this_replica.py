"""The replica that this process is, if any, and the parts that its config asks for."""

import asyncio
import math
import time
from collections.abc import Callable, Iterable
from typing import Any

import ray
from ray.exceptions import RayError
from ray.serve import context

from serve_ext._core.stats import STATS, Series
from serve_ext._deploy import discovery
from serve_ext._log import contained
from serve_ext._models.host import ModelHost
from serve_ext._ray import app_limits, features, ledger, marker
from serve_ext._ray.profile import Profile
from serve_ext._ray.slots import Slots
from serve_ext._replica.memory import PeakMemory
from serve_ext._replica.meter import LoadGauge, Work
from serve_ext._replica.served import Served
from serve_ext._replica.tenants import TenantMeter
from serve_ext._replica.trials import Trials
from serve_ext._replica.waitlist import Waitlist
from serve_ext._replica.window import Window
from serve_ext._routing.self_ejection import SelfEjector

# These count, order or bound the requests that hold a replica's slots.
_USE_SLOTS = frozenset(
    (features.ROUTER_QUEUE, features.SELF_EJECTION, features.WINDOW, "admission", "autoscaling")
)


class ThisReplica:
    """A part is None where the app or the process does not have its extension."""

    def __init__(self) -> None:
        # Ray's `Replica`. Its context keeps the old config until the user's reconfigure() returns.
        self.ray_replica: Any = None
        self.profile = Profile()
        self.slots: Slots | None = None
        self.waitlist: Waitlist | None = None
        self.gauge: LoadGauge | None = None
        # Only a limit that we sized has a window beneath it.
        self.window: Window | None = None
        self.trials: Trials | None = None
        self.models: ModelHost | None = None
        self.tenants: TenantMeter | None = None
        self.ejector: SelfEjector | None = None
        # Whether some part or option needs to see every request.
        self.follows_each_request = False
        self._ledger_prefix = b""
        # Ray counts the requests once after each admission, for its reply to this one.
        self.replying_to: Served | None = None
        self._request_timeout_s: float | None = None
        self._list_sizes: Series | None = None

    @property
    def name(self) -> str:
        return str(self.ray_replica._deployment_id.name)

    def list_sizes(self) -> Series:
        self._list_sizes = self._list_sizes or STATS.series("serve_ext_list_size")
        return self._list_sizes

    def tenant_meter(self) -> TenantMeter:
        if not self.tenants:
            self.tenants = TenantMeter()
            if self.slots:
                self.slots.charge_by(self.tenants.usage.prices)
        return self.tenants

    def wants_our_queue(self) -> bool:
        """False in a replica of an app that did not import the plugin."""
        config = self.profile.config or getattr(
            context._get_internal_replica_context(), "_deployment_config", None
        )
        in_worker = ray._private.worker.global_worker.mode == ray.WORKER_MODE
        return not in_worker or config is None or marker.is_marked(config, "batching")

    def limit_before_sizing(self) -> int | None:
        """What `max_ongoing_requests` would be on stock Ray, if the plugin has raised it."""
        profile, limit = self.profile, self.profile.note.get("limit", math.inf)
        is_sized = profile.features and profile.config.max_ongoing_requests > limit
        return limit if is_sized and not profile.has_users_limit else None

    def window_for(self, callee: Any) -> Window | None:
        """This replica's window, if that deployment is of this replica's app."""
        return (
            self.window
            if self.window and callee.app_name == self.ray_replica._deployment_id.app_name
            else None
        )

    def configure(
        self, ray_replica: Any, config: Any, work: Callable[[float], Iterable[Work]]
    ) -> None:
        """`work` gives the load of the batched functions, for so many calls in the replica."""
        self.ray_replica = ray_replica
        on = self.profile.follow(self.name, config).features
        if not ("models" in on and self.profile.settings.models.need_our_cache):
            self.models = None
        elif not self.models:
            self.models = ModelHost(self._places(), ray_replica._user_callable_wrapper.event_loop)
        if not on & _USE_SLOTS:
            self.close_parts()
            return
        slots = self.slots = self.slots or Slots(ray_replica)
        if features.ROUTER_QUEUE in on and not self.waitlist:
            self.waitlist = Waitlist(
                # As in every count that routers get, the part that a window has closed is in use.
                ongoing=lambda: slots.held() + ray_replica.max_ongoing_requests - slots.limit(),
                limit=lambda: 0 if ray_replica._quiescing else ray_replica.max_ongoing_requests,
            )
            slots.on_free = self.waitlist.slot_freed
        if "autoscaling" in on and not self.gauge:
            self.gauge = LoadGauge(
                slots.limit,
                slots.held,
                lambda calls: work(calls * ray_replica.max_ongoing_requests),
                ray_replica._user_callable_wrapper.event_loop,
            )
        self._configure_the_window(slots, config)
        admission = self.profile.settings.admission
        self.follows_each_request = bool(self.window or admission.timeout_s or admission.shed)

    def _places(self) -> float | None:
        """How many multiplexed models the replica keeps. None if it is not seen to have any."""
        loaders = discovery.model_loaders(self.ray_replica._user_callable_wrapper._deployment_def)
        return min(loaders.values(), default=None)

    def close(self) -> None:
        """Leave the replica as stock Ray made it. Any thread may call this."""
        self.close_parts()
        self.ray_replica, self.profile, self.models = None, Profile(), None

    def close_parts(self) -> None:
        self._close_the_window()
        ejector, self.ejector = self.ejector, None
        if ejector:
            ejector.stop()
        if self.gauge:
            self.gauge.close()
        if self.slots:
            self.slots.close()
        self.slots = self.waitlist = self.gauge = None

    def _configure_the_window(self, slots: Slots, config: Any) -> None:
        profile, stock_limit = self.profile, self.limit_before_sizing()
        is_unread = app_limits.is_unread(self.name, config)
        has_window = profile.settings.batching.adaptive or is_unread
        if not (stock_limit and has_window and features.WINDOW in profile.features):
            self._close_the_window()
            return
        if not self.window:
            # Our cache makes a load wait for a place. Ray's would unload a model that is in use.
            places = None if self.models else self._places()
            self.window = Window(
                slots, stock_limit, int(places) if places and places < math.inf else None
            )
            slots.limit_to(self.window.size)
            self._asking = asyncio.ensure_future(self._ask_for_the_request_timeout())
        self._follow_the_ledger(config)
        self._bound_the_time(self.window, config)
        # The first release's notes do not say which callees batch.
        followed = profile.note.get("follows", profile.note["calls"])
        self.window.configure(stock_limit if is_unread else config.max_ongoing_requests, followed)

    def _follow_the_ledger(self, config: Any) -> None:
        ray_replica = self.ray_replica
        stored = ledger.StoredLedger(
            ray_replica._deployment_id, ray_replica._version.code_version, config.user_config
        )
        if not (self.trials and self._ledger_prefix == stored.prefix):
            self.end_trials()
            name, self._ledger_prefix = ray_replica._replica_id.to_full_id_str(), stored.prefix
            self.trials = Trials(name, stored, PeakMemory, ledger.free_bytes, time.time)

    def end_trials(self) -> None:
        if self.trials:
            self.trials.end_all()

    def _bound_the_time(self, window: Window, config: Any) -> None:
        timeouts = {
            "request_timeout_s": self._request_timeout_s,
            "graceful_shutdown_timeout_s": config.graceful_shutdown_timeout_s,
            "health_check_timeout_s": config.health_check_timeout_s,
            # It is set to bound the wait, so admitted work may take little longer than on stock.
            "max_queued_requests": None if config.max_queued_requests == -1 else 0,
        }
        window.bound_by(
            {name: seconds for name, seconds in timeouts.items() if seconds is not None}
        )

    async def _ask_for_the_request_timeout(self) -> None:
        controller = self.ray_replica._controller_handle
        try:
            asked = controller.get_http_config.remote(), controller.get_grpc_config.remote()
            proxies = await asyncio.gather(*asked)
        except RayError:
            return  # The controller is restarting. The other bounds still hold.
        with contained("reading the request timeout"):
            timeouts = [each.request_timeout_s or 0 for each in proxies if each]
            self._request_timeout_s = min((s for s in timeouts if s > 0), default=None)
            if self.window:
                self._bound_the_time(self.window, self.profile.config)

    def _close_the_window(self) -> None:
        self.end_trials()
        window, self.window, self.trials = self.window, None, None
        if window and self.slots:
            self.slots.limit_to(None)
            window.close(self.ray_replica.max_ongoing_requests)


here = ThisReplica()
