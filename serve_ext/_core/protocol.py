"""What live processes say to each other, apart from bundles (see `_transport/wire.py`).

None of it is stored. One token marks every message, and a process that meets another token treats
the sender as one without the plugin. So any of this may change with the release.
"""

from typing import NamedTuple

TOKEN = "serve_ext:0.3.0"

# No method can be added to a running actor. So a router's message to a replica is a call of Ray's
# `reserve_slot` with (verb, the router's name, *details) and the token. A replica that does not
# know the token raises before it reserves anything.
ASK = "ask"
# About bundles. Over Ray's gRPC transport, these are calls with the token for a method's name.
GREET, ADD, CANCEL, CREDIT, FETCH, RELAY = "greet", "add", "cancel", "credit", "fetch", "relay"
READ = "read"
# About lists: whether a method takes them, and that some of one's items are no longer wanted.
OFFER_LISTS, DROP = "offer lists", "drop"

# It asks for a `ModelReport`, as soon as that is newer than the one whose number it gives.
MODELS = "models"
# It asks what a request of each tenant costs, and what one of any other does.
PRICES = "prices"
# A model's states in a replica.
READY, LOADING, QUEUED = range(3)

# The name of every router without the plugin.
STOCK = ""
# The longest that a router on a replica's waitlist goes without an answer.
HOLD_S = 2.0

_BITS = 24


class LoadReport(NamedTuple):
    """The answer to `ASK`: the load, the slots given to this router, and whether others wait."""

    ongoing: int
    granted: int = 0
    contended: bool = False


class Intake(NamedTuple):
    """The answer to `OFFER_LISTS`: how a replica takes lists for one batched method."""

    # How many items fill a batch, and how many batches run at once.
    batch: int
    concurrency: int
    # How many items of maps keep it busy, and how many of those share one slot.
    busy: int
    per_slot: int


def slots_held(slots: int, items: int, unanswered: int) -> int:
    """A list gives its slots back as its items are answered. Both sides work them out alike."""
    return max(1, -(-slots * unanswered // items))


class Held(NamedTuple):
    """One model in a replica."""

    state: int
    # Its requests a second, scaled to a model of the usual cost and size.
    worth: float
    # How many requests have lately been using it at a time.
    busy: float


class ModelReport(NamedTuple):
    """The answer to `MODELS`."""

    models: dict[str, Held]
    # How many more would fit, and how many loads may run at once.
    free: float
    loaders: int
    # How long each running load has taken so far, and how many requests wait for any load.
    load_ages: list[float]
    waiters: int
    # How long a load takes, and how long a request uses its model. 0 until they are known.
    load_s: float
    use_s: float


class WindowReport(NamedTuple):
    """What a replica with a window tells our routers when it accepts or refuses a request.

    Ray's reply has room for one number, so all three are packed into that. Any other count has the
    closed part of the limit added to it, and so shows any router just the slots that are free.
    """

    ongoing: int
    window: int
    # It is in slow start, so slots may open with no request ending.
    is_growing: bool

    def pack(self) -> int:
        return (2 * self.window + self.is_growing) << _BITS | self.ongoing

    @classmethod
    def unpack(cls, number: int) -> "WindowReport | None":
        """Returns the report in a replica's count, or None if the number is only a count."""
        window, is_growing = divmod(number >> _BITS, 2)
        return cls(number % (1 << _BITS), window, bool(is_growing)) if window else None
