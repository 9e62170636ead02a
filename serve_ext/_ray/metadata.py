"""Carries a `Request` on Ray's metadata, as one attribute that stock Ray ignores."""

import copyreg
from typing import Any

from serve_ext import _clock
from serve_ext._core import protocol
from serve_ext._core.request import NO_TERMS, Request, Terms, terms_in_force
from serve_ext._log import contained

_ATTRIBUTE = "_serve_ext"


def request_of(metadata: Any) -> Request:
    carried = vars(metadata).get(_ATTRIBUTE)
    if type(carried) is Request:
        return carried
    request = vars(metadata)[_ATTRIBUTE] = Request()
    if carried and carried[0] == protocol.TOKEN:
        _, request.router, request.attempt, request.offered, request.sent, terms = carried
        if terms:
            time_left_s, priority, shed, is_repeat = terms
            request.terms = Terms(_clock.now() + time_left_s, priority, shed, is_repeat=is_repeat)
    return request


def has_request(metadata: Any) -> bool:
    return _ATTRIBUTE in vars(metadata)


def _as_sent(request: Request) -> tuple[Any, ...]:
    """A plain tuple, which needs no plugin to load, with the time that remains at this moment."""
    now, (deadline, priority, shed, _, is_repeat) = _clock.now(), request.terms
    terms = None if request.terms is NO_TERMS else (deadline - now, priority, shed, is_repeat)
    offered = request.tally.take(now) if request.tally else None
    sent = (now - request.since, now) if request.since else None
    return tuple, ((protocol.TOKEN, request.router, request.attempt, offered, sent, terms),)


copyreg.pickle(Request, _as_sent)


def stamp(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """Runs in the caller's own thread, as it makes a call."""
    metadata = wrapped(*args, **kwargs)
    with contained("giving a call its budget"):
        if (terms := terms_in_force()) != NO_TERMS:
            request_of(metadata).terms = terms
    return metadata


def copy(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """`dispatch` and `broadcast` copy metadata field by field, which would drop the attribute."""
    copied = wrapped(*args, **kwargs)
    with contained("copying a request's metadata"):
        if has_request(args[0]):
            vars(copied)[_ATTRIBUTE] = request_of(args[0])
    return copied
