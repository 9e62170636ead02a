"""What the deaths of earlier replicas say of the batch sizes that their successor may try."""

import math
from collections.abc import Iterable
from typing import NamedTuple

# A death at a size's first run points to that size. One at a size that had worked may be chance.
_WAIT_S = {False: 600.0, True: 60.0}
_GROWTH = 4
# A death counts towards a longer wait until this many times its own wait has passed.
_REMEMBERED = 16


class Death(NamedTuple):
    """A replica that ended without a shutdown, while it ran batches beyond stock's."""

    # The largest size of each function, by name.
    sizes: dict[str, int]
    had_worked: bool
    noticed_at: float


class Deaths:
    """Keeps a function below a fatal size, exponentially longer for each death."""

    def __init__(self, deaths: Iterable[Death] = ()) -> None:
        self._deaths = sorted(deaths, key=lambda death: death.noticed_at)

    def largest(self, function: str, now: float) -> float:
        fatal = (
            death.sizes.get(function, math.inf)
            for death in self._deaths
            if now < death.noticed_at + self._wait_s(death)
        )
        return min(fatal, default=math.inf) / 2

    def is_forgotten(self, death: Death, now: float) -> bool:
        return now > death.noticed_at + _REMEMBERED * self._wait_s(death)

    def _wait_s(self, death: Death) -> float:
        earlier = sum(
            each.had_worked == death.had_worked
            for each in self._deaths[: self._deaths.index(death)]
        )
        # Chance deaths, as on spot instances, must not add up to a lasting bound.
        return _WAIT_S[death.had_worked] * _GROWTH ** min(earlier, 2 if death.had_worked else 8)
