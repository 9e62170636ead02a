"""Puts our queue behind `@serve.batch`, and is the host that gives it Serve's context and limit."""

import asyncio
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from ray import serve
from ray.serve import context
from ray.serve.exceptions import RayServeException

from serve_ext import _activation, _clock, _log
from serve_ext._batching import wrappers
from serve_ext._batching.call import Call, current_batch
from serve_ext._batching.function import BatchedFunction, Host
from serve_ext._batching.need import need_of
from serve_ext._batching.queue import Batcher, BatchQueue
from serve_ext._batching.tuner import LOOKAHEAD, Limits, Tuner
from serve_ext._batching.wrappers import Extras
from serve_ext._core.request import current
from serve_ext._core.settings import FunctionSettings
from serve_ext._core.stats import STATS, AdmissionReport
from serve_ext._deploy import discovery, limits
from serve_ext._deploy.discovery import shape_of
from serve_ext._ray import features, tracing
from serve_ext._ray.names import async_task_id, is_tracing_enabled
from serve_ext._ray.profile import settings_of
from serve_ext._ray.this_replica import here
from serve_ext._ray.timeouts import SHED, backpressure
from serve_ext._replica.meter import Work
from serve_ext._replica.payloads import bytes_of
from serve_ext._replica.served import Served

# Where our queue is kept on Ray's holder of a function's settings. It bears the name of the
# property that we wrap, so that later lookups find it in the instance and skip the hook.
_QUEUE = "queue"
_SETTINGS = ("max_batch_size", "batch_wait_timeout_s", "max_concurrent_batches")

# The holders of the batched functions that are known to live in this process.
holders: WeakSet[Any] = WeakSet()
# The last warning about each of them. While the settings are changing, there are none.
_said: WeakKeyDictionary[Any, str | None] = WeakKeyDictionary()
_changes: list[object] = []
# In local testing mode, many deployments share this process, each with a loop of its own.
_adaptive_on: WeakKeyDictionary[asyncio.AbstractEventLoop, bool | str] = WeakKeyDictionary()


class ServeQueue:
    """Our queue, as Ray's wrapper sees it."""

    def __init__(self, holder: Any) -> None:
        self.batcher = Batcher(BatchedFunction(holder, ServeHost(holder), _extras_of(holder)))
        self._latest: BatchQueue | None = None

    def put(self, record: Any) -> None:
        served = record.request_context
        # Not Ray's id itself, which all the handle calls made for one upstream request share.
        owner = id(served) if served._internal_request_id else None
        if current_batch.get() and not served.multiplexed_model_id:
            # A call from inside a handler has the model id of that handler's batch.
            model = serve.get_multiplexed_model_id()
            served = dataclasses.replace(served, multiplexed_model_id=model)
        call = Call(
            record.future,
            record.self_arg,
            record.flattened_args,
            served.multiplexed_model_id,
            owner,
            served,
            record.trace_context,
        )
        queue, loop = self._latest, record.future.get_loop()
        if queue is None or queue.loop is not loop or queue.driver.done():
            queue = self._latest = self.batcher.queue_on(loop)
        queue.submit(call)

    # Read by Ray's debugging accessors.

    @property
    def curr_iteration_start_times(self) -> dict[Any, float]:
        queues = [queue for queue in list(self.batcher.queues.values()) if queue.loop.is_running()]
        running = [each for queue in queues for each in list(queue.runner.running.items())]
        return {batch.task: start for batch, start in running}

    @property
    def _handle_batch_task(self) -> asyncio.Task[None]:
        return self.batcher.queue_on(asyncio.get_running_loop()).driver


