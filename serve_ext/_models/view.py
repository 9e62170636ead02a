"""What one router knows of the models on its replicas."""

from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from serve_ext._core.protocol import QUEUED, READY, ModelReport
from serve_ext._routing.pool import Replica

# Until some replica has measured one, a load is taken to last this long.
_GUESSED_LOAD_S = 1.0
# A report that was made this long after a request was sent shows the load that it has started.
_CONFIRMED_WITHIN_S = 0.25
NOTHING_KNOWN = ModelReport({}, 1, 1, [], 0, 0.0, 0.0)


class _Sent(NamedTuple):
    """A request that went to a replica where its model was not ready."""

    model: str
    at: float
    is_running: Callable[[], bool]


class Shelf:
    """One replica's models: those in its latest report, and those that we have sent it since."""

    def __init__(self, replica: Replica) -> None:
        self.replica, self.report, self.reported_at = replica, NOTHING_KNOWN, 0.0
        # How many requests have lately been using its models at a time.
        self.busy = 0.0
        self.sent: list[_Sent] = []

    @property
    def fullness(self) -> float:
        return self.replica.load / self.replica.admits

    def state_of(self, model: str) -> int:
        held = self.report.models.get(model)
        return held.state if held else QUEUED

    def unreported(self) -> set[str]:
        return {each.model for each in self.sent if each.model not in self.report.models}

    def free_places(self) -> float:
        return self.report.free - len(self.unreported())

    def backlog_s(self, load_s: float, now: float) -> float:
        """How long a further load would wait for its turn. One that is overdue may last as long."""
        report, since_s = self.report, now - self.reported_at
        ages = [age + since_s for age in report.load_ages]
        left_s = [load_s - age if age < 2 * load_s else age for age in ages]
        queued = sum(held.state == QUEUED for held in report.models.values())
        queued += len({each.model for each in self._running()} - report.models.keys())
        if len(ages) + queued < report.loaders:
            return 0.0
        return (sum(max(0.0, each) for each in left_s) + queued * load_s) / report.loaders

    def takes_a_cold_request(self) -> bool:
        """Requests that wait for a load leave half of the slots, and always one, to the others."""
        admits = self.replica.admits
        most = max(1, min(admits - 1, max(admits // 2, self.report.loaders)))
        return max(self.report.waiters, len(self._running())) < most

    def _running(self) -> list[_Sent]:
        return [each for each in self.sent if each.is_running()]


class Shelves:
    """The shelves of all of a router's replicas, indexed by model."""

    def __init__(self) -> None:
        self.by_key: dict[Hashable, Shelf] = {}
        self._by_model: dict[str, dict[Shelf, None]] = {}
        # How long a load takes, and how long a request uses its model.
        self.load_s, self.use_s = _GUESSED_LOAD_S, 0.0

    def __iter__(self) -> Iterator[Shelf]:
        return iter(self.by_key.values())

    def holding(self, model: str) -> list[Shelf]:
        """The replicas that have the model, or will have."""
        return list(self._by_model.get(model, ()))

    def models(self) -> Iterator[str]:
        return iter(self._by_model)

    def add(self, replica: Replica) -> Shelf:
        shelf = self.by_key[replica.key] = Shelf(replica)
        return shelf

    def drop(self, key: Hashable) -> None:
        self._reindex(shelf := self.by_key.pop(key), _models_of(shelf), set())

    def reported(self, shelf: Shelf, report: ModelReport, now: float) -> None:
        before = _models_of(shelf)
        shelf.report, shelf.reported_at = report, now
        shelf.busy = sum(held.busy for held in report.models.values())

        def still_counts(sent: _Sent) -> bool:
            if sent.model in report.models:
                return shelf.state_of(sent.model) != READY and sent.is_running()
            return now - sent.at < _CONFIRMED_WITHIN_S

        shelf.sent = list(filter(still_counts, shelf.sent))
        self._reindex(shelf, before, _models_of(shelf))
        loads = [each.report.load_s for each in self if each.report.load_s]
        uses = [each.report.use_s for each in self if each.report.use_s]
        self.load_s = sum(loads) / len(loads) if loads else _GUESSED_LOAD_S
        self.use_s = sum(uses) / len(uses) if uses else 0.0

    def sent_cold(
        self, shelf: Shelf, model: str, is_running: Callable[[], bool], now: float
    ) -> None:
        shelf.sent.append(_Sent(model, now, is_running))
        self._reindex(shelf, set(), {model})

    def _reindex(self, shelf: Shelf, before: set[str], after: set[str]) -> None:
        for model in before - after:
            del self._by_model[model][shelf]
            if not self._by_model[model]:
                del self._by_model[model]
        for model in after - before:
            self._by_model.setdefault(model, {})[shelf] = None


def _models_of(shelf: Shelf) -> set[str]:
    return {*shelf.report.models, *(each.model for each in shelf.sent)}
