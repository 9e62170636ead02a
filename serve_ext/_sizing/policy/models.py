"""Keeps the multiplexed models that a replica's requests use within the number that fit."""

import math
from collections import Counter

# After a refusal, routers are told for this long that any request may need one more model.
_CROWDED_S = 2.0


class ModelsInUse:
    """The model ids of the requests that one replica has admitted."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._requests: Counter[str] = Counter()
        self._started = 0
        self._crowded_until = -math.inf

    def start(self, model: str) -> None:
        self._started += 1
        if model:
            self._requests[model] += 1

    def end(self, model: str) -> None:
        self._started -= 1
        self._requests -= Counter([model])

    def fits(self, model: str, admitted: int) -> bool:
        """Of the `admitted` requests, those that have not started may each need a model too."""
        unknown = max(0, admitted - self._started)
        return not model or model in self._requests or len(self._requests) + unknown < self._most

    def crowd(self, now: float) -> None:
        self._crowded_until = now + _CROWDED_S

    def most_requests(self, now: float) -> float:
        if now >= self._crowded_until:
            return math.inf
        return self._started + self._most - len(self._requests)