class ServeHost(Host):
    """Serve, around one batched function."""

    bad_result = RayServeException

    def __init__(self, holder: Any) -> None:
        self._key, self._name = id(holder), shape_of(holder).name
        self._told_of_limits: set[int] = set()
        if "admission" in here.profile.features:
            callee = here.ray_replica._deployment_id
            self.admission_report = AdmissionReport(
                callee.app_name, callee.name, "batch", _clock.now
            )
        elif "admission" in _activation.active and not here.ray_replica:
            self.admission_report = lambda outcome, terms: None

    def limits(self, loop: asyncio.AbstractEventLoop) -> Limits:
        profile, window = here.profile, here.window
        if profile.config is None:
            return Limits(adaptive=_adaptive_on.get(loop, "auto"))
        limit, adaptive = profile.config.max_ongoing_requests, profile.settings.batching.adaptive
        if window:
            return Limits(window.size(), window.stock_limit, True, adaptive)
        return Limits(limit, limit, not profile.has_users_limit, adaptive)

    def is_full(self) -> bool:
        return bool(here.window and here.window.is_full())

    def fit_window(self, tuner: Tuner, concurrency: int) -> float:
        if not ((window := here.window) and (trials := here.trials)):
            return math.inf
        trials.catch_up()
        tuner.proven = trials.known(self._name)
        safe = max(trials.largest(self._name), tuner.sizes.stock)
        tuner.sizes.largest = int(min(tuner.sizes.largest, safe))
        need = need_of(tuner, concurrency, window.stock_limit, window.policy.timeouts)
        window.learned(self._key, need)
        return min(need.largest_batch, safe)

    def weigh(self, call: Call) -> None:
        if window := here.window:
            with _log.contained("weighing a call's arguments"):
                window.weigh(sum(map(bytes_of, call.arguments[1::2])), is_an_argument=True)

    def charge(self, call: Call, seconds: float, wait_s: float) -> None:
        if type(request := call.context.get(current)) is Served:
            if request.listed:
                here.tenant_meter().served(call.terms, seconds, wait_s + request.waited_s)
            else:
                request.work_s += seconds
                request.waited_s += wait_s

    def clear(self, size: float, may_try: bool) -> float:
        if not (trials := here.trials):
            return size
        with _log.contained("asking for a trial"):
            return trials.clear(self._name, size) if may_try else trials.has_run_here(self._name)
        return 0

    def start(self, size: float) -> Callable[[bool], None] | None:
        with _log.contained("starting a trial"):
            if (trials := here.trials) and (run := trials.start(self._name, size)):
                return partial(trials.end, run)
        return None

    def has_warmed_up(self, size: float) -> None:
        if trials := here.trials:
            trials.has_warmed_up(self._name, size)

    def went_short(self, size: float, ceiling: int) -> None:
        if here.profile.config is None or here.profile.has_users_limit:
            return
        limit = here.profile.config.max_ongoing_requests
        # Beneath the limit, it is the window that ends a batch, and a higher limit would not help.
        if limit not in self._told_of_limits and not (here.window and here.window.size() < limit):
            self._told_of_limits.add(limit)
            _log.warn(
                f"{here.name}: max_ongoing_requests={limit} keeps the batches of {self._name} "
                f"short: one went at a batch_size_fn size of {size:g} out of {ceiling}. "
                "Set max_ongoing_requests to twice the number of requests in a full batch."
            )

    def refusal(self, waiting: int) -> Exception:
        return backpressure(here.profile.config, waiting, SHED)

    def leave_request(self) -> None:
        context._unset_request_context()
        # Ray would cancel the handler's own calls together with this one request.
        async_task_id.set(None)

    def scope(self, calls: Sequence[Call]) -> AbstractContextManager[object]:
        context._set_batch_request_context([call.request_context for call in calls])
        return tracing.spans(self._name, calls) if is_tracing_enabled() else nullcontext()


# The wrappers on Ray's holder.


def queue(wrapped: Any, holder: Any, args: Any, kwargs: Any) -> Any:
    ours = vars(holder).get(_QUEUE)
    if ours is None:
        with _log.contained("making a batch queue"):
            if here.wants_our_queue():
                ours = vars(holder)[_QUEUE] = ServeQueue(holder)
                _check(holder)
    return ours or wrapped(*args, **kwargs)


def change_setting(wrapped: Any, holder: Any, args: Any, kwargs: Any) -> None:
    name, value = args
    # The first assignment is the constructor's, which Ray has checked.
    is_change = name in _SETTINGS and name in vars(holder) and here.wants_our_queue()
    if is_change:
        wrappers.check_setting(name, value, as_stock=wrappers.stored(holder) is None)
    wrapped(*args, **kwargs)
    with _log.contained("applying a batch setting"):
        if is_change and (ours := vars(holder).get(_QUEUE)):
            ours.batcher.configure(holder)
        if is_change:
            _check(holder)
        elif name == "handle_batch_func":
            holders.add(holder)


def pickle_holder(wrapped: Any, holder: Any, args: Any, kwargs: Any) -> Any:
    """A function that was tried out locally can still be deployed. It starts afresh."""
    reduced = wrapped(*args, **kwargs)
    if _QUEUE not in vars(holder):
        return reduced
    state = {name: value for name, value in reduced[2].items() if name != _QUEUE}
    return (*reduced[:2], state, *reduced[3:])


def start_locally(wrapped: Any, callee: Any, args: Any, kwargs: Any) -> None:
    wrapped(*args, **kwargs)
    with _log.contained("reading options in local testing mode"):
        if kwargs.get("local_testing_mode"):
            settings = settings_of("local", kwargs["deployment_config"])
            _adaptive_on[callee._user_code_event_loop] = settings.batching.adaptive
            own = discovery.batch_holders(callee._deployment_def)
            set_functions(settings.batching.functions, own)


def let_go() -> None:
    for holder in list(holders):
        vars(holder).pop(_QUEUE, None)


def _extras_of(holder: Any) -> Extras | None:
    if (stored := wrappers.stored(holder)) is None:
        return None
    if unknown := sorted(stored.keys() - Extras._fields):
        _log.warn_once(
            f"{shape_of(holder).name}: this release does not know the batch settings "
            f"{', '.join(unknown)}. The others apply. Upgrade serve_ext on this node."
        )
    return Extras(**{key: stored[key] for key in Extras._fields if key in stored})


# Warnings about the live limit.


