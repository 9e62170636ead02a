"""What a request has in hand at one point of its handler, on any path that leads there."""

import ast
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple

from serve_ext._deploy.reading.code import Function, NotPlain


class Hold(NamedTuple):
    """Something that an expression has made, of which we know neither the size nor the kind."""

    node: ast.AST
    within: Function
    # If it was taken out of something else that is held: that thing.
    whole: frozenset["Hold"] = frozenset()


class Kind(Enum):
    """What a value is, as far as that decides what may be done with it."""

    # The request, a batch's argument or result, a constant, or a part of one of those.
    DATA = auto()
    NUMBER = auto()
    # A list that this request has made, and so may append to.
    LIST = auto()
    # An attribute of `self`, a global, or a part of one. All requests share it.
    SHARED = auto()
    HANDLE = auto()
    # What `serve_ext.gathered` makes of a handle.
    GATHERED = auto()
    # What a handle's `remote` gives, or a call of one that is gathered.
    RESPONSE = auto()
    # The generator of a batched function, or one of the deployment's own.
    STREAM = auto()


class Value(NamedTuple):
    """What an expression gives."""

    kind: Kind = Kind.DATA
    holds: frozenset[Hold] = frozenset()
    # A handle's deployment, or a function that the handler has defined for itself.
    target: str | Function | None = None


def either(values: Iterable[Value]) -> Value:
    """A value that is one of these, or that contains them all."""
    values = list(values)
    kinds, holds = {(v.kind, v.target) for v in values}, [v.holds for v in values]
    if len(kinds) == 1:
        kind, target = kinds.pop()
    else:
        is_data = all(each.kind in (Kind.DATA, Kind.NUMBER, Kind.LIST) for each in values)
        kind, target = Kind.DATA if is_data else Kind.SHARED, None
    return Value(kind, frozenset().union(*holds), target)


@dataclass
class State:
    """It spans the handler and the coroutines that it is waiting for."""

    # The locals of all those functions, and the operands of expressions that are half evaluated.
    values: dict[Hashable, Value] = field(default_factory=dict)
    # The refusal that any wait from here on must meet, for a call that may have acquired something.
    acquired: NotPlain | None = None
    # The members that have been used so far, and those that were used before the latest wait.
    used: frozenset[str] = frozenset()
    used_before_a_wait: frozenset[str] = frozenset()
    has_called_downstream: bool = False
    # The refusal for leaving now, while a call to another deployment has not been waited for.
    unawaited: NotPlain | None = None

    def copy(self) -> "State":
        return replace(self, values=dict(self.values))

    def release(self, weighed: frozenset[Hold]) -> None:
        """These have become a batch's arguments, which the window weighs. So have their parts."""
        for key, value in self.values.items():
            left = (h for h in value.holds - weighed if not (h.whole and h.whole <= weighed))
            self.values[key] = value._replace(holds=frozenset(left))


def merged(states: Iterable[State | None]) -> State | None:
    """The state where several paths meet. None stands for a path that has ended."""
    if not (live := [each for each in states if each]):
        return None
    keys = dict.fromkeys(key for each in live for key in each.values)
    return State(
        values={key: either(s.values[key] for s in live if key in s.values) for key in keys},
        acquired=next((each.acquired for each in live if each.acquired), None),
        used=frozenset().union(*(each.used for each in live)),
        used_before_a_wait=frozenset().union(*(each.used_before_a_wait for each in live)),
        has_called_downstream=any(each.has_called_downstream for each in live),
        unawaited=next((each.unawaited for each in live if each.unawaited), None),
    )
