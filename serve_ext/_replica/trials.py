"""Lets one replica of a deployment at a time try a batch size that none has run.

The replicas share a ledger. A replica writes its trial there before it runs the batch, and the
outcome afterwards. So an open trial whose replica is gone tells of a size that was fatal. Any other
death leaves no trace, and counts against nothing.
"""

import math
import threading
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypedDict

from serve_ext import _log

# After a fatal trial there is no other for this long, and each further one multiplies that.
AFTER_A_DEATH_S, _GROWTH, _MOST_DEATHS = 600.0, 4, 8
# After a trial that raised, the other replicas leave it to that one for this long.
_AFTER_AN_ERROR_S = 60.0
# A replica asks again after this long if another has the turn, or if memory or the ledger is short.
_WHILE_TAKEN_S, _WHILE_SHORT_S = 0.1, 10.0


class Pause(TypedDict):
    """No replica but the one that is named tries a new size before this time."""

    until: float
    replica: str
    deaths: int


class Entry(TypedDict):
    """All that a deployment's replicas know of their sizes. It is stored as JSON."""

    # The replica that wrote it, and the function that this is trying, if any.
    replica: str
    trying: str | None
    # By function.
    worked: dict[str, float]
    pauses: dict[str, Pause]


class LedgerDown(Exception):
    """The store has not answered in time."""


class Ledger(Protocol):
    """Numbered entries, of which only the latest counts."""

    def latest(self) -> tuple[int, Entry]: ...

    def append(self, number: int, entry: Entry) -> bool:
        """False if another replica has written that number first."""

    def is_alive(self, replica: str) -> bool: ...


class Meter(Protocol):
    """Measures the memory that one batch takes."""

    def stop(self) -> int: ...


class _Footprint(NamedTuple):
    """The memory that a batch of some size took."""

    size: float
    bytes: int
    # A function's first batch may have loaded the model.
    is_first: bool


class _Sizes:
    """What this replica knows of one function's sizes."""

    def __init__(self) -> None:
        # The largest that has run to its end here, and on any replica.
        self.here = self.anywhere = 0.0
        self.footprint: _Footprint | None = None
        self.has_started = self.is_being_measured = False
        self.ask_after = self.paused_until = -math.inf

    @property
    def known(self) -> float:
        return max(self.here, self.anywhere)


class Run(NamedTuple):
    """A batch that is larger than any that has been measured here."""

    function: str
    size: float
    meter: Meter | None
    is_trial: bool


