"""The requests that one router has on one replica, kept as soft state.

Ray does not always say when a request has ended. So a request is believed to be running for the
length of a lease only. After that it counts for as long as the replica's totals leave room for it.
"""

from itertools import takewhile

LEASE_S = 2.0


class OwnRequests:
    """Knows each request by a rising number, and by Ray's id, which several may share."""

    def __init__(self) -> None:
        self._ids: dict[int, str] = {}
        self._numbers: dict[str, list[int]] = {}
        # When each lease ends, the earliest first.
        self._leases: dict[int, float] = {}

    def __len__(self) -> int:
        return len(self._ids)

    def add(self, number: int, request_id: str) -> None:
        self._ids[number] = request_id
        self._numbers.setdefault(request_id, []).append(number)

    def lease(self, number: int, now: float) -> None:
        if number in self._ids:
            self._leases[number] = now + LEASE_S

    def any_unleased(self, now: float) -> bool:
        while self._leases and self._leases[oldest := next(iter(self._leases))] <= now:
            del self._leases[oldest]
        return len(self._leases) < len(self._ids)

    def end(self, request_id: str) -> bool:
        """False if no such request is counted."""
        numbers = self._numbers.get(request_id)
        if numbers:
            self._remove(next((each for each in numbers if each in self._leases), numbers[0]))
        return numbers is not None

    def reconcile(self, last_number: int, total: int, now: float) -> None:
        """The replica held `total` requests once those up to `last_number` had been sent."""
        if len(self._ids) > total and self.any_unleased(now):
            sent = list(takewhile(lambda number: number <= last_number, self._ids))
            unleased = [number for number in sent if number not in self._leases]
            for number in unleased[: max(0, len(sent) - total)]:
                self._remove(number)

    def _remove(self, number: int) -> None:
        request_id = self._ids.pop(number)
        self._leases.pop(number, None)
        self._numbers[request_id].remove(number)
        if not self._numbers[request_id]:
            del self._numbers[request_id]