@contextmanager
def while_settings_change(is_first: bool = False) -> Iterator[None]:
    """Judge the settings only after the user's code has had its turn to change them too."""
    if features.BATCH_QUEUE not in here.profile.features:
        yield
        return
    with _log.contained("finding a replica's batched functions"):
        if is_first:
            own = discovery.batch_holders(here.ray_replica._user_callable_wrapper._deployment_def)
            # Its imports may have made other deployments' too. Any that it calls come back.
            in_use = [each for each in holders if _QUEUE in vars(each)]
            holders.clear()
            holders.update([*own, *in_use])
    _changes.append(None)
    try:
        # Before the user's code, for `warm_up`, and after it, as options override the code.
        set_functions(here.profile.settings.batching.functions)
        yield
        set_functions(here.profile.settings.batching.functions)
    finally:
        _changes.pop()
    with _log.contained("checking a replica's limit"):
        for holder in list(holders):
            _check(holder)


def set_functions(
    functions: Mapping[str, FunctionSettings], among: Iterable[Any] = holders
) -> None:
    with _log.contained("applying batching.functions"):
        for holder in list(among) if functions else ():
            if settings := functions.get(shape_of(holder).name):
                for name, value in settings.model_dump(exclude_none=True).items():
                    setattr(holder, name, value)


def _check(holder: Any) -> None:
    """Warn, once for each change, if the limit keeps this function's batches short."""
    holders.add(holder)
    note, name = here.profile.note, shape_of(holder).name
    # The deploy has said why it kept the limit, for the functions that it could see.
    is_explained = note.get("kept") and any(name == each[0] for each in note["batches"])
    if not (_changes or note.get("maps") or is_explained) and (config := here.profile.config):
        demand = limits.demand_of([shape_of(holder)])
        message = limits.conflict(here.name, config.max_ongoing_requests, demand)
        if message and message != _said.get(holder):
            _log.warn(message)
        _said[holder] = message


# What warming up, lists, the autoscaler and the commands ask.


def queue_here(holder: Any) -> BatchQueue | None:
    """Returns the function's queue on this event loop, or None where it has Ray's queue."""
    is_ours = _activation.is_on(features.BATCH_QUEUE) and here.wants_our_queue()
    if is_ours and isinstance(ours := holder.queue, ServeQueue):
        return ours.batcher.queue_on(asyncio.get_running_loop())
    return None


def calls_in_a_batch(holder: Any) -> int:
    shape, ours = shape_of(holder), vars(holder).get(_QUEUE)
    if shape.counts_requests or not ours or ours.batcher.function.tuner.last_run_s is None:
        return shape.requests
    size_of_a_call = ours.batcher.function.tuner.size_of_a_call()
    return math.ceil(shape.size / max(float(size_of_a_call), shape.size / limits.MOST_SIZED))


def calls_to_keep_busy(holder: Any) -> int:
    """The running batches, and as many waiting calls as the next is chosen from."""
    knows_lengths = (wrappers.stored(holder) or {}).get("length_fn") is not None
    batches = shape_of(holder).concurrent + (LOOKAHEAD if knows_lengths else 1)
    return calls_in_a_batch(holder) * batches


def in_use() -> list[BatchedFunction]:
    return [ours.batcher.function for each in list(holders) if (ours := vars(each).get(_QUEUE))]


def work(most_calls: float) -> Iterator[Work]:
    for holder in list(holders):
        if (ours := vars(holder).get(_QUEUE)) and (function := ours.batcher.function).calls:
            unsent = STATS.tallies[id(holder)].unsent
            waiting = sum(queue.waiting.size for queue in list(ours.batcher.queues.values()))
            batch_s = function.tuner.best_call_s(most_calls / function.concurrency)
            call_s = batch_s and batch_s / function.concurrency
            yield Work(
                id(holder), function.calls + unsent, waiting + unsent, function.inside_s, call_s
            )


def _describe(holder: Any) -> dict[str, Any]:
    shape = dataclasses.asdict(shape_of(holder))
    function = (ours := vars(holder).get(_QUEUE)) and ours.batcher.function
    if not (function and function.stats.size.count):
        return shape
    stats, tuner = function.stats, function.tuner
    measured = {
        "batches": stats.size.count,
        "mean_size": stats.size.mean,
        "size_in_use": stats.size_in_use.last,
        "queue_s": stats.queued_ms.mean / 1000,
        "model_s": stats.run_ms.mean / 1000,
        "blocked_s": stats.blocked_s,
        "age_s": _clock.now() - stats.last_started_at,
        "isolated_errors": int(stats.isolated_errors.total),
        "extra_runs": int(stats.extra_runs.total),
        "reasons": {reason: int(each.total) for (reason,), each in stats.reasons.copy().items()},
        "quicker_size": None if tuner.tunable.size else tuner.sizes.quicker_size(),
        "keeps_its_wait": not tuner.tunable.shorter_wait,
    }
    return {**shape, "measured": measured}


_watch = STATS.watch("batches", lambda: {"functions": list(map(_describe, list(holders)))})