class Trials:
    """Decides which batch sizes one replica may run. Queues call it from their own threads."""

    def __init__(
        self,
        replica: str,
        ledger: Ledger,
        new_meter: Callable[[], Meter],
        free_bytes: Callable[[], float],
        clock: Callable[[], float],
    ) -> None:
        """`clock` must be one that the replicas share."""
        self._replica, self._ledger, self._clock = replica, ledger, clock
        self._new_meter, self._free_bytes = new_meter, free_bytes
        self._functions: dict[str, _Sizes] = {}
        self._lock, self._has_ended = threading.Lock(), False
        # The number and the entry of our open trial, and of an outcome that is yet to be written.
        self._open: tuple[int, Entry] | None = None
        self._unwritten: tuple[int, Entry] | None = None

    def largest(self, function: str) -> float:
        """The largest size that is worth planning for."""
        sizes = self._sizes(function)
        return sizes.here if self._clock() < sizes.paused_until else math.inf

    def known(self, function: str) -> float:
        """The largest size that needs no trial, as far as this replica has heard."""
        return self._sizes(function).known

    def has_run_here(self, function: str) -> float:
        return self._sizes(function).here

    def clear(self, function: str, size: float) -> float:
        """A batch beyond stock's is ready. Returns its size if it may start, or one that may."""
        sizes, now = self._sizes(function), self._clock()
        if size <= sizes.here:
            return size
        with self._lock:
            if now < sizes.paused_until or not self._fits(function, size, now):
                return sizes.here
            may_ask = now >= sizes.ask_after and not (self._open or self._has_ended)
            if size > sizes.anywhere and may_ask:
                sizes.ask_after = now + _WHILE_TAKEN_S
                try:
                    if self._take_the_turn(function, size, now):
                        sizes.ask_after = now
                        return size
                except LedgerDown:
                    sizes.ask_after = now + _WHILE_SHORT_S
            return min(size, sizes.known)

    def start(self, function: str, size: float) -> Run | None:
        """A batch starts. If anything is returned, it is given to `end`."""
        sizes, meter = self._sizes(function), None
        is_trial = bool(self._open and self._open[1]["trying"] == function and size > sizes.known)
        if not sizes.is_being_measured and size > (sizes.footprint or (0,))[0]:
            meter, sizes.is_being_measured = self._new_meter(), True
        return Run(function, size, meter, is_trial) if meter or size > sizes.here else None

    def end(self, run: Run, has_worked: bool) -> None:
        sizes = self._sizes(run.function)
        with self._lock:
            if run.meter:
                took, sizes.is_being_measured = run.meter.stop(), False
                if has_worked:
                    sizes.footprint = _Footprint(run.size, took, not sizes.has_started)
            sizes.has_started = True
            if has_worked:
                sizes.here = max(sizes.here, run.size)
            if run.is_trial and self._open:
                self._close(run.function, run.size if has_worked else None)

    def has_warmed_up(self, function: str, size: float) -> None:
        self.end(Run(function, size, None, False), has_worked=True)

    def end_all(self) -> None:
        """Give up any open trial and begin no other, so that a shutdown is taken for no death."""
        with self._lock:
            self._has_ended = True
            if self._open:
                (number, entry), self._open = self._open, None
                self._unwritten = number + 1, {**entry, "trying": None}
            self._write()

    def catch_up(self) -> None:
        """Write an outcome that the ledger did not take at first. The others wait for it."""
        if self._unwritten:
            with self._lock:
                self._write()

    def _sizes(self, function: str) -> _Sizes:
        return self._functions.get(function) or self._functions.setdefault(function, _Sizes())

    def _fits(self, function: str, size: float, now: float) -> bool:
        """Whether the memory that the last step took is free again, in proportion to this one."""
        sizes = self._sizes(function)
        if not (last := sizes.footprint):
            return False
        needed, free = last.bytes * size / last.size, self._free_bytes()
        if needed > free and last.is_first:
            sizes.footprint = None
        elif needed > free:
            sizes.paused_until = now + _WHILE_SHORT_S
            _log.warn_once(
                f"the batches of {function} stop at {sizes.here:g}, as one of {last.size:g} took "
                f"{last.bytes >> 20} MiB, and a larger one might not fit in the free memory."
            )
        return needed <= free

    def _take_the_turn(self, function: str, size: float, now: float) -> bool:
        sizes, (number, entry) = self._sizes(function), self._ledger.latest()
        sizes.anywhere = entry["worked"].get(function, 0)
        if entry["trying"] and entry["replica"] != self._replica:
            if self._ledger.is_alive(entry["replica"]):
                return False
            number, entry = number + 1, self._after_a_death(entry, entry["trying"], now)
            if not self._ledger.append(number, entry):
                return False
        pause = entry["pauses"].get(function)
        if size <= sizes.anywhere:
            return False
        if pause and now < pause["until"] and pause["replica"] != self._replica:
            if sizes.here >= sizes.anywhere:
                sizes.paused_until = min(pause["until"], now + _WHILE_SHORT_S)
            return False
        trial: Entry = {**entry, "replica": self._replica, "trying": function}
        # If the answer is lost, the trial may stand in the ledger although it never runs.
        self._unwritten = number + 2, {**trial, "trying": None}
        has_the_turn, self._unwritten = self._ledger.append(number + 1, trial), None
        self._open = (number + 1, trial) if has_the_turn else None
        return has_the_turn

    def _after_a_death(self, entry: Entry, function: str, now: float) -> Entry:
        deaths = _deaths(entry, function)
        seconds = AFTER_A_DEATH_S * _GROWTH ** min(deaths, _MOST_DEATHS)
        _log.warn(
            f"a replica died while {function} tried a larger batch than any before. No larger one "
            f"is tried for {seconds / 60:g} minutes. Lower max_batch_size to end such trials."
        )
        pause = Pause(until=now + seconds, replica=entry["replica"], deaths=deaths + 1)
        pauses = {**entry["pauses"], function: pause}
        return {**entry, "replica": self._replica, "trying": None, "pauses": pauses}

    def _close(self, function: str, worked: float | None) -> None:
        assert self._open
        (number, trial), self._open = self._open, None
        deaths = _deaths(trial, function)
        until = 0 if worked else self._clock() + _AFTER_AN_ERROR_S
        entry: Entry = {
            **trial,
            "trying": None,
            "worked": {**trial["worked"], function: worked or trial["worked"].get(function, 0)},
            "pauses": {
                **trial["pauses"],
                function: Pause(until=until, replica=self._replica, deaths=deaths),
            },
        }
        self._unwritten = number + 1, entry
        self._write()

    def _write(self) -> None:
        try:
            if self._unwritten:
                self._ledger.append(*self._unwritten)
        except LedgerDown:
            return
        self._unwritten = None


def _deaths(entry: Entry, function: str) -> int:
    """How many replicas have died during this function's trials."""
    return entry["pauses"][function]["deaths"] if function in entry["pauses"] else 0
